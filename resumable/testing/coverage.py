"""Comparing an epoch's rows with those of the unwrapped source."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch.distributed as dist

from resumable.loader import ResumableDataLoader, control_of
from resumable.sources.map_style import is_map_style
from resumable.testing.comparing import Leaf, row_digest


def assert_gives_source(loader: Any, source: Any, max_steps: int | None) -> None:
    """Assert that an epoch yields the source's rows. This changes `loader` to yield uncollated rows and drop none."""
    loader.collate_fn = _digests if loader.batch_size else _digest_alone
    vars(loader)["drop_last"] = False  # torch refuses to set it, as a batch sampler would not follow
    members = range(dist.get_world_size()) if dist.is_available() and dist.is_initialized() else range(1)
    if isinstance(loader, ResumableDataLoader):
        loader.last_step = "uneven"
        group = control_of(loader).group
        members = group.members or range(1)  # type: ignore[assignment]
    batches = list(islice(loader, max_steps))
    ranks: list[Any] = [(len(batches), [Leaf(*row) for batch in batches for row in batch])]
    if len(members) > 1:
        local = ranks[0]
        ranks = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, local)
        ranks = [ranks[member] for member in members]
    if any(steps == max_steps for steps, _ in ranks):
        raise AssertionError(f"source= compares a whole epoch, and it has not ended after max_steps={max_steps}.")
    found = [row for _, rows in ranks for row in rows]
    expected = list(map(row_digest, _rows_of(source)))
    sketches = {row.digest: row.sketch for row in (*found, *expected)}
    counts = [Counter(row.digest for row in rows) for rows in (expected, found)]
    lost = counts[0] - counts[1]
    extra = counts[1] - counts[0]
    if lost or extra:
        raise AssertionError(
            f"An epoch yields {len(found)} rows and the source {len(expected)}: {lost.total()} rows lost, and "
            f"{extra.total()} repeated or other, such as {sketches[next(iter(lost or extra))]}. Likely cause: the "
            "source divides itself among ranks or workers, or a function is random or keeps state between calls."
        )


def _rows_of(source: Any) -> Iterator[Any]:
    iterates = hasattr(source, "__iter__") or not is_map_style(source)
    return iter(source) if iterates else (source[row] for row in range(len(source)))


def _digests(rows: list[Any]) -> list[Leaf]:
    return list(map(row_digest, rows))


def _digest_alone(row: Any) -> list[Leaf]:
    return [row_digest(row)]
