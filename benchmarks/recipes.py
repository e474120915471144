"""A validation split, live weights and estimates, each against its plainer case."""

import time
from itertools import islice

from benchmarks.contenders import BATCH
from benchmarks.measuring import alone, measurements, ratio, verdict
from resumable import ResumableDataLoader, ResumableDataset, Schedule, mix

BUFFER, LANES = 1000, 4


def mapped(files, calls):
    rows = files.stream("text").map(lambda row: calls.append(1) or row)
    return rows.shuffle(seed=0, buffer_size=BUFFER)


def loader_over(source):
    return ResumableDataLoader(ResumableDataset(source), BATCH, lanes=LANES)


def split_epoch(files, skipped):
    """CPU seconds a row, with the wrapping, and the buffers that a resume at 90% maps in each lane."""
    calls = []
    source = mapped(files, calls).skip(skipped) if skipped else mapped(files, calls)
    started = time.process_time()
    states = [loader.state_dict() for loader in [loader_over(source)] for _ in loader]
    seconds = (time.process_time() - started) / len(calls)
    calls.clear()
    (resumed := loader_over(source)).load_state_dict(states[len(states) * 9 // 10])
    next(iter(resumed))
    return seconds, len(calls) / BUFFER / LANES


def after_a_stop(files, steers):
    """CPU seconds to the next batch after `set_weights`, or after a resume."""
    source = mix({"a": mapped(files, []), "b": mapped(files, [])})
    batches = iter(loader := loader_over(source))
    list(islice(batches, 400))
    started = time.process_time()
    if steers:
        loader.set_weights({"a": 3, "b": 1})
    else:
        (resumed := loader_over(source)).load_state_dict(loader.state_dict())
        batches = iter(resumed)
    next(batches)
    return time.process_time() - started


def estimate_seconds(source):
    loader, started = loader_over(source), time.process_time()
    loader.estimate()
    return time.process_time() - started


def schedule(points):
    weights = {point * 10**7 / points: {"a": 1 + point % 3, "b": 2} for point in range(points)}
    return estimate_seconds(mix({"a": range(10**7), "b": range(10**7)}, Schedule(weights, interpolate=True)))


def capped(sources):
    members = {f"{number}": range(30_000 + 71 * number) for number in range(sources)}
    return estimate_seconds(mix(members, {name: 1 + int(name) % 17 for name in members}, max_passes=2))


def recipes(files, rounds):
    alone(files.write, "text")
    print(f"recipes on {LANES} lanes, in CPU time")
    whole, split = measurements(rounds, {skipped: (split_epoch, files, skipped) for skipped in (0, 1000)}).values()
    ratio("speed with a skip after the shuffle, against without", whole[:, 0], split[:, 0], at_least=0.8)
    verdict("buffers that its resume maps", split[0, 1], at_most=2)
    steering, resume = measurements(
        rounds, {steers: (after_a_stop, files, steers) for steers in (True, False)}
    ).values()
    ratio("set_weights, against a resume", steering, resume, at_most=1)
    for work, what in ((schedule, "points"), (capped, "capped sources")):
        few, many = measurements(rounds, {size: (work, size) for size in (100, 1000)}).values()
        ratio(f"an estimate of 1,000 {what} ({many.mean():.2f} s), against 100", many, few, at_most=12)
