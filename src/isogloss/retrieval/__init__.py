"""Exact search of a mapped space under each retrieval rule."""
