"""Value types, errors and progress reporting. This file has no imports, so that `--help` does not load NumPy."""
