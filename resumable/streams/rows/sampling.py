"""Taking the samples by which lanes, ranks and resumes tell that a source without files is the same everywhere.

They are read in the process that hosts the lane. A dataset may open its files on first use, and must not do so before
its workers are forked.
"""

from collections.abc import Iterable, Mapping

from resumable.errors import DataChangedError, UnsupportedSourceError
from resumable.state.samples import VARIES, Sample, Samples, first_difference
from resumable.storage.retry import Retrier

SAMPLE_KEY = ("sample",)  # seeds every read, in every epoch
_WAY_THROUGH = "If its rows differ on purpose, pass verify=False."


class Sampler:
    """Reads a few rows of a source that has no files, more than once."""

    name = ""  # tells which rows those are; samples are compared only under the same name

    def take(self, retrier: Retrier) -> tuple[str, Sample]:
        """A suffix for the sample's name, which says which rows could be read, and the sample itself."""
        raise NotImplementedError


class Sampling:
    """The samples of one pass in one process. Each is taken when it is first needed."""

    def __init__(self, samplers: Mapping[Sampler, str], retrier: Retrier) -> None:
        self._names, self._retrier = samplers, retrier
        self._taken: dict[Sampler, tuple[str, Sample]] = {}

    def varying(self, samplers: Iterable[Sampler] | None = None) -> frozenset[str]:
        """The fields that differ between two reads, in these sources or in any."""
        samples = (
            self._take(sampler)[1] for sampler in self._names.keys() & (self._names if samplers is None else samplers)
        )
        return frozenset(field for sample in samples for field, digest in sample.items() if digest == VARIES)

    def checked(self, saved: Samples | None) -> Samples | None:
        """The samples for a lane's cursor. Raises unless they fit the saved ones."""
        if not self._names:
            return saved
        own = Samples(dict(map(self._take, self._names)))
        if saved and (found := first_difference([saved, own])):
            raise DataChangedError(
                _in_words(found[0]),
                "Give random_split a seeded generator, and sort what os.listdir or a set gives. " + _WAY_THROUGH,
            )
        return Samples(saved.by_name | own.by_name) if saved else own

    def _take(self, sampler: Sampler) -> tuple[str, Sample]:
        if sampler not in self._taken:
            suffix, sample = sampler.take(self._retrier)
            self._taken[sampler] = self._names[sampler] + suffix, sample
        return self._taken[sampler]


def require_same_everywhere(by_lane: Mapping[int, Samples]) -> None:
    if found := first_difference(list(by_lane.values())):
        lanes = list(by_lane)
        raise UnsupportedSourceError(
            f"The lanes disagree: {_in_words(found[0])} has other rows in the process of lane {lanes[found[1]]} than "
            f"in that of lane {lanes[0]}, so some rows would never be given. Wrap the whole source, in the same order "
            "on every rank and worker: it is divided for you. To read a rank's own data alone, pass rank=0, "
            f"world_size=1. {_WAY_THROUGH}"
        )


def _in_words(name: str) -> str:
    source = name.rpartition(":")[0]
    return f"source {source!r}" if source else "the source"
