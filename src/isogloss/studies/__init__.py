"""Experiments over pairs, variants and seeds, which are run in parallel, resumed, tracked and tabulated."""
