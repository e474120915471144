"""The shuffle buffer."""
