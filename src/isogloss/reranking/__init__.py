"""The learned retrieval rule "ranked"."""
