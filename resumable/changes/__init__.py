"""Going on from a state after its lanes, weights, sources, files or stages have changed.

1. `compare` finds what differs, and refuses what cannot be carried over.
2. `stops` reads from each old lane's cursor where it stood in each source.
3. `replay` rebuilds what that lane had in hand. This becomes a remnant, and shows how far each piece was read.
4. `remaining` collects the unread pieces of all lanes, and splits them for the new ones.
5. `apply` puts both into a new layout, in which every lane starts afresh.
"""
