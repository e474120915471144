"""Sources that regroup another source's rows by their tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from resumable import sources
from resumable.arguments import optional_count, require_choice, require_column, require_count
from resumable.errors import OptionError
from resumable.sources.base import Options, Source, SourceSpec
from resumable.state.settings import Transform
from resumable.streams.base import Plan
from resumable.streams.packing.packers import ByLength, Packed
from resumable.streams.packing.pool import Pooling

LONGEST_ROW = 1 << 26


@dataclass(frozen=True)
class Regrouped(SourceSpec):
    source: Any
    plan_over: Callable[[Plan], Pooling]

    def adapt(self, options: Options) -> Source:
        inner = sources.adapt(self.source, options)
        plan = self.plan_over(inner.plan)
        kind, *arguments = plan.outline()
        transforms = (*inner.settings.transforms, Transform(kind, tuple(arguments)))
        return replace(inner, plan=plan, settings=inner.settings._replace(transforms=transforms))


def pack(
    source: Any,
    length: int,
    *,
    method: Literal["split", "fit"] = "split",
    column: str = "input_ids",
    eos: int | None = None,
    pad: int = 0,
) -> Regrouped:
    """Join tokenized documents into rows of exactly `length`. Wrap the result in a `ResumableDataset`.

    A row holds the int64 tensors `input_ids`, `labels` and `position_ids`, and any other column that has a number
    for each token, except `attention_mask`. Positions restart at each document and each row. Labels are -100 on
    padding and at position 0, and else follow the source's `labels` if it has them.

    Args:
        source: Any source, a mixture too. Its rows are shuffled and mixed before they are packed.
        length: The tokens in a row.
        method: "split" cuts documents at a row's end and carries the rest, so only a lane's last row is padded.
            "fit" keeps documents whole, by best fit over a pool, and cuts only those longer than `length`.
        column: The column that holds the tokens.
        eos: A token to add after each document.
        pad: The token that fills a row.

    >>> from resumable import ResumableDataset
    >>> documents = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}]
    >>> for row in ResumableDataset(pack(documents, 5, eos=9)):
    ...     print(*(column.tolist() for column in row.values()))
    [1, 2, 3, 9, 4] [-100, 2, 3, 9, -100] [0, 1, 2, 3, 0]
    [5, 9, 0, 0, 0] [-100, 9, -100, -100, -100] [0, 1, 0, 1, 2]
    """
    if (length := require_count("length", length, 1)) > LONGEST_ROW:
        raise OptionError(f"length must be at most {LONGEST_ROW:,}, not {length:,}.")
    require_choice("method", method, "split", "fit")
    require_column("column", column)
    eos, pad = optional_count("eos", eos, 0), require_count("pad", pad, -100)
    return Regrouped(source, partial(Packed, column=column, length=length, method=method, eos=eos, pad=pad))


def batch_by_length(source: Any, max_tokens: int, *, column: str = "input_ids") -> Regrouped:
    """Group rows of similar length into lists, in shuffled order. Load them with `batch_size=None` and a collator.

    Args:
        source: Any source, a mixture too.
        max_tokens: The most that a list's count times its longest row may be. A longer row comes alone.
        column: The column whose length counts. Rows in which it is empty are skipped.

    >>> from resumable import ResumableDataset
    >>> rows = [{"input_ids": [7] * size} for size in (2, 6, 2, 2)]
    >>> sorted([len(row["input_ids"]) for row in batch] for batch in ResumableDataset(batch_by_length(rows, 6)))
    [[2, 2, 2], [6]]
    """
    require_column("column", column)
    max_tokens = require_count("max_tokens", max_tokens, 1)
    return Regrouped(source, partial(ByLength, column=column, max_tokens=max_tokens))
