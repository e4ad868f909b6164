"""Opening input files and writing output files."""
