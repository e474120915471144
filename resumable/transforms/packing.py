"""Sources that regroup another source's rows: into packed rows, or into lists."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, cast

from resumable.errors import OptionError
from resumable.sources import require_unwrapped
from resumable.streams.base import Plan
from resumable.streams.packing.buckets import Bucketed
from resumable.streams.packing.documents import Overlong
from resumable.streams.packing.length_batches import ByLength
from resumable.streams.packing.packers import Packed
from resumable.streams.profile import name_of_function
from resumable.support.arguments import (
    optional_count,
    require_amount,
    require_choice,
    require_column,
    require_count,
    require_function,
)
from resumable.transforms.pipeline import OwnStep, Pipeline, spec_of

LONGEST_ROW = 1 << 26
LARGEST_BUCKET = 1 << 16


def pack(
    source: Any,
    length: int,
    *,
    method: Literal["split", "fit"] = "split",
    column: str = "input_ids",
    eos: int | None = None,
    pad: int = 0,
    keep: Sequence[str] = (),
    overlong: Overlong = "split",
    separate: bool = True,
    source_ids: bool = False,
) -> Pipeline:
    """Join tokenized documents into rows of exactly `length`.

    A row contains the int64 tensors `input_ids`, `labels` and `position_ids`, and any other column that has a number
    for each token. Tokens whose `attention_mask` is 0 are left out, and so is that column. Positions restart at each
    document and each row. Labels are -100 on padding and at position 0, and else follow the source's `labels` if it
    has them.

    A model of transformers keeps the documents apart only if it gets those positions, no mask, and no cache. In your
    own loop, call `model(**batch, use_cache=False)`. Recurrent and state-space models, such as Mamba and RWKV, ignore
    positions, and so do those with ALiBi, such as BLOOM and MPT.

    Args:
        source: Any source, a mixture too. Its rows are shuffled and mixed before they are packed.
        length: The tokens in a row.
        method: "split" takes the documents in their order, splits one at a row's end and carries the rest, so only a
            lane's last row is padded. "fit" keeps documents whole, by best fit over a pool.
        column: The column that contains the tokens.
        eos: A token to add after each document.
        pad: The token that fills a row.
        keep: Columns, such as images, whose values come with each packed row as a list, one for each document. A
            document that has such a value is never split.
        overlong: What becomes of a document that is longer than `length`. "split" divides it into several, "truncate"
            leaves out its end, and "drop" leaves it out. With the last two, no document is split at a row's end either.
        separate: False yields plain joined text. Positions then run through the row, and a document's first token has a
            label too.
        source_ids: Add a column `source_ids` with each token's index in `loader.source_names`, and -1 on padding.

    Examples:
        >>> documents = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}]
        >>> for row in pack(documents, 5, eos=9).head():
        ...     print(*(column.tolist() for column in row.values()))
        [1, 2, 3, 9, 4] [-100, 2, 3, 9, -100] [0, 1, 2, 3, 0]
        [5, 9, 0, 0, 0] [-100, 9, -100, -100, -100] [0, 1, 0, 1, 2]
    """
    if (length := require_count("length", length, 1)) > LONGEST_ROW:
        raise OptionError(f"length must be at most {LONGEST_ROW:,}, not {length:,}.")
    require_choice("method", method, "split", "fit")
    require_choice("overlong", overlong, "split", "truncate", "drop")
    keep = (keep,) if isinstance(keep, str) else tuple(keep)
    require_column("column", column)
    for name in keep:
        require_column("Each of keep", name)
        if name in ("input_ids", "labels", "position_ids"):
            raise OptionError(f"keep cannot name {name!r}, which pack makes itself. Copy it to another name in a map.")
    eos = optional_count("eos", eos, 0)
    pad = require_count("pad", pad, -100)
    plan = partial(Packed, column=column, length=length, method=method, eos=eos, pad=pad, keep=keep, overlong=overlong)
    plan = partial(plan, separate=bool(separate), source_ids=bool(source_ids))
    return regrouped(source, plan, f"pack({length}, method={method!r})")


def batch_by_length(
    source: Any, max_tokens: float, *, column: str = "input_ids", cost: Callable[[Any], float] | None = None
) -> Pipeline:
    """Group rows of similar length into lists, in shuffled order. Load them with `batch_size=None` and a collator.

    Args:
        source: Any source, a mixture too.
        max_tokens: The most that a list's count times its longest row may be. A longer row comes alone.
        column: The column that is measured. One of numbers counts its value, and any other its length. Rows in which
            it is empty are skipped.
        cost: A function from a row to a number, such as its seconds, to count in place of a column.

    Examples:
        >>> clips = [{"seconds": seconds} for seconds in (2, 6, 2, 2)]
        >>> sorted(len(rows) for rows in batch_by_length(clips, 6, cost=lambda clip: clip["seconds"]).head())
        [1, 3]
    """
    require_column("column", column)
    max_tokens = require_amount("max_tokens", max_tokens)
    if cost is not None:
        require_function("cost", cost)
        if column != "input_ids":
            raise OptionError("Pass either column or cost.")
    plan = partial(ByLength, cost=cost or column, max_tokens=max_tokens)
    return regrouped(source, plan, f"batch_by_length({max_tokens})")


def bucket(source: Any, key: Callable[[Any], Hashable], batch_size: int) -> Pipeline:
    """Group rows with equal keys into lists. Load them with `batch_size=None` and a collator.

    A list is short only at a lane's end, or if its first row has waited too long. That is for 4,096 later rows, or for
    128 times `batch_size` if that is more. A resume reads at most that many rows again.

    Args:
        source: Any source, a mixture too.
        key: A function from a row to a number, a string, or a tuple of those.
        batch_size: The rows in a list.

    Examples:
        >>> bucket(range(7), lambda number: number % 2, 3).head()
        [[0, 2, 4], [1, 3, 5], [6]]
    """
    require_function("key", key)
    if (batch_size := require_count("batch_size", batch_size, 1)) > LARGEST_BUCKET:
        raise OptionError(f"batch_size must be at most {LARGEST_BUCKET:,}, not {batch_size:,}.")
    plan = partial(Bucketed, key=key, batch_size=batch_size)
    return regrouped(source, plan, f"bucket({name_of_function(key)}, {batch_size})")


def regrouped(source: Any, plan_over: Callable[[Plan], Plan], text: str) -> Pipeline:
    """Return a pipeline with one more plan on top, which `plan_over` builds. `text` is its line in the `repr`."""
    require_unwrapped(source)
    return Pipeline(OwnStep(source, partial(_over, plan_over), text))


def with_document_limit(packed: Pipeline, documents: int) -> Pipeline:
    """Change a pipeline that `pack` returned, so that each row ends after at most `documents` documents."""
    step = spec_of(packed)

    def plan_over(inner: Plan, number: int) -> Plan:
        return cast(Plan, replace(step.plan_over(inner, number), most_documents=documents))

    return Pipeline(replace(step, plan_over=plan_over))


def _over(plan_over: Callable[[Plan], Plan], inner: Plan, _: int) -> Plan:
    return plan_over(inner)
