import gzip
import io
import json
import shutil
import tarfile

import datasets
import fsspec
import pytest
from PIL import Image

from resumable import ResumableDataset, StateMismatchError
from resumable.testing import assert_resumes_exactly
from tests.support import data
from tests.support.data import advanced, bag, flat, ids, loader_over, resumed

SIZES = [30, 1, 47, 12]
pytestmark = pytest.mark.filterwarnings("ignore::resumable.ResumableWarning")


def written(folder, suffix, encode):
    files = [folder / f"{number}.{suffix}" for number in range(len(SIZES))]
    for file, rows in zip(files, data.shard_rows(SIZES), strict=True):
        file.write_bytes(encode(rows))
    return files


def csv_files(folder):
    def encode(rows):
        lines = [f'{row["id"]},"café, {row["id"]}",{"" if row["id"] % 3 == 1 else 0.5}' for row in rows]
        return "\r\n".join(["id,text,score", *lines, ""]).encode("utf-8-sig")

    return data.stream("csv", written(folder, "csv", encode))


def text_files(folder):
    return data.stream("text", written(folder, "txt", lambda rows: "\r\n".join(f"é{r['id']}" for r in rows).encode()))


def gzipped(folder):
    return data.stream(
        "json", written(folder, "jsonl.gz", lambda rows: gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    )


def on_disk(folder):
    data.table(90).save_to_disk(folder / "saved", num_shards=4)
    return datasets.load_from_disk(folder / "saved")


def arrow_files(folder):
    on_disk(folder)
    return data.stream("arrow", sorted((folder / "saved").glob("*.arrow")))


def tars(folder):
    def encode(rows):
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for row in rows:
                image = io.BytesIO()
                Image.new("RGB", (4, 4), (row["id"], 0, 0)).save(image, "PNG")
                for suffix, content in (("png", image.getvalue()), ("txt", row["text"].encode())):
                    member = tarfile.TarInfo(f"{row['id']}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
        return archive.getvalue()

    return data.stream("webdataset", written(folder, "tar", encode))


def zipped_parquet(folder):
    pytest.importorskip("datasets", "4", reason="older versions find no file inside a local zip")
    files = data.write_parquet(folder / "plain", SIZES)
    archive = shutil.make_archive(str(folder / "all"), "zip", folder / "plain")
    return data.stream("parquet", [f"zip://{file.name}::{archive}" for file in files])


def resharded(folder):
    source = data.parquet(folder, SIZES)
    return source.reshard() if hasattr(source, "reshard") else source


SOURCES = {
    "parquet": lambda folder: data.parquet(folder, SIZES),
    "one parquet file": lambda folder: data.parquet(folder, [90]),
    "parquet columns": lambda folder: data.stream("parquet", data.write_parquet(folder, SIZES), columns=["id"]),
    "parquet filters": lambda folder: data.stream(
        "parquet", data.write_parquet(folder, SIZES), filters=[("id", ">", 9)]
    ),
    "parquet in a zip": zipped_parquet,
    "resharded": resharded,
    "json lines": lambda folder: data.jsonl(folder, SIZES),
    "one json file": lambda folder: data.jsonl(folder, [90]),
    "gzip": gzipped,
    "csv": csv_files,
    "text": text_files,
    "arrow": arrow_files,
    "load_from_disk": lambda folder: on_disk(folder).to_iterable_dataset(num_shards=4),
    "selected rows": lambda folder: on_disk(folder).select(range(89, 0, -2)).to_iterable_dataset(num_shards=3),
    "webdataset": tars,
    "generator": lambda folder: data.generated([30, 0, 47, 12]),
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", SOURCES)
def test_every_row_comes_once_and_resumes(name, tmp_path):
    source = SOURCES[name](tmp_path)
    expected = list(source)
    assert list(map(data.exactly, ResumableDataset(source))) == list(map(data.exactly, expected))
    shuffled = source.shuffle(seed=3, buffer_size=16)
    for lanes, workers in ((1, 0), (3, 2), (7, 0)):
        assert bag(flat(loader_over(shuffled, lanes=lanes, num_workers=workers, collate_fn=list))) == bag(expected)
    assert_resumes_exactly(lambda: loader_over(shuffled, lanes=3, collate_fn=list), cuts=2)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "prepare",
    [
        lambda table: table,
        lambda table: table.shuffle(seed=1).with_format("torch"),
        lambda table: table.with_format("numpy", columns=["id"], output_all_columns=True),
        lambda table: table.with_transform(lambda batch: {"twice": [2 * each for each in batch["id"]]}),
    ],
)
def test_map_style_dataset(prepare):
    source = prepare(data.table(70))
    assert list(map(data.exactly, ResumableDataset(source))) == list(map(data.exactly, source))
    make = lambda: loader_over(source, dataset={"shuffle_buffer": 16}, lanes=3, collate_fn=list)  # noqa: E731
    assert bag(flat(make())) == bag(source)
    assert len(make()) == len(list(make()))
    assert_resumes_exactly(make)


@pytest.mark.parametrize("lanes", [1, 2, 5])
@pytest.mark.parametrize("write", [data.parquet, data.jsonl])
def test_empty_shards_and_a_buffer_larger_than_the_data(write, lanes, tmp_path):
    source = write(tmp_path, [5, 0, 9, 0]).shuffle(seed=0, buffer_size=1000)
    assert sorted(flat(ids(loader_over(source, lanes=lanes)))) == list(range(14))
    data.assert_resumes_at_every_step(lambda: loader_over(source, 2, lanes=lanes))


def test_no_rows_at_all():
    assert list(loader_over(data.table(3).select([]), lanes=2)) == []
    assert list(loader_over(data.generated([0]).repeat(None), lanes=2)) == []


def test_a_generators_arguments_are_kept_and_may_change_if_the_rows_stay():
    def rows(first, count, extra):
        yield from map(data.row, [*range(first, count), *extra])

    def make(first, count):
        arguments = {"first": first, "count": count, "extra": []}
        return loader_over(datasets.IterableDataset.from_generator(rows, gen_kwargs=arguments))

    assert flat(ids(make(0, 6))) == list(range(6))
    state = data.advanced(make(0, 6), 1).state_dict()
    assert ids(data.resumed(make(0, 7), state)) == [[4, 5, 6]]
    with pytest.raises(StateMismatchError, match="id=3 in the state and id=4 here"):
        next(iter(data.resumed(make(1, 7), state)))


def test_fsspec_urls(tmp_path):
    files = data.write_parquet(tmp_path, SIZES)
    for file in files:
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{file.name}", file.read_bytes())
    remote = data.stream("parquet", [f"memory://{tmp_path.name}/{file.name}" for file in files])
    assert ids(loader_over(remote, lanes=3)) == ids(loader_over(data.stream("parquet", files), lanes=3))


@pytest.mark.parametrize("write", [data.write_parquet, data.write_jsonl])
def test_a_state_survives_a_moved_folder(write, tmp_path):
    def make(files):
        return loader_over(data.stream(files[0].suffix[1:].rstrip("l"), files).shuffle(seed=1, buffer_size=8), lanes=2)

    files = write(tmp_path / "here", SIZES)
    expected, state = ids(make(files)), advanced(make(files), 5).state_dict()
    (tmp_path / "here").rename(tmp_path / "there")
    assert ids(resumed(make([tmp_path / "there" / file.name for file in files]), state)) == expected[5:]


def test_a_rewritten_shard_is_refused(tmp_path):
    state = advanced(loader_over(data.parquet(tmp_path, [40, 40])), 3).state_dict()
    with pytest.raises(StateMismatchError, match=r"part-000\.parquet"):
        list(resumed(loader_over(data.parquet(tmp_path, [60, 40])), state))


def test_a_shuffle_without_a_seed_is_the_same_in_every_process(tmp_path):
    both = datasets.concatenate_datasets([data.parquet(tmp_path, SIZES), data.numbers(40, first=90)])
    for source in (data.parquet(tmp_path, SIZES), both):
        orders = [ids(loader_over(source.shuffle(buffer_size=8))) for _ in range(3)]
        assert orders == [ids(loader_over(source.shuffle(seed=0, buffer_size=8)))] * 3


def test_only_the_shards_that_are_read_are_opened(tmp_path):
    files = data.write_parquet(tmp_path, [10] * 40)
    source = data.stream("parquet", files)
    state = advanced(loader_over(source, 5), 41).state_dict()
    for file in files[:20] + files[22:]:
        file.write_bytes(b"not Parquet")
    assert next(iter(resumed(loader_over(source, 5), state)))["id"].tolist() == list(range(205, 210))
