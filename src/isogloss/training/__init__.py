"""`train_vectors`: word vectors from raw text, by factorizing a matrix of co-occurrence statistics."""
