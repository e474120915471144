"""Who chooses the epoch, and who keeps the position."""

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableDataLoader, ResumableDataset, ResumableError, mix
from tests.support import data
from tests.support.data import advanced, ids, resumed


def shuffled(first=0):
    return data.numbers(40, first=first).shuffle(seed=0, buffer_size=10)


def epochs_of(loader, steered, epochs):
    found = []
    for epoch in epochs:
        steered.set_epoch(epoch)
        found.append(ids(loader))
    return found


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", [StatefulDataLoader, ResumableDataLoader])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_set_epoch_on_the_wrapped_stream_is_followed(kind, workers):
    source, dataset = shuffled(), ResumableDataset(shuffled())
    found = epochs_of(kind(ResumableDataset(source), 4, **workers), source, [0, 1, 5, 0])
    assert found == epochs_of(kind(dataset, 4, **workers), dataset, [0, 1, 5, 0])
    assert len({str(each) for each in found}) == 3


@pytest.mark.parametrize("kind", [StatefulDataLoader, ResumableDataLoader])
@pytest.mark.parametrize("sets_first", [False, True])
def test_a_loaded_epoch_keeps_its_position_when_the_stream_is_set_to_it(kind, sets_first):
    source, again = shuffled(), shuffled()
    loader, other = kind(ResumableDataset(source), 4), kind(ResumableDataset(again), 4)
    whole = epochs_of(loader, source, [2])[0]
    source.set_epoch(1)
    ids(loader)
    source.set_epoch(2)
    state = advanced(loader, 3).state_dict()
    again.set_epoch(2 * sets_first)
    assert epochs_of(resumed(other, state), again, [2]) == [whole[3:]]


def test_members_of_a_mixture_must_be_set_to_one_epoch():
    a, b = shuffled(), shuffled(100)
    loader = ResumableDataLoader(ResumableDataset(mix({"a": a, "b": b})), 4)
    a.set_epoch(3)
    assert loader.epoch == 3
    b.set_epoch(2)
    with pytest.raises(ResumableError, match="different epochs"):
        iter(loader)


@pytest.mark.parametrize("make", [ResumableDataLoader, lambda dataset: DataLoader(dataset, num_workers=1)])
def test_the_state_of_a_dataset_that_a_loader_reads_is_refused(make):
    dataset = ResumableDataset(shuffled())
    advanced(make(dataset), 3)
    with pytest.raises(ResumableError, match=r"Save loader\.state_dict\(\)"):
        dataset.state_dict()


def test_a_state_in_the_dataset_is_not_passed_over_by_the_loader():
    dataset, other = ResumableDataset(shuffled()), ResumableDataset(shuffled())
    state = advanced(dataset, 8).state_dict()
    with pytest.raises(ResumableError, match=r"loader\.load_state_dict"):
        iter(ResumableDataLoader(resumed(other, state), 4))
    assert ids(DataLoader(other, 4)) == ids(DataLoader(ResumableDataset(shuffled()), 4))[2:]
