"""A source, and the user's own stages over it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, cast

from resumable import sources
from resumable.changes.building import build
from resumable.errors import OptionError
from resumable.sources.base import Options, Source, SourceSpec, each_alone, with_leaves
from resumable.state.settings import Transform
from resumable.streams.base import Plan
from resumable.streams.lane import Lane, PipelineSpec
from resumable.streams.profile import name_of_function
from resumable.streams.stages.rowwise import RowByRow
from resumable.streams.stages.stateful import Stateful
from resumable.streams.stages.threaded import Threaded
from resumable.support.arguments import require_count, require_function
from resumable.support.text import printable

LONGEST_LINE = 100
MOST_BRANCHES_SHOWN = 12
MOST_THREADS = 1024


@dataclass(frozen=True)
class OwnStep(SourceSpec):
    """One of resumable's own steps over one source."""

    source: Any
    plan_over: Callable[[Plan, int], Plan]  # from the plan beneath, and the number of such steps beneath
    text: str

    def adapt(self, options: Options) -> Source:
        inner = sources.adapt(self.source, options)
        plan = self.plan_over(inner.plan, len(inner.settings.transforms))
        kind, *arguments = plan.outline()
        transforms = (*inner.settings.transforms, Transform(kind, tuple(arguments)))
        return replace(inner, plan=plan, settings=inner.settings._replace(transforms=transforms))

    def describe(self) -> tuple[str, Mapping[str, Any]]:
        return self.text, {"": self.source}

    def with_leaves(self, change: Callable[[Any], Any]) -> "OwnStep":
        return replace(self, source=with_leaves(self.source, change))

    def each_alone(self) -> Iterator[tuple[str | None, Any]]:
        return ((name, replace(self, source=source)) for name, source in each_alone(self.source))


