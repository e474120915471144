"""What the processes of one dataset share."""

import warnings

import pytest
from torch.utils.data import DataLoader

from resumable import ResumableDataset, ResumableWarning


def test_a_later_worker_does_not_repeat_a_warning_about_the_set_up(monkeypatch):
    def raise_warnings(_):
        warnings.simplefilter("error", ResumableWarning)

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    options = {"num_workers": 1, "worker_init_fn": raise_warnings, "multiprocessing_context": "fork", "timeout": 60}
    loader = DataLoader(ResumableDataset(range(3)), batch_size=None, **options)
    with pytest.raises(ResumableWarning, match="no process group yet"):
        list(loader)
    assert list(loader) == [0, 1, 2]
