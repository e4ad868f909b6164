"""`shift`: detecting the words whose meaning changed between periods."""
