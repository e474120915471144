"""WebDataset pipelines, with webdataset's own iteration as the oracle."""

import random
import tarfile
from itertools import islice

import numpy as np
import pytest
import webdataset as wds
from torch.utils.data import DataLoader

from resumable import ResumableDataLoader, ResumableDataset
from resumable.errors import DataChangedError, UnsupportedSourceError
from tests.support.data import flat, through_file
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = (150, 70, 1, 99)


def write_shards(folder, suffix="tar", first=0):
    numbers = iter(range(first, 10**6))
    urls = [str(folder / f"part-{shard}.{suffix}") for shard in range(len(SIZES))]
    for url, size in zip(urls, SIZES, strict=True):
        with wds.TarWriter(url) as writer:
            for number in islice(numbers, size):
                writer.write({"__key__": f"{number:05}", "cls": number, "png": np.full((4, 4, 3), number % 256, "u1")})
    return urls


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"))


def plain(urls, **options):
    return wds.WebDataset(urls, **{"shardshuffle": False, "nodesplitter": wds.split_by_node, **options})


def noisy(row):
    return row[0], random.random()


def labels(dataset):
    return dataset.decode().to_tuple("cls")


PIPELINES = {
    "decoded": lambda urls: plain(urls).decode("rgb8").map_dict(png=np.mean).to_tuple("cls", "png"),
    "shuffled": lambda urls: labels(plain(urls, shardshuffle=4).shuffle(40)).map(noisy),
    "shuffled late": lambda urls: labels(plain(urls)).select(lambda row: row[0] % 3).shuffle(40),
    "batched": lambda urls: labels(plain(urls).shuffle(9)).batched(7),
    "repeated": lambda urls: labels(plain(urls, shardshuffle=4, detshuffle=True)).repeat(2),
    "piped": lambda urls: labels(plain([f"pipe:cat {url}" for url in urls]).shuffle(9)),
    "selected files": lambda urls: labels(plain(urls, select_files=lambda name: name.endswith("0.cls"))),
    "DataPipeline": lambda urls: wds.DataPipeline(
        *(wds.SimpleShardList(urls), wds.detshuffle(4), wds.split_by_node, wds.split_by_worker),
        *(wds.tarfile_to_samples(), wds.shuffle(30), wds.decode(), wds.to_tuple("cls")),
    ),
    "resampled": lambda urls: labels(plain(urls, resampled=True).shuffle(20)).with_epoch(100),
    "with_epoch of batches": lambda urls: labels(plain(urls)).batched(4, partial=False).with_epoch(90),
}


def loader_of(name, urls, kind=ResumableDataLoader, **options):
    return kind(PIPELINES[name](urls), batch_size=None if "batche" in name else 8, **options)


def values(batches):
    return [[np.ravel(column).tolist() for column in batch] for batch in batches]


def ids(batches):
    return sorted(flat(batch[0] for batch in values(batches)))


def test_the_samples_are_webdatasets_own(urls):
    assert list(ResumableDataset(plain(urls))) == list(plain(urls))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_yields_its_own_rows_and_resumes(urls, name, workers):
    loader = loader_of(name, urls, num_workers=workers)
    whole, states = [], []
    for batch in loader:
        whole += values([batch])
        states.append(through_file(loader.state_dict()))
    context = "fork" if workers else None  # torch's loader cannot pickle the pipelines' lambdas
    stock = loader_of(name, urls, DataLoader, num_workers=workers, multiprocessing_context=context)
    if name in ("resampled", "with_epoch of batches"):
        assert len(ids(whole)) == len(ids(stock))
    else:
        assert ids(whole) == ids(stock)
    for step in (1, len(whole) // 2):
        again = loader_of(name, urls, num_workers=2 - workers)  # its default seed is another, too
        again.load_state_dict(states[step])
        assert values(again) == whole[step + 1 :]


@pytest.mark.parametrize("name", ["shuffled", "batched", "repeated"])
def test_a_pipeline_resumes_on_other_ranks(urls, name):
    def first_job(rank):
        loader = loader_of(name, urls, last_step="uneven")
        return values(islice(loader, 5)), loader.state_dict()

    def second_job(rank):
        loader = loader_of(name, urls, last_step="uneven")
        loader.load_state_dict(first[0][1])
        return values(loader)

    first = run_ranks(2, first_job)
    batches = flat(batches for batches, _ in first) + flat(run_ranks(3, second_job))
    assert ids(batches) == ids(loader_of(name, urls, DataLoader))


def test_a_resume_seeks_in_an_uncompressed_tar(urls, monkeypatch):
    loader = ResumableDataLoader(plain(urls[:1]), batch_size=10, collate_fn=list)
    assert len(list(islice(loader, 14))) == 14
    again = ResumableDataLoader(plain(urls[:1]), batch_size=10, collate_fn=list)
    again.load_state_dict(loader.state_dict())
    read = []
    original = tarfile.TarFile.next
    monkeypatch.setattr(tarfile.TarFile, "next", lambda archive: read.append(1) or original(archive))
    assert [row["__key__"] for row in next(iter(again))] == [f"{number:05}" for number in range(140, 150)]
    assert len(read) < 60


def test_compressed_shards_resume_and_rewritten_ones_are_refused(tmp_path):
    urls = write_shards(tmp_path, "tar.gz")
    loader = loader_of("decoded", urls)
    first = values(islice(loader, 10))
    state = loader.state_dict()
    again = loader_of("decoded", urls)
    again.load_state_dict(state)
    assert ids(first + values(again)) == list(range(sum(SIZES)))
    write_shards(tmp_path, "tar.gz", first=1000)
    again = loader_of("decoded", urls)
    again.load_state_dict(state)
    with pytest.raises(DataChangedError):
        next(iter(again))


def test_the_handler_skips_the_rest_of_a_truncated_tar(tmp_path):
    urls = write_shards(tmp_path)
    with open(urls[0], "r+b") as file:
        file.truncate(100_900)
    assert list(ResumableDataset(plain(urls, handler=wds.ignore_and_continue))) == list(
        plain(urls, handler=wds.ignore_and_continue)
    )
    with pytest.raises(tarfile.ReadError):
        list(ResumableDataset(plain(urls)))


def test_the_handler_of_a_stage_drops_its_row(urls):
    def pipeline():
        return labels(plain(urls)).map(lambda row: row[0] // (row[0] % 5), handler=wds.ignore_and_continue)

    assert list(ResumableDataset(pipeline())) == list(pipeline())


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda urls: plain(urls).slice(5), "islice"),
        (lambda urls: plain(urls).compose(labels), "labels"),
        (lambda urls: labels(plain(urls)).batched(2).shuffle(5), "shuffle after batched"),
        (lambda urls: plain(urls, handler=wds.warn_and_stop), "warn_and_stop"),
        (lambda urls: wds.WebLoader(plain(urls)), "WebLoader"),
        (lambda urls: wds.RandomMix([plain(urls)]), "RandomMix"),
    ],
)
def test_what_cannot_resume_is_refused_by_name(urls, make, named):
    with pytest.raises(UnsupportedSourceError, match=named):
        ResumableDataLoader(make(urls))
