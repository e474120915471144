"""Mixtures of named sources."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from resumable import sources
from resumable.errors import OptionError
from resumable.sources.base import Options, Source
from resumable.streams.mixture import WEIGHT_STEPS, Mixed, Until, whole_weights


@dataclass(frozen=True)
class Mixture:
    members: Mapping[str, Any]
    weights: Mapping[str, float]
    until: Until


def mix(
    sources: Mapping[str, Any],
    weights: Mapping[str, float] | None = None,
    until: Literal["first", "all"] = "first",
) -> Mixture:
    """Draw rows from named sources by weight. Wrap the result in a `ResumableDataset`.

    A lane ends when its first source runs out. With `until="all"`, sources start again, reshuffled,
    until each has been seen whole.

    >>> from datasets import Dataset
    >>> from resumable import ResumableDataset
    >>> web, code = Dataset.from_dict({"x": ["w"] * 6}), Dataset.from_dict({"x": ["c"] * 2})
    >>> "".join(row["x"] for row in ResumableDataset(mix({"web": web, "code": code}, {"web": 3, "code": 1})))
    'wwcwwwcw'
    """
    if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
        raise OptionError('mix needs sources by name, as in mix({"web": web, "code": code}).')
    weights = dict.fromkeys(sources, 1) if weights is None else weights
    if not isinstance(weights, Mapping) or set(weights) != set(sources):
        raise OptionError(f"weights must name exactly the sources {sorted(sources)}, not {weights!r}.")
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not 0 < float(weight) < math.inf:
            raise OptionError(
                f"The weight of {name!r} must be a positive number, not {weight!r}. To use none of a source, "
                "leave it out."
            )
    if until not in ("first", "all"):
        raise OptionError(f'until must be "first" or "all", not {until!r}.')
    return Mixture(dict(sources), dict(weights), until)


def adapt(mixture: Mixture, options: Options) -> Source:
    members = {name: sources.adapt(source, options) for name, source in mixture.members.items()}
    return mixed_source(members, mixture.weights, mixture.until, options.seed_or(0))


def mixed_source(members: Mapping[str, Source], weights: Mapping[str, float], until: Until, seed: int) -> Source:
    whole = whole_weights(weights)
    settings: dict[str, Any] = {
        "seed": seed,
        "weights": {name: weight / WEIGHT_STEPS for name, weight in whole.items()},
        "until": until,
    }
    for name in whole:
        settings |= {f"{key} of {name}": value for key, value in members[name].settings.items()}
    stated = {member.stated_ranks for member in members.values()} - {None}
    if len(stated) > 1:
        raise OptionError(
            f"The sources of a mixture were split for different ranks: {stated}. "
            "Remove split_dataset_by_node, or give it the same rank and world size for each."
        )
    plan = Mixed({name: members[name].plan for name in whole}, whole, until)
    shards = sum(member.shards for member in members.values())
    return Source(plan, seed, shards, settings, next(iter(stated), None))
