"""What the machine can do with a remote file: a thread for each, and rows with no shuffle or state."""

import gzip
import queue
import threading
from urllib.request import urlopen

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

AT_ONCE = 1 << 20


def _tables(url):
    with urlopen(url) as file:
        if url.endswith(".parquet"):
            yield from pq.ParquetFile(pa.BufferReader(file.read())).iter_batches(256, use_threads=False)
            return
        lines, options = (
            gzip.GzipFile(fileobj=file) if url.endswith(".gz") else file,
            pyarrow.json.ReadOptions(False, 2 * AT_ONCE),
        )
        while data := lines.read(AT_ONCE) + lines.readline():
            yield pyarrow.json.read_json(pa.BufferReader(data), options)


def bare_rows(urls):
    ready = queue.Queue(4 * len(urls))

    def fetch(url):
        for table in _tables(url):
            ready.put(table)
        ready.put(None)

    for url in urls:
        threading.Thread(target=fetch, args=(url,), daemon=True).start()
    for _ in urls:
        while (table := ready.get()) is not None:
            yield from table.to_pylist()
