"""The files that every contender reads, written once into a scratch folder."""

import io
import sysconfig
import tempfile
from itertools import cycle, islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from tokenizers import ByteLevelBPETokenizer

FILES, ROWS_A_FILE, ROW_GROUP = 20, 4000, 1000
TOKENS, TEXT_BYTES = 512, 2000


def texts(count):
    """Pieces of the Python standard library's source."""
    whole = "".join(path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    return list(islice(cycle(whole[at : at + TEXT_BYTES] for at in range(0, len(whole), TEXT_BYTES)), count))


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
    rows = zip(texts(60_000), tokens(60_000, 0), strict=True)
    return ({"id": number, "text": text[:200], "tokens": array} for number, (text, array) in enumerate(rows))


def _litdata(folder, **options):
    from tests.support.chunks import write_litdata

    write_litdata(folder, _samples(), chunk_size=4000, **options)


def _mds(folder):
    from tests.support.chunks import import_mosaic

    columns = {"id": "int", "text": "str", "tokens": "ndarray:int32"}
    with import_mosaic().MDSWriter(out=str(folder), columns=columns, size_limit="8mb") as writer:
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
    "short text": lambda folder: _parquet(folder, [pa.table({"text": [t[:100] for t in texts(1000)]})] * FILES),
    "jpegs": lambda folder: _parquet(folder, map(_jpegs, range(FILES))),
    "litdata": _litdata,
    "litdata zstd": lambda folder: _litdata(folder, compression="zstd"),
    "mds": _mds,
    "tokenizer": _tokenizer,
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
