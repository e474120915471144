"""Mixtures of named sources."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from resumable import sources
from resumable.errors import OptionError
from resumable.order.recipes import Recipe, scaled
from resumable.sources import require_unwrapped
from resumable.sources.base import Options, Source, SourceSpec, each_alone, mixed_source, with_leaves
from resumable.streams.profile import name_of_function
from resumable.streams.rows.costs import Cost
from resumable.support.arguments import require_amount, require_choice, require_column, require_count, require_weights
from resumable.transforms.pipeline import Pipeline


class Schedule:
    """Weights that change over a run, for `mix`. It needs no restart, and no communication between ranks.

    Args:
        points: The weights at each position, from position 0 on. A position is what the mixture has yielded over the
            whole job and all epochs: rows, or what `by=` counts. A source that a point leaves out has weight 0 there.
        interpolate: Move each source's share linearly between two points. By default it steps at each one.

    Examples:
        >>> letters = {"web": ["w"] * 9, "math": ["m"] * 9}
        >>> "".join(mix(letters, Schedule({0: {"web": 1}, 4: {"web": 1, "math": 1}, 8: {"math": 1}})).head(11))
        'wwwwmwmwmmm'
    """

    def __init__(self, points: Mapping[float, Mapping[str, float]], *, interpolate: bool = False) -> None:
        if not isinstance(points, Mapping) or 0 not in points:
            raise OptionError(
                'A Schedule needs weights from position 0 on, as in {0: {"web": 9, "math": 1}, 1e9: ...}.'
            )
        for position in points:
            if position != 0:
                require_amount("A position of a Schedule", position)
        self.points = {float(position): require_weights(points[position]) for position in sorted(points)}
        self.interpolate = bool(interpolate)

    def __repr__(self) -> str:
        return f"Schedule({self.points}, interpolate={self.interpolate})"


@dataclass(frozen=True)
class Mixture(SourceSpec):
    members: Mapping[str, Any]
    weights: Mapping[str, float] | Schedule
    until: Literal["first", "all"]
    by: Cost | None = None
    max_passes: Mapping[str, int] | None = None

    def adapt(self, options: Options) -> Source:
        recipe = self._recipe()
        members = {name: sources.adapt(self.members[name], options) for name in recipe.names}
        return mixed_source(members, recipe, self.until, options.seed_or(0), self.by)

    def describe(self) -> tuple[str, Mapping[str, Any]]:
        by = self.by if self.by is None or isinstance(self.by, str) else name_of_function(self.by)
        weights = self.weights if isinstance(self.weights, Mapping) else {}
        options = {"until": self.until, "by": by, "max_passes": self.max_passes}
        text = ", ".join(f"{name}={value!r}" for name, value in options.items() if value)
        branches = {f"{name} ({weights[name]:g})" if weights else name: member for name, member in self.members.items()}
        return f"mix({text})" if weights else f"mix(Schedule, {text})", branches

    def with_leaves(self, change: Callable[[Any], Any]) -> "Mixture":
        return replace(self, members={name: with_leaves(member, change) for name, member in self.members.items()})

    def each_alone(self) -> Iterator[tuple[str | None, Any]]:
        for name in self._recipe().names:
            for inner, source in each_alone(self.members[name]):
                yield name if inner is None else f"{name}/{inner}", source

    def _recipe(self) -> Recipe:
        schedule = self.weights if isinstance(self.weights, Schedule) else Schedule({0: self.weights})
        (_, first), *later = (
            (at, scaled(dict.fromkeys(self.members, 0) | point)) for at, point in schedule.points.items()
        )
        recipe = Recipe(first, True, tuple(later), schedule.interpolate and bool(later))
        caps = {name: self.max_passes[name] for name in recipe.names if self.max_passes and name in self.max_passes}
        return recipe._replace(max_passes=caps or None)


def mix(
    sources: Mapping[str, Any],
    weights: Mapping[str, float] | Schedule | None = None,
    until: Literal["first", "all"] = "first",
    *,
    by: Cost | None = None,
    max_passes: Mapping[str, int] | int | None = None,
) -> Pipeline:
    """Mix named sources by weight. The shares apply over the whole job, from its first step.

    Args:
        sources: Any sources, by name. A state keeps each one's position under its name.
        weights: A share for each name, in any scale, or a `Schedule`. They are equal by default. A source with weight 0
            is not read.
        until: "first" ends the epoch once one source has been fully read. With "all", sources start again,
            reshuffled, until each has been.
        by: Count the shares in a cost, and not in rows. It is a function from a row to a number, or a column's name.
            A column of numbers counts its value, and any other its length.
        max_passes: How often a source may be read in an epoch: by name, or one number for all. Such a source starts
            again until then, and then leaves without ending the epoch. The others share its weight.

    Examples:
        >>> "".join(mix({"web": ["w"] * 6, "code": ["c"] * 2}, {"web": 3, "code": 1}).head(9))
        'wwcwwwcw'
    """
    if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
        raise OptionError('mix needs sources by name, as in mix({"web": web, "code": code}).')
    for source in sources.values():
        require_unwrapped(source)
    weights = dict.fromkeys(sources, 1) if weights is None else weights
    named = {name for point in weights.points.values() for name in point} if isinstance(weights, Schedule) else weights
    if not isinstance(weights, Mapping | Schedule) or set(named) != set(sources):
        raise OptionError(f"weights must name exactly the sources {sorted(sources)}, not {weights!r}.")
    if isinstance(weights, Mapping):
        weights = require_weights(weights)
    require_choice("until", until, "first", "all")
    if by is not None and not callable(by):
        require_column("by", by)
    return Pipeline(Mixture(dict(sources), weights, until, by, _caps(max_passes, sources)))


def _caps(max_passes: Mapping[str, int] | int | None, names: Collection[str]) -> dict[str, int] | None:
    if max_passes is None:
        return None
    caps = max_passes if isinstance(max_passes, Mapping) else dict.fromkeys(names, max_passes)
    if unknown := [name for name in caps if name not in names]:
        raise OptionError(f"max_passes names {unknown}, but the sources are {sorted(names)}.")
    return {name: require_count(f"max_passes of {name!r}", cap, 1) for name, cap in caps.items()}
