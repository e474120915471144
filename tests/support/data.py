"""Small sources written by the real libraries, and ways to compare what comes out."""

import io
import json
from collections import Counter
from itertools import accumulate, pairwise, zip_longest

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from resumable import ResumableDataLoader, ResumableDataset


def row(number):
    return {"id": number, "text": f"row {number}", "tokens": [number, number + 1, number + 2]}


def shard_rows(sizes, first=0):
    return [[row(number) for number in range(*bounds)] for bounds in pairwise(accumulate(sizes, initial=first))]


def stream(kind, files, **options):
    return datasets.load_dataset(
        kind, data_files=[str(file) for file in files], split="train", streaming=True, **options
    )


def write_parquet(folder, sizes, first=0, row_group_size=16):
    folder.mkdir(parents=True, exist_ok=True)
    schema = pa.Table.from_pylist([row(0)]).schema
    files = [folder / f"part-{number:03}.parquet" for number in range(len(sizes))]
    for file, rows in zip(files, shard_rows(sizes, first), strict=True):
        pq.write_table(pa.Table.from_pylist(rows, schema), file, row_group_size=row_group_size)
    return files


def write_jsonl(folder, sizes, first=0):
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / f"part-{number:03}.jsonl" for number in range(len(sizes))]
    for file, rows in zip(files, shard_rows(sizes, first), strict=True):
        file.write_text("".join(json.dumps(each) + "\n" for each in rows))
    return files


def parquet(folder, sizes, first=0):
    return stream("parquet", write_parquet(folder, sizes, first))


def jsonl(folder, sizes, first=0):
    return stream("json", write_jsonl(folder, sizes, first))


def table(size, first=0):
    return datasets.Dataset.from_list(shard_rows([size], first)[0])


def numbers(size, shards=4, first=0):
    return table(size, first).to_iterable_dataset(num_shards=shards)


def _generate(ranges):
    for each in ranges:
        yield from map(row, each)


def generated(sizes):
    ranges = [range(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]
    return datasets.IterableDataset.from_generator(_generate, gen_kwargs={"ranges": ranges})


def loader_over(source, batch_size=4, dataset=None, **options):
    return ResumableDataLoader(ResumableDataset(source, **dataset or {}), batch_size, **options)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(lists):
    return [each for inner in lists for each in inner]


def steps(by_rank):
    """Each step's batches, whichever rank got which."""
    return [sorted(batch for batch in step if batch is not None) for step in zip_longest(*by_rank)]


def exactly(value):
    """Equal only for the same values, types, dtypes and containers."""
    kind = type(value).__name__
    if isinstance(value, dict):
        return kind, *((name, exactly(each)) for name, each in value.items())
    if isinstance(value, list | tuple):
        return kind, *map(exactly, value)
    if isinstance(value, torch.Tensor | np.ndarray):
        contents = exactly(value.tolist()) if value.dtype == object else repr(value.tolist())
        return kind, str(value.dtype), tuple(value.shape), contents
    if isinstance(value, Image.Image):
        return kind, value.mode, value.size, value.tobytes()
    if hasattr(value, "to_pydict"):
        return kind, str(value.schema.types), repr(value.to_pydict())
    if hasattr(value, "to_dict"):
        return kind, str(list(value.dtypes)), exactly(value.to_dict("list"))
    return kind, repr(value)


def bag(rows):
    return Counter(map(exactly, rows))


def through_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def advanced(loader, count):
    batches = iter(loader)
    for _ in range(count):
        next(batches)
    return loader


def resumed(loader, state):
    loader.load_state_dict(through_file(state))
    return loader


def assert_resumes_at_every_step(make_loader):
    loader = make_loader()
    states, batches = [loader.state_dict()], []
    for batch in loader:
        batches.append(exactly(batch))
        states.append(loader.state_dict())
    assert batches
    for cut, state in enumerate(states):
        again = resumed(make_loader(), state)
        assert [exactly(batch) for batch in again] == batches[cut:], f"cut at {cut}"
