"""Readers and writers for vector files."""
