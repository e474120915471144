import litdata
import pytest
from litdata import CombinedStreamingDataset, StreamingDataset

from resumable import ResumableDataset, ResumableError, mix
from resumable.testing import assert_resumes_exactly
from tests.support import data
from tests.support.chunks import item, write_litdata
from tests.support.data import flat, ids, loader_over

pytestmark = pytest.mark.filterwarnings("ignore")


def test_combined_datasets_become_a_mixture(tmp_path):
    large = StreamingDataset(str(write_litdata(tmp_path / "a", 90)), shuffle=True)
    small = StreamingDataset(str(write_litdata(tmp_path / "b", map(item, range(1000, 1030)))), shuffle=True)
    whole = CombinedStreamingDataset([large, small])
    rows = flat(ids(loader_over(whole, lanes=2)))
    assert sorted(rows) == [*range(90), *range(1000, 1030)]
    assert sum(row >= 1000 for row in rows[:40]) == 10
    assert len(loader_over(whole, lanes=2)) == 30
    weighted = CombinedStreamingDataset([large, small], weights=[1, 1], iterate_over_all=False)
    assert len(flat(ids(loader_over(weighted)))) == 61
    for source in (whole, weighted, mix({"chunks": large, "table": data.numbers(50)})):
        assert_resumes_exactly(lambda: loader_over(source, lanes=2, collate_fn=list))  # noqa: B023


has_policies = pytest.mark.skipif(litdata.__version__ == "0.2.76", reason="it has no policies or schedules")


def combined(folder, **options):
    members = [write_litdata(folder / str(size), map(item, range(size * 10, size * 11))) for size in (200, 20)]
    return CombinedStreamingDataset(
        [StreamingDataset(str(each)) for each in members], **{"weights": [0.5, 0.5], **options}
    )


@pytest.mark.quick_cases(1)
@has_policies
@pytest.mark.parametrize(
    "options",
    [
        {"exhaustion_policy": "redistribute"},
        {"exhaustion_policy": ["redistribute", "repeat"], "max_repeats": 2},
        {"exhaustion_policy": "reshuffle_on_repeat", "max_repeats": [0, 1]},
    ],
)
def test_exhaustion_policies_give_litdatas_rows(options, tmp_path):
    source = combined(tmp_path, **options)
    rows = flat(ids(loader_over(source, lanes=2)))
    assert sum(row < 2000 for row in rows[:24]) == 12
    assert_resumes_exactly(lambda: loader_over(source, 16, lanes=2), cuts=2)
    assert sorted(rows) == sorted(row["id"] for row in source)


@has_policies
def test_a_source_can_repeat_until_another_stops(tmp_path):
    rows = flat(ids(loader_over(combined(tmp_path, exhaustion_policy=["stop", "repeat"]))))
    assert sorted(row for row in rows if row >= 2000) == list(range(2000, 2200))
    assert len(rows) == 400


@has_policies
def test_weights_that_move_are_refused(tmp_path):
    loader = loader_over(source := combined(tmp_path))
    source.set_weights([0.9, 0.1])
    with pytest.raises(ResumableError, match='on_change="continue"'):
        iter(loader)
    with pytest.raises(ResumableError, match='on_change="continue"'):
        ResumableDataset(combined(tmp_path / "scheduled", weights={0: [1, 0], 50: [0, 1]}))
    with pytest.raises(ResumableError, match="cannot be kept"):
        ResumableDataset(combined(tmp_path / "mixed", exhaustion_policy=["stop", "redistribute"]))
