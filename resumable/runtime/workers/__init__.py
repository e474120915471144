"""Lanes in worker processes."""
