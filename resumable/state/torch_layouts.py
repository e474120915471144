"""The parts of a layout for a sampler, and for the user's own `IterableDataset`."""

from typing import NamedTuple

from resumable.state.samples import Sample
from resumable.state.settings import Seed


class RankData(NamedTuple):
    """One rank's dataset and sampler at the start of a pass."""

    rows: int | None = None
    samples: tuple[Sample, ...] = ()
    sampler_state: str = ""  # encoded; empty if the sampler has neither a `state_dict` nor a known generator


class SamplerPasses(NamedTuple):
    """Passes over a sampler in consecutive epochs. A resume runs them again, which advances any RNG that it carries."""

    first_epoch: int
    epochs: int = 1
    units: int | None = None  # how far each pass read; None is to the end


class SamplerLayout(NamedTuple):
    ranks: tuple[RankData, ...] = ()  # only one if all are equal
    passes: tuple[SamplerPasses, ...] = ()  # all of the run, or the last few if the sampler has a state
    passes_before_state: int = 0  # how many of those came before each rank's `sampler_state`
    is_divided: bool = False  # whether the ranks share one sequence
    reshuffle_seed: Seed | None = None  # if a stack shuffles that sequence, as Lightning does under DDP
    # If the ranks do not communicate: the rank that saved, and the loader's number in its process.
    lone_reader: tuple[int, int] | None = None


class ClassLanes(NamedTuple):
    """The ranks and workers of torch's DataLoader that the lanes of an epoch stand for."""

    ranks: int
    workers: int  # on each rank; 0 is the training process itself
    is_persistent: bool = False
    # Between two epochs: the encoded state of each lane's dataset, if that outlives a pass.
    states: tuple[str, ...] = ()

    @property
    def lanes(self) -> int:
        return self.ranks * max(1, self.workers)