class Pipeline(SourceSpec):
    """A source, to which you can add stages of your own. Wrap the last one in a `ResumableDataset`.

    `mix`, `pack` and the other functions of `resumable` take one and return one. Its stages run in each lane, on rows
    that are already shuffled. Each method but `head` returns a new `Pipeline`, and leaves this one as it is.

    Args:
        source: Anything that a `ResumableDataset` takes.

    Examples:
        >>> numbers = Pipeline(range(10)).filter(lambda n: n % 2).map(str)
        >>> numbers.head(3)
        ['1', '3', '5']
    """

    def __init__(self, source: Any) -> None:
        sources.require_unwrapped(source)
        self._source: Any = source._source if isinstance(source, Pipeline) else source

    def map(self, fn: Callable[[Any], Any], *, threads: int = 1) -> "Pipeline":
        """Replace each row by what `fn` returns for it. At the end of a pipeline it runs only on rows that are yielded.

        Args:
            fn: Takes a row, and returns the new one. Its random values from `random`, NumPy and torch are reproducible
                after a resume.
            threads: Run `fn` on this many threads, for a function that waits or that releases the GIL. The rows keep
                their order. Such a function must not use the global RNGs: pass it a seed in its row.

        Examples:
            >>> Pipeline([{"x": 1}]).map(lambda row: {"y": row["x"] + 1}).head()
            [{'y': 2}]
        """
        require_function("fn", fn)
        if (threads := require_count("threads", threads, 1)) > MOST_THREADS:
            raise OptionError(f"threads must be at most {MOST_THREADS}, not {threads}.")
        if threads > 1:
            return self._then(partial(_threaded, fn, threads), f"map({name_of_function(fn)}, threads={threads})")
        return self._then(partial(_row_by_row, fn, False), f"map({name_of_function(fn)})")

    def filter(self, fn: Callable[[Any], Any]) -> "Pipeline":
        """Keep the rows for which `fn` is true.

        Args:
            fn: Takes a row. Its random values are reproducible after a resume.

        Examples:
            >>> Pipeline("a bb ccc".split()).filter(lambda word: len(word) > 1).head()
            ['bb', 'ccc']
        """
        require_function("fn", fn)
        return self._then(partial(_row_by_row, fn, True), f"filter({name_of_function(fn)})")

    def stateful(self, make_stage: Callable[[], Any]) -> "Pipeline":
        """Add a stage that keeps state from row to row. Each lane gets a new one in each epoch.

        Args:
            make_stage: Returns an object that is called with a row, and returns or yields any number of rows. It has
                `state_dict()` and `load_state_dict(state)`. If it has `flush()`, that yields the lane's last rows. The
                state must be plain data of at most 4 MiB.

        Examples:
            >>> class Distinct:
            ...     def __init__(self):
            ...         self.seen = set()
            ...     def __call__(self, row):
            ...         if row not in self.seen:
            ...             self.seen.add(row)
            ...             yield row
            ...     def state_dict(self):
            ...         return {"seen": self.seen}
            ...     def load_state_dict(self, state):
            ...         self.seen = state["seen"]
            >>> Pipeline([1, 2, 1, 3, 2]).stateful(Distinct).head()
            [1, 2, 3]
        """
        require_function("make_stage", make_stage)
        if not isinstance(make_stage, type) and hasattr(make_stage, "state_dict"):
            raise OptionError(
                "stateful takes what makes the stage, so that each lane gets its own. Pass "
                f"{type(make_stage).__name__}, or a function that returns one."
            )
        return self._then(partial(_stateful, make_stage), f"stateful({name_of_function(make_stage)})")

    def head(self, n: int = 5) -> list[Any]:
        """Return the first rows that a single lane would read. No loader moves, and no other rank is involved.

        Args:
            n: How many rows.

        Examples:
            >>> Pipeline(range(100)).head(2)
            [0, 1]
        """
        n = require_count("n", n, 0)
        options = Options()
        source = self.adapt(options)
        plan, names, exclusions, layout = build(source, options.rules, ())
        spec = PipelineSpec(plan, names, source.seed, 0, False, options.retry_timeout, exclusions)
        lane = Lane(plan, spec.context(layout, 0, 0, 1, "lane"), "", ())
        with closing(lane.single_rows(lambda _: None)) as rows:
            return list(islice(rows, n))

    def adapt(self, options: Options) -> Source:
        return sources.adapt(self._source, options)

    def with_leaves(self, change: Callable[[Any], Any]) -> "Pipeline":
        return Pipeline(with_leaves(self._source, change))

    def each_alone(self) -> Iterator[tuple[str | None, Any]]:
        return each_alone(self._source)

    def describe(self) -> tuple[str, Mapping[str, Any]]:
        return self._source.describe() if isinstance(self._source, SourceSpec) else (type(self._source).__name__, {})

    @property
    def tokens_left(self) -> int:
        """For what `open_tokens` returned: the tokens at the ends of its files that fill no row."""
        return cast(int, self._source.tokens_left)

    def __repr__(self) -> str:
        return "\n".join(_tree(self._source, "", ""))

    def _then(self, plan_over: Callable[[Plan, int], Plan], text: str) -> "Pipeline":
        return Pipeline(OwnStep(self._source, plan_over, text))


def spec_of(pipeline: Pipeline) -> Any:
    return pipeline._source


def _row_by_row(function: Callable[[Any], Any], filters: bool, inner: Plan, number: int) -> Plan:
    return RowByRow(inner, function, filters, number)


def _threaded(function: Callable[[Any], Any], threads: int, inner: Plan, number: int) -> Plan:
    return Threaded(inner, function, threads, number)


def _stateful(make_stage: Callable[[], Any], inner: Plan, number: int) -> Plan:
    return Stateful(inner, make_stage, number)


def _tree(source: Any, label: str, indent: str) -> Iterator[str]:
    text, branches = source.describe() if isinstance(source, SourceSpec) else (type(source).__name__, {})
    line = printable(f"{label}: {text}" if label else text)
    yield indent + (line if len(line) <= LONGEST_LINE else f"{line[: LONGEST_LINE - 3]}...")
    for name, branch in islice(branches.items(), MOST_BRANCHES_SHOWN):
        yield from _tree(branch, name, f"{indent}  ")
    if len(branches) > MOST_BRANCHES_SHOWN:
        yield f"{indent}  ... and {len(branches) - MOST_BRANCHES_SHOWN} more"
