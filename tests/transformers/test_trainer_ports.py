"""`ResumableTrainer` over a script's own dataset, with the stock Trainer as the oracle."""

import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from transformers import DataCollatorForLanguageModeling, Trainer, TrainerCallback

from resumable import Pipeline, ResumableDataLoader, ResumableDataset, ResumableError, pack
from resumable.__main__ import main
from resumable.transformers import ResumableTrainer, ResumableTrainerMixin
from tests.support import causal, llama
from tests.support.causal import on
from tests.support.data import flat
from tests.support.torch_programs import ByEpoch
from tests.transformers.test_model_inputs import inputs_of, stock_model
from tests.transformers.test_trainer_options import IS_NEW, TABLE

pytestmark = pytest.mark.filterwarnings("ignore")


class Rates(TrainerCallback):
    def __init__(self):
        self.rates = []

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        self.rates.append(optimizer.param_groups[0]["lr"])


def train(kind, dataset, folder, checkpoint=None, own=None, **options):
    """Each step's number, batches and learning rate, and the weights."""
    model = llama.model()
    recording = causal.Recording(model)
    rates = Rates()
    arguments = causal.arguments(folder, **{"num_train_epochs": 2, **options})
    trainer = kind(model=model, args=arguments, train_dataset=dataset, callbacks=[recording, rates], **own or {})
    trainer.train(checkpoint and str(folder / f"checkpoint-{checkpoint}"))
    steps = [(step, batches, rate) for (step, _, batches), rate in zip(recording.steps, rates.rates, strict=True)]
    return steps, llama.weights(model)


class Frames(torch.utils.data.Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 16

    def __getitem__(self, index):
        tokens = [index + 16 * self.epoch, 1]
        return {"input_ids": tokens, "labels": tokens}


class Streamed(Frames, torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(self.__getitem__, range(16))


class OwnSampler(Trainer):
    def _get_train_sampler(self, *_):
        return ByEpoch(len(self.train_dataset))


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        loader = torch.utils.data.DataLoader(self.train_dataset, 3, collate_fn=self.data_collator)
        return self.accelerator.prepare(loader)


PORTS = {
    "table": (Trainer, lambda: TABLE, {}),
    "accumulation": (Trainer, lambda: TABLE, {"gradient_accumulation_steps": 4, "data_seed": 3}),
    "set_epoch": (Trainer, Frames, {}),
    "class": (Trainer, Streamed, {}),
    "sampler": (OwnSampler, lambda: TABLE, {}),
    "loader": (OwnLoader, lambda: TABLE.remove_columns("unused"), {}),
}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PORTS)
def test_it_trains_as_stock_and_resumes(name, ranks, tmp_path):
    stock, dataset, options = PORTS[name]
    kind = type("Own", (ResumableTrainerMixin, stock), {})

    def work(_):
        steps, weights = train(kind, dataset(), tmp_path, **options)
        assert (tmp_path / "checkpoint-1" / "resumable_state.pt").exists()
        expected = train(stock, dataset(), tmp_path / "stock", save_strategy="no", **options)[0]
        if (name, ranks) == ("set_epoch", 2):  # on several ranks, Accelerate sets only the sampler's epoch
            expected[4:] = [(step, [[row % 16 + 16 for row in rows]], rate) for step, (rows,), rate in expected[4:]]
        assert steps == expected
        for step in (1, len(steps) // 2, len(steps) - 1):
            assert train(kind, dataset(), tmp_path, step, save_strategy="no", **options) == (steps[step:], weights)

    on(ranks, work)


def test_group_by_length_resumes(tmp_path):
    options = {"train_sampling_strategy": "group_by_length"} if IS_NEW else {"group_by_length": True}

    def work(_):
        steps, weights = train(ResumableTrainer, TABLE, tmp_path, **options)
        assert sorted(flat(flat(batches for _, batches, _ in steps))) == sorted([*range(23)] * 2)
        assert train(ResumableTrainer, TABLE, tmp_path, 15, **options) == (steps[15:], weights)

    on(1, work)


@pytest.mark.parametrize("step", [5, 12])
def test_a_stock_checkpoint_resumes_as_in_stock(step, tmp_path):
    def work(_):
        steps, _ = train(Trainer, TABLE, tmp_path)
        assert train(ResumableTrainer, TABLE, tmp_path, step)[0] == steps[step:]

    on(1, work)


def test_a_wrapped_dataset_gets_its_set_epoch(tmp_path):
    def work(_):
        steps, _ = train(ResumableTrainer, ResumableDataset(Frames()), tmp_path, num_train_epochs=3, save_strategy="no")
        assert sorted(flat(flat(batches for _, batches, _ in steps))) == list(range(48))

    on(1, work)


class Pairing:
    first = None

    def __call__(self, row):
        first, self.first = self.first, row["input_ids"] if self.first is None else None
        return [{"input_ids": first + row["input_ids"]}] if first else []

    def state_dict(self):
        return {"first": self.first}

    def load_state_dict(self, state):
        self.first = state["first"]


@pytest.mark.parametrize(
    "join", [lambda rows: pack(rows, 2, separate=False), lambda rows: Pipeline(rows).stateful(Pairing)]
)
def test_no_shuffle_goes_beneath_a_stage_that_joins_neighbors(join, tmp_path):
    def work(_):
        dataset = ResumableDataset(join([{"input_ids": [number]} for number in range(40)]))
        trainer = ResumableTrainer(llama.model(), causal.arguments(tmp_path), train_dataset=dataset)
        return sorted(flat(batch["input_ids"].tolist() for batch in trainer.get_train_dataloader()))

    assert on(1, work) == [[[number, number + 1] for number in range(0, 40, 2)]]


@pytest.mark.parametrize("source", [TABLE, causal.rows(23)], ids=["table", "stream"])
@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (2, 0)])
def test_evaluated_predictions_are_in_the_order_of_the_rows(source, ranks, workers, tmp_path):
    def work(_):
        arguments = causal.arguments(tmp_path, dataloader_num_workers=workers)
        trainer = ResumableTrainer(
            llama.model(), arguments, compute_metrics=lambda result: {"ids": result.label_ids[:, 0].tolist()}
        )
        return trainer.evaluate(ResumableDataset(source))["eval_ids"]

    assert on(ranks, work) == [list(range(23))] * ranks


