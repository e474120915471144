import dataclasses
import os
from collections import Counter

import pytest
import torch
from torchtitan.components.data.loader import BaseDataLoader, GrainDataLoader
from torchtitan.distributed import utils
from torchtitan.models.common.attention.attention import create_varlen_metadata_for_document

from resumable import ResumableError, pack
from resumable.torchtitan import ResumableTitanLoader
from tests.support import llama, titan
from tests.support.data import flat
from tests.support.option_tables import assert_classed, table_of
from tests.support.pages import ROOT, blocks, outputs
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


def build(source, rank=0, ranks=1, tokens=16, **options):
    config = ResumableTitanLoader.Config(source=lambda _: source, **options)
    sizes = {"max_context_length": 8, "num_tokens_per_microbatch": tokens}
    return config.build(dp_world_size=ranks, dp_rank=rank, tokenizer=None, **sizes)


def test_shifted_labels_give_the_loss_of_the_documents_apart():
    documents = [{"input_ids": [1, 2, 3, 4, 5]}, {"input_ids": [6, 7, 8]}]
    (batch,) = build(documents, infinite=False)
    assert batch.labels.tolist() == [2, 3, 4, 5, -100, 7, 8, -100, *[-100] * 8]
    assert (batch.loss_token_counts, batch.padding_mask.tolist()) == (6, [False] * 8 + [True] * 8)
    logits = llama.model()(batch.input[None], position_ids=batch.positions[None], use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits[0], batch.labels)
    assert loss.item() == pytest.approx(llama.loss_apart(documents))


def test_each_label_counts_once_in_an_epoch_on_uneven_ranks():
    documents = [{"input_ids": [1, 100 + number] * 4} for number in range(5)]

    def work(rank):
        return [batch.labels.tolist() for batch in build(documents, rank, 2, infinite=False)]

    labels = Counter(flat(flat(run_ranks(2, work))))
    assert [labels[100 + number] for number in range(5)] == [4] * 5


def test_misuse_is_refused():
    with pytest.raises(ResumableError, match="multiple of that"):
        build([], tokens=20)
    with pytest.raises(ResumableError, match='needs method="split"'):
        build([], max_num_documents=4, method="fit")
    with pytest.raises(ResumableError, match="Leave out your pack"):
        build(pack([{"input_ids": [1]}], 4))
    with pytest.raises(ResumableError, match="yielded no batch"):
        next(iter(build([{"input_ids": []}])))


SHORT = [{"input_ids": [number] * (1 + number % 3)} for number in range(1, 30)]


def test_no_microbatch_has_more_documents_than_the_attention_takes():
    batches = list(build(SHORT, max_num_documents=5, repeat=False))
    for batch in batches:
        create_varlen_metadata_for_document(
            batch.positions, padding_mask=batch.padding_mask, max_num_documents=5, max_context_length=8
        )
    assert max(int(((batch.positions == 0) & ~batch.padding_mask).sum()) for batch in batches) == 4
    assert flat(batch.input[~batch.padding_mask].tolist() for batch in batches) == flat(
        each["input_ids"] for each in SHORT
    )
    cut, resumed = (build(SHORT, max_num_documents=5, repeat=False) for _ in range(2))
    next(iter(cut))
    resumed.load_state_dict(cut.state_dict())
    assert [batch.input.tolist() for batch in resumed] == [batch.input.tolist() for batch in batches[1:]]


def test_tokens_are_counted_for_each_depth_of_prediction():
    (batch,) = build([{"input_ids": [1, 2, 3, 4, 5]}], num_mtp_layers=1, infinite=False)
    assert (batch.loss_token_counts.tolist(), batch.routing_token_counts.tolist()) == ([4, 3], [5, 4])


def test_a_dry_run_on_the_fake_backend_gets_batches():
    def work(_):
        os.environ["WORLD_SIZE"] = "8"
        utils.init_fake_mode(8, rank=3)
        loader = build(SHORT, rank=3, ranks=8)
        return len(next(iter(loader)).input), sorted(loader.state_dict())

    assert run_ranks(1, work, join=False) == [(16, ["buffers", "checksum", "format_version", "resumable"])]


def test_the_table_classes_every_field():
    assert_classed("torchtitan's loader", GrainDataLoader.Config)
    base = {field.name for field in dataclasses.fields(BaseDataLoader.Config)}
    assert base <= set(table_of("torchtitan's loader")["Honoured"])


def test_the_guides_code_runs(tmp_path):
    page = ROOT / "docs" / "guides" / "stacks" / "torchtitan.md"
    assert outputs(page, tmp_path) == [shown for _, shown in blocks(page)]
