"""A dataloader for torchtitan's Trainer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import torch
import tyro
from torch.nn import functional
from torchtitan.components.dataloader import BaseDataLoader

from resumable.dataset import ResumableDataset, runtime_of
from resumable.errors import OptionError, ResumableError
from resumable.loader import SYNC_TIMEOUT, ResumableDataLoader, control_of
from resumable.runtime.distributed.group import gathered_group
from resumable.storage.retry import RETRY_TIMEOUT
from resumable.streams.packing.packers import IGNORED_LABEL
from resumable.transforms.packing import pack

__all__ = ["ResumableTitanLoader"]

Batch = tuple[dict[str, torch.Tensor], torch.Tensor]

_PACK_OPTIONS = ("method", "column", "eos", "pad", "overlong")
_DATASET_OPTIONS = (
    *("shuffle_buffer", "seed", "open_shards", "max_bad_rows", "on_change", "exclude"),
    *("retry_timeout", "cache_dir", "cache_size"),
)
_LOADER_OPTIONS = (
    *("num_workers", "persistent_workers", "pin_memory", "prefetch_factor", "multiprocessing_context"),
    *("lanes", "last_step", "sync_timeout", "seed_steps"),
)


class ResumableTitanLoader(BaseDataLoader):
    """Packs documents for torchtitan, whose checkpoints then resume on exactly the next batch.

    The Trainer builds it from a `Config`. Its `loader` is the `ResumableDataLoader`, for `progress()` and the rest.

    Args:
        config: A `ResumableTitanLoader.Config`.
        dp_world_size: The number of data ranks.
        dp_rank: This process's data rank.
        tokenizer: What `config.source` is called with.
        seq_len: The tokens in a row.
        local_batch_size: The rows in a batch. A short batch at an epoch's end is filled with rows that have no labels.
        snapshot_every_n_steps: Not needed, since a state can be taken at any step.

    Example::

        config.dataloader = ResumableTitanLoader.Config(source=lambda tokenizer: open_documents("data/*.ds"))
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        """The options after `infinite` are those of `pack`, `ResumableDataset` and `ResumableDataLoader`."""

        source: Annotated[Callable[[Any], Any] | None, tyro.conf.Suppress] = None
        """A function from the tokenizer to a source of tokenized documents."""
        infinite: bool = True
        """Whether the next epoch follows each."""

        method: Literal["split", "fit"] = "split"
        column: str = "input_ids"
        eos: int | None = None
        pad: int = 0
        overlong: Literal["split", "truncate", "drop"] = "split"

        shuffle_buffer: int | None = None
        seed: int | None = None
        open_shards: int | None = None
        max_bad_rows: int = 0
        on_change: Literal["refuse", "continue", "restart"] = "refuse"
        exclude: Annotated[Sequence[Any], tyro.conf.Suppress] = ()
        retry_timeout: float = RETRY_TIMEOUT
        cache_dir: str | None = None
        cache_size: str | None = None

        num_workers: int = 0
        persistent_workers: bool = False
        pin_memory: bool = False
        prefetch_factor: int | None = None
        multiprocessing_context: str | None = None
        lanes: int | None = None
        last_step: Literal["pad", "drop"] = "pad"
        sync_timeout: float = SYNC_TIMEOUT
        seed_steps: bool = False

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        seq_len: int,
        local_batch_size: int,
        snapshot_every_n_steps: int | None = None,
    ) -> None:
        if not callable(config.source) or config.dataset or config.dataset_path:
            raise OptionError(
                "Give the Config a source: a function from the tokenizer to a source of tokenized documents. Leave "
                "out dataset and dataset_path."
            )
        if config.last_step not in ("pad", "drop"):
            raise OptionError('torchtitan needs a batch on every rank at each step. Use last_step="pad" or "drop".')
        packed = pack(config.source(tokenizer), seq_len, **_options(config, _PACK_OPTIONS))
        group = gathered_group(dp_rank, dp_world_size)
        dataset = ResumableDataset(packed, group=group, **_options(config, _DATASET_OPTIONS))
        if any(child.gives_packed_rows for child in runtime_of(dataset).plan.children()):
            raise OptionError("The source must give documents, since this loader packs them. Leave out your pack().")
        collate = partial(_shifted, local_batch_size, config.pad)
        self.loader = ResumableDataLoader(
            dataset, local_batch_size, collate_fn=collate, **_options(config, _LOADER_OPTIONS)
        )
        self._is_infinite = config.infinite

    def __iter__(self) -> Iterator[Batch]:
        control = control_of(self.loader)
        while True:
            is_empty = not self.loader.step
            for inputs, labels in self.loader:
                is_empty = False
                yield inputs, labels if control.own_rows else torch.full_like(labels, IGNORED_LABEL)
            if not self._is_infinite:
                return
            if is_empty:
                raise ResumableError("A whole epoch gave no batch. Check the source's files and its filters.")

    def state_dict(self) -> dict[str, Any]:
        """The whole job's position, the same on every rank."""
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned, on any number of ranks."""
        self.loader.load_state_dict(state_dict)


def _options(config: Any, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(config, name) for name in names}


def _shifted(batch_size: int, pad: int, rows: list[dict[str, torch.Tensor]]) -> Batch:
    """Each label is of the next token. That leaves the last token of each document without one."""
    tokens, labels, positions = (
        torch.stack([row[name] for row in rows]) for name in ("input_ids", "labels", "position_ids")
    )
    lacking = batch_size - len(rows)
    inputs = {
        "input": functional.pad(tokens, (0, 0, 0, lacking), value=pad),
        "positions": torch.cat([positions, torch.arange(positions.shape[1]).expand(lacking, -1)]),
    }
    return inputs, functional.pad(labels[:, 1:], (0, 1, 0, lacking), value=IGNORED_LABEL)
