"""Long frozen runs, and the proof that they notice a change to any constant of the format."""

import sys
from contextlib import suppress

import pytest
import torch

from resumable import ResumableError, ResumableWarning
from resumable.order import shares
from resumable.order.windows import Shuffle
from tests.support.golden import FOLDER
from tests.support.long_golden import RUNS, begin, deep_turns, digest_of, resume

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.filterwarnings("error:.*other rows")]

# A module's last name, its constant, another value, and the run that must notice.
CONSTANTS = [
    ("assignment", "PIECES_PER_LANE", 5, "pieces"),
    ("assignment", "MOST_UNEVEN", 1.4, "even_sizes"),
    ("assignment", "MOST_UNEVEN", 1.6, "uneven_sizes"),
    ("assignment", "SIZE_CLASSES_A_DOUBLING", 5, "sizes"),
    ("packing", "LEAST_REAL_SHARE", 0.93, "lengths"),
    ("packing", "FULL_ENOUGH", 0.99, "fit"),
    ("packing", "POOL_TRIMS", 3, "fit"),
    ("quota", "WEIGHT_STEPS", 10**8, "weights"),
    ("windows", "USUAL_OPEN_SHARDS", 11, "open_shards"),
    ("windows", "STRATA", 33, "open_shards"),
    ("stages", "BLOCK_ROWS", 65, "slices"),
    ("stages", "ASYNC_BLOCK_ROWS", 257, "async_slices"),
    ("stages", "SELECT_BLOCK_ROWS", 1025, "select_slices"),
    ("generated", "ROWS_AT_ONCE", 65, "generator_draws"),
    ("lane", "ROWS_AT_ONCE", 65, "rows_at_once"),
    ("map_style", "RANGES", 257, "ranges"),
    ("source", "LARGEST_DEFAULT_BUFFER", 10_001, "chunks"),
    ("source", "REMOTE_BUFFER_TOKENS", 1 << 23, "remote_tokens"),
    ("mapped", "GROUP_SHUFFLE", Shuffle(70, 0, 16, True), "added_token_files"),
    ("pool", "BLOCK_DOCUMENTS", 129, "split"),
    ("pool", "POOL_DOCUMENTS", 1025, "fit"),
    ("pool", "MOST_POOL_TOKENS", 1 << 23, "fit_long"),
    ("packers", "FIT_POOL_ROWS", 5, "fit_short"),
    ("length_batches", "LENGTH_POOL_BATCHES", 33, "lengths"),
    ("members", "MEASURED_AT_ONCE", 65, "tokens"),
    ("base", "EMPTY_CYCLES", 8, "rare_repeats"),
    ("lines", "LEAST_BYTES_TO_CUT_BATCHES", 1 << 21, "large_lines"),
    ("lines", "LEAST_BYTES_TO_CUT_BATCHES", 1 << 19, "small_lines"),
    ("shards", "TABLE_ROWS", 1025, "table_chunks"),
    ("shards", "TABLE_ROWS", 1025, "parquet_chunks"),
    ("parquet", "READ_BYTES", 5 << 20, "parquet_bytes"),
    ("tars", "CHUNK_ROWS", 65, "tar_rows"),
    ("tars", "CHUNK_BYTES", 1 << 21, "tar_bytes"),
    ("tokens.shards", "CHUNK_BYTES", 1 << 21, "remote_tokens"),
    ("webdataset.shards", "CHUNK_ROWS", 65, "webdataset_rows"),
    ("webdataset.shards", "CHUNK_BYTES", 1 << 21, "webdataset_bytes"),
    ("reader", "SAMPLES", 31, "chunks"),
    ("reader", "SAMPLE_BYTES", 1 << 12, "chunks"),
    ("fingerprints", "DIGEST_BITS", 29, "table_chunks"),
    ("fingerprints", "SAMPLED_VALUES", 17, "generator_draws"),
    ("stateful", "STATEFUL_BLOCK_ROWS", 257, "stateful"),
    ("buckets", "LONGEST_WAIT_IN_ROWS", 4200, "buckets"),
    ("buckets", "LONGEST_WAIT_IN_LISTS", 131, "large_buckets"),
    ("recipes", "STEPS_A_RAMP", 1000, "schedule"),
    ("turns", "MOST_MEMBERS_IN_PLAIN_TURNS", 17, "many_members"),
    ("lines", "SMALL_CHUNK", 1 << 19, "json_chunks"),
    ("plain_json", "PROBED_BYTES", 1 << 17, "json_probe"),
    ("documents", "DOCUMENT_BUFFER", 10_001, "document_bounds"),
    ("documents", "DOCUMENTS_AT_ONCE", 4097, "document_bounds"),
    ("documents", "DOCUMENT_CHUNK_BYTES", 1 << 19, "document_bytes"),
    ("mapped", "PLACES_AT_ONCE", 4097, "local_tokens"),
    ("mapped", "PLACES_A_SAMPLE", 17, "local_tokens"),
    ("rotation", "GOLDEN_TURN", 40_000, "rotated_rows"),
    ("rotation", "TURN_STEPS", 1 << 15, "rotated_bytes"),
    ("rotation", "MOST_GENERATED_ROWS_PASSED", 100, "rotated_strides"),
    ("stream", "PICKS_BETWEEN_DROPS", 100, "left_source"),
    ("skipped_rows", "LARGEST_FOUND_SKIP", 300, "found_skip"),
]
OWN_COPIES = (
    "generated",
    "lane",
    "tars",
    "webdataset.shards",
)  # another module has a constant of the same name and value
REORDERED_IN = {
    3: {
        *("weights", "tokens", "other_weights", "inner_weights", "added_source", "dropped_source", "returned_source"),
        *("other_packer", "removed_token_file"),
    },
    5: {"ranges", "sampled_rows"},
    7: {"rotated_row_groups"},
}


