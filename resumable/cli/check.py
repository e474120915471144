"""`resumable check`: a recipe's first steps, its size, its speed, and whether it resumes exactly."""

import io
import json
import random
from collections.abc import Iterator
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, TypedDict

import torch
import torch.distributed as dist

from resumable.cli.ranks import results_of_ranks, tell
from resumable.cli.recipes import LoaderFunction
from resumable.cli.values import columns_of
from resumable.dataset import arguments_of
from resumable.errors import ResumableError
from resumable.estimate.expected import NoLengthError
from resumable.loader import ResumableDataLoader, control_of, epoch_to_estimate, wrapped_dataset
from resumable.runtime.class_control import ClassControl
from resumable.runtime.estimate import quick_estimate
from resumable.runtime.lane_group import Seconds
from resumable.runtime.torch_control import TorchControl
from resumable.sources import described
from resumable.sources.base import with_leaves
from resumable.streams.base import walk
from resumable.streams.shards.sharded import Sharded
from resumable.streams.stages.stateful import STATEFUL_BLOCK_ROWS, Stateful
from resumable.support.text import printable
from resumable.testing.resuming import ResumeCheck
from resumable.transforms.pipeline import Pipeline

RESUMES = 2
STEPS_AFTER_BLOCKS = 4


class Report(TypedDict, total=False):
    """The report that `--json` prints. If the check stops at a problem, the later keys are missing."""

    pipeline: list[str]
    ranks: int
    lanes: int
    columns: dict[str, str]
    seconds_to_first_batch: float
    rows_a_second: float | None  # None if the epoch has only one step
    slowest_stage: str
    slowest_stage_share: float
    state_bytes: int
    steps: int | None  # None if an epoch has no end
    steps_are_exact: bool
    sources: dict[str, dict[str, float]]
    replay: str  # what a late resume costs, if the dataset has to be replayed
    resumed_at: list[int]
    problem: str | None


def check(recipe: str, ranks: int, steps: int, as_json: bool) -> int:
    report: Report = {"ranks": ranks, "problem": None}
    try:
        for part in results_of_ranks(partial(_check_on_rank, steps), LoaderFunction(recipe), ranks):
            report.update(part)
    except ResumableError as error:
        report["problem"] = str(error).removeprefix("AssertionError: ")
    print(json.dumps(report, indent=2) if as_json else "\n".join(map(printable, _lines(report))))
    return 1 if report["problem"] else 0


def _check_on_rank(steps: int, recipe: LoaderFunction) -> Iterator[Report]:
    """Run the check on one rank. Every rank reads, and only rank 0 reports."""
    is_first = dist.get_rank() == 0
    tell("Building the loader")
    loader = recipe.loader()
    control = control_of(loader)
    if is_first:
        source = with_leaves(arguments_of(wrapped_dataset(loader)).source, described)
        yield {
            "pipeline": repr(Pipeline(source)).splitlines(),
            "lanes": control.state(control.current_position()).lanes,
        }
        if isinstance(control, ClassControl) and (advice := control.replay_advice()):
            yield {"replay": advice}
    tell(f"Reading {steps:,} steps")
    measured = _measured(loader, steps)
    if is_first:
        yield measured
        tell("Estimating an epoch")
        yield _estimated(loader)
    dist.barrier()
    tell("Reading them again")
    past_blocks = _steps_past_first_blocks(loader)
    resumes = ResumeCheck(recipe.loader, max(steps, past_blocks + STEPS_AFTER_BLOCKS))
    taken = torch.tensor(resumes.steps)
    dist.all_reduce(taken, dist.ReduceOp.MIN)
    early = range(1, min(steps, int(taken)))
    cuts = sorted(random.Random(0).sample(early, min(RESUMES, len(early)))) or [0]
    if cuts[-1] < past_blocks < int(taken):
        cuts.append(past_blocks)
    tell(f"Resuming at {_steps_in_words(cuts)}")
    resumes.resume(cuts)
    resumes.compare_next_epochs()
    dist.barrier()
    if is_first:
        yield {"resumed_at": cuts}


