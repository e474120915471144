"""Map-style datasets, files of tokens, and the user's own shards."""

import random
import struct
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.store import serving
from resumable import Origin, ResumableDataset, ResumableError, StateMismatchError, from_shards, open_tokens
from resumable.testing import assert_resumes_exactly
from tests.support import data
from tests.support.data import advanced, flat, ids, loader_over, resumed

SHUFFLED = {"shuffle_buffer": 1}


class Numbers(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size, self.asked = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.asked.append(index)
        return {"id": index, "draw": random.random() + torch.rand(()).item() + np.random.rand()}


class InBatches(Numbers):
    def __getitems__(self, indices):
        self.asked.append(indices)
        return [{"id": index} for index in indices]


@pytest.mark.slow
@given(st.integers(1, 60), st.integers(1, 4), st.booleans())
@settings(max_examples=15)
def test_a_map_style_dataset_gives_each_row_once_and_every_cut_resumes(size, lanes, shuffled):
    def make():
        return loader_over(Numbers(size), 4, {"shuffle_buffer": int(shuffled)}, lanes=lanes)

    assert sorted(flat(ids(make()))) == list(range(size))
    assert len(make()) == len(ids(make()))
    data.assert_resumes_at_every_step(make)


def test_a_billion_rows_start_at_once_and_a_resume_reads_nothing_twice():
    dataset = Numbers(10**9)
    tracemalloc.start()
    state = advanced(loader_over(dataset, 50, SHUFFLED), 4).state_dict()
    advanced(resumed(loader_over(dataset, 50, SHUFFLED), state), 4)
    del dataset.asked[216:232], dataset.asked[:16]  # each job first reads its sample
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(dataset.asked) == len(set(dataset.asked)) == 400
    assert {index // 10**8 for index in dataset.asked} == set(range(10))
    assert peak < 5_000_000


def test_epochs_and_seeds_give_other_orders_and_workers_do_not():
    loader = loader_over(Numbers(50), dataset=SHUFFLED, lanes=2)
    first, second = ids(loader), ids(loader)
    assert first != second
    assert first != ids(loader_over(Numbers(50), dataset={**SHUFFLED, "seed": 1}, lanes=2))
    assert first == ids(loader_over(Numbers(50), dataset=SHUFFLED, num_workers=2))


def test_a_batch_is_asked_for_at_once():
    dataset = InBatches(5000)
    assert ids(loader_over(dataset, 300)) == dataset.asked[16:]  # after the sample


def test_another_list_is_refused_and_a_list_is_not_changed():
    rows = [{"id": number, "tokens": [1]} for number in range(9)]
    state = advanced(loader_over(rows, collate_fn=lambda batch: batch[0]["tokens"].append(2)), 1).state_dict()
    assert rows[0]["tokens"] == [1]
    with pytest.raises(StateMismatchError, match=r"'id' has \['0', .* in the state, and 'id' has \['8', "):
        resumed(loader_over(rows[::-1]), state)


def raw(path, tokens):
    tokens.tofile(path := path.with_suffix(".npy"))
    return path, tokens.dtype


def npy(path, tokens):
    np.save(path := path.with_suffix(".npy"), tokens.astype(">u4"))
    return path, None


def llmc(path, tokens):
    path.write_bytes(np.array([20240520, 1, len(tokens), *[0] * 253], np.int32).tobytes() + tokens.tobytes())
    return path, None


def megatron(path, tokens):
    tokens.astype(np.int32).tofile(path)
    sizes = struct.pack("<QQiqqq", 1, 2, len(tokens), 0, 0, 1)
    path.with_suffix(".idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QB", 1, 4) + sizes)
    return path, None


def token_files(folder, write, sizes=(1003, 3, 517)):
    arrays = [np.arange(size, dtype=np.uint16) + 20_000 * number for number, size in enumerate(sizes)]
    paths, dtypes = zip(*(write(folder / f"{number}.bin", each) for number, each in enumerate(arrays)), strict=True)
    return paths, dtypes[0], flat(each[: len(each) // 10 * 10].reshape(-1, 10).tolist() for each in arrays)


def rows_of(loader):
    return flat(batch["input_ids"].tolist() for batch in loader)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("write", [raw, npy, llmc, megatron])
def test_token_files(write, remote, tmp_path, caplog):
    paths, dtype, expected = token_files(tmp_path, write)
    with serving(tmp_path) as store:
        paths = [f"{store.url}/{path.name}" for path in paths] if remote else paths
        source = open_tokens(paths, 10, dtype=dtype)
        assert (source.tokens_left, "leaves out 13 tokens" in caplog.text) == (13, True)
        assert rows_of(loader_over(source)) == expected
        assert next(iter(ResumableDataset(source)))["input_ids"].dtype == torch.int64
        source = open_tokens(paths, 10, dtype=dtype, shuffle=True)
        loader = loader_over(source, 16, num_workers=2)
        shuffled = rows_of(loader)
        assert shuffled != sorted(shuffled) == expected
        assert len(loader) == 10
        assert_resumes_exactly(lambda: loader_over(source, 16, lanes=2), cuts=2)


def test_token_rows_are_shuffled_over_all_files_and_know_their_origin(tmp_path):
    token_files(tmp_path, raw, [2000] * 3)
    loader = loader_over(open_tokens(tmp_path / "*.npy", 10, dtype="uint16", shuffle=True), 30)
    firsts = next(iter(loader))["input_ids"][:, 0].tolist()
    assert loader.origins() == [(Origin(None, f"{each // 20_000}.npy", each % 20_000 // 10),) for each in firsts]
    assert {each // 20_000 for each in firsts} == {0, 1, 2}


def test_token_files_may_differ_in_dtype(tmp_path):
    np.save(tmp_path / "0.npy", np.arange(20, dtype=np.uint16))
    np.save(tmp_path / "1.npy", np.arange(70_000, 70_020, dtype=np.int32))
    (batch,) = loader_over(open_tokens(tmp_path / "*.npy", 10, shuffle=True), 4)
    assert sorted(batch["input_ids"].flatten().tolist()) == [*range(20), *range(70_000, 70_020)]


def test_token_files_that_cannot_be_trusted_are_refused(tmp_path):
    (odd, *_), _, _ = token_files(tmp_path, raw)
    headed, _ = llmc(tmp_path / "headed.bin", np.arange(50, dtype=np.uint16))
    (tmp_path / "cut.bin").write_bytes(headed.read_bytes()[:-8])
    np.save(tmp_path / "floats.npy", np.zeros(50))
    megatron(tmp_path / "indexed.bin", np.arange(50))
    for path, options, named in [
        (odd, {}, 'no header.*dtype="uint16"'),
        (odd, {"dtype": "uint32"}, "2,006 bytes, which does not fit"),
        (odd, {"dtype": "text"}, "integer type"),
        (headed, {"dtype": "uint32"}, "states that its tokens are uint16"),
        (tmp_path / "cut.bin", {}, "the 50 tokens"),
        (tmp_path / "floats.npy", {}, "no tokens"),
        (tmp_path / "indexed.idx", {}, "Pass the .bin"),
        (tmp_path / "none-*.bin", {}, "is no file"),
    ]:
        with pytest.raises(ResumableError, match=named):
            open_tokens(path, 10, **options)
    state = advanced(loader_over(open_tokens(odd, 10, dtype="uint16")), 1).state_dict()
    np.ones(1003, np.uint16).tofile(odd)
    with pytest.raises(StateMismatchError, match="source is"):
        resumed(loader_over(open_tokens(odd, 10, dtype="uint16")), state)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.integers(0, 90), min_size=1, max_size=4).filter(sum), st.integers(1, 5), st.integers(0, 20))
@settings(max_examples=15)
def test_own_shards_give_each_row_once_and_every_cut_resumes(sizes, lanes, buffer):
    def read(shard, start):
        for number in range(shard["first"] + start, shard["first"] + shard["size"]):
            yield {"id": number, "draw": random.random()}

    source = from_shards([{"first": sum(sizes[:place]), "size": size} for place, size in enumerate(sizes)], read)
    assert sorted(flat(ids(loader_over(source, 9, {"shuffle_buffer": buffer}, lanes=lanes)))) == list(range(sum(sizes)))
    data.assert_resumes_at_every_step(lambda: loader_over(source, 9, {"shuffle_buffer": buffer}, lanes=lanes))


def test_own_shards_resume_near_their_position_and_are_checked():
    starts = []

    def make(rows):
        return loader_over(from_shards(["a.rec"], lambda shard, start: starts.append(start) or rows(start)), 100)

    state = advanced(make(lambda start: range(start, 10**6)), 50).state_dict()
    assert next(iter(resumed(make(lambda start: range(start, 10**6)), state)))[0] == 5000
    assert starts == [0, 4991]
    with pytest.raises(StateMismatchError, match=r"shard 'a\.rec'"):
        next(iter(resumed(make(lambda start: range(10**6)), state)))  # it ignores `start`
    for arguments in (("a.rec", print), ({"a", "b"}, print), ([], print), (["a"], None)):
        with pytest.raises(ResumableError, match=r"must be|empty"):
            from_shards(*arguments)


@pytest.mark.parametrize("dtypes", [(">u2", ">u2"), (">u2", "<i4"), ("u1", "<u2")])
def test_token_files_keep_their_values_in_any_byte_order_and_width(tmp_path, dtypes):
    paths = [tmp_path / f"{number}.npy" for number in range(2)]
    for number, dtype in enumerate(dtypes):
        np.save(paths[number], np.arange(12 * number, 12 * number + 12).astype(dtype))
    (batch,) = loader_over(open_tokens(paths, 4), batch_size=6)
    assert batch["input_ids"].flatten().tolist() == list(range(24))
