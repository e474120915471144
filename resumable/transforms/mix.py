"""Mixtures of named sources."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from resumable import sources
from resumable.arguments import require_choice, require_column
from resumable.errors import OptionError
from resumable.sources.base import Options, Source, SourceSpec, mixed_source


@dataclass(frozen=True)
class Mixture(SourceSpec):
    members: Mapping[str, Any]
    weights: Mapping[str, float]
    until: Literal["first", "all"]
    by: str | None = None

    def adapt(self, options: Options) -> Source:
        members = {name: sources.adapt(source, options) for name, source in self.members.items() if self.weights[name]}
        return mixed_source(members, self.weights, self.until, options.seed_or(0), self.by)


def mix(
    sources: Mapping[str, Any],
    weights: Mapping[str, float] | None = None,
    until: Literal["first", "all"] = "first",
    *,
    by: str | None = None,
) -> Mixture:
    """Draw rows from named sources by weight. Wrap the result in a `ResumableDataset`.

    Args:
        sources: Any sources, by name. A state keeps each one's position under its name.
        weights: A share for each name, in any scale; equal by default. A source with weight 0 is not read.
        until: "first" ends the epoch once one source has been given whole. With "all", sources start again,
            reshuffled, until each has been.
        by: Count the shares in this column's length, such as its tokens, and not in rows.

    >>> from resumable import ResumableDataset
    >>> "".join(ResumableDataset(mix({"web": ["w"] * 6, "code": ["c"] * 2}, {"web": 3, "code": 1})))
    'wwcwwwcw'
    """
    if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
        raise OptionError('mix needs sources by name, as in mix({"web": web, "code": code}).')
    weights = dict.fromkeys(sources, 1) if weights is None else weights
    if not isinstance(weights, Mapping) or set(weights) != set(sources):
        raise OptionError(f"weights must name exactly the sources {sorted(sources)}, not {weights!r}.")
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise OptionError(f"The weight of {name!r} must be a number of at least 0, not {weight!r}.")
    if not any(weights.values()):
        raise OptionError("At least one weight must be above 0.")
    require_choice("until", until, "first", "all")
    if by is not None:
        require_column("by", by)
    return Mixture(dict(sources), dict(weights), until, by)
