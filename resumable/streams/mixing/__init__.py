"""Streams made of several others: mixtures, concatenations and repeats."""
