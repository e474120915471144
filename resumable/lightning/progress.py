"""What `resumable` adds to a Lightning checkpoint: a point at which the weights and the data position agree."""

from dataclasses import dataclass, field
from typing import Any

from resumable.errors import DamagedStateError, damaged

KEY = "resumable"
FORMAT_VERSION = 3  # the loaders' states inside have versions of their own

# What Lightning does for a batch after its optimizer step, in order.
STEP_SCHEDULERS = "step"
EPOCH_SCHEDULERS = "epoch"
AFTER_BATCH = "after_batch"


@dataclass
class TrainerProgress:
    epoch: int = 0
    begun: bool = False  # whether the epoch's start hooks have run
    batches: int = 0
    last: bool = False  # whether the epoch's last batch is among them
    total_batches: int = 0
    global_step: int = 0
    logged_steps: int = 0
    loaded_in_epoch: int = 0
    owed: list[str] = field(default_factory=list)
    validated_at: int = -1  # the total of batches at the last finished validation
    ended_hooks: list[str] = field(default_factory=list)  # the epoch-end hooks that have run
    metrics: dict[str, Any] = field(default_factory=dict)  # for callbacks and schedulers that monitor one
    loaders: list[Any] = field(default_factory=list)  # a state for each train loader; None if it is not a resumable one
    spent: list[bool] = field(default_factory=list)
    ranks: list[Any] = field(default_factory=list)  # a `RankState` for each; None for one that did not take part
    started_hooks: list[str] = field(default_factory=list)  # the epoch-start hooks that have run
    savers: dict[str, tuple[int, bool]] = field(default_factory=dict)  # see `Internals.saver_states`
    stopped_by: str = ""  # the `EarlyStopping` that has ended the run

    def dump(self) -> dict[str, Any]:
        return {"trainer_format_version": FORMAT_VERSION, **vars(self)}

    @classmethod
    def parse(cls, saved: dict[str, Any]) -> "TrainerProgress":
        fields = dict(saved)
        version = fields.pop("trainer_format_version", None)
        if version not in range(1, FORMAT_VERSION + 1):  # each has only added fields
            raise DamagedStateError(
                f"The checkpoint has format version {version!r} of resumable, and this release reads up to version "
                f"{FORMAT_VERSION}. If it is newer, upgrade resumable."
            )
        defaults = vars(cls())
        for name, value in fields.items():
            least = -1 if name == "validated_at" else 0
            if (
                name not in defaults
                or type(value) is not type(defaults[name])
                or (type(value) is int and value < least)
            ):
                raise damaged(f"the Trainer's {name!r} is {value!r:.40}")
        return cls(**fields)
