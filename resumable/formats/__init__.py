"""The released state formats: how to read each one, and the order of rows that its runs keep.

A migration turns the plain data of one format into that of the next, and uses none of today's classes.
"""
