"""Readers for dictionaries, term lists, vocabularies, frequencies and ratings."""
