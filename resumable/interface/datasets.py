"""What a training stack may know about the pipeline of a `ResumableDataset`."""

from typing import NamedTuple

from resumable.changes.building import is_one_indexed_source
from resumable.dataset import ResumableDataset, runtime_of
from resumable.streams.base import walk
from resumable.streams.packing.packers import Packed


class DatasetInfo(NamedTuple):
    yields_batches: bool  # each row is a list of rows, which a loader must not batch again
    yields_packed_rows: bool
    is_packed_twice: bool  # the outermost stage reads rows that are packed already
    is_one_indexed_source: bool  # its order is then the same for any number of lanes
    packers: list[Packed]


def dataset_info(dataset: ResumableDataset) -> DatasetInfo:
    """Describe the pipeline that a fresh run of this dataset reads."""
    plan = runtime_of(dataset).plan
    return DatasetInfo(
        yields_batches=plan.traits.yields_lists,
        yields_packed_rows=plan.traits.yields_packed_rows,
        is_packed_twice=any(child.traits.yields_packed_rows for child in plan.children()),
        is_one_indexed_source=is_one_indexed_source(plan),
        packers=[node for node in walk(plan) if isinstance(node, Packed)],
    )
