"""Where rows came from. Each row in flight carries one line of integers with these columns."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from resumable.support.text import without_secrets

if TYPE_CHECKING:
    from resumable.streams.rows.sampling import Sampler

SHARD = 0  # its number in the dataset's `ShardNames`
ROW = 1  # its raw row's number; or, in a file that is split by bytes, `~offset`
SPAN = 2  # how many raw rows from there on it may have been made from
DIGEST = 3  # of the chunk that it was read from: in the low half if a change is refused, else in the high half
LABEL = 4  # its place in a stage's input; above its source, its number among the rows that the lane took from that
TRIM = 5  # its leading tokens that were trained on before a change
SOURCE = 6  # the number of its source's key in `ShardNames.passes`
COST = 7  # what its mixture has counted it as, in `COST_STEPS`
EXCLUDED = 8  # 1 if the user excludes it; it keeps its place in every buffer, so that the order of the others stays
FIELDS = 9  # if the user's code made it: a short hash of each of its fields, see `generated_rows`
COLUMNS = 10

ROW_MARKS = 65521  # a prime, so that both halves of a digest count
COST_STEPS = 1 << 16  # costs are rounded to multiples of 1 / COST_STEPS, so that sums of them are exact in any order

# Where one line is not enough: a [SHARD, ROW, SPAN] list, an array of those, or a tuple of groups.
Group = Any


class Origin(NamedTuple):
    """A raw row of the data.

    Attributes:
        source: Its name in the mixture, with "/" between the names of nested ones. None outside a mixture.
        shard: The file's name below the folder that all share, or another name for the shard.
        row: Its number in the shard, from 0. None where the file was split by bytes.
        offset: The byte at which its line starts, where `row` is None.

    In `exclude=`, one with neither `row` nor `offset` names its whole shard.

    Examples:
        >>> from resumable import ResumableDataset
        >>> list(ResumableDataset("a b c".split(), exclude=[Origin(None, "dataset", 1)]))
        ['a', 'c']
    """

    source: str | None
    shard: str
    row: int | None = None
    offset: int | None = None


class Members(tuple[Group, ...]):
    """The origins of a row that is itself a list of rows: one group for each."""


@dataclass(slots=True)
class BatchOrigins:
    """A batch's origins. They are only packed when they leave the process, since few loops ask for them."""

    lines: np.ndarray | bytes | list[Any]  # a list contains the indices that a sampler chose
    groups: list[Group] | None

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchOrigins, (self.packed_lines(), self.groups)

    def packed_lines(self) -> bytes:
        """Return the SHARD, ROW and SPAN of each row."""
        if isinstance(self.lines, list):  # an index that is no integer has no row number
            return np.array(
                [(0, row if isinstance(row, Integral) else 0, isinstance(row, Integral)) for row in self.lines],
                np.int64,
            ).tobytes()
        return self.lines if isinstance(self.lines, bytes) else self.lines[:, :3].tobytes()


