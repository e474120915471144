"""The command line: `resumable inspect CHECKPOINT`."""

import argparse
import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from resumable.cli.checkpoints import find_states
from resumable.errors import ResumableError
from resumable.state.progress import progress_of

MOST_BARS = 16
BAR_WIDTH = 30


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="resumable")
    inspect = parser.add_subparsers(required=True).add_parser("inspect", help="show where a checkpoint's data stands")
    inspect.add_argument("checkpoint", type=Path, help="a torch.save file, or a checkpoint's folder")
    inspect.add_argument("--json", action="store_true", help="print a list with one object for each state")
    options = parser.parse_args(arguments)
    try:
        reports = [{"key": key, **progress_of(state)} for key, state in find_states(options.checkpoint)]
    except ResumableError as error:
        print(_printable(f"resumable: {error}"), file=sys.stderr)
        return 1
    texts = ("\n".join(map(_printable, _lines(report))) for report in reports)
    print(json.dumps(reports, indent=2) if options.json else "\n\n".join(texts))
    return 0


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"state at {report['key'] or 'the top level'}"
    yield f"  epoch {report['epoch']}, step {report['step']}, {report['rows']:,} rows given ({report['fraction']:.0%})"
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


def _printable(text: str) -> str:
    """Names come from the file, and must not steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
