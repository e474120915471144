"""The interface that training stacks use, as a new stack would use it."""

import pytest

from resumable.errors import OptionError
from resumable.interface import StackLoader, StackSettings, stack_loader
from tests.support import data
from tests.support.data import flat, ids, loader_over

SOURCE = data.numbers(40, shards=4).shuffle(seed=1, buffer_size=8)


def make(source=SOURCE):
    loader = loader_over(source, batch_size=4)
    control = stack_loader(loader)
    control.configure(StackSettings(saves_state=True))
    return loader, control


def test_every_method_is_documented_and_implemented():
    methods = {name: method for name, method in vars(StackLoader).items() if not name.startswith("_")}
    assert all(method.__doc__ for method in methods.values())
    assert {name for name in vars(type(make()[1])) if not name.startswith("_")} == set(methods)


def test_a_state_leaves_out_held_batches_until_they_are_released():
    whole = ids(make()[0])
    loader, control = make()
    batches = iter(loader)
    next(batches)
    control.hold()
    next(batches)
    assert control.info().is_holding
    held = control.state_dict(gather=True)
    control.release()
    for state, consumed in (held, 1), (control.state_dict(gather=True), 2):
        resumed = make()[0]
        resumed.load_state_dict(state)
        assert ids(resumed) == whole[consumed:]


def test_moving_to_an_earlier_position_repeats_the_batches_after_it():
    whole = ids(make()[0])
    loader, control = make()
    batches = iter(loader)
    next(batches)
    position = control.position()
    assert (position.epoch, position.step, position.has_begun) == (0, 1, True)
    list(batches)
    control.move_to(position._replace(batches_to_skip=2))
    assert ids(loader) == whole[3:]


@pytest.mark.parametrize("from_state", [False, True])
def test_a_new_loader_continues_the_same_data_and_starts_other_data(from_state):
    whole = ids(make()[0])
    old, old_control = make()
    next(iter(old))
    previous = old_control.state_dict(gather=True) if from_state else old_control
    same, control = make()
    control.continue_from(previous, is_limited=False)
    assert ids(same) == whole[1:]
    other, control = make(data.numbers(12, shards=2))
    control.continue_from(previous, is_limited=False)
    assert sorted(flat(ids(other))) == list(range(12))


@pytest.mark.parametrize("owner", ["wrapper", "source"])
def test_reading_properties_moves_nothing(owner):
    source = data.numbers(40, shards=4).shuffle(seed=1, buffer_size=8)
    loader, control = make(source)
    next(iter(loader))
    before = loader._control._position
    (loader.dataset if owner == "wrapper" else source).set_epoch(3)
    assert (loader.epoch, loader.step, loader.source_names) == (3, 0, ["dataset"])
    control.info()
    assert loader._control._position is before
    assert (control.position().epoch, loader.epoch, loader.step) == (3, 3, 0)


def test_options_that_are_set_later_apply_or_raise():
    expected = loader_over(SOURCE, batch_size=4, num_workers=2)
    loader = loader_over(SOURCE, batch_size=4, num_workers=1)
    loader.num_workers = 2
    assert ids(loader) == ids(expected)
    with pytest.raises(OptionError, match="last_step"):
        loader.last_step = "fill"
    for name in "lanes", "sync_timeout":
        with pytest.raises(AttributeError):
            setattr(loader, name, 2)
