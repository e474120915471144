"""Sampling rows to check that the user's code yields the same rows on all ranks and lanes, and after a resume.

Samples are read in the process that hosts the lane. A dataset may open its files on first use, and must not do so
before its workers are forked. Each sample is read once in a job.
"""

from collections.abc import Iterable, Mapping

from resumable.errors import DataChangedError, UnsupportedSourceError
from resumable.state.fields import WHOLE_ROW
from resumable.state.samples import Sample, Samples, Verdict, compare
from resumable.storage.retry import Retrier
from resumable.support import diagnostics

SAMPLE_KEY = ("sample",)  # seeds every read, in every epoch
WAY_THROUGH = "If its rows differ on purpose, pass verify=False."
SAME_ORDER = "Pass a seeded generator to random_split, and sort what os.listdir or a set returns."
EDIT_REMEDY = 'If you edited the rows and kept their order, pass on_change="continue".'


class Sampler:
    """Reads a few rows of a source that runs the user's code."""

    name = ""  # identifies the sampled rows; samples are compared only under the same name
    # Whether reading may use rows up, as in a pipe. It is then read only where several lanes rely on the same rows.
    may_consume = False
    taken: Sample | None = None  # once this job has read it

    def take(self, retrier: Retrier) -> Sample:
        raise NotImplementedError


class Sampling:
    """The samples that one lane has needed."""

    def __init__(self, samplers: Mapping[Sampler, str], retrier: Retrier, epoch: int) -> None:
        self._names = samplers
        self._retrier = retrier
        self._epoch = epoch
        self.reported: Samples | None = None  # for the lane's cursor
        self.samples_sources = True  # False if another lane of this rank samples them
        self.compares_ranks = False

    def begin(self, saved: Samples | None, accepts_edits: bool) -> None:
        """Take the samples that a pass starts with. Raises unless they fit the saved ones."""
        for sampler, name in self._names.items() if self.samples_sources else ():
            if self.compares_ranks or not sampler.may_consume:
                self.report(sampler)
            if saved and name in saved.by_name and not sampler.may_consume:
                self._require_saved_rows(name, saved.by_name[name], self._take(sampler), accepts_edits)

    def report(self, sampler: Sampler) -> None:
        """Put this sample into the lane's cursor, so that the loader compares it with those of other lanes."""
        earlier = self.reported.by_name if self.reported else {}
        if sampler in self._names and self._names[sampler] not in earlier:
            self.reported = Samples({**earlier, self._names[sampler]: self._take(sampler)})

    def of_generators(self, samplers: Iterable[Sampler] | None = None) -> list[Sample]:
        """Return the samples of these generators, or of all generators."""
        chosen = self._names if samplers is None else samplers
        return [self._take(sampler) for sampler in chosen if sampler in self._names and sampler.may_consume]

    def varying(self, samplers: Iterable[Sampler] | None = None) -> frozenset[str]:
        """Return the fields that differ between two reads, as `stable_digest` names them."""
        names = (field.name for sample in self.of_generators(samplers) for field in sample.fields if field.varies)
        return frozenset(path for name in names for path in _paths_to(name))

    def _take(self, sampler: Sampler) -> Sample:
        if sampler.taken is None:
            sampler.taken = sampler.take(self._retrier)._replace(epoch=self._epoch)
        return sampler.taken

    def _require_saved_rows(self, name: str, saved: Sample, found: Sample, accepts_edits: bool) -> None:
        verdict = compare(saved, found)
        if saved.epoch == found.epoch or verdict.is_same:
            require_same_rows(_in_words(name), verdict, accepts_edits)
            return
        diagnostics.warn(
            f"Could not check that {_in_words(name)} has the same rows as when the state was saved: "
            f"{verdict.in_words(f'in epoch {saved.epoch}', 'now')}. A dataset may change between epochs, so the run "
            f"continues. If yours does not: {SAME_ORDER}"
        )


def _paths_to(name: str) -> list[str]:
    parts = name.split(".")
    return ["/" if name == WHOLE_ROW else "/" + "/".join(parts[:end]) for end in range(1, len(parts) + 1)]


def require_same_rows(source: str, verdict: Verdict, accepts_edits: bool) -> None:
    """Raise unless a resumed source has the saved rows or the user accepted an edit. Differences are logged."""
    evidence = verdict.in_words("in the state", "here")
    if verdict.is_same:
        log_edited_fields(source, verdict.differing)
    elif accepts_edits and not verdict.is_reordered:
        warn_of_accepted_edit(source, evidence)
    else:
        remedy = SAME_ORDER if verdict.is_reordered else f"{SAME_ORDER} {EDIT_REMEDY}"
        raise DataChangedError(source, f"No field agrees: {evidence}. {remedy} {WAY_THROUGH}")


def log_edited_fields(source: str, fields: Iterable[str]) -> None:
    if names := ", ".join(map(repr, fields)):
        diagnostics.log_once(f"Resuming on the same rows of {source}, with other values in the field(s) {names}.")


def warn_of_accepted_edit(source: str, evidence: str) -> None:
    diagnostics.warn(
        f'Every field of {source} has changed: {evidence}. on_change="continue" takes that for an edit of the same '
        "rows, in the same order."
    )


def remember(samplers: Mapping[Sampler, str], samples: Samples) -> None:
    """Store a worker's samples in the loader's process, so that the workers of later passes inherit them."""
    for sampler, name in samplers.items():
        sampler.taken = sampler.taken or samples.by_name.get(name)


def require_same_everywhere(by_lane: Mapping[int, Samples]) -> None:
    first: dict[str, tuple[int, Sample]] = {}
    for lane, samples in by_lane.items():
        for name, sample in samples.by_name.items():
            first_lane, first_sample = first.setdefault(name, (lane, sample))
            if sample != first_sample and not (verdict := compare(first_sample, sample)).is_same:
                raise disagreement(
                    "lanes", _in_words(name), verdict.in_words(f"in lane {first_lane}", f"in lane {lane}")
                )


def disagreement(readers: str, source: str, evidence: str) -> UnsupportedSourceError:
    return UnsupportedSourceError(
        f"The {readers} disagree on the rows of {source}: {evidence}. Some rows would never be yielded. Wrap the whole "
        "source, in the same order on every rank and worker: it is divided for you. If each rank wraps its own part, "
        f'pass sharded_by="ranks". {WAY_THROUGH}'
    )


def _in_words(name: str) -> str:
    source = name.rpartition(":")[0]
    return f"source {source!r}" if source else "the source"
