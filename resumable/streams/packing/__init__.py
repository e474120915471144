"""Streams that regroup rows: into packed rows, or into lists."""
