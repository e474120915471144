"""Long frozen runs, and the proof that they notice a change to any constant of the format."""

import sys
from contextlib import suppress

import pytest
import torch

from resumable import ResumableError, ResumableWarning
from resumable.order.windows import Shuffle
from resumable.state.saved import FORMAT_VERSION
from tests.support.golden import FOLDER
from tests.support.long_golden import RUNS, begin, digest_of, resume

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
    ("sequence", "EMPTY_CYCLES", 8, "rare_repeats"),
    ("lines", "LEAST_BYTES_TO_CUT_BATCHES", 1 << 21, "large_lines"),
    ("lines", "LEAST_BYTES_TO_CUT_BATCHES", 1 << 19, "small_lines"),
    ("shards", "TABLE_ROWS", 1025, "table_chunks"),
    ("shards", "TABLE_ROWS", 1025, "parquet_chunks"),
    ("parquet", "READ_BYTES", 5 << 20, "parquet_bytes"),
    ("tars", "CHUNK_ROWS", 65, "tar_rows"),
    ("tars", "CHUNK_BYTES", 1 << 21, "tar_bytes"),
    ("shards", "CHUNK_BYTES", 1 << 21, "remote_tokens"),
    ("reader", "SAMPLES", 31, "chunks"),
    ("reader", "SAMPLE_BYTES", 1 << 12, "chunks"),
    ("fingerprints", "DIGEST_BITS", 29, "table_chunks"),
    ("fingerprints", "SAMPLED_VALUES", 17, "generator_draws"),
]
OWN_COPIES = ("generated", "lane", "tars")  # another module has a constant of the same name and value
REORDERED_IN_3 = {
    *("weights", "tokens", "other_weights", "inner_weights", "added_source", "dropped_source", "returned_source"),
    *("other_packer", "removed_token_file"),
}


def holds(version, name, folder):
    """Whether a frozen state resumes on its batches, and a fresh run still leads to them."""
    case, frozen = RUNS[version][name], torch.load(FOLDER / f"v{version}" / "long" / f"{name}.pt", weights_only=True)
    if resume(case, folder, frozen["state"]) != frozen["after"]:
        return False
    if version != FORMAT_VERSION and name in REORDERED_IN_3:
        return True
    given, _, following = begin(case, folder)
    return (digest_of(given), digest_of(following)) == (frozen["before"], frozen["after"])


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
        assert not holds(max(RUNS), name, tmp_path)
