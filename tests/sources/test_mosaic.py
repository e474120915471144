import gc
import random
import shutil
from collections import Counter

import pytest

from resumable import ResumableDataset, ResumableError, open_mds
from resumable.testing import assert_resumes_exactly
from tests.support.chunks import cached_bytes, contents, import_mosaic, write_mds
from tests.support.data import bag, exactly, flat, ids, loader_over

streaming = import_mosaic()

# Mosaic numbers its shared memory across the whole machine, so these tests must not run side by side.
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("mosaic")]


@pytest.fixture(autouse=True)
def release_shared_memory():
    yield
    gc.collect()


class Noisy(streaming.StreamingDataset):
    def __getitem__(self, index):
        return {"id": super().__getitem__(index)["id"], "index": int(index), "draw": random.random()}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("compression", [None, "zstd:3", "gz"])
@pytest.mark.parametrize("way", ["local", "remote", "path"])
def test_items_equal_mosaics_own(way, compression, tmp_path):
    folder = write_mds(tmp_path / "source", 50, compression=compression, hashes=["sha1"])
    oracle = streaming.StreamingDataset(local=str(shutil.copytree(folder, tmp_path / "copy")), batch_size=1)
    expected = [oracle[index] for index in range(50)]
    if way == "path":
        source = open_mds(folder, validate_hash="sha1")
    else:
        places = {"local": str(folder)} if way == "local" else {"remote": str(folder), "local": str(tmp_path / "own")}
        source = streaming.StreamingDataset(**places, validate_hash="sha1", batch_size=1)
    before = contents(folder)
    assert list(map(exactly, ResumableDataset(source))) == list(map(exactly, expected))

    def make(**options):
        return loader_over(source, 4, {"shuffle_buffer": 12}, lanes=3, collate_fn=list, **options)

    assert bag(flat(make(num_workers=2))) == bag(expected)
    assert len(make()) == len(list(make()))
    assert_resumes_exactly(make, cuts=2)
    assert contents(folder) == before


def test_a_subclass_and_its_shuffle(tmp_path):
    source = Noisy(local=str(write_mds(tmp_path / "data", 40)), shuffle=True, batch_size=1)
    rows = flat(loader_over(source, lanes=2, num_workers=2, collate_fn=list))
    assert [row["id"] for row in rows] == [row["index"] for row in rows] != list(range(40))
    assert len({row["draw"] for row in rows}) == 40
    assert_resumes_exactly(lambda: loader_over(source, lanes=2))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("weights", [({"proportion": 0.5}, {"proportion": 0.5}), ({"choose": 50}, {"repeat": 2.5})])
def test_weighted_streams(weights, tmp_path):
    folders = write_mds(tmp_path / "a", 80), write_mds(tmp_path / "b", 20, first=1000)
    streams = [streaming.Stream(local=str(folder), **weight) for folder, weight in zip(folders, weights, strict=True)]
    source = streaming.StreamingDataset(streams=streams, shuffle=True, batch_size=1)
    batches = ids(loader_over(source, lanes=3))
    counts = Counter(flat(batches))
    assert Counter((row >= 1000, count) for row, count in counts.items()) == {
        (False, 1): 50,
        (True, 2): 10,
        (True, 3): 10,
    }
    assert len(loader_over(source, lanes=3)) == len(batches)
    assert_resumes_exactly(lambda: loader_over(source, lanes=3))


def test_s3(tmp_path, s3):
    folder = write_mds(tmp_path / "data", 40, compression="zstd")
    workers = {"num_workers": 2, "multiprocessing_context": "fork"}  # a fork server would not know this test's endpoint
    loader = loader_over(open_mds(s3.upload(folder, tmp_path.name), shuffle=True), **workers)
    assert sorted(flat(ids(loader) + ids(loader))) == sorted([*range(40)] * 2)
    assert s3.downloads() == Counter(path.name for path in folder.glob("shard*"))


@pytest.mark.parametrize("compression", [None, "gz"])
def test_a_wrong_hash_is_an_error(compression, tmp_path, quick_retries):
    folder = write_mds(tmp_path / "data", 20, compression=compression, hashes=["xxh64"])
    shard = sorted(folder.glob("shard*"))[1]
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    with pytest.raises(ResumableError, match=r"shard\.00001\.mds.*xxh64 hash differs"):
        list(loader_over(open_mds(folder, validate_hash="xxh64")))


