"""The arguments of the `resumable` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import cast

from resumable.cli.check import check
from resumable.cli.inspect import inspect
from resumable.cli.show import show
from resumable.errors import ResumableError
from resumable.support.text import printable

MOST_RANKS = 64  # each is a process on this machine
CHECKED_STEPS = 20


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    try:
        return cast(int, options.pop("command")(**options))
    except ResumableError as error:
        print("resumable:", "\n  ".join(map(printable, str(error).splitlines())), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="resumable")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Callable[..., int], purpose: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(command.__name__, help=purpose, description=purpose)
        subparser.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
        subparser.set_defaults(command=command)
        return subparser

    inspecting = add(inspect, "show where a checkpoint's data stands")
    inspecting.add_argument("checkpoint", type=Path, help="a torch.save file, or a checkpoint's folder")
    checking = add(check, "try a recipe before a launch, and exit with 1 if something is wrong")
    showing = add(show, "print every rank's batch of one step")
    for subparser in (checking, showing):
        subparser.add_argument("recipe", help="file.py:function or module:function, which returns a loader")
        subparser.add_argument("--ranks", type=_count(1, MOST_RANKS), default=1, help="the job's data-parallel ranks")
    checking.add_argument("--steps", type=_count(1), default=CHECKED_STEPS, help="how many steps to read")
    showing.add_argument("--step", type=_count(1), required=True, help="loader.step after that batch, from 1")
    showing.add_argument("--epoch", type=_count(0), help="from 0; the default is the checkpoint's, or 0")
    showing.add_argument("--checkpoint", type=Path, help="start from this file or folder")
    showing.add_argument("--tokenizer", help="show tokens as text, with this tokenizer of transformers")
    return parser


def _count(least: int, most: int = sys.maxsize) -> Callable[[str], int]:
    return partial(_parse_count, least, most)


def _parse_count(least: int, most: int, text: str) -> int:
    if not text.isdecimal() or not least <= int(text) <= most:
        wanted = f"of at least {least}" if most == sys.maxsize else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"must be a whole number {wanted}, not {text!r}")
    return int(text)
