"""A dataloader for torchtitan's Trainer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, cast

import torch
from grain.python import ReadOptions
from torch.nn import functional
from torchtitan.components.data import DatasetBuildContext, TextCollator, TextSequence
from torchtitan.components.data.loader import BaseDataLoader

from resumable.errors import OptionError, ResumableError
from resumable.interface import (
    SYNC_TIMEOUT,
    ResumableDataLoader,
    ResumableDataset,
    dataset_info,
    gathered_group,
    stack_loader,
)
from resumable.storage.retry import RETRY_TIMEOUT
from resumable.streams.packing.packers import IGNORED_LABEL, SOURCE_IDS
from resumable.transforms.packing import pack, with_document_limit

__all__ = ["ResumableTitanLoader"]

_PACK_OPTIONS = ("method", "column", "eos", "pad", "overlong", "separate")
_DATASET_OPTIONS = (
    *("shuffle_buffer", "seed", "open_shards", "max_bad_rows", "on_change", "exclude"),
    *("verify", "retry_timeout", "cache_dir", "cache_size"),
)
_LOADER_OPTIONS = (
    *("num_workers", "persistent_workers", "prefetch_factor", "multiprocessing_context"),
    *("lanes", "last_step", "sync_timeout", "seed_steps"),
)


class ResumableTitanLoader(BaseDataLoader):  # type: ignore[misc]
    """Packs documents for torchtitan, whose checkpoints then resume on exactly the next batch.

    The Trainer builds it from a `Config`. Its `loader` is the `ResumableDataLoader`, for `progress()` and the rest.

    Args:
        config: A `ResumableTitanLoader.Config`.
        dp_world_size: The data-parallel world size.
        dp_rank: This process's data-parallel rank.
        tokenizer: What `config.source` is called with.
        max_context_length: The tokens in a packed row.
        num_tokens_per_microbatch: The tokens in a microbatch, which consists of rows joined end to end. A short one at
            an epoch's end is filled with padding.

    Examples:
        ```python
        config.dataloader = ResumableTitanLoader.Config(source=lambda tokenizer: open_documents("data/*.ds"))
        ```
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        """The options after `repeat` are those of `pack`, `ResumableDataset` and `ResumableDataLoader`."""

        source: Callable[[Any], Any] | None = None
        """A function from the tokenizer to a source of tokenized documents."""
        infinite: bool = True
        """Whether to start the next epoch whenever one ends."""
        repeat: bool = True
        """torchtitan's validator sets it to False for a single pass."""

        method: Literal["split", "fit"] = "split"
        column: str = "input_ids"
        eos: int | None = None
        pad: int = 0
        overlong: Literal["split", "truncate", "drop"] = "split"
        separate: bool = True

        shuffle_buffer: int | None = None
        seed: int | None = None
        open_shards: int | None = None
        max_bad_rows: int = 0
        on_change: Literal["refuse", "continue", "restart"] = "refuse"
        exclude: Sequence[Any] = ()
        verify: bool = True
        retry_timeout: float = RETRY_TIMEOUT
        cache_dir: str | None = None
        cache_size: str | None = None

        num_workers: int = 0
        persistent_workers: bool = False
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
        max_context_length: int,
        num_tokens_per_microbatch: int,
    ) -> None:
        if not callable(config.source):
            raise OptionError("Give the Config a source: a function from the tokenizer to tokenized documents.")
        if config.last_step not in ("pad", "drop"):
            raise OptionError('torchtitan needs a batch on every rank at each step. Use last_step="pad" or "drop".')
        length = min(max_context_length, num_tokens_per_microbatch)
        if num_tokens_per_microbatch % length:
            raise OptionError(
                f"A microbatch consists of whole rows of {length} tokens. Make num_tokens_per_microbatch_per_dp_rank a "
                f"multiple of that, and not {num_tokens_per_microbatch}."
            )
        rows = num_tokens_per_microbatch // length
        packed = pack(config.source(tokenizer), length, source_ids=True, **_options(config, _PACK_OPTIONS))
        if config.max_num_documents:
            documents = _documents_a_row(config, rows)
            packed = with_document_limit(packed, documents) if config.separate else packed
        group = gathered_group(dp_rank, dp_world_size)
        dataset = ResumableDataset(packed, group=group, **_options(config, _DATASET_OPTIONS))
        if dataset_info(dataset).is_packed_twice:
            raise OptionError("The source must yield documents, since this loader packs them. Leave out your pack().")
        collate = partial(_joined, rows, config.pad)
        self.loader = ResumableDataLoader(dataset, rows, collate_fn=collate, **_options(config, _LOADER_OPTIONS))
        self.max_num_documents = config.max_num_documents
        self._is_infinite = config.infinite and config.repeat
        context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=ReadOptions(),
            max_num_documents=config.max_num_documents,
            num_mtp_layers=config.num_mtp_layers,
        )
        self._microbatch_of = TextCollator.Config().build(context=context)  # it pins, and counts the tokens

    def __iter__(self) -> Iterator[Any]:
        while True:
            is_empty = not self.loader.step
            for columns in self.loader:
                is_empty = False
                if self.loader.is_padding:
                    columns = {**columns, "labels": torch.full_like(columns["labels"], IGNORED_LABEL)}
                yield self._microbatch_of([TextSequence(**columns)])
            if not self._is_infinite:
                return
            if is_empty:
                raise ResumableError("A whole epoch yielded no batch. Check the source's files and its filters.")

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the whole job, which is the same on every rank."""
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a state that `state_dict` returned, on any world size."""
        self.loader.load_state_dict(state_dict)

    def close(self) -> None:
        """Stop the workers."""
        stack_loader(self.loader).close()


def _options(config: ResumableTitanLoader.Config, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(config, name) for name in names}


def _documents_a_row(config: ResumableTitanLoader.Config, rows: int) -> int:
    if config.method != "split" or config.max_num_documents < rows:
        raise OptionError(
            f'max_num_documents needs method="split", and at least one document for each of the {rows} rows.'
        )
    return cast(int, config.max_num_documents // rows)


def _joined(batch_size: int, pad: int, rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Flatten packed rows into one microbatch. Labels are shifted, so the last token of each document has none."""
    tokens, labels, positions, sources = (
        torch.stack([row[name] for row in rows]) for name in ("input_ids", "labels", "position_ids", SOURCE_IDS)
    )
    lacking = batch_size - len(rows)
    columns = {
        "input_ids": functional.pad(tokens, (0, 0, 0, lacking), value=pad),
        "labels": functional.pad(labels[:, 1:], (0, 1, 0, lacking), value=IGNORED_LABEL),
        "positions": torch.cat([positions, torch.arange(positions.shape[1]).expand(lacking, -1)]),
        "padding_mask": functional.pad(sources < 0, (0, 0, 0, lacking), value=True),
    }
    return {name: column.flatten() for name, column in columns.items()}
