"""A lane is a tree of small streams. Each kind has a plan, which is shared, and a cursor, which is saved.

`rows` is what travels between streams, and `holding` is how any of them reads ahead. A row then passes through
`shards`, `stages`, `shuffling`, `mixing` and `packing`. Each folder imports only the earlier ones.
"""
