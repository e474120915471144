"""A lane is a tree of small streams. Each kind has a plan, which is shared, and a cursor, which is saved.

A row passes through the folders in this order: `shards`, `stages`, `shuffling`, `mixing`, `packing`. The folder `rows`
holds what travels between them.
"""
