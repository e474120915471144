"""Estimates how many rows a plan will yield, from metadata and from samples. Nothing here moves a lane."""
