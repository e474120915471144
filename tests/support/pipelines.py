"""Random pipelines over uneven, empty and one-row shards. Every row and every token is unique."""

import gzip
import json
import math
import random
from collections import Counter
from dataclasses import dataclass, field

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from resumable import (
    Pipeline,
    ResumableDataLoader,
    ResumableDataset,
    Schedule,
    batch_by_length,
    bucket,
    from_shards,
    mix,
    open_documents,
    pack,
)
from tests.support import data
from tests.support.sorting import sort_blocks

TOKENS_AN_ID = 100
SCHEMA = pa.schema({"id": pa.int64(), "input_ids": pa.list_(pa.int64())})
KINDS = ("parquet", "jsonl", "jsonl.gz", "generator", "custom", "list", "ds", "litdata")
WITH_STAGES = KINDS[:4]  # those that `datasets` reads
WITH_FILES = (*WITH_STAGES, "custom", "ds")


def document(number):
    size = random.Random(number).choice([1, 2, 3, 5, 8, 13, 40])
    return {"id": number, "input_ids": [1 + number * TOKENS_AN_ID + place for place in range(size)]}


def id_of(row):
    return int(row["input_ids"][0]) // TOKENS_AN_ID


def ids_of(name):
    """A file's name says which rows it holds."""
    first, size = map(int, str(name).rpartition("/")[2].partition(".")[0].split("-")[1:])
    return range(first, first + size)


def write(path):
    rows = list(map(document, ids_of(path)))
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows, SCHEMA), path, row_group_size=16)
    elif path.suffix == ".ds":
        np.array(tokens_in(rows), "<u4").tofile(path)
        np.cumsum([len(row["input_ids"]) for row in rows], dtype="<u8").tofile(f"{path}.index")
    elif path.suffix == ".litdata":
        from tests.support.chunks import write_litdata

        write_litdata(path, ({"input_ids": np.array(row["input_ids"])} for row in rows))
    else:
        text = "".join(json.dumps(row) + "\n" for row in rows).encode()
        path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return str(path)


def _generate(names):
    for name in names:
        yield from map(document, ids_of(name))


def _read(name, start):
    return map(document, ids_of(name)[start:])


class Delay:
    """Gives each row three rows late, so that a lost state or a lost flush loses rows."""

    def __init__(self):
        self.waiting = []

    def __call__(self, row):
        self.waiting.append([int(token) for token in row["input_ids"]])
        return [{"input_ids": self.waiting.pop(0)}] if len(self.waiting) > 3 else []

    def flush(self):
        waiting, self.waiting = self.waiting, []
        return [{"input_ids": tokens} for tokens in waiting]

    def state_dict(self):
        return self.waiting

    def load_state_dict(self, state):
        self.waiting = state


STAGES = {
    "map": lambda source: source.map(lambda row: row),
    "filter": lambda source: source.filter(lambda row: row["id"] % 4),
    "batched": lambda source: source.map(lambda batch: batch, batched=True, batch_size=7),
    "reversed": lambda source: source.map(
        lambda batch: {name: values[::-1] for name, values in batch.items()}, batched=True, batch_size=5
    ),
}
ONE_STREAM = {
    "numbered": lambda source: source.map(lambda row, place: {"place": place}, with_indices=True).remove_columns(
        "place"
    ),
    "one batch": lambda source: source.map(lambda batch: batch, batched=True, batch_size=None),
}
OWN_STAGES = {
    "map": lambda source: source.map(lambda row: row),
    "threads": lambda source: source.map(lambda row: row, threads=3),
    "filter": lambda source: source.filter(lambda row: id_of(row) % 5),
    "stateful": lambda source: source.stateful(Delay),
}


def with_own_stages(source, names):
    for name in names:
        source = OWN_STAGES[name](Pipeline(source))
    return source


@dataclass(frozen=True)
class Spec:
    """One source."""

    kind: str
    files: tuple[str, ...]
    buffer: int
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    repeat: int = 1
    own: tuple[str, ...] = ()
    one_stream: str | None = None  # a stage before the shuffle that cannot be divided among lanes
    seed: int | None = 3

    def build(self):
        return with_own_stages(self.unwrapped(), self.own)

    def unwrapped(self, shuffled=True):
        if self.kind == "custom":
            return from_shards(self.files, _read)
        if self.kind == "list":
            return list(_generate(self.files))
        if self.kind == "ds":
            return open_documents(self.files, shuffle=bool(self.buffer))
        if self.kind == "litdata":
            import litdata

            return litdata.StreamingDataset(self.files[0], shuffle=bool(self.buffer))
        if self.kind == "generator":
            source = datasets.IterableDataset.from_generator(_generate, gen_kwargs={"names": list(self.files)})
        else:
            features = datasets.Features.from_arrow_schema(SCHEMA)
            options = {} if self.kind == "parquet" else {"chunksize": 700}
            source = data.stream(self.kind.partition("l")[0], self.files, features=features, **options)
        for stage in self.before:
            source = STAGES[stage](source)
        source = ONE_STREAM[self.one_stream](source) if self.one_stream else source
        source = source.shuffle(seed=self.seed, buffer_size=self.buffer) if self.buffer and shuffled else source
        source = source.repeat(self.repeat) if self.repeat > 1 else source
        for stage in self.after:
            source = STAGES[stage](source)
        return source

    def unwrapped_ids(self):
        filtered = "filter" in self.before + self.after
        return [number for name in self.files for number in ids_of(name) if number % 4 or not filtered]

    def ids(self):
        return [number for number in self.unwrapped_ids() if number % 5 or "filter" not in self.own]

    def specs(self):
        return [self]

    def limits(self, passes=1):
        """How often each row may come."""
        return Counter(dict.fromkeys(self.unwrapped_ids(), self.repeat * passes))

    def is_over(self, is_whole):
        """Whether its epoch may end, given a test of whether some rows have come."""
        return is_whole(self.ids())


