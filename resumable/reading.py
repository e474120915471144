"""Choosing how a `ResumableDataLoader` reads its dataset: as a stream, through a sampler, or as the user's class."""

from dataclasses import replace
from typing import Any, NamedTuple

from resumable.dataset import ResumableDataset, arguments_of, rebuilt, runtime_of
from resumable.errors import OptionError
from resumable.runtime.builds import require_plain_options
from resumable.runtime.class_control import ClassControl
from resumable.runtime.control import LoaderControl
from resumable.runtime.sampled.control import SampledControl, SampledSource
from resumable.sources import is_stream
from resumable.sources.base import with_leaves


class LoaderSetup(NamedTuple):
    wrapped: ResumableDataset
    control: type[LoaderControl]
    torch_arguments: dict[str, Any]  # with which torch's DataLoader checks the arguments, and makes any sampler


def reading_of(arguments: dict[str, Any]) -> LoaderSetup:
    """Choose how to read the dataset, from the loader's arguments by name."""
    dataset = arguments["dataset"]
    if not is_stream(dataset):
        # As in torch, an error is not retried.
        return LoaderSetup(ResumableDataset(SampledSource(dataset), retry_timeout=0), SampledControl, arguments)
    wrapped = dataset if isinstance(dataset, ResumableDataset) else ResumableDataset(dataset)
    if type(wrapped).__iter__ is not ResumableDataset.__iter__:
        raise OptionError(f"{type(dataset).__name__} overrides __iter__, which would never run. Use a map instead.")
    if arguments.get("sampler") is not None or arguments.get("batch_sampler") is not None:
        return _through_sampler(wrapped, arguments)
    if arguments.get("shuffle"):
        wrapped = _shuffled(wrapped)
    control = ClassControl if runtime_of(wrapped).plan.traits.iterates_a_class else LoaderControl
    return LoaderSetup(wrapped, control, {**arguments, "dataset": wrapped, "shuffle": None})


def _through_sampler(dataset: ResumableDataset, arguments: dict[str, Any]) -> LoaderSetup:
    passed = arguments_of(dataset)
    if is_stream(passed.source):
        raise OptionError(
            f"A sampler needs a dataset that it can index, and a {type(passed.source).__name__} is a stream. Leave out "
            "sampler= and batch_sampler=: the loader divides a stream among the ranks itself."
        )
    require_plain_options(passed, "a sampler")
    if passed.options.shuffle_buffer:
        raise OptionError("The sampler decides the order, so shuffle_buffer= would have no effect. Leave one out.")
    options = replace(passed.options, sharded_by=None)
    sampled = following(rebuilt(dataset, source=SampledSource(passed.source), options=options), dataset)
    return LoaderSetup(sampled, SampledControl, {**arguments, "dataset": passed.source})


def _shuffled(dataset: ResumableDataset) -> ResumableDataset:
    passed = arguments_of(dataset)
    if not is_indexed(dataset):
        raise OptionError(
            "The loader cannot shuffle a stream. Leave out shuffle=True, and pass shuffle_buffer= to the "
            "ResumableDataset, as in ResumableDataset(source, shuffle_buffer=10_000)."
        )
    if passed.options.shuffle_buffer == 0:
        raise OptionError("shuffle=True contradicts the dataset's shuffle_buffer=0. Leave one out.")
    if passed.options.shuffle_buffer:
        return dataset
    return following(rebuilt(dataset, options=replace(passed.options, shuffle_buffer=1)), dataset)


def is_indexed(dataset: ResumableDataset) -> bool:
    """Whether every source of the dataset can be indexed, and so be permuted as a whole."""
    leaves: list[Any] = []
    with_leaves(arguments_of(dataset).source, leaves.append)
    return not any(map(is_stream, leaves))


def following(other: ResumableDataset, dataset: ResumableDataset) -> ResumableDataset:
    """Make a rebuilt dataset follow `set_epoch` calls on the user's original one."""
    runtime_of(other).choices = runtime_of(dataset).choices
    return other
