"""Random pipelines over uneven, empty and one-row shards. Every row and every token is unique."""

import gzip
import json
import random
from dataclasses import dataclass, field, replace

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from resumable import ResumableDataLoader, ResumableDataset, batch_by_length, from_shards, mix, pack
from tests.support import data

TOKENS_AN_ID = 100
SCHEMA = pa.schema({"id": pa.int64(), "input_ids": pa.list_(pa.int64())})
KINDS = ("parquet", "jsonl", "jsonl.gz", "generator", "custom")


def document(number):
    size = random.Random(number).choice([1, 2, 3, 5, 8, 13, 40])
    return {"id": number, "input_ids": [1 + number * TOKENS_AN_ID + place for place in range(size)]}


def ids_of(name):
    """A file's name says which rows it holds."""
    first, size = map(int, str(name).rpartition("/")[2].partition(".")[0].split("-")[1:])
    return range(first, first + size)


def write(path):
    rows = list(map(document, ids_of(path)))
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows, SCHEMA), path, row_group_size=16)
    else:
        text = "".join(json.dumps(row) + "\n" for row in rows).encode()
        path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return str(path)


def _generate(names):
    for name in names:
        yield from map(document, ids_of(name))


def _read(name, start):
    return map(document, ids_of(name)[start:])


STAGES = {
    "map": lambda source: source.map(lambda row: row),
    "filter": lambda source: source.filter(lambda row: row["id"] % 4),
    "batched": lambda source: source.map(lambda batch: batch, batched=True, batch_size=7),
    "reversed": lambda source: source.map(
        lambda batch: {name: values[::-1] for name, values in batch.items()}, batched=True, batch_size=5
    ),
}


@dataclass(frozen=True)
class Spec:
    kind: str
    files: tuple[str, ...]
    buffer: int
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    repeat: int = 1

    def build(self, shuffled=True):
        if self.kind == "custom":
            return from_shards(self.files, _read)
        if self.kind == "generator":
            source = datasets.IterableDataset.from_generator(_generate, gen_kwargs={"names": list(self.files)})
        else:
            features = datasets.Features.from_arrow_schema(SCHEMA)
            options = {} if self.kind == "parquet" else {"chunksize": 700}
            source = data.stream(self.kind.partition("l")[0], self.files, features=features, **options)
        for stage in self.before:
            source = STAGES[stage](source)
        source = source.shuffle(seed=3, buffer_size=self.buffer) if self.buffer and shuffled else source
        source = source.repeat(self.repeat) if self.repeat > 1 else source
        for stage in self.after:
            source = STAGES[stage](source)
        return source

    def ids(self):
        filtered = "filter" in self.before + self.after
        return [number for name in self.files for number in ids_of(name) if number % 4 or not filtered]


@dataclass(frozen=True)
class Pipeline:
    specs: dict[str, Spec]
    weights: dict[str, int] | None = None  # None for one source alone
    until: str = "first"
    by: str | None = None
    packing: str | None = None
    lanes: int = 1
    options: dict = field(default_factory=dict)

    def loader(self, batch_size=3, dataset=None, **options):
        source = {name: spec.build() for name, spec in self.specs.items()}
        source = mix(source, self.weights, self.until, by=self.by) if self.weights else source["a"]
        if self.packing == "length":
            source, batch_size = batch_by_length(source, 40), None
        elif self.packing:
            source = pack(source, 16, method=self.packing)
        wrapped = ResumableDataset(source, **{**self.options, **(dataset or {})})
        return ResumableDataLoader(wrapped, batch_size, lanes=self.lanes, collate_fn=tokens_in, **options)

    def read(self):
        return {name: spec for name, spec in self.specs.items() if not self.weights or self.weights[name]}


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
        self._next += size + 1
        return write(self._folder / name / f"{self.randrange(1000):03}-{first}-{size}.{kind}")

    def spec(self, name):
        kind = self.choice(KINDS)
        files = [self.file(name, kind, (30, 70)), *(self.file(name, kind) for _ in range(self.choice([0, 1, 3, 13])))]
        stages = [tuple(self.sample(list(STAGES), self.choice([0, 0, 1, 2]))) for _ in range(2)]
        if kind == "custom":
            return Spec(kind, tuple(files), 0)
        return Spec(kind, tuple(files), self.choice([0, 5, 20, 60]), *stages, self.choice([1, 1, 1, 2]))

    def pipeline(self):
        names = self.choice(["a", "ab", "abc"])
        pipeline = Pipeline({name: self.spec(name) for name in names}, lanes=self.randint(1, 5))
        if len(names) > 1:
            weights = {name: self.choice([1, 1, 2, 9]) for name in names}
            pipeline = replace(pipeline, weights=weights, until=self.choice(["first", "all"]))
            pipeline = replace(pipeline, by=self.choice([None, "input_ids"]))
        return replace(pipeline, packing=self.choice([None, None, "split", "fit", "length"]))
