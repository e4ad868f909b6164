"""`migrate`: searching an existing index with a new encoder."""
