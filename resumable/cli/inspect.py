"""`resumable inspect`: prints the data position of a checkpoint, without running any of the user's code."""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path

from resumable.cli.checkpoints import find_states
from resumable.state.progress import Progress, progress_of
from resumable.support.text import printable

MOST_BARS = 16
BAR_WIDTH = 30


def inspect(checkpoint: Path, as_json: bool) -> int:
    found = [(key, progress_of(state)) for key, state in find_states(checkpoint)]
    reports = [{"key": key, **progress} for key, progress in found]
    texts = ("\n".join(map(printable, _lines(*entry))) for entry in found)
    print(json.dumps(reports, indent=2) if as_json else "\n\n".join(texts))
    return 0


def _lines(key: str, report: Progress) -> Iterator[str]:
    yield f"state at {key or 'the top level'}"
    consumed = f"{report['rows']:,} rows consumed ({report['fraction']:.0%})"
    yield f"  epoch {report['epoch']}, step {report['step']}, {consumed}"
    yield "  shards: " + ", ".join(f"{count:,} {name}" for name, count in report["shards"].items())
    for name, source in report["sources"].items():
        tokens = f", {source['tokens']:,} tokens" if "tokens" in source else ""
        repeats = f", repeated {source['repeats']:.3g} times" if "repeats" in source else ""
        given = f"{source['rows']:,} rows{tokens}{repeats}"
        yield f"  source {name}: {source['share']:.1%} ({given}), {source['passes']:.3g} passes"
    for change in report["changes"]:
        yield f"  changed at epoch {change['epoch']}, step {change['step']}: {change['changed']}"
    yield f"  skipped rows: {report['skipped_rows']}"
    yield from (f"    {place}" for place in report["last_skipped"])
    lanes = report["lanes"]
    if len(lanes) <= MOST_BARS:
        for number, lane in enumerate(lanes):
            yield f"  lane {number:<3}{_bar(lane['fraction'])}  {lane['rows']:,} rows"
        return
    fractions = [lane["fraction"] for lane in lanes]
    yield f"  {len(lanes):,} lanes, {fractions.count(1.0):,} finished"
    for name, pick in (("slowest", min), ("median", statistics.median), ("fastest", max)):
        yield f"  {name:<8}{_bar(pick(fractions))}"


def _bar(fraction: float) -> str:
    return f"[{'#' * int(fraction * BAR_WIDTH):.<{BAR_WIDTH}}] {fraction:4.0%}"
