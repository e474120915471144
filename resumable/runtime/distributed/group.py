"""The data-parallel ranks that share a dataset."""

from typing import Any, NamedTuple

import torch.distributed as dist

from resumable.errors import OptionError


class DataParallelGroup(NamedTuple):
    rank: int = 0
    world_size: int = 1
    members: tuple[int, ...] = ()  # their ranks in the whole job; empty where they cannot be reached


def whole_job() -> DataParallelGroup:
    if not (dist.is_available() and dist.is_initialized()):
        return DataParallelGroup()
    return DataParallelGroup(dist.get_rank(), dist.get_world_size(), tuple(range(dist.get_world_size())))


def group_of(group: Any) -> DataParallelGroup:
    """From a process group, or a DeviceMesh of one dimension."""
    group = group.get_group() if hasattr(group, "get_group") else group
    if not isinstance(group, dist.ProcessGroup):
        raise OptionError(
            f"group must be a process group that holds this rank, such as mesh['dp'].get_group(), not {group!r}."
        )
    members = tuple(dist.get_process_group_ranks(group))
    return DataParallelGroup(members.index(dist.get_rank()), len(members), members)


def stated_group(rank: int, world_size: int, default: DataParallelGroup) -> DataParallelGroup:
    """Ranks that the user gave as numbers. They can talk if they are the ranks that we would have found."""
    if world_size != default.world_size:
        return DataParallelGroup(rank, world_size)
    if rank != default.rank:
        raise OptionError(
            f"The dataset was given rank {rank} of {world_size}, but this process is rank {default.rank}. Pass "
            "the process's own rank, or leave out rank= and split_dataset_by_node: the ranks are then found."
        )
    return default
