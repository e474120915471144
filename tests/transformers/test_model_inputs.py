"""What reaches the model. The oracle is its loss."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers import DataCollatorForLanguageModeling, DataCollatorWithPadding

from resumable import Pipeline, ResumableDataLoader, ResumableDataset, ResumableError, batch_by_length, mix, pack
from resumable.transformers import ResumableTrainer, ResumableTrainerMixin
from resumable.transformers.bounds import Bounds
from resumable.transformers.packed import PackedCollator
from tests.support import causal, llama
from tests.support.causal import on

pytestmark = pytest.mark.filterwarnings("ignore")

DOCUMENTS = [{"input_ids": [1, 2, 3, 4, 5]}, {"input_ids": [6, 7, 8]}, {"input_ids": [9, 1]}, {"input_ids": [7, 9, 1]}]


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
            dataset = ResumableDataset(pack(DOCUMENTS, 8), shuffle_buffer=0)
            arguments = causal.arguments(tmp_path, max_steps=1)
            trainer = ResumableTrainer(llama.model(), arguments, train_dataset=dataset, **way)
            assert trainer.evaluate(dataset)["eval_loss"] == pytest.approx(llama.loss_apart(DOCUMENTS)), way
            assert trainer.train().training_loss == pytest.approx(llama.loss_apart(DOCUMENTS)), way

    on(1, work)


def test_a_collator_that_joins_documents_is_refused_unless_the_text_is_plain(tmp_path):
    def padding(rows):
        return {name: torch.nn.functional.pad(value, (0, 1)) for name, value in own_collator(rows).items()}

    def work(_):
        with pytest.raises(ResumableError, match=r"data_collator changes the tokens.*separate=False"):
            inputs_of(llama.model(), tmp_path, data_collator=padding)
        assert inputs_of(llama.model(), tmp_path, separate=False, data_collator=padding)["input_ids"].shape == (2, 9)

    on(1, work)


def inputs_of(model, folder, separate=True, options=None, **way):
    """What the model gets in one step on the packed documents."""
    seen = []
    model.register_forward_pre_hook(lambda module, _, inputs: seen.extend([inputs] * module.training), with_kwargs=True)
    dataset = ResumableDataset(pack(DOCUMENTS, 8, separate=separate), shuffle_buffer=0)
    arguments = causal.arguments(folder, max_steps=1, save_strategy="no", **options or {})
    ResumableTrainer(model, arguments, train_dataset=dataset, **way).train()
    (inputs,) = seen
    return inputs


def test_flash_attention_gets_one_row():
    model = llama.model()
    model.config._attn_implementation_internal = "flash_attention_2"
    batch = Bounds.asked_for(model, None)(PackedCollator(own_collator, list)(pack(DOCUMENTS, 8).head()))
    assert batch["position_ids"].shape == (1, 16)
    assert llama.model()(**batch).loss.item() == pytest.approx(llama.loss_apart(DOCUMENTS))


LINEAR = {
    **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 8, "num_experts": 2},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    **{"num_experts_per_tok": 1, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
}
LEAKING = {
    **{"mamba": {}, "bloom": {}, "rwkv": {}},
    **{"lfm2": {"layer_types": ["conv", "full_attention"]}, "qwen3_next": LINEAR, "qwen3_5_text": LINEAR},
}


def stock_model(kind, seed=0, **options):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the model")
    torch.manual_seed(seed)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes, **heads, **options)
    )


@pytest.mark.parametrize("seed", [3, 8])
def test_a_leak_that_half_precision_mostly_hides_is_found(seed, tmp_path):
    def work(_):
        with pytest.raises(ResumableError, match="does not keep the documents"):
            inputs_of(stock_model("lfm2", seed, **LEAKING["lfm2"]), tmp_path, options={"bf16": True})

    on(1, work)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("kind", LEAKING)
def test_a_model_that_leaks_is_refused_and_takes_plain_text(kind, tmp_path):
    model = stock_model(kind, **LEAKING[kind])

    def work(_):
        before = llama.weights(model)
        for options in ({}, {"bf16": True}):
            with pytest.raises(ResumableError, match=r"(?s)does not keep the documents.*separate=False"):
                inputs_of(model, tmp_path, options=options)
        assert llama.weights(model) == before
        labels = inputs_of(model, tmp_path, separate=False)["labels"]
        assert labels.tolist() == [[1, 2, 3, 4, 5, 6, 7, 8], [9, 1, 7, 9, 1, -100, -100, -100]]

    on(1, work)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_mixture_of_experts_is_accepted(bf16, tmp_path):
    def work(_):
        return sorted(inputs_of(stock_model("mixtral", initializer_range=0.5), tmp_path, options={"bf16": bf16}))

    assert {"position_ids"} <= set(on(1, work)[0]) <= {*PLAIN_INPUTS, "num_items_in_batch"}


PLAIN_INPUTS = ["input_ids", "labels", "position_ids", "use_cache"]


class Recurrent(torch.nn.Module):
    """As the kernels of linear attention do, it starts anew only where `seq_idx` does, and takes only one row."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(10, 4)

    def forward(self, input_ids, labels, **kwargs):
        documents = kwargs.get("seq_idx", torch.zeros_like(input_ids))
        assert "seq_idx" not in kwargs or len(input_ids) == 1
        sums = (documents[:, :, None] == documents[:, None]).tril().float() @ self.embedding(input_ids)
        return {"loss": sums.square().mean(), "logits": sums}


