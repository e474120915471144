"""The data-parallel ranks that share a dataset."""

import os
from typing import Any, NamedTuple

import torch.distributed as dist

from resumable.errors import OptionError, ResumableError


class DataParallelGroup(NamedTuple):
    rank: int = 0
    world_size: int = 1
    members: tuple[int, ...] = ()  # their ranks in the whole job; empty where they cannot be reached


def whole_job() -> DataParallelGroup:
    if not (dist.is_available() and dist.is_initialized()):
        return DataParallelGroup()
    if dist.get_backend() == "fake":  # a dry run, whose other ranks do not exist
        return DataParallelGroup(members=(dist.get_rank(),))
    return DataParallelGroup(dist.get_rank(), dist.get_world_size(), tuple(range(dist.get_world_size())))


def launched_group() -> DataParallelGroup:
    """Return the ranks that a launcher such as `torchrun` has announced, before the process group exists."""
    rank = os.environ.get("RANK", "")
    size = os.environ.get("WORLD_SIZE", "")
    return DataParallelGroup(int(rank), int(size)) if rank.isdigit() and size.isdigit() else DataParallelGroup()


def no_process_group() -> ResumableError:
    return ResumableError(
        "WORLD_SIZE is set but there is no process group yet, so every process would read all the data. Start "
        "the group before iterating, or pass rank= and world_size=. With rank=0, world_size=1, each process "
        "reads all of it on purpose."
    )


def group_of(group: Any) -> DataParallelGroup:
    """Convert a process group or a one-dimensional DeviceMesh."""
    if isinstance(group, DataParallelGroup):
        return group
    group = group.get_group() if hasattr(group, "get_group") else group
    if not isinstance(group, dist.ProcessGroup):
        raise OptionError(
            f"group must be a process group that contains this rank, such as mesh['dp'].get_group(), not {group!r}."
        )
    members = tuple(dist.get_process_group_ranks(group))
    return DataParallelGroup(members.index(dist.get_rank()), len(members), members)


def gathered_group(rank: int, world_size: int) -> DataParallelGroup:
    """Find the group from each process's data-parallel rank. Every process of the job must call it.

    Processes with the same data-parallel rank go to different groups, in the order of their global ranks.
    """
    job = whole_job()
    if not job.members:
        return DataParallelGroup(rank, world_size)
    if job.world_size == 1:
        return job
    data_ranks: list[Any] = [None] * job.world_size
    dist.all_gather_object(data_ranks, rank)
    holders = [[member for member in job.members if data_ranks[member] == data_rank] for data_rank in range(world_size)]
    if len(set(map(len, holders))) > 1:
        raise OptionError(f"Each of the {world_size} data ranks needs as many processes, unlike in {data_ranks}.")
    place = holders[rank].index(job.rank)
    return DataParallelGroup(rank, world_size, tuple(holder[place] for holder in holders))


def stated_group(rank: int, world_size: int, default: DataParallelGroup) -> DataParallelGroup:
    """Build a group from the user's `rank` and `world_size`. It can communicate only if it matches `default`."""
    if world_size != default.world_size:
        return DataParallelGroup(rank, world_size)
    if rank != default.rank:
        raise OptionError(
            f"The dataset was given rank {rank} of {world_size}, but this process is rank {default.rank}. Pass "
            "the process's own rank, or leave out rank= and split_dataset_by_node: the ranks are then found."
        )
    return default
