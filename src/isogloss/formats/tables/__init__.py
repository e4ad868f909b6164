"""Parsing and writing tables."""
