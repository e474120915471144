"""Small helpers that any other package may use."""
