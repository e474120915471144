"""`resumable show`: every rank's batch of one step."""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, TypedDict

import torch.distributed as dist

from resumable.cli.checkpoints import find_states
from resumable.cli.ranks import results_of_ranks, tell
from resumable.cli.recipes import LoaderFunction
from resumable.cli.tokens import Span, documents_in, has_own_labels
from resumable.cli.values import fields_of, plain, rows_of, shortened
from resumable.errors import OptionError
from resumable.loader import ResumableDataLoader, control_of
from resumable.runtime.unmapped import no_batch, unmapped
from resumable.state.saved import State
from resumable.streams.rows.origins import Origin
from resumable.support.text import printable

SECONDS_BETWEEN_REPORTS = 5
MOST_ORIGINS_SHOWN = 8
_LABELS = {None: "text", True: "labels", False: "no labels"}


class ShowRequest(NamedTuple):
    epoch: int | None
    step: int
    states: list[State]  # of the checkpoint
    tokenizer: Any


class ShownRow(TypedDict):
    origins: list[dict[str, Any]]
    values: dict[str, Any]
    documents: list[list[Span]]


class ShownBatch(TypedDict):
    """What `--json` prints for each rank."""

    rank: int
    epoch: int
    step: int
    is_padding: bool
    rows: list[ShownRow]
    shared: ShownRow | None  # the columns that a collator has made for all rows together


def show(
    recipe: str, ranks: int, step: int, epoch: int | None, checkpoint: Path | None, tokenizer: str | None, as_json: bool
) -> int:
    states = [state for _, state in find_states(checkpoint)] if checkpoint else []
    found = LoaderFunction(recipe)
    request = ShowRequest(epoch, step, states, tokenizer and _load_tokenizer(tokenizer))
    batches = sorted(results_of_ranks(partial(_show_on_rank, request), found, ranks), key=lambda shown: shown["rank"])
    lines = (printable(line) for batch in batches for line in _lines(batch))
    print(json.dumps(batches, indent=2) if as_json else "\n".join(lines))
    return 0


def _load_tokenizer(name: str) -> Any:
    try:
        with redirect_stdout(sys.stderr):  # some libraries print when they are imported
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (ImportError, OSError, ValueError) as error:
        raise OptionError(f"--tokenizer needs transformers, and a tokenizer that it can load. {error}") from error


def _show_on_rank(request: ShowRequest, recipe: LoaderFunction) -> Iterator[ShownBatch]:
    tell("Building the loader")
    loader = recipe.loader()
    control = control_of(loader)
    control.runtime.ignore_saved_rows()
    if request.states:
        control.load(_state_for(loader, request.states))
    epoch = loader.epoch if request.epoch is None else request.epoch
    if (epoch, request.step) <= (loader.epoch, loader.step):
        raise OptionError(
            f"The checkpoint is at step {loader.step} of epoch {loader.epoch}, so it leads only to later steps. Take "
            "an earlier checkpoint, or none."
        )
    pass_steps(loader, epoch, request.step - 1)
    batches = iter(loader)
    if loader.step < request.step - 1 or not batches.has_next():
        raise OptionError(f"Epoch {epoch} ends after step {loader.step}, on {dist.get_world_size()} rank(s).")
    batch = next(batches, None)
    if control.ticket == (epoch, request.step):  # else the last step is uneven, and has no batch for this rank
        yield _shown(loader, batch, request.tokenizer)


def _state_for(loader: ResumableDataLoader, states: list[State]) -> State:
    """Pick this loader's state, since a checkpoint may also contain the states of other loaders."""
    of_jobs = [state for state in states if state.lane is None]
    if not of_jobs:
        raise OptionError("The checkpoint contains the state of one lane. show needs that of a ResumableDataLoader.")
    return next(
        (of_job for of_job in of_jobs if control_of(loader).runtime.positions.fits(of_job.position)), of_jobs[0]
    )


def pass_steps(loader: ResumableDataLoader, epoch: int, step: int) -> None:
    """Move to this step, or to its epoch's last if that comes first."""
    control = control_of(loader)
    collate = loader.collate_fn
    # What an epoch yielded of each source decides where a mixture's next epoch starts.
    if epoch > loader.epoch and not control.current_position().layout.value.recipes:
        loader.set_epoch(epoch)
    loader.collate_fn = no_batch
    reported_at = monotonic()
    with control.runtime.builds.replaced(unmapped):
        while (loader.epoch, loader.step) < (epoch, step):
            batches = iter(loader)
            is_last_epoch = loader.epoch == epoch
            while not is_last_epoch or (loader.step < step and batches.has_next()):
                if next(batches, None) is None:
                    break
                if monotonic() - reported_at > SECONDS_BETWEEN_REPORTS:
                    tell(f"At step {loader.step:,} of epoch {loader.epoch}")
                    reported_at = monotonic()
            if is_last_epoch:
                break
        control.close()
    loader.collate_fn = collate


def _shown(loader: ResumableDataLoader, batch: Any, tokenizer: Any) -> ShownBatch:
    origins = loader.origins()
    is_one_row = loader.batch_size is None and not control_of(loader).runtime.yields_batches
    rows, shared = ([batch], {}) if is_one_row else rows_of(batch, len(origins))
    # A collator that joins all rows into one keeps a first dimension of 1.
    shared = {name: item[0] if getattr(item, "shape", ())[:1] == (1,) else item for name, item in shared.items()}

    def shown_row(row: Any, row_origins: tuple[Origin, ...]) -> ShownRow:
        values = plain(fields_of(row))
        documents = documents_in(values, tokenizer) if tokenizer else []
        if documents and has_own_labels(values):
            values["labels_as_text"] = tokenizer.decode([label for label in values["labels"] if label >= 0])
        return {"origins": [item._asdict() for item in row_origins], "values": values, "documents": documents}

    return {
        "rank": dist.get_rank(),
        "epoch": loader.epoch,
        "step": loader.step,
        "is_padding": loader.is_padding,
        "rows": list(map(shown_row, rows, origins)),
        "shared": shown_row(shared, ()) if shared else None,
    }


def _lines(batch: ShownBatch) -> Iterator[str]:
    padding = ", which only fills the last step" if batch["is_padding"] else ""
    yield f"rank {batch['rank']}, epoch {batch['epoch']}, step {batch['step']}{padding}"
    for number, row in enumerate(batch["rows"]):
        named = [_origin_in_words(Origin(**cell)) for cell in row["origins"][:MOST_ORIGINS_SHOWN]]
        others = len(row["origins"]) - len(named)
        yield f"  row {number}, from {'; '.join(named)}" + (f"; and {others:,} more" if others else "")
        yield from _row_lines(row)
    if batch["shared"]:
        yield "  all rows together"
        yield from _row_lines(batch["shared"])


def _row_lines(row: ShownRow) -> Iterator[str]:
    shown_as_text = ("input_ids", "labels", "position_ids") if row["documents"] else ()
    yield from (f"    {name}: {shortened(value)}" for name, value in row["values"].items() if name not in shown_as_text)
    for number, spans in enumerate(row["documents"]):
        yield f"    document {number}, {sum(span['tokens'] for span in spans):,} token(s)"
        yield from (f"      {_LABELS[span['has_labels']]}: {shortened(span['text'])}" for span in spans)


def _origin_in_words(origin: Origin) -> str:
    place = f"byte {origin.offset}" if origin.row is None else f"row {origin.row}"
    return f"{origin.shard} {place}" if origin.source is None else f"{origin.source}: {origin.shard} {place}"
