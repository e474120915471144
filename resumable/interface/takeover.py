"""Turning a script's own DataLoader into a `ResumableDataLoader` with the same arguments."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable.errors import OptionError
from resumable.formats.reading import parse_state
from resumable.formats.rules import CURRENT, Rules, rules_of
from resumable.loader import ResumableDataLoader, has_chosen_last_step
from resumable.runtime.sampled.control import SampledControl
from resumable.runtime.workers.pool import WORKER_OPTIONS
from resumable.sources import is_stream


def can_take_over(loader: Any) -> bool:
    """Whether this is a DataLoader whose batches follow from its arguments alone, with no `__iter__` of its own."""
    is_litdatas = type(loader).__iter__.__module__.startswith("litdata.") if isinstance(loader, DataLoader) else False
    known = (DataLoader.__iter__, StatefulDataLoader.__iter__, ResumableDataLoader.__iter__)
    return is_litdatas or (isinstance(loader, DataLoader) and type(loader).__iter__ in known)


def as_resumable(loader: Any, **changes: Any) -> ResumableDataLoader:
    """Convert a torch or torchdata loader to a `ResumableDataLoader` with the same arguments, except `changes`."""
    if isinstance(loader, ResumableDataLoader) and not changes:
        return loader
    if not can_take_over(loader):
        raise OptionError(f"{type(loader).__name__} overrides __iter__, which would never run. Use a plain DataLoader.")
    names = ["dataset", "collate_fn", *WORKER_OPTIONS]
    if is_stream(loader.dataset) and not isinstance(getattr(loader, "_control", None), SampledControl):
        names += ["batch_size", "drop_last"]
    elif loader.batch_size is None and loader.batch_sampler is not None:
        names += ["batch_sampler"]
    else:
        names += ["batch_size", "drop_last", "sampler"]
    arguments = {name: getattr(loader, name) for name in names}
    if isinstance(loader, ResumableDataLoader):
        arguments |= {name: getattr(loader, name) for name in ("lanes", "sync_timeout", "seed_steps", "auto_ack")}
        arguments["last_step"] = loader.last_step if has_chosen_last_step(loader) else None
    return ResumableDataLoader(**arguments | changes)


def order_rules_of(state: Mapping[str, Any] | None) -> Rules:
    """Return the order rules that a run follows if it resumes from this state. None is a fresh run."""
    return rules_of(parse_state(state).position.layout.value) if state else CURRENT
