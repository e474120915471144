"""The order rules of each state format. Every difference between them is named here, and nowhere else.

A run keeps the rules that it began with, through all later epochs and checkpoints.
"""

from collections.abc import Iterable
from typing import NamedTuple


class Rules(NamedTuple):
    version: int
    # Format 2 brought these.
    splits_by_bytes: bool = True  # else lanes take strides over one line file
    assigns_by_size: bool = True  # else shards go to the lanes one by one, whatever their sizes
    mixtures_end_job_wide: bool = True  # else a lane ends when its own share of a source does
    seeds_by_generator_state: bool = True  # else only a NumPy generator's first seed counts
    follows_exhaustion_policy: bool = True  # else litdata's `exhaustion_policy` is ignored
    samples_across_shards: bool = True  # else an unshuffled part of a Mosaic stream is its first rows
    # Format 3 brought these.
    names_keep_folders: bool = True  # else a path inside a shard's value counts by its last part alone
    digests_cover_more: bool = True  # else they cover text only after its last "/", and no mapped tokens
    reads_small_chunks: bool = True  # else a chunk of lines is as long as its builder's
    extends_only_bare_mixtures: bool = True  # else an inner mixture beneath a buffer is extended with the outer one

    def differ_in(self, other: "Rules", names: Iterable[str]) -> bool:
        return any(getattr(self, name) != getattr(other, name) for name in names)


CURRENT = Rules(3)
_FORMAT_2 = Rules(2, *[True] * 6, *[False] * 4)
_FORMAT_1 = Rules(1, *[False] * 10)
BY_VERSION = {rules.version: rules for rules in (CURRENT, _FORMAT_2, _FORMAT_1)}  # the newest first
