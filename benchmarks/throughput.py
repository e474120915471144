"""Rows a second, against the peers."""

import time

import numpy as np

from benchmarks import contenders
from benchmarks.measuring import alone, cpu_seconds, measurements, ratio
from resumable.sources.huggingface import parquet as parquet_shards
from resumable.streams.profile import Profile
from resumable.streams.rows import checks
from resumable.streams.rows.checks import Check
from resumable.streams.rows.views import Rows

# A peer that needs longer is measured on part of its epoch, and is then not charged for filling its buffer.
LONGEST_SECONDS = 3

PARQUET = {
    "resumable": contenders.ours,
    "resumable in StatefulDataLoader": contenders.ours_in_plain_loader,
    "datasets": contenders.stock,
    "datasets, .batch(32)": contenders.stock_batched,
    "Grain": contenders.grain,
    "Zephon": contenders.zephon,
    "bare pyarrow": contenders.bare_pyarrow,
}


def rate(contender, files, workload, workers):
    """By CPU time in one process, and by the wall clock with workers. Building the source is not counted."""
    clock = time.perf_counter if workers else cpu_seconds
    batches, started = contender(files, workload, workers), clock()
    rows = next(batches)
    filled, deadline = clock(), time.perf_counter() + LONGEST_SECONDS
    for size in batches:
        rows += size
        if time.perf_counter() > deadline and not contender.__name__.startswith("ours") and workload != "tokenize":
            return rows / (clock() - filled)
    return rows / (clock() - started)


def race(files, rounds, workload, workers, entrants):
    rates = measurements(rounds, {name: (rate, each, files, workload, workers) for name, each in entrants.items()})
    print(f"{workload}, {f'{workers} workers, rows a second' if workers else 'one process, rows a CPU-second'}")
    for name, values in rates.items():
        print(f"  {name:<32}{np.median(values):>10,.0f}   ({values.min():,.0f} to {values.max():,.0f})")
    return rates


def parquet(files, rounds, chart=None):
    alone(files.write, "tokens", "text")
    results = {}
    for workload, factor, share in (("tokens", 2, 0.9), ("text", 1.5, 0.85)):
        rates = race(files, rounds, workload, 0, PARQUET)
        results[workload] = {name: np.median(values) for name, values in rates.items()}
        peer = max((name for name in rates if not name.startswith(("resumable", "bare"))), key=results[workload].get)
        ratio(f"against the fastest peer, {peer}", rates["resumable"], rates[peer], at_least=factor)
        ratio("against bare pyarrow", rates["resumable"], rates["bare pyarrow"], at_least=share)
    if chart:
        draw(results, chart)


def pipelines(files, rounds):
    alone(files.write, "tokens", "text", "short text", "tokenizer", "jpegs", "litdata", "litdata zstd", "mds")
    for workload in ("tokens", "text", "tokenize", "jpegs", "litdata", "litdata zstd", "mds"):
        peer = contenders.own_loader if workload.startswith(("litdata", "mds")) else contenders.stock
        peer = contenders.stock_batched if workload in ("tokens", "text") else peer
        for workers in (2,) if workload in ("tokens", "text") else (0, 2):
            rates = race(files, rounds, workload, workers, {"resumable": contenders.ours, "peer": peer})
            ratio("against its usual loader", rates["resumable"], rates["peer"], at_least=1)


def rate_without(files, workload, switches):
    for module, name, stand_in in switches:
        setattr(module, name, stand_in)
    return rate(contenders.ours, files, workload, 0)


def overheads(files, rounds):
    """Each against a build in which it does nothing."""
    alone(files.write, "tokens", "text")
    digests = [(parquet_shards, "table_digest", lambda *_: 1), (checks, "check_of", lambda *_: Check(1, 1))]
    switches = {"all": [], "self-check": digests, "origins": [(Rows, "batch_origins", lambda _: None)]}
    switches["profile"] = [(Profile, "of", lambda self, _: self), (Profile, "__exit__", lambda *_: None)]
    print("speed with a feature, against the speed without it")
    for workload in ("tokens", "text"):
        rates = measurements(
            3 * rounds, {name: (rate_without, files, workload, each) for name, each in switches.items()}
        )
        for name, least in (("self-check", 0.97), ("origins", 0.97), ("profile", 0.98)):
            ratio(f"{workload}, {name}", rates["all"], rates[name], at_least=least)


def draw(results, path):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(10, 3), sharey=True, layout="constrained")
    for panel, title, rates in zip(panels, ("512 tokens a row", "2 KB of text a row"), results.values(), strict=True):
        colours = ["#1f6feb" if name.startswith("resumable") else "#9aa4af" for name in rates]
        panel.bar_label(panel.barh(list(rates), list(rates.values()), color=colours), fmt="{:,.0f}", padding=3)
        panel.set(title=title, xlabel="rows a CPU-second", xticks=[], xlim=(0, 1.2 * max(rates.values())))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)
