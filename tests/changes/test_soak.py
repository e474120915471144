import pytest

from tests.support.soak import soak


@pytest.mark.slow
def test_a_short_soak(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    changes, steps, tokens = soak(tmp_path, kills=15, stateful=True)
    assert changes >= 5
    assert tokens > steps > 100
