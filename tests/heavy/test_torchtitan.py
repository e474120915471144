from collections import Counter

import pytest
import torch

from resumable import ResumableError, pack
from resumable.torchtitan import ResumableTitanLoader
from tests.support import llama, titan
from tests.support.data import flat
from tests.support.ranks import DIED, run_ranks

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("torchtitan")]


def train(ranks, folder, **options):
    (folder / "data").mkdir(exist_ok=True)
    for part in range(5):
        (folder / "data" / f"{part}.txt").write_text("".join(f"w{9 * part + n} " * (2 + n) + "\n" for n in range(9)))
    return run_ranks(ranks, lambda _: titan.train(folder, **options), limit=200, join=False)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return train(2, tmp_path_factory.mktemp("whole"))


@pytest.mark.parametrize("async_mode", ["disabled", "async"])
def test_fsdp_killed_twice_ends_on_the_same_weights(async_mode, uninterrupted, tmp_path):
    for step in (4, 7):
        assert train(2, tmp_path, die_at=step, async_mode=async_mode) == [DIED] * 2
    assert train(2, tmp_path, async_mode=async_mode) == [(batches[6:], weights) for batches, weights in uninterrupted]


def test_tensor_parallel_ranks_get_the_same_batches(uninterrupted, tmp_path):
    assert train(4, tmp_path, die_at=4, tensor_parallel=2) == [DIED] * 4
    resumed = train(4, tmp_path, tensor_parallel=2)
    assert [batches for batches, _ in resumed] == [uninterrupted[rank // 2][0][2:] for rank in range(4)]


def test_it_resumes_on_another_number_of_ranks(uninterrupted, tmp_path):
    train(2, tmp_path, die_at=3)
    ((batches, _),) = train(1, tmp_path, steps=4)
    assert batches == [uninterrupted[0][0][2], uninterrupted[1][0][2]]


def build(source, rank=0, ranks=1, **options):
    config = ResumableTitanLoader.Config(source=lambda _: source, **options)
    return config.build(dp_world_size=ranks, dp_rank=rank, tokenizer=None, seq_len=8, local_batch_size=2)


def test_shifted_labels_give_the_loss_of_the_documents_apart():
    documents = [{"input_ids": [1, 2, 3, 4, 5]}, {"input_ids": [6, 7, 8]}]
    ((inputs, labels),) = build(documents, infinite=False)
    assert labels.tolist() == [[2, 3, 4, 5, -100, 7, 8, -100], [-100] * 8]
    logits = llama.model()(inputs["input"], position_ids=inputs["positions"], use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    assert loss.item() == pytest.approx(llama.loss_apart(documents))


def test_each_label_counts_once_in_an_epoch_on_uneven_ranks():
    documents = [{"input_ids": [1, 100 + number] * 4} for number in range(5)]

    def work(rank):
        return [labels.flatten().tolist() for _, labels in build(documents, rank, 2, infinite=False)]

    labels = Counter(flat(flat(run_ranks(2, work))))
    assert [labels[100 + number] for number in range(5)] == [4] * 5


def test_misuse_is_refused():
    with pytest.raises(ResumableError, match="Leave out dataset"):
        build([], dataset="c4")
    with pytest.raises(ResumableError, match="Leave out your pack"):
        build(pack([{"input_ids": [1]}], 4))
    with pytest.raises(ResumableError, match="gave no batch"):
        next(iter(build([{"input_ids": []}])))
