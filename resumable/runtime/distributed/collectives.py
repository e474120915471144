"""The infrequent collectives: sharing the work before a pass, and gathering saved rows."""

from collections.abc import Callable, Sequence
from typing import Any

from resumable.errors import ResumableError
from resumable.runtime.distributed.channel import Channel
from resumable.state.saved import Position
from resumable.support.diagnostics import Collector
from resumable.support.failures import Failure

SMALLER = 'Use a smaller shuffle_buffer, fewer lanes, or snapshot="positions".'


class TooManyRowsError(ResumableError):
    """The buffers of all ranks are too large to gather."""


def share_jobs(
    channel: Channel, run: Callable[[Sequence[Callable[[], Any]]], list[Any]], jobs: Sequence[Callable[[], Any]]
) -> list[Any]:
    """Divide the jobs among the ranks, and return all results on every rank. An error on one rank is raised on all."""
    rank, size, _ = channel.group
    outcome: list[Any] | Failure
    with (collector := Collector()):
        try:
            outcome = run(jobs[rank::size])
        except Exception as error:
            outcome = Failure(error)
    shares = channel.gather((outcome, collector.drain()), "the other ranks to prepare the pass")
    results: list[Any] = [None] * len(jobs)
    for other, (theirs, notices) in enumerate(shares):
        for notice in notices:
            notice.show()
        if isinstance(theirs, Failure):
            raise theirs.error
        results[other::size] = theirs
    return results


def with_all_buffers(channel: Channel, position: Position, max_bytes: int) -> Position:
    rank, world_size, _ = channel.group
    hosted = dict(list(enumerate(position.buffers))[rank::world_size])
    size = sum(len(buffer) for buffers in hosted.values() for buffer in buffers)
    what = "the other ranks to call gather_state_dict()"
    steps, sizes = zip(*channel.gather(((position.epoch, position.step), size), what), strict=True)
    if len(set(steps)) > 1:
        raise ResumableError(f"Call gather_state_dict() at the same epoch and step on all ranks, not at {steps}.")
    if sum(sizes) > max_bytes:
        raise TooManyRowsError(
            f"The buffered rows of all ranks take {sum(sizes):,} bytes, over max_bytes={max_bytes:,}. {SMALLER}"
        )
    gathered = {lane: buffers for theirs in channel.gather(hosted, what) for lane, buffers in theirs.items()}
    return position._replace(buffers=tuple(gathered[lane] for lane in range(len(position.buffers))))