@pytest.mark.parametrize("wrap", [ResumableDataset, list])
def test_a_seeded_masking_collator_resumes_with_the_same_masks(wrap, tmp_path):
    def work(_):
        tokenizer = llama.tokenizer()
        tokenizer.mask_token = "?"

        def run(checkpoint=None, seed=7):
            own = {"data_collator": DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.8, seed=seed)}
            rows = [{"input_ids": list(range(7 + number, 20 + number))} for number in range(12)]
            return train(ResumableTrainer, wrap(rows), tmp_path, checkpoint, own)[1]

        assert run(seed=8) != run() == run(3)

    on(1, work)


def sorted_and_filtered(folder):
    tokens = [[number % 60, 1] for number in range(60_000)]
    pq.write_table(pa.table({"input_ids": tokens, "labels": tokens, "rank": range(60_000)}), folder / "rows.parquet")
    rows = datasets.load_dataset("parquet", data_files=str(folder / "rows.parquet"), split="train", streaming=True)
    return rows.filter(lambda rank: rank > 20_000 or rank % 100 == 0, input_columns="rank")


def test_the_estimate_samples_all_of_a_sorted_file(tmp_path):
    loader = ResumableDataLoader(ResumableDataset(sorted_and_filtered(tmp_path)), 100)
    assert loader.estimate()["steps"] == pytest.approx(402, rel=0.05)


def test_steps_past_a_low_estimate_keep_a_rate_above_0(tmp_path, monkeypatch):
    monkeypatch.setattr(ResumableDataLoader, "estimate", lambda _: {"steps": 4})

    def work(_):
        steps, weights = train(ResumableTrainer, ResumableDataset(causal.UNCOUNTED), tmp_path, num_train_epochs=1)
        assert [rate for _, _, rate in steps] == pytest.approx([0.01, 0.0075, 0.005] + [0.0025] * 11)
        again = train(ResumableTrainer, ResumableDataset(causal.UNCOUNTED), tmp_path, 6, num_train_epochs=1)
        assert again == (steps[6:], weights)

    on(1, work)


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU"))],
)
@pytest.mark.parametrize("bf16", [False, True])
def test_the_test_of_packed_documents_is_exact(device, bf16, tmp_path):
    def work(_):
        options = {"bf16": bf16, "use_cpu": device == "cpu"}
        inputs = inputs_of(stock_model("llama"), tmp_path, options=options)
        assert inputs["input_ids"].device.type == device
        sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        tokens = dict.fromkeys(("pad_token_id", "eos_token_id", "bos_token_id", "cls_token_id", "sep_token_id"), 0)
        config = transformers.ModernBertConfig(**sizes, **tokens, num_hidden_layers=2)
        with pytest.raises(ResumableError, match="does not keep the documents"):
            inputs_of(transformers.ModernBertForMaskedLM(config), tmp_path, options=options)

    on(1, work)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_train_batches_reach_training_step_on_the_device(tmp_path):
    class Checking(ResumableTrainer):
        def training_step(self, model, inputs, *args):
            devices.add(inputs["input_ids"].device.type)
            return super().training_step(model, inputs, *args)

    def work(_):
        for dataset in TABLE, ResumableDataset(TABLE):
            train(Checking, dataset, tmp_path, use_cpu=False, max_steps=2, accelerator_config={"non_blocking": True})
        return devices

    devices = set()
    assert on(1, work) == [{"cuda"}]


def test_inspect_shows_the_newest_checkpoint_of_an_output_dir(tmp_path, capsys):
    on(1, lambda _: train(ResumableTrainer, TABLE, tmp_path, max_steps=10, save_steps=5))
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    assert "checkpoint-10" in json.dumps(json.loads(capsys.readouterr().out))