def test_what_we_cannot_honour_is_refused(tmp_path):
    class OwnOrder(streaming.StreamingDataset):
        def __iter__(self):
            yield 1

    with pytest.raises(ResumableError, match="no readable MDS index"):
        open_mds(tmp_path)
    folder = write_mds(tmp_path / "data", 10)
    with pytest.raises(ResumableError, match="overrides __iter__"):
        ResumableDataset(OwnOrder(local=str(folder), batch_size=1))
    with pytest.raises(ResumableError, match="no md5 hash"):
        ResumableDataset(open_mds(folder, validate_hash="md5"))
    with streaming.MDSWriter(out=str(tmp_path / "pickles"), columns={"x": "pkl"}) as writer:
        writer.write({"x": 1})
    with pytest.raises(ValueError, match="allow_unsafe_types"):
        open_mds(tmp_path / "pickles")


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("method", ["balanced", "fixed"])
def test_a_smaller_epoch_is_sampled_across_shards(method, shuffle, tmp_path):
    folder = str(write_mds(tmp_path / "data", 100))
    options = {"sampling_method": method, "shuffle": shuffle, "batch_size": 1}
    source = streaming.StreamingDataset(local=folder, epoch_size=10, **options)
    loader = loader_over(source, lanes=2)
    epochs = [tuple(sorted(flat(ids(loader)))) for _ in range(30)]
    assert {tuple(row // 10 for row in rows) for rows in epochs} == {tuple(range(10))}
    assert len(set(epochs)) == (30 if method == "balanced" else 1)
    assert_resumes_exactly(lambda: loader_over(source, 2, lanes=2))


def test_a_loaded_position_is_refused(tmp_path):
    source = streaming.StreamingDataset(local=str(write_mds(tmp_path / "data", 10)), batch_size=1)
    source.load_state_dict(source.state_dict(3, True))
    with pytest.raises(ResumableError, match="position was loaded"):
        ResumableDataset(source)


def test_dbfs_is_remote_and_retries_follow_the_stream(tmp_path, monkeypatch, quick_retries):
    folder, asked = write_mds(tmp_path / "data", 4), []

    class Downloader:
        def download(self, remote, local, timeout):
            asked.append((remote, timeout))
            if remote.endswith(".mds") and timeout == 9:
                raise ValueError("damaged")
            shutil.copy(folder / remote.rpartition("/")[2], local)

    source = streaming.StreamingDataset(
        remote=str(folder), local=str(tmp_path / "own"), download_retry=4, download_timeout=9, batch_size=1
    )
    monkeypatch.setattr(streaming.base.storage.download.CloudDownloader, "get", lambda _: Downloader())
    assert flat(ids(loader_over(open_mds("dbfs:/data")))) == [0, 1, 2, 3]
    assert [remote for remote, _ in asked] == ["dbfs:/data/index.json", "dbfs:/data/shard.00000.mds"]
    with pytest.raises(ResumableError, match="damaged"):
        list(loader_over(source))
    assert len(asked) - 2 in (5, 6)  # and perhaps once ahead


def test_a_rewritten_object_is_fetched_again_into_a_bounded_cache(tmp_path, s3, monkeypatch):
    for first in (100, 200):
        url = s3.upload(write_mds(tmp_path / str(first), 20, first), tmp_path.name)
        assert flat(ids(loader_over(open_mds(url)))) == list(range(first, first + 20))
    monkeypatch.setattr("resumable.storage.cache.LARGEST_DEFAULT_SIZE", 5000)
    assert len(flat(ids(loader_over(open_mds(url), dataset={"cache_dir": tmp_path / "cache"})))) == 20
    assert 0 < cached_bytes(tmp_path / "cache") <= 5000


@pytest.mark.parametrize("hashes", [["sha1"], ["md5", "xxh64"]])
def test_a_changed_byte_is_found_by_default_with_the_fastest_hash(hashes, tmp_path):
    folder = write_mds(tmp_path / "data", 20, hashes=hashes)
    assert len(list(ResumableDataset(open_mds(folder)))) == 20
    shard = folder / "shard.00001.mds"
    shard.write_bytes(shard.read_bytes().replace(b"row ", b"ROW ", 1))
    with pytest.raises(ResumableError, match=f"its {hashes[-1]} hash differs"):
        list(ResumableDataset(open_mds(folder)))


def test_unhashed_shards_of_a_store_without_versions_are_not_taken_from_another_run(tmp_path, monkeypatch):
    from streaming.base.storage import download

    class Bucket(download.LocalDownloader):
        def download(self, remote, local, timeout):
            shutil.copy(remote.removeprefix("gs:/"), local)

    monkeypatch.setitem(download.DOWNLOADER_MAPPINGS, "gs", Bucket)
    for first in (100, 200):
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        source = open_mds(f"gs:/{write_mds(tmp_path / 'data', 20, first)}")
        assert [row["id"] for row in ResumableDataset(source)] == list(range(first, first + 20))
