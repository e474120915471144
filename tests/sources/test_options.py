"""Each option of a wrapped source is honoured, refused, or documented as having no bearing."""

import inspect
from pathlib import Path

import datasets
import litdata
import numpy as np
import pytest
import torch

from resumable import ResumableDataset, ResumableError
from resumable.sources import huggingface
from resumable.sources.litdata import datasets as litdata_adapter
from resumable.sources.upstream_options import unknown_arguments
from tests.support import data
from tests.support.chunks import import_mosaic, write_litdata
from tests.support.data import flat, ids, loader_over

streaming = import_mosaic()
MANUAL = (Path(__file__).parents[2] / "docs" / "reference" / "sources.md").read_text()
STAGE = {"function", "with_indices", "input_columns", "batched", "batch_size", "fn_kwargs"}


def known_arguments():
    from resumable.sources.mosaic import datasets as mosaic_adapter

    iterable = datasets.IterableDataset
    return {
        datasets.Dataset: huggingface.MAP_STYLE_ARGUMENTS,
        iterable: huggingface.ITERABLE_ARGUMENTS,
        iterable.shuffle: {"seed", "generator", "buffer_size", "max_buffer_input_shards"},
        iterable.map: {*STAGE, "drop_last_batch", "remove_columns", "features"},
        iterable.filter: STAGE,
        iterable.batch: {"batch_size", "drop_last_batch", "by_column"},
        datasets.interleave_datasets: {"datasets", "probabilities", "seed", "info", "split", "stopping_strategy"},
        litdata.StreamingDataset: litdata_adapter.ARGUMENTS,
        litdata.CombinedStreamingDataset: litdata_adapter.COMBINED_ARGUMENTS,
        streaming.StreamingDataset: mosaic_adapter.ARGUMENTS,
        streaming.Stream: mosaic_adapter.STREAM_ARGUMENTS,
    }


@pytest.mark.parametrize(
    "function", known_arguments(), ids=lambda function: f"{function.__module__}.{function.__name__}"
)
def test_every_upstream_argument_is_known(function):
    known = known_arguments()[function]
    assert unknown_arguments(function, known) == {}
    if not function.__module__.startswith("datasets"):
        assert [name for name in known if f"`{name}`" not in MANUAL] == []


def test_an_argument_of_a_later_release_is_refused_if_it_is_set(tmp_path, monkeypatch):
    signature = inspect.signature(litdata.StreamingDataset)
    added = inspect.Parameter("novelty", inspect.Parameter.KEYWORD_ONLY, default=0)
    later = signature.replace(parameters=[*signature.parameters.values(), added])
    monkeypatch.setattr(litdata.StreamingDataset, "__signature__", later, raising=False)
    source = litdata.StreamingDataset(str(write_litdata(tmp_path, 8)))
    source._novelty = 0
    assert ids(loader_over(source))
    source._novelty = 1
    with pytest.raises(ResumableError, match="novelty="):
        loader_over(source)


def test_a_position_in_the_source_itself_is_refused(tmp_path):
    source = data.numbers(20)
    loader = loader_over(source)
    next(iter(source))
    source.load_state_dict(source.state_dict())
    chunks = litdata.StreamingDataset(str(write_litdata(tmp_path, 8)))
    chunks.load_state_dict({"num_samples_yielded": 3})
    for use in (lambda: ResumableDataset(source), lambda: iter(loader), lambda: ResumableDataset(chunks)):
        with pytest.raises(ResumableError, match="position was loaded"):
            use()


def test_an_epoch_set_on_a_litdata_source_is_followed(tmp_path):
    loader = loader_over(source := litdata.StreamingDataset(str(write_litdata(tmp_path, 8))))
    assert loader.epoch == 0
    source.set_epoch(3)
    assert loader.epoch == 3


def test_spawned_and_used_generators_give_their_own_orders():
    used = np.random.default_rng(0)
    used.random()
    generators = [
        *np.random.default_rng(0).spawn(2),
        used,
        np.random.default_rng(0),
        np.random.default_rng(0).spawn(1)[0],
    ]
    orders = [flat(ids(loader_over(data.numbers(60).shuffle(generator=each, buffer_size=20)))) for each in generators]
    assert len({tuple(order) for order in orders[:4]}) == 4
    assert orders[0] == orders[4]
    assert orders[3] == flat(ids(loader_over(data.numbers(60).shuffle(seed=0, buffer_size=20))))


@pytest.mark.parametrize("buffer", [0, 50])
def test_a_transform_gets_the_whole_batch(buffer):
    def pad(batch):
        return {
            "padded": torch.nn.utils.rnn.pad_sequence([torch.ones(1 + n % 9) for n in batch["id"]], batch_first=True)
        }

    source = data.table(1100).with_transform(pad)
    batches = list(loader_over(source, 7, {"shuffle_buffer": buffer}))
    assert sum(batch["padded"].sum() for batch in batches) == sum(1 + n % 9 for n in range(1100))
    assert buffer or data.exactly(batches) == data.exactly(list(torch.utils.data.DataLoader(source, 7)))


def test_a_state_of_litdata_is_named(tmp_path):
    source = litdata.StreamingDataset(str(write_litdata(tmp_path, 8)))
    for state in source.state_dict(4, 1, 4), litdata.StreamingDataLoader(source).state_dict():
        with pytest.raises(ResumableError, match="state of litdata"):
            loader_over(source).load_state_dict(state)
