"""Continuing from a state after its lanes, weights, sources, files or stages have changed.

`building` divides a plan into *sources*, and puts a `Changeable` on top of each. At a change:

1. `compare` finds what differs, and refuses what cannot be carried over.
2. Each old lane's cursor tells its position in each source (`Cursor.stops`).
3. `replay` rebuilds that lane's buffers. This becomes a *remnant*, and shows how far each piece was read.
4. `unread` collects the pieces that no lane has read, and `splitting` divides them for the new lanes.
5. `apply` puts both into a new layout, in which every lane starts with an empty cursor.

The streams learn of all this only through the `reading_lists`.
"""
