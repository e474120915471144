"""This process's data-parallel rank, and its communication with the other ranks."""
