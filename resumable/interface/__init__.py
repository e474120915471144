"""Everything that a training stack may use of a loader and a dataset, beside their public members.

`StackLoader` is the interface to a loader. `make lint` fails if a stack imports the modules behind this package.
"""

from resumable.dataset import ResumableDataset, arguments_of, rebuilt, undivided, users_dataset
from resumable.interface.adapter import stack_loader
from resumable.interface.datasets import DatasetInfo, dataset_info
from resumable.interface.evaluation import EvaluationLoader
from resumable.interface.protocol import LoaderInfo, StackLoader, StackPosition, StackSettings
from resumable.interface.takeover import as_resumable, can_take_over, order_rules_of
from resumable.loader import SYNC_TIMEOUT, ResumableDataLoader, is_wrapped
from resumable.runtime.batches import Batches
from resumable.runtime.control import StackRules
from resumable.runtime.distributed.channel import Channel
from resumable.runtime.distributed.group import DataParallelGroup, gathered_group, whole_job

__all__ = [
    "SYNC_TIMEOUT",
    "Batches",
    "Channel",
    "DataParallelGroup",
    "DatasetInfo",
    "EvaluationLoader",
    "LoaderInfo",
    "ResumableDataLoader",
    "ResumableDataset",
    "StackLoader",
    "StackPosition",
    "StackRules",
    "StackSettings",
    "arguments_of",
    "as_resumable",
    "can_take_over",
    "dataset_info",
    "gathered_group",
    "is_wrapped",
    "order_rules_of",
    "rebuilt",
    "stack_loader",
    "undivided",
    "users_dataset",
    "whole_job",
]
