"""The order rules of each state format. Every difference between them is named here, and nowhere else.

A run keeps the rules that it began with, through all later epochs and checkpoints.
"""

from typing import NamedTuple


class Rules(NamedTuple):
    version: int
    # Format 1 has none of these.
    splits_by_bytes: bool  # else lanes take strides over one line file
    assigns_by_size: bool  # else shards go to the lanes one by one, whatever their sizes
    mixtures_end_job_wide: bool  # else a lane ends when its own share of a source does
    seeds_by_generator_state: bool  # else only a NumPy generator's first seed counts
    follows_exhaustion_policy: bool  # else litdata's `exhaustion_policy` is ignored
    samples_across_shards: bool  # else an unshuffled part of a Mosaic stream is its first rows


FORMAT_1 = Rules(1, *[False] * 6)
CURRENT = Rules(2, *[True] * 6)
BY_VERSION = {rules.version: rules for rules in (FORMAT_1, CURRENT)}
