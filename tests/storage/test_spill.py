"""A spill returns all its items or none, and stays within its limits."""

import multiprocessing
import resource
import shutil
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resumable.storage import spill
from resumable.storage.spill import Spill
from tests.support.ranks import run_ranks

LARGE = bytes(spill.BYTES_IN_MEMORY)


@pytest.fixture(autouse=True)
def no_other_spills(monkeypatch):
    monkeypatch.setattr(spill, "_sizes", {})


def spill_of(items):
    made = Spill()
    for item in items:
        made.add(item)
    return made


@given(st.lists(st.binary() | st.just(LARGE), max_size=4))
def test_items_return_in_order_and_free_their_space(items):
    made = spill_of(items)
    assert made.is_complete
    assert list(made.drain()) == items
    assert not spill._sizes


def test_its_file_has_no_name(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    made = spill_of([LARGE] * 2)
    assert not list(tmp_path.iterdir())
    assert list(made.drain()) == [LARGE] * 2


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_FILES", "MOST_SHARE_OF_FREE_SPACE"])
def test_a_limit_applies_to_all_spills_together(limit, monkeypatch):
    usage = shutil.disk_usage(tempfile.gettempdir())._replace(free=1000 * len(LARGE))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    room_for_two = {"MOST_BYTES": 2.5 * len(LARGE), "MOST_FILES": 2, "MOST_SHARE_OF_FREE_SPACE": 2.5 / 1000}
    monkeypatch.setattr(spill, limit, room_for_two[limit])
    spills = [spill_of([LARGE]) for _ in range(3)]
    assert [made.is_complete for made in spills] == [True, True, False]
    del spills[0]
    spills[-1].add(b"late")
    assert not spills[-1].is_complete
    assert spill_of([LARGE]).is_complete


def test_a_missing_folder_drops_the_items(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert not spill_of([LARGE]).is_complete


@pytest.mark.parametrize("last", [LARGE, bytes(1000)], ids=["direct", "buffered"])
def test_a_failed_write_drops_the_items(last):
    def work(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(LARGE) + 100, resource.RLIM_INFINITY))
        made = spill_of([LARGE])
        was_complete = made.is_complete
        made.add(last)
        return was_complete, made.is_complete, spill._sizes

    assert run_ranks(1, work, join=False) == [(True, False, {})]


def test_a_partly_written_file_drops_the_items():
    def work(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(LARGE) // 2, resource.RLIM_INFINITY))
        return spill_of([LARGE]).is_complete

    assert run_ranks(1, work, join=False) == [False]


def test_a_forked_child_that_drops_its_copy_leaves_the_items_intact():
    items = [bytes([number % 256]) * 1000 for number in range(2000)]
    readers = [spill_of(items).drain()]
    first = next(readers[0])
    child = multiprocessing.get_context("fork").Process(target=readers.clear, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0
    assert [first, *readers[0]] == items
