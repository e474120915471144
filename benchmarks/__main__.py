import argparse
import logging
import tempfile
import warnings
from functools import partial

from benchmarks import (
    checks,
    defaults,
    large_jobs,
    latency,
    many_lanes,
    mixing,
    packing,
    recipes,
    remote,
    scale,
    stalls,
    throughput,
    torch_loaders,
    traffic,
    untuned,
)
from benchmarks.files import Files

PARTS = {
    "samplers": torch_loaders.samplers,
    "classes": torch_loaders.classes,
    "webdataset": torch_loaders.webdatasets,
    "untuned": untuned.gaps,
    "traffic": traffic.traffic,
    "many-lanes": many_lanes.costs,
    "parquet": throughput.parquet,
    "pipelines": throughput.pipelines,
    "http": partial(remote.formats, protocol="http"),
    "s3": partial(remote.formats, protocol="s3"),
    "chunks": remote.chunks,
    "seek": remote.seek,
    "packing": packing.packers,
    "own-data": packing.own_data,
    "overheads": throughput.overheads,
    "checks": checks.costs,
    "recipes": recipes.recipes,
    "resume": latency.resume,
    "stalls": stalls.stalls,
    "exchange": latency.exchange,
    "memory": scale.memory,
    "large-jobs": large_jobs.starts,
    "against-0.2": large_jobs.against_release,
    "planning": scale.planning,
    "shuffle": mixing.shuffle,
    "defaults": defaults.defaults,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; the default is all")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--files", help="keep the generated files (5 GB) in this folder for the next run")
parser.add_argument("--chart", help="draw the Parquet results into this image")
options = parser.parse_args()
if unknown := set(options.parts) - set(PARTS):
    parser.error(f"no such part: {', '.join(unknown)}")

warnings.simplefilter("ignore")
logging.getLogger("resumable").setLevel(logging.WARNING)
PARTS["parquet"] = partial(throughput.parquet, chart=options.chart)
with tempfile.TemporaryDirectory() as scratch:
    for part in options.parts or PARTS:
        PARTS[part](Files(options.files or scratch, scratch), options.rounds)
