import gc
import multiprocessing
from collections import defaultdict

import datasets
import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.s3 import s3_server

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The oracle would otherwise sleep for five seconds after each pass over shuffled Parquet.
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0

multiprocessing.set_forkserver_preload(["tests.support.forkserver"])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    by_test = defaultdict(list)
    for item in items:
        if item.get_closest_marker("quick_cases") and not item.get_closest_marker("slow"):
            by_test[item.function].append(item)
    for cases in by_test.values():
        (count,) = cases[0].get_closest_marker("quick_cases").args
        quick = {place * len(cases) // count for place in range(count)}
        for place in set(range(len(cases))) - quick:
            cases[place].add_marker(pytest.mark.slow)


def pytest_collection_finish():
    # The collector would else walk the libraries' million objects again and again, in every forked process too.
    gc.freeze()


@pytest.fixture(autouse=True)
def private_caches(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("caches")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder)


@pytest.fixture(autouse=True)
def unseeded_torch():
    """A loader follows the script's seed, and an earlier test may have set one."""
    torch.manual_seed(1 << 40)


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("resumable.storage.retry.FIRST_PAUSE", 0.002)
    monkeypatch.setattr(datasets.config, "STREAMING_READ_RETRY_INTERVAL", 0)
    monkeypatch.setattr(datasets.config, "STREAMING_READ_MAX_RETRIES", 1)


@pytest.fixture(scope="session")
def s3_process(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_process, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"):
        monkeypatch.setenv(name, s3_process.options["endpoint_url"])
    s3_process.fail(0)
    s3_process.downloads()
    return s3_process
