"""The result of aligning: named spaces, each with its map into the shared space."""
