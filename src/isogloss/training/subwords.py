"""Subword smoothing: moving a rare word's vector toward those of the words that share its character n-grams."""

from array import array
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from isogloss.core.arrays import Floats, Indices, normalize_rows

# The weight of the subword vector is MAX_SUBWORD_WEIGHT for the rarest words, and half of it at HALF_WEIGHT_COUNT
# occurrences. Both were chosen on English and French novels with the en-fr training dictionary.
MAX_SUBWORD_WEIGHT, HALF_WEIGHT_COUNT = 2.0, 100
# Set by hand.
NGRAM_LENGTHS = 4, 5, 6  # with the marks for a word's start and end
HALF_RELIABILITY_COUNT = 30  # occurrences at which a word contributes half as much as a frequent one
COLUMN_BATCH_SIZE = 32  # dimensions smoothed at a time, which bounds memory


def smooth_by_subwords(matrix: Floats, words: Sequence[str], counts: Indices) -> None:
    """Center and normalize the rows of `matrix` in place, and add to each a mean of similarly spelled words' rows.

    Each n-gram of a word contributes the mean row of the other words that contain it.

    Args:
        matrix: (words, dimensions), float32.
        words: The spelling of each row.
        counts: The number of occurrences of each word.
    """
    has_vector = normalize_rows(matrix, out=matrix).any(axis=1)
    np.subtract(matrix, matrix.mean(axis=0, dtype=np.float64), out=matrix, where=has_vector[:, None])
    normalize_rows(matrix, out=matrix)
    ngrams = _build_ngram_matrix(words)
    reliabilities = (counts / (counts + HALF_RELIABILITY_COUNT)).astype(np.float32)[:, None]
    ngram_weights = 1 / (ngrams.T @ reliabilities + 1)
    self_weights = ngrams @ ngram_weights

    def sum_over_other_words(values: Floats) -> Floats:
        weighted = values * reliabilities
        return np.asarray(ngrams @ (ngrams.T @ weighted * ngram_weights) - self_weights * weighted)

    weights = MAX_SUBWORD_WEIGHT * HALF_WEIGHT_COUNT / (counts[:, None] + HALF_WEIGHT_COUNT)
    weights /= sum_over_other_words(np.ones_like(reliabilities)) + 1
    for start in range(0, matrix.shape[1], COLUMN_BATCH_SIZE):
        columns = matrix[:, start : start + COLUMN_BATCH_SIZE]
        columns += weights * sum_over_other_words(columns)
    normalize_rows(matrix, out=matrix)


def _build_ngram_matrix(words: Sequence[str]) -> sparse.csr_array[np.float32]:
    """Return the (words, n-grams) indicator matrix of the character n-grams that several of `words` contain.

    The n-grams have the `NGRAM_LENGTHS`, and include the word boundaries "<" and ">".
    """
    ngram_ids: dict[str, int] = {}
    indices, indptr = array("q"), [0]
    for word in words:
        marked = f"<{word}>"
        ngrams = (marked[start : start + n] for n in NGRAM_LENGTHS for start in range(len(marked) - n + 1))
        indices.extend({ngram_ids.setdefault(ngram, len(ngram_ids)) for ngram in ngrams})
        indptr.append(len(indices))
    shape = len(words), len(ngram_ids)
    matrix = sparse.csr_array((np.ones(len(indices), np.float32), np.asarray(indices), np.array(indptr)), shape)
    return matrix[:, np.flatnonzero(matrix.sum(axis=0) > 1)]
