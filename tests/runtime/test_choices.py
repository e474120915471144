import pytest
from torch.utils.data import DataLoader

from resumable import ResumableDataLoader, ResumableDataset, ResumableError


@pytest.mark.parametrize("rank", ["0", "1"])
@pytest.mark.parametrize("kind", [DataLoader, ResumableDataLoader])
def test_a_launched_job_without_a_process_group_is_refused_unless_it_states_its_ranks(kind, rank, monkeypatch):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ResumableError, match="every process would read all the data"):
        list(kind(ResumableDataset(range(3)), batch_size=None))
    assert list(kind(ResumableDataset(range(3), rank=0, world_size=1), batch_size=None)) == [0, 1, 2]