class ShardNames:
    """The source and name of every shard of one dataset."""

    def __init__(self) -> None:
        self._listed: list[tuple[str | None, str]] = []
        self._distinct: list[tuple[str | None, str]] = []
        self._shards: list[Any] = []  # only `exclude=` reads them, so they are not pickled
        self._registered: dict[int, int] = {}  # by the shard's id
        self.passes: list[str] = []  # the key of each source, and of each one's repeats
        self.samplers: dict[Sampler, str] = {}  # the name of each `Sampler`, with its source's
        self._sampler_names = Counter[str]()
        self.without_files: set[int] = set()
        self.hub_blobs: dict[str, str] = {}  # the contents of each file on the Hub

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_distinct": [], "_shards": [], "_registered": {}}

    def register(self, source: str | None, shard: Any) -> int:
        """Assign a number to the shard, or return the number that it already has."""
        number = self._registered.setdefault(id(shard), len(self._listed))
        if number == len(self._listed):
            self._listed.append((source, without_secrets(shard.name)))
            self._shards.append(shard)
            if shard.on_hub:
                self.hub_blobs[shard.on_hub.name] = shard.on_hub.blob
            self._note_samplers(source, shard.samplers)
        if not shard.has_files:
            self.without_files.add(number)
        return number

    def _note_samplers(self, source: str | None, samplers: Sequence["Sampler"]) -> None:
        for sampler in samplers:
            if sampler not in self.samplers:
                name = f"{source or ''}:{sampler.name}"
                self.samplers[sampler] = name + "+" * self._sampler_names[name]
                self._sampler_names[name] += 1

    @property
    def _names(self) -> list[tuple[str | None, str]]:
        """Return the shards' names, with a suffix on duplicates within a source. They are built on first use."""
        if len(self._distinct) < len(self._listed):
            uses = Counter[tuple[str | None, str]]()
            names = []
            for source, name in self._listed:
                uses[source, name] += 1
                names.append((source, name if uses[source, name] == 1 else f"{name} ({uses[source, name]})"))
            self._distinct = names
        return self._distinct

    def __iter__(self) -> Iterator[tuple[str | None, str]]:
        return iter(self._names)

    def source_of(self, shard: int) -> str | None:
        return self._listed[shard][0]

    def path_of(self, shard: int) -> str:
        """Return a shard's full path or URL, or its name if it has neither."""
        name = self._listed[shard][1]
        path, _ = self._shards[shard].file or ("", "")
        return path[: path.rindex(name) + len(name)] if name in path else name

    def recorded_name(self, shard: int) -> str:
        """Return the name that a state's digests cover. It may contain a credential."""
        name: str = self._shards[shard].recorded_name or self._names[shard][1]
        return name

    def earlier_names(self, shard: int) -> tuple[str, ...]:
        """Return the names that `exclude=` also accepts for a shard. They may contain credentials."""
        registered = self._shards[shard]
        has_other_names = registered.earlier_names or registered.name != self._listed[shard][1]
        return (registered.name, *registered.earlier_names) if has_other_names else ()

    def describe_shard(self, shard: int) -> str:
        source, name = self._names[shard]
        return f"shard {name!r}" + ("" if source is None else f" of source {source!r}")

    def describe(self, line: Sequence[int], grouped: bool) -> str:
        row = f"row {line[ROW]}" if line[ROW] >= 0 else f"the row at byte {~line[ROW]}"
        where = f"{row} of {self.describe_shard(line[SHARD])}"
        return f"a row made from the batch that starts at {where}" if grouped or line[SPAN] > 1 else where

    def origins(self, batch: BatchOrigins, batched: bool) -> list[tuple[Origin, ...]]:
        lines = np.frombuffer(batch.packed_lines(), np.int64).reshape(-1, 3).tolist()
        groups = groups_of(lines, batch.groups)
        if not batched and isinstance(groups[0], Members):
            groups = list(groups[0])
        return [tuple(dict.fromkeys(self._expand(group))) for group in groups]

    def _expand(self, group: Group) -> Iterator[Origin]:
        for shard, row, span in lines_in(group):
            if row < 0:
                yield Origin(*self._names[shard], None, ~row)
            else:
                yield from (Origin(*self._names[shard], number) for number in range(row, row + span))


def row_mark(origins: np.ndarray) -> Any:
    """Return a short positive hash that identifies a raw row, for one line of origins or for each of several."""
    return (origins[..., ROW] + origins[..., DIGEST]) % ROW_MARKS + 1


def groups_of(lines: list[list[int]], groups: Iterable[Group] | None) -> list[Group]:
    """Return each row's group of origins. For most rows that is the row's own line."""
    return (
        lines
        if groups is None
        else [line if group is None else group for line, group in zip(lines, groups, strict=True)]
    )


def lines_in(group: Group) -> Iterator[list[int]]:
    if isinstance(group, tuple):
        for inner in group:
            yield from lines_in(inner)
    else:
        yield from group.tolist() if isinstance(group, np.ndarray) else [group]


def object_array(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def merged(origins: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Merge the origins of these rows into as few [SHARD, ROW, SPAN] lines as their order allows."""
    lines = origins[:, :3]
    if groups is not None:
        distinct = {id(group): group for group in groups_of(lines.tolist(), groups)}
        lines = np.array(list(lines_in(tuple(distinct.values()))), np.int64)
    lines = lines[np.append(True, (lines[1:] != lines[:-1]).any(axis=1))]
    follows = (lines[1:, SHARD] == lines[:-1, SHARD]) & (lines[1:, ROW] == lines[:-1, ROW] + lines[:-1, SPAN])
    starts = np.flatnonzero(np.append(True, ~follows | (lines[1:, ROW] < 0)))
    return np.column_stack([lines[starts, :SPAN], np.add.reduceat(lines[:, SPAN], starts)])


def listed_rows(groups: Iterable[Group] | None) -> int:
    """Count the rows that are contained in rows that are lists."""
    return 0 if groups is None else sum(len(group) for group in groups if type(group) is Members)
