"""The settings that shape a dataset's order. A state records them, and a resume compares them."""

from collections.abc import Collection, Mapping
from itertools import islice
from typing import Annotated, Any, NamedTuple

from resumable.state.samples import Sample

MOST_DIFFERENCES_NAMED = 6

Seed = Annotated[int, "of any size"]


class Contents(NamedTuple):
    """Describes a source's data, as in `Contents(3, "shards", "9f2c01")`."""

    size: int
    unit: str
    digest: str = ""

    def __str__(self) -> str:
        return f"{self.size} {self.unit}, {self.digest}" if self.digest else f"{self.size} {self.unit}"


class Transform(NamedTuple):
    """One of resumable's own steps over a source, such as a packer."""

    kind: str
    arguments: tuple[Any, ...] = ()  # plain values

    def __str__(self) -> str:
        return " ".join(map(str, (self.kind, *self.arguments)))


class Settings(NamedTuple):
    """The settings of one source or mixture. None marks those that its kind does not have.

    A mixture's weights are not here: they are in the layout.
    """

    seed: Seed
    source: Contents | None = None
    shuffle_buffer: int | None = None
    open_shards: int | None = None
    widens: bool | None = None  # whether short shards may raise `open_shards`
    strata: int | None = None
    stages: str | None = None  # a digest of a `datasets` pipeline's stages
    transforms: tuple[Transform, ...] = ()  # from the innermost out
    shuffle: bool | None = None  # for a source that is permuted as a whole
    members: "dict[str, Settings] | None" = None
    until: str | None = None
    by: str | None = None
    filters: str | None = None  # a digest of Parquet's `filters=`
    length: int | None = None  # of a row of tokens
    sampling: str | None = None
    passes: int | None = None  # how often litdata repeats a source; 0 is without end
    exclude: str | None = None  # a digest of the excluded rows
    samples: tuple[Sample, ...] = ()  # of the lists and tables that it reads, and of a Subset's indices
    arguments: str | None = None  # a digest of a generator's shared arguments, which may differ at a resume

    def described(self, omitted: Collection[str] = ()) -> dict[str, Any]:
        """Return each setting under the name that error messages use, such as "seed of web"."""
        values = {
            name: value
            for name, value in self._asdict().items()
            if name not in ("members", "widens", "samples", "arguments")
        }
        values["source"] = self.source and str(self.source)
        values["transforms"] = ", ".join(map(str, self.transforms)) or None
        if self.widens:
            values["open_shards"] = f"about {self.open_shards}"
        described = {name: value for name, value in values.items() if value is not None and name not in omitted}
        for member, settings in (self.members or {}).items():
            described |= {f"{name} of {member}": value for name, value in settings.described(omitted).items()}
        return described


def differences(one: Mapping[str, Any], other: Mapping[str, Any], here: str, there: str) -> str:
    """Describe the values that differ. The text is empty if there are none."""
    names = [name for name in {**one, **other} if one.get(name) != other.get(name)]
    sentences = (f"{name} is {one.get(name)!r} {here} and {other.get(name)!r} {there}" for name in names)
    return "; ".join(islice(sentences, MOST_DIFFERENCES_NAMED))