@dataclass(frozen=True)
class Mixture:
    members: dict
    weights: dict[str, int]
    until: str = "first"
    by: str | None = None
    caps: dict[str, int] = field(default_factory=dict)
    later: dict[str, int] | None = None  # a schedule's second point
    own: tuple[str, ...] = ()

    def build(self):
        sources = {name: member.build() for name, member in self.members.items()}
        weights = (
            Schedule({0: self.weights, 150: self.later}, interpolate=bool(self.by)) if self.later else self.weights
        )
        return with_own_stages(mix(sources, weights, self.until, by=self.by, max_passes=self.caps or None), self.own)

    def read(self):
        return {name: member for name, member in self.members.items() if self.weights[name]}

    def specs(self):
        return data.flat(member.specs() for member in self.members.values())

    def limits(self, passes=1):
        usual = math.inf if self.until == "all" else 1
        limits = Counter()
        for name, member in self.members.items():
            limits |= member.limits(passes * self.caps.get(name, usual))
        return limits

    def is_over(self, is_whole):
        def is_whole_here(ids):
            return is_whole([number for number in ids if number % 5 or "filter" not in self.own])

        over = {name: member.is_over(is_whole_here) for name, member in self.read().items()}
        ending = [each for name, each in over.items() if name not in self.caps]
        return any(ending) if self.until == "first" and ending else all(over.values())


@dataclass(frozen=True)
class Recipe:
    top: Spec | Mixture
    packing: str | None = None
    last: tuple[str, ...] = ()  # own stages after the packing
    lanes: int = 1
    exclude: tuple = ()

    def loader(self, batch_size=3, dataset=None, **options):
        source = self.top.build()
        if self.packing == "length":
            source, batch_size = batch_by_length(source, 40), None
        elif self.packing == "bucket":
            source, batch_size = bucket(source, lambda row: id_of(row) % 11 // 3, 4), None
        elif self.packing == "sort":
            source = sort_blocks(source, id_of, 23)
        elif self.packing:
            source = pack(source, 16, method=self.packing)
        wrapped = ResumableDataset(with_own_stages(source, self.last), exclude=self.exclude, **dataset or {})
        return ResumableDataLoader(wrapped, batch_size, lanes=self.lanes, collate_fn=tokens_in, **options)


def tokens_in(rows):
    return [int(token) for row in rows for token in row["input_ids"] if token]


def tokens_of(ids):
    return [token for number in ids for token in document(number)["input_ids"]]


class Chooser(random.Random):
    def __init__(self, seed, folder):
        super().__init__(seed)
        self._folder, self._next = folder, 0

    def file(self, name, kind, sizes=(0, 1, 1, 9, 30, 70, 200)):
        size, first = self.choice(sizes), self._next
        self._next += size + 2
        return write(self._folder / name / f"{self.randrange(1000):03}-{first}-{size or int(kind == 'ds')}.{kind}")

    def own_stages(self):
        return tuple(self.sample(list(OWN_STAGES), self.choice([0, 0, 0, 1, 1, 2])))

    def spec(self, name):
        kind, buffer = self.choice(KINDS), self.choice([0, 5, 20, 60])
        more = self.choice([0, 1, 3, 13]) if kind in WITH_FILES else 0
        files = (self.file(name, kind, (30, 70)), *(self.file(name, kind) for _ in range(more)))
        if kind not in WITH_STAGES:
            return Spec(kind, files, buffer, own=self.own_stages())
        stages = [tuple(self.sample(list(STAGES), self.choice([0, 0, 1, 2]))) for _ in range(2)]
        repeat, own = self.choice([1, 1, 1, 2]), self.own_stages()
        one_stream = self.choice([*ONE_STREAM, *[None] * 8])
        return Spec(kind, files, buffer, *stages, repeat, own, one_stream, self.choice([3, None]))

    def mixture(self, names, is_inner=False):
        members = {name: self.spec(name) for name in names}
        if not is_inner and self.random() < 0.35:
            members["in"] = self.mixture("xy", is_inner=True)
        weights, later = ({name: self.choice([1, 1, 2, 9]) for name in members} for _ in range(2))
        caps = {name: self.choice([1, 2, 3]) for name in members if self.random() < 0.2}
        until, by = self.choice(["first", "all"]), self.choice([None, "input_ids"])
        is_scheduled = not is_inner and self.random() < 0.3
        return Mixture(members, weights, until, by, caps, later if is_scheduled else None, self.own_stages())

    def recipe(self):
        names = self.choice(["a", "ab", "ab", "abc"])
        top = self.mixture(names) if len(names) > 1 else self.spec(names)
        packing = self.choice([None, "sort", "split", "fit", "length", "bucket"])
        return Recipe(top, packing, self.choice([(), (), ("map",), ("threads",)]), self.randint(1, 5))
