from types import SimpleNamespace

import pytest

from resumable.changes.layers import Layers, StagesInUseError
from resumable.state.given import Given


def stages(keeps_rows):
    return [SimpleNamespace(keeps_rows=keeps_rows)]


def test_consumed_rows_pass_through_a_stage_only_if_it_keeps_each_row():
    assert Layers(None, (), 1).take_off(stages(True), 0, Given(3), repeats=False) == Given(3)
    assert Layers(None, (), 1).take_off(stages(False), 0, Given(), repeats=False) == Given()
    with pytest.raises(StagesInUseError):
        Layers(None, (), 1).take_off(stages(False), 0, Given(3), repeats=False)