def frozen_run(version, name):
    return torch.load(FOLDER / f"v{version}" / "long" / f"{name}.pt", weights_only=True)


def holds(version, name, folder):
    """Whether a frozen state resumes on its batches, and a fresh run still leads to them."""
    case, frozen = RUNS[version][name], frozen_run(version, name)
    if resume(case, folder, frozen["state"]) != frozen["after"]:
        return False
    if version == max(RUNS):
        given, _, following = begin(case, folder)
        fresh = {"before": digest_of(given), "after": digest_of(following)}
    else:  # the fresh run is made in the test of today's format
        is_reordered = any(version < later and name in names for later, names in REORDERED_IN.items())
        fresh = frozen if is_reordered else frozen_run(max(RUNS), name)
    return (fresh["before"], fresh["after"]) == (frozen["before"], frozen["after"])


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in RUNS for name in RUNS[version]])
def test_a_long_run_keeps_its_batches(version, name, tmp_path):
    assert holds(version, name, tmp_path)


@pytest.mark.parametrize(("home", "constant", "value", "name"), CONSTANTS, ids=str)
def test_another_value_of_a_constant_is_noticed(home, constant, value, name, tmp_path, monkeypatch):
    RUNS[max(RUNS)][name].loaders[-1](tmp_path)  # it imports the adapter
    ours = [
        module for path, module in sys.modules.items() if path.startswith("resumable.") and constant in vars(module)
    ]
    (released,) = [vars(module)[constant] for module in ours if module.__name__.endswith(f".{home}")]
    for module in ours:
        if vars(module)[constant] is released and (module.__name__.endswith(f".{home}") or home not in OWN_COPIES):
            monkeypatch.setattr(module, constant, value)
    with suppress(ResumableError, ResumableWarning):
        for version in (4, max(RUNS)):  # some constants apply only to the runs of an earlier format
            (folder := tmp_path / str(version)).mkdir()
            if name in RUNS[version] and not holds(version, name, folder):
                return
        pytest.fail("No frozen run has noticed it.")


def test_a_mixture_of_thousands_of_sources_keeps_its_turns():
    assert deep_turns() == (FOLDER / "v3" / "long" / "deep_turns.txt").read_text()


@pytest.mark.parametrize("depth", range(len(shares._STRIDES)))
def test_another_stride_is_noticed(depth, tmp_path, monkeypatch):
    strides = list(shares._STRIDES)
    strides[depth] += 0.18
    monkeypatch.setattr(shares, "_STRIDES", strides)
    monkeypatch.setattr(shares, "_stride", shares._stride.__wrapped__)
    assert deep_turns() != (FOLDER / "v3" / "long" / "deep_turns.txt").read_text()
    if depth < 4:
        assert not holds(3, "12_sources_16_lanes", tmp_path)
