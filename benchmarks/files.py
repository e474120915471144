"""The files that every contender reads, written once into a scratch folder."""

import gzip
import io
import json
import re
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from tokenizers import ByteLevelBPETokenizer

FILES, ROWS_A_FILE, ROW_GROUP = 20, 4000, 1000
TOKENS, TEXT_BYTES = 512, 2000


def texts(count, size=TEXT_BYTES, seed=0):
    """Words of Python's standard library, drawn as often as it uses them. They compress about as prose does."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = np.array(re.findall(r"[A-Za-z]+", "".join(path.read_text("utf-8") for path in paths)), object)
    chance = np.random.default_rng(seed)
    return [" ".join(chance.choice(words, size // 4))[:size] for _ in range(count)]


def tokens(count, seed):
    return np.random.default_rng(seed).integers(0, 50_000, (count, TOKENS), np.int32)


def _parquet(folder, tables):
    for number, table in enumerate(tables):
        pq.write_table(table, folder / f"{number:04}.parquet", row_group_size=ROW_GROUP)


def _token_table(seed):
    offsets = np.arange(ROWS_A_FILE + 1, dtype=np.int32) * TOKENS
    return pa.table({"tokens": pa.ListArray.from_arrays(offsets, tokens(ROWS_A_FILE, seed).reshape(-1))})


def _jpegs(seed):
    images = []
    for small in np.random.default_rng(seed).integers(0, 255, (200, 16, 16, 3), np.uint8):
        file = io.BytesIO()
        Image.fromarray(small).resize((160, 160)).save(file, "JPEG")
        images.append({"bytes": file.getvalue(), "path": None})
    return pa.table({"image": images, "label": range(200)})


def _samples():
    rows = zip(texts(60_000, 200), tokens(60_000, 0), strict=True)
    return ({"id": number, "text": text, "tokens": array} for number, (text, array) in enumerate(rows))


def _litdata(folder, **options):
    from litdata.streaming.cache import Cache

    cache = Cache(str(folder), chunk_size=4000, **options)
    for index, sample in enumerate(_samples()):
        cache[index] = sample
    cache.done()
    cache.merge()


def import_mosaic():
    """It imports torchvision, which would bring a CUDA build of torch, for two names that we never call."""
    import transformers.models.auto.tokenization_auto  # noqa: F401

    names = ("torchvision", "torchvision.datasets", "torchvision.transforms", "torchvision.transforms.functional")
    sys.modules.update(dict.fromkeys(names, SimpleNamespace(VisionDataset=object, to_tensor=None)))
    try:
        import streaming
    finally:
        for name in names:
            del sys.modules[name]
    return streaming


def _documents(folder):
    """Of lognormal length: a median of 400 tokens, and at most 2,048."""
    for number in range(FILES):
        chance = np.random.default_rng(number)
        offsets = np.append(0, np.clip(chance.lognormal(np.log(400), 1, ROWS_A_FILE), 1, 2048).astype(int).cumsum())
        column = pa.ListArray.from_arrays(offsets.astype(np.int32), chance.integers(1, 50_000, offsets[-1], np.int32))
        pq.write_table(pa.table({"input_ids": column}), folder / f"{number:04}.parquet", row_group_size=ROW_GROUP)


def _token_files(folder):
    for number in range(8):
        tokens(25_000, number).astype(np.uint16).tofile(folder / f"{number}.bin")


def _remote(folder):
    """The same 60,000 rows of about 4 KB in each format, and once more as one file."""
    for number in range(10):
        rows = [{"id": 6000 * number + row, "text": text} for row, text in enumerate(texts(6000, 4000, number))]
        lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{number}.parquet", row_group_size=ROW_GROUP)
        (folder / f"{number}.jsonl").write_bytes(lines)
        (folder / f"{number}.jsonl.gz").write_bytes(gzip.compress(lines, 6))
        with (folder / "large.json").open("ab") as large:
            large.write(lines)
        with tarfile.open(folder / f"{number}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for row in rows:
                member = tarfile.TarInfo(f"{row['id']}.txt")
                member.size = len(row["text"])
                tar.addfile(member, io.BytesIO(row["text"].encode()))


def _mds(folder, hashes=None):
    columns = {"id": "int", "text": "str", "tokens": "ndarray:int32"}
    with import_mosaic().MDSWriter(out=str(folder), columns=columns, size_limit="8mb", hashes=hashes) as writer:
        for sample in _samples():
            writer.write(sample)


def _tokenizer(folder):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts(1000), vocab_size=4000, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))


WRITERS = {
    "tokens": lambda folder: _parquet(folder, map(_token_table, range(FILES))),
    "tokens x10": lambda folder: _parquet(folder, map(_token_table, range(10 * FILES))),
    "text": lambda folder: _parquet(folder, [pa.table({"text": texts(ROWS_A_FILE)})] * FILES),
    "short text": lambda folder: _parquet(folder, [pa.table({"text": texts(1000, 100)})] * FILES),
    "jpegs": lambda folder: _parquet(folder, map(_jpegs, range(FILES))),
    "litdata": _litdata,
    "litdata zstd": lambda folder: _litdata(folder, compression="zstd"),
    "mds": _mds,
    "hashed mds": lambda folder: _mds(folder, ["sha1", "xxh64"]),
    "tokenizer": _tokenizer,
    "documents": _documents,
    "token files": _token_files,
    "remote": _remote,
}


class Files:
    def __init__(self, root, scratch):
        self.root, self._scratch = Path(root), scratch

    def scratch(self):
        """An empty folder for a contender's cache."""
        return tempfile.mkdtemp(dir=self._scratch)

    def write(self, *names):
        for name in names:
            if not self.folder(name).exists():
                partial = self.root / f"{name}.partial"
                partial.mkdir(parents=True)
                WRITERS[name](partial)
                partial.rename(self.folder(name))

    def folder(self, name):
        return self.root / name.replace(" ", "-")

    def parquet(self, name):
        return sorted(map(str, self.folder(name).glob("*.parquet")))

    def stream(self, name, copies=1):
        source = datasets.load_dataset("parquet", data_files=self.parquet(name) * copies, split="train", streaming=True)
        return source.with_format("torch") if name.startswith("tokens") else source