class WithNamedBounds(Recurrent):
    def forward(self, input_ids, labels, cu_seqlens, max_seqlen):
        documents = torch.repeat_interleave(cu_seqlens.diff()).view(1, -1)
        outputs = super().forward(input_ids.view(1, -1), labels, seq_idx=documents)
        return {**outputs, "logits": outputs["logits"].view(*input_ids.shape, -1)}


def test_the_bounds_come_in_each_form_that_is_asked_for(tmp_path):
    bounds, lengths = [0, 5, 8, 10, 13, 16], []

    def asking(rows):
        lengths.append([row["seq_lengths"] for row in rows])
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    def work(_):
        inputs = inputs_of(Recurrent(), tmp_path)
        assert inputs["seq_idx"].tolist() == [[0] * 5 + [1] * 3 + [2] * 2 + [3] * 3 + [4] * 3]
        assert inputs["cu_seq_lens_q"].tolist() == inputs["cu_seq_lens_k"].tolist() == bounds
        assert inputs["max_length_q"] == inputs["max_length_k"] == 5
        inputs = inputs_of(WithNamedBounds(), tmp_path)
        assert (inputs["cu_seqlens"].tolist(), inputs["max_seqlen"]) == (bounds, 5)
        flattening = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
        inputs = inputs_of(llama.model(), tmp_path, data_collator=flattening)
        assert (inputs["cu_seq_lens_q"].tolist(), inputs["seq_idx"].shape) == (bounds, (1, 16))
        inputs_of(llama.model(), tmp_path, data_collator=asking)
        assert [[5, 3], [2, 3, 3]] in lengths

    on(1, work)


def test_context_parallelism_is_refused_for_packed_documents(tmp_path):
    def work(_):
        trainer = ResumableTrainer(llama.model(), causal.arguments(tmp_path))
        trainer.accelerator.state.parallelism_config = SimpleNamespace(cp_enabled=True, non_data_parallel_size=1)
        with pytest.raises(ResumableError, match=r"Context parallelism.*separate=False"):
            next(iter(trainer.get_eval_dataloader(ResumableDataset(pack(DOCUMENTS, 8)))))

    on(1, work)


def test_source_ids_reach_compute_loss_and_not_the_model(tmp_path):
    class Watching(ResumableTrainer):
        def compute_loss(self, model, inputs, **options):
            seen.append(inputs["source_ids"].tolist())
            return super().compute_loss(model, inputs, **options)

    def work(_):
        data = mix({"a": DOCUMENTS[:1], "b": DOCUMENTS[2:3]}, max_passes=1)
        dataset = ResumableDataset(pack(data, 8, source_ids=True))
        trainer = Watching(WithNamedBounds(), causal.arguments(tmp_path, max_steps=1), train_dataset=dataset)
        trainer.train()
        trainer.evaluate(dataset)
        return seen

    seen = []
    assert on(1, work) == [[[[0, 0, 0, 0, 0, 1, 1, -1]]] * 2]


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


@pytest.mark.quick_cases(1)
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


def test_a_model_that_cannot_be_asked_is_judged_by_its_signature(tmp_path):
    class Scoring(MeanOfScores):
        def forward(self, input_ids, labels):
            return {"loss": self.unused.sum()}

    class WithPositions(Scoring):
        def forward(self, input_ids, labels, position_ids):
            return super().forward(input_ids, labels)

    def work(_):
        with pytest.raises(ResumableError, match="does not keep the documents"):
            inputs_of(Scoring(), tmp_path)
        assert "position_ids" in inputs_of(WithPositions(), tmp_path)

    on(1, work)
