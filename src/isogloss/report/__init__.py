"""One self-contained HTML page that shows an alignment."""
