"""What reaches the model. The oracle is its loss."""

import warnings

import pytest
import torch
import transformers
from transformers import DataCollatorForLanguageModeling, DataCollatorWithPadding

from resumable import Pipeline, ResumableDataLoader, ResumableDataset, ResumableError, batch_by_length, pack
from resumable.transformers import ResumableTrainer, ResumableTrainerMixin
from resumable.transformers.packed import PackedCollator
from tests.support import causal, llama
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")

DOCUMENTS = [{"input_ids": [1, 2, 3, 4, 5]}, {"input_ids": [6, 7, 8]}, {"input_ids": [9, 1]}, {"input_ids": [7, 9, 1]}]


def on(ranks, work):
    return run_ranks(ranks, work, limit=120, join=False)


def own_collator(rows):
    tokens = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": tokens, "labels": tokens.clone(), "attention_mask": torch.ones_like(tokens)}


def test_a_plain_loop_keeps_documents_apart():
    (batch,) = ResumableDataLoader(ResumableDataset(pack(DOCUMENTS, 8)), 2)
    assert llama.model()(**batch, use_cache=False).loss.item() == pytest.approx(llama.loss_apart(DOCUMENTS))
    joined = llama.model()(**batch, attention_mask=torch.ones(2, 8)).loss.item()
    assert joined != pytest.approx(llama.loss_apart(DOCUMENTS), abs=0.01)


def test_every_collator_keeps_documents_apart(tmp_path):
    def work(_):
        tokenizer = llama.tokenizer()
        tokenizer.pad_token = "<eos>"  # so that a collator which makes labels would drop those of real tokens
        ways = [
            {},
            {"processing_class": tokenizer},
            {"data_collator": DataCollatorWithPadding(tokenizer, pad_to_multiple_of=16)},
            {"data_collator": DataCollatorForLanguageModeling(tokenizer, mlm=False)},
            {"data_collator": own_collator},
        ]
        for way in ways:
            dataset, arguments = ResumableDataset(pack(DOCUMENTS, 8)), causal.arguments(tmp_path, max_steps=1)
            trainer = ResumableTrainer(llama.model(), arguments, train_dataset=dataset, **way)
            assert trainer.evaluate(dataset)["eval_loss"] == pytest.approx(llama.loss_apart(DOCUMENTS)), way
            assert trainer.train().training_loss == pytest.approx(llama.loss_apart(DOCUMENTS)), way

    on(1, work)


def test_a_collator_that_joins_documents_is_reported_before_the_first_step(tmp_path):
    def padding(rows):
        return {name: torch.nn.functional.pad(value, (0, 1)) for name, value in own_collator(rows).items()}

    def work(_):
        dataset, arguments = ResumableDataset(pack(DOCUMENTS, 8)), causal.arguments(tmp_path, max_steps=1)
        trainer = ResumableTrainer(llama.model(), arguments, train_dataset=dataset, data_collator=padding)
        warnings.filterwarnings("error", ".*attend to each other")
        with pytest.raises(Warning, match="data_collator changes the tokens"):
            trainer.train()
        assert trainer.state.global_step == 0

    on(1, work)


def test_flash_attention_gets_one_row():
    model = llama.model()
    model.config._attn_implementation_internal = "flash_attention_2"
    batch = PackedCollator.for_model(own_collator, model)(pack(DOCUMENTS, 8).head())
    assert batch["position_ids"].shape == (1, 16)
    assert llama.model()(**batch).loss.item() == pytest.approx(llama.loss_apart(DOCUMENTS))


class MeanOfScores(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def forward(self, input_ids, labels):
        return {"loss": labels.mean(), "logits": labels}


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_row_of_a_list_counts_once_in_an_evaluation(ranks, tmp_path):
    rows = [{"input_ids": [1], "labels": 0.0}] * 30 + [{"input_ids": [1] * 30, "labels": 10.0}] * 2

    def work(_):
        trainer = ResumableTrainer(
            MeanOfScores(),
            causal.arguments(tmp_path),
            compute_metrics=lambda result: {"rows": len(result.label_ids)},
        )
        metrics = trainer.evaluate(ResumableDataset(batch_by_length(rows, 30)))
        return metrics["eval_loss"], metrics["eval_rows"]

    assert on(ranks, work) == [(0.625, 32)] * ranks


@pytest.mark.parametrize("method", ["_get_train_sampler", "get_train_dataloader"])
def test_a_trainer_that_chooses_its_own_batches_is_refused(method, tmp_path):
    base = type("Own", (transformers.Trainer,), {method: lambda *_: torch.utils.data.DataLoader(range(4))})

    def work(_):
        with pytest.raises(ResumableError, match=f"chooses its batches itself, in {method}"):
            causal.train(tmp_path, kind=type("Mixed", (ResumableTrainerMixin, base), {}), max_steps=1)

    on(1, work)


@pytest.mark.parametrize("estimate", [None, 5, 20])
def test_epochs_with_a_decaying_schedule_use_the_estimate_and_keep_it(estimate, tmp_path, monkeypatch):
    source = Pipeline(causal.UNCOUNTED)

    def work(_):
        if estimate:  # one that is wrong
            monkeypatch.setattr(ResumableDataLoader, "estimate", lambda _: {"steps": estimate})
        steps, weights = causal.train(tmp_path, source, num_train_epochs=2)
        rows = [row for _, _, batches in steps for batch in batches for row in batch]
        assert sorted(rows) == sorted([number for number in range(35) if number % 5] * 2)
        rate = torch.load(tmp_path / "checkpoint-4" / "scheduler.pt")["_last_lr"][0]
        assert rate == pytest.approx(0.01 * (1 - 4 / (2 * (estimate or 14))))
        monkeypatch.setattr(ResumableDataLoader, "estimate", None)
        for step in (4, 17):
            resumed = causal.train(tmp_path, source, tmp_path / f"checkpoint-{step}", num_train_epochs=2)
            assert resumed == (steps[step:], weights)

    on(1, work)


def test_a_model_that_takes_no_positions_is_reported():
    with pytest.warns(Warning, match="takes no position_ids"):
        PackedCollator.for_model(own_collator, MeanOfScores())(pack(DOCUMENTS, 8).head())
