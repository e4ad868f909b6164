"""Initializations: the seed pairs or the initial map from which a method iterates."""
