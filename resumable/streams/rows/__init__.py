"""Rows on their way through a lane: their data, their origins and their digests."""
