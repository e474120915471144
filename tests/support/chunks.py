"""Datasets written by litdata and Mosaic themselves."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
from litdata.streaming.cache import Cache

STAND_INS = str(Path(__file__).parents[1] / "stand_ins")


def import_mosaic():
    """With the stand-in for torchvision, which no other library may see."""
    if "streaming" not in sys.modules:
        import transformers.models.auto.tokenization_auto  # noqa: F401

        sys.path.insert(0, STAND_INS)
        try:
            import streaming
        finally:
            sys.path.remove(STAND_INS)
            for name in [name for name in sys.modules if name.partition(".")[0] == "torchvision"]:
                del sys.modules[name]
    import streaming

    return streaming


def item(number):
    return {"id": number, "text": f"row {number}", "array": np.arange(number, number + 40), "blob": b"x%d" % number}


def write_litdata(folder, items, chunk_size=10, **options):
    folder.mkdir(parents=True, exist_ok=True)
    cache = Cache(str(folder), chunk_size=chunk_size, **options)
    for index, each in enumerate(map(item, range(items)) if isinstance(items, int) else items):
        cache[index] = each
    cache.done()
    cache.merge()
    return folder


def write_mds(folder, rows, first=0, **options):
    columns = {"id": "int", "text": "str", "array": "ndarray", "blob": "bytes"}
    with import_mosaic().MDSWriter(out=str(folder), columns=columns, size_limit=2048, **options) as writer:
        for number in range(first, first + rows):
            writer.write(item(number))
    return folder


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def cached_bytes(folder):
    sizes = []
    for parent, _, names in os.walk(folder):
        with suppress(FileNotFoundError):  # evicted meanwhile
            sizes += [os.path.getsize(f"{parent}/data")] if "data" in names else []
    return sum(sizes)
