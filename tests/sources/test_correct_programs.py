"""Programs whose rows differ in some field between jobs, ranks or reads. None may be refused."""

import datetime
import random
import time
import uuid
from functools import partial
from itertools import islice, product

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from resumable import from_shards
from tests.support.data import flat, loader_over, resumed
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")
SIZE = 80


def rarely_changed(job, rank, number):
    return number + 0.5 * (random.Random().random() < 0.02)


# The value of the field that differs, from the job's number, the rank and the row's number.
FIELDS = {
    "normalisation": lambda job, rank, number: [number / (1 + job), 1.5],
    "prompt": lambda job, rank, number: f"{['Translate', 'Say in French'][job]}: text {number}",
    "resolution": lambda job, rank, number: np.full((2 + job, 2 + job), number, np.float32),
    "scratch folder": lambda job, rank, number: f"/scratch/job{job}/node{rank}/{number}",
    "relative path": lambda job, rank, number: f"{['data', '../run/data'][job]}/{number}.jpg",
    "signed URL": lambda job, rank, number: f"https://host/{number}.jpg?ticket={job}{rank}",
    "host name": lambda job, rank, number: f"node-{job}-{rank}",
    "date": lambda job, rank, number: datetime.date(2027, 1, 1 + job),
    "UUID": lambda job, rank, number: str(uuid.uuid4()),
    "seeded by the rank": lambda job, rank, number: random.Random(1000 * rank + number).random(),
    "seeded by the clock": lambda job, rank, number: random.Random(time.time_ns()).randrange(1000),
    "drawn once": lambda job, rank, number: number * random.Random(f"{job} {rank}").random(),
    "rare augmentation": rarely_changed,
    "set of tags": lambda job, rank, number: random.Random(f"{job} {rank}").sample(["a", "b", f"c{number}"], 3),
    "last bit": lambda job, rank, number: float(np.nextafter(number / 7, [0, 99][(job + rank) % 2])),
    "nested": lambda job, rank, number: {"host": f"node{rank}", "loaded at": time.time()},
}


class Rows:
    def __init__(self, row):
        self.row = row

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.row(index)


def read(row, first, start):
    return map(row, range(first + start, first + SIZE // 4))


def generator(row, **shared):
    def generate(firsts, **_):
        for first in firsts:
            yield from read(row, first, 0)

    return datasets.IterableDataset.from_generator(generate, gen_kwargs={"firsts": FIRSTS, **shared})


FIRSTS = list(range(0, SIZE, SIZE // 4))
KINDS = {
    "class": Rows,
    "list": lambda row: list(map(row, range(SIZE))),
    "Dataset": lambda row: datasets.Dataset.from_list(list(map(row, range(SIZE)))),
    "generator": generator,
    "from_shards": lambda row: from_shards(FIRSTS, partial(read, row)),
}


def with_field(kind, field, job, rank, folder):
    return KINDS[kind](lambda number: {"extra": FIELDS[field](job, rank, number), "id": number})


def with_arguments(arguments, job, rank, folder):
    return generator(lambda number: {"id": number}, **arguments(job, rank))


def without_lists(job, rank, folder):
    def generate(scratch):
        yield from ({"id": number} for number in range(SIZE))

    return datasets.IterableDataset.from_generator(generate, gen_kwargs={"scratch": f"/scratch/{job}-{rank}"})


def image_folder(job, rank, folder):
    folder = folder / f"job{job}-{rank}"
    for number in range(SIZE) if not folder.exists() else ():
        (folder / f"class{number % 3}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), number).save(folder / f"class{number % 3}" / f"{number}.png")
    images = datasets.load_dataset("imagefolder", data_dir=str(folder), split="train")
    return images.with_transform(lambda batch: {"id": [image.getpixel((0, 0)) for image in batch["image"]]})


def tuples(job, rank, folder):
    return Rows(lambda number: (torch.full((3,), number / (1 + job)), number))


PROGRAMS = {f"{kind}, {field}": partial(with_field, kind, field) for kind, field in product(KINDS, FIELDS)} | {
    "a scratch folder in gen_kwargs": partial(with_arguments, lambda job, rank: {"cache": f"/tmp/{job}{rank}"}),
    "a token in gen_kwargs": partial(with_arguments, lambda job, rank: {"token": f"secret{job}"}),
    "the rank in gen_kwargs": partial(with_arguments, lambda job, rank: {"seed": rank}),
    "gen_kwargs without lists": without_lists,
    "imagefolder": image_folder,
    "tuples": tuples,
    "shards of a table": lambda *place: with_field("Dataset", "prompt", *place).to_iterable_dataset(4),
}


def ids_in(rows):
    return [row["id"] if isinstance(row, dict) else row[1] for row in rows]


def fresh_and_resumed(program, rank, folder, **options):
    def make(job):
        source = PROGRAMS[program](job, rank, folder)
        return loader_over(source, 4, {"shuffle_buffer": 10}, collate_fn=ids_in, **options)

    batches = iter(loader := make(0))
    before = list(islice(batches, 3))
    state = loader.state_dict()
    rest = list(batches)
    assert list(resumed(make(1), state)) == rest, program
    return flat(before + rest)


@pytest.mark.parametrize("program", PROGRAMS)
def test_on_one_process(program, tmp_path):
    assert sorted(fresh_and_resumed(program, 0, tmp_path)) == list(range(SIZE))


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("program", PROGRAMS)
def test_with_workers(program, tmp_path):
    assert sorted(fresh_and_resumed(program, 0, tmp_path, num_workers=2)) == list(range(SIZE))


def test_on_two_ranks(tmp_path):
    assert len(PROGRAMS) >= 80
    by_rank = run_ranks(2, lambda rank: {program: fresh_and_resumed(program, rank, tmp_path) for program in PROGRAMS})
    for program in PROGRAMS:
        assert sorted(by_rank[0][program] + by_rank[1][program]) == list(range(SIZE)), program


@pytest.mark.parametrize("kind", KINDS)
def test_one_line_names_the_field_that_differs(kind, tmp_path, caplog):
    fresh_and_resumed(f"{kind}, prompt", 0, tmp_path)
    assert caplog.text.count("other values in the field(s) 'extra'.") == 1
