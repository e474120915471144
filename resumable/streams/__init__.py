"""A lane is a tree of small streams. Each has a plan, which is shared, and a cursor, which is saved."""