def _steps_past_first_blocks(loader: ResumableDataLoader) -> int:
    """Return the steps needed to get past every stage's first block.

    A resume runs a stage's current block again, so hidden state in the stage only shows in a later block.
    """
    control = control_of(loader)
    plans = list(walk(control.runtime.plan))
    stages = [stage for plan in plans for stage in getattr(plan, "stages", ())]
    stages += [stage for plan in plans if isinstance(plan, Sharded) for entry in plan.entries for stage in entry.stages]
    rows = max((stage.block_rows for stage in stages if stage.uses_rng), default=0)
    rows = max(rows, STATEFUL_BLOCK_ROWS * any(isinstance(plan, Stateful) for plan in plans))
    lanes = control.state(control.current_position()).lanes
    return rows and (rows // (loader.batch_size or 1) + 2) * -(-lanes // control.group.world_size)


def _measured(loader: ResumableDataLoader, steps: int) -> Report:
    control = control_of(loader)
    began = perf_counter()
    batches = iter(loader)
    first = next(batches, None)
    if not control.last:
        raise ResumableError("The loader yields no batch. Check the files, the filters, and drop_last.")
    first_at = perf_counter()
    rows = 0
    state = loader.state_dict()
    for _ in islice(batches, steps - 1):
        rows += sum(control.last.rows)
        state = loader.state_dict()
    seconds = perf_counter() - first_at
    control.close()
    profiles: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(profiles, loader.profile())
    stages = Seconds()
    for profile in profiles:
        stages.add(profile)
    del stages["waiting"]
    slowest = max(stages, key=stages.__getitem__)
    saved = io.BytesIO()
    torch.save(state, saved)
    return {
        "columns": columns_of(first),
        "seconds_to_first_batch": first_at - began,
        "rows_a_second": rows / seconds if rows else None,
        "slowest_stage": slowest,
        "slowest_stage_share": stages[slowest] / sum(stages.values()),
        "state_bytes": saved.tell(),
    }


def _estimated(loader: ResumableDataLoader) -> Report:
    try:
        if isinstance(control_of(loader), TorchControl):
            found = loader.estimate()
            return {"steps": found["steps"], "steps_are_exact": found["exact"], "sources": {}}
        epoch = quick_estimate(*epoch_to_estimate(loader, 0))
    except NoLengthError:
        return {"steps": None, "steps_are_exact": False, "sources": {}}
    sources = {name: {"share": share, "passes": float(epoch.passes[name][-1])} for name, share in epoch.shares.items()}
    return {"steps": epoch.steps, "steps_are_exact": epoch.exact, "sources": sources}


def _lines(report: Report) -> Iterator[str]:
    if "pipeline" in report:
        yield f"pipeline, on {report['ranks']} rank(s) and {report['lanes']} lane(s)"
        yield from (f"  {line}" for line in report["pipeline"])
    if "columns" in report:
        yield "first batch"
        yield from (f"  {name}: {kind}" for name, kind in report["columns"].items())
        yield from _speed_lines(report)
    if "steps" in report:
        about = "" if report["steps_are_exact"] else "about "
        yield "an epoch: no end in sight" if report["steps"] is None else f"an epoch: {about}{report['steps']:,} steps"
        for name, source in report["sources"].items():
            yield f"  {name}: {source['share']:.1%}, {source['passes']:.3g} passes"
    if "resumed_at" in report:
        yield f"resume: exact at {_steps_in_words(report['resumed_at'])}"
    if "replay" in report:
        yield f"  {report['replay']}"
    if report["problem"]:
        first, *others = report["problem"].splitlines()
        yield f"PROBLEM: {first}"
        yield from (f"  {line}" for line in others)


def _speed_lines(report: Report) -> Iterator[str]:
    yield "speed, with all ranks on this machine"
    yield f"  the first batch took {report['seconds_to_first_batch']:.1f} s"
    if report["rows_a_second"]:
        yield f"  then {report['rows_a_second']:,.0f} rows a second"
    yield f"  slowest stage: {report['slowest_stage']}, with {report['slowest_stage_share']:.0%} of the time"
    yield f"a state: {report['state_bytes']:,} bytes"


def _steps_in_words(steps: list[int]) -> str:
    return f"step{'s' * (len(steps) > 1)} {' and '.join(map(str, steps))}"
