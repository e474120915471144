"""Accelerate keeps its state in the process, so each case runs in processes of its own."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import transformers

from resumable import ResumableDataset, ResumableError, batch_by_length, pack
from resumable.__main__ import main
from resumable.transformers import ResumableTrainer, ResumableTrainerMixin
from tests.support import causal
from tests.support.causal import COUNTED, UNCOUNTED, on, train
from tests.support.data import flat, loader_over
from tests.support.ranks import free_port

pytestmark = pytest.mark.filterwarnings("ignore")


def rows_in(steps):
    return flat(flat(batches) for _, _, batches in steps)


CASES = {
    "epochs": {"num_train_epochs": 2, "gradient_accumulation_steps": 3},
    "a part of an epoch": {"num_train_epochs": 1.5, "gradient_accumulation_steps": 4},
    "steps": {"max_steps": 8, "gradient_accumulation_steps": 5, "own": {"seed_steps": True, "lanes": 2}},
    "no length": {"source": UNCOUNTED, "max_steps": 8, "gradient_accumulation_steps": 4},
    "no length, epochs": {
        **{"source": UNCOUNTED, "num_train_epochs": 2, "lr_scheduler_type": "constant"},
        **{"gradient_accumulation_steps": 6, "dataloader_num_workers": 1},
    },
    "evaluation": {
        **{"num_train_epochs": 2, "gradient_accumulation_steps": 5, "eval_strategy": "epoch"},
        "own": {"eval_dataset": list(causal.rows(3))},
    },
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ranks"), [*((name, 1) for name in CASES), ("epochs", 2), ("no length", 2)])
def test_every_checkpoint_resumes_to_the_same_batches_and_weights(name, ranks, tmp_path):
    def work(_):
        steps, weights = train(tmp_path / "whole", **CASES[name])
        for step in range(1, len(steps) + 1):
            checkpoint = tmp_path / "whole" / f"checkpoint-{step}"
            assert train(tmp_path / "again", checkpoint=checkpoint, **CASES[name]) == (steps[step:], weights), step
        return steps

    by_rank = on(ranks, work)
    epochs = [epoch for _, epoch, _ in by_rank[0]]
    first = [row for steps in by_rank for row in rows_in(steps[: epochs.index(1) + 1])]
    assert sorted(first) == sorted(row["input_ids"][0] for row in CASES[name].get("source", COUNTED))
    assert epochs == sorted(set(epochs))
    assert len(epochs) == CASES[name].get("max_steps", len(epochs))
    assert epochs[-1] == pytest.approx(CASES[name].get("num_train_epochs", epochs[-1]), abs=0.1)


def test_the_epochs_of_a_sized_run_are_those_of_a_plain_trainer(tmp_path):
    def work(_):
        recording = causal.Recording(module := causal.model())
        settings = causal.arguments(tmp_path, **CASES["epochs"])
        transformers.Trainer(module, settings, train_dataset=list(COUNTED), callbacks=[recording]).train()
        return [[step[:2] for step in steps] for steps in (recording.steps, train(tmp_path, **CASES["epochs"])[0])]

    ((plain, ours),) = on(1, work)
    assert plain == ours


@pytest.mark.slow
def test_another_number_of_ranks_goes_on_with_the_same_sequence(tmp_path):
    options = {"num_train_epochs": 2, "dataloader_drop_last": True}
    on(2, lambda _: train(tmp_path, **options))
    ((steps, _),) = on(1, lambda _: train(tmp_path / "again", checkpoint=tmp_path / "checkpoint-3", **options))
    plain = loader_over(COUNTED, 2, lanes=2, collate_fn=lambda rows: [row["input_ids"][0] for row in rows])
    assert flat(batches for _, _, batches in steps) == [*plain, *plain][6:]
    assert [epoch for _, epoch, _ in steps][7::14] == [1, 2]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("ranks", [1, 2])
def test_evaluation_and_prediction_count_each_row_once(ranks, tmp_path):
    source = causal.rows(27).filter(lambda row: row["input_ids"][0] not in (1, 2, 3, 4, 20))
    expected = [row["input_ids"][0] for row in source]

    def plain(_):
        return transformers.Trainer(causal.model(), causal.arguments(tmp_path)).evaluate(list(source))["eval_loss"]

    (loss,) = on(1, plain)

    def work(_):
        def seen(prediction):
            return {"rows": sorted(prediction.label_ids[:, 0].tolist())}

        settings = causal.arguments(tmp_path, dataloader_num_workers=2)
        trainer = ResumableTrainer(
            causal.model(), settings, eval_dataset=ResumableDataset(source), compute_metrics=seen
        )
        metrics = [trainer.evaluate() for _ in range(2)]
        assert [each["eval_rows"] for each in metrics] == [expected] * 2
        assert metrics[0]["eval_loss"] == pytest.approx(loss, rel=1e-5)
        return trainer.predict(ResumableDataset(source)).label_ids[:, 0].tolist()

    assert on(ranks, work) == [expected] * ranks


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("sized", [True, False])
def test_a_stock_checkpoint_is_adopted_only_at_an_epochs_end(sized, tmp_path):
    def work(_):
        data, options = list(COUNTED) if sized else causal.rows(28), {"per_device_train_batch_size": 7, "max_steps": 10}
        for folder, more in (("steps", {}), ("epochs", {"save_strategy": "epoch", "save_steps": 500})):
            settings = causal.arguments(tmp_path / folder, **options, **more)
            transformers.Trainer(causal.model(), settings, train_dataset=data).train()
        ours, _ = train(tmp_path, **options)
        within = tmp_path / "steps" / "checkpoint-6"
        with pytest.raises(ResumableError, match=r'middle of epoch 1.*on_change="restart"'):
            train(tmp_path, checkpoint=within, **options)
        with warnings.catch_warnings(record=True, action="always") as caught:
            again, _ = train(tmp_path, ResumableDataset(COUNTED, on_change="restart"), within, **options)
        assert sum("restarts" in str(each.message) for each in caught) == 1
        assert rows_in(again) == rows_in(ours[4:8])
        adopted, _ = train(tmp_path, checkpoint=tmp_path / "epochs" / "checkpoint-4", save_strategy="epoch", **options)
        assert adopted == ours[4:]

    on(1, work)


def test_missing_damaged_and_unfinished_checkpoints(tmp_path, capsys):
    def work(_):
        steps, _ = train(tmp_path, max_steps=4)
        (tmp_path / "checkpoint-4" / "trainer_state.json").unlink()
        assert train(tmp_path, checkpoint=True, max_steps=4)[0] == steps[3:]
        file, other = (tmp_path / f"checkpoint-{step}" / "resumable_state.pt" for step in (1, 2))
        for content in (other.read_bytes(), b"junk", None):
            file.write_bytes(content) if content else file.unlink()
            with pytest.raises(ResumableError, match=r"resumable_state\.pt.* is (missing|damaged)"):
                train(tmp_path, checkpoint=file.parent, max_steps=4)

    on(1, work)
    assert main(["inspect", str(tmp_path / "checkpoint-3")]) == 0
    assert "epoch 0, step 3, 6 rows" in capsys.readouterr().out


def test_what_cannot_work_is_refused(tmp_path):
    def work(_):
        with pytest.raises(ResumableError, match="every rank"):
            train(tmp_path, own={"last_step": "uneven"})
        with pytest.raises(ResumableError, match="ResumableTrainer"):
            train(tmp_path, kind=transformers.Trainer, max_steps=2, remove_unused_columns=True)

    def on_two_ranks(_):
        with pytest.raises(ResumableError, match="ResumableTrainer"):
            train(tmp_path, kind=transformers.Trainer, max_steps=2)

    on(1, work)
    on(2, on_two_ranks)


def test_a_run_changes_its_data_and_takes_packed_rows_and_batches_by_length(tmp_path):
    def work(_):
        before, _ = train(tmp_path, num_train_epochs=1)
        dataset, checkpoint = ResumableDataset(COUNTED, on_change="continue"), tmp_path / "checkpoint-4"
        after, _ = train(tmp_path / "more", dataset, checkpoint, own={"lanes": 3}, num_train_epochs=1)
        assert (sorted(rows_in(before[:4] + after)), after[-1][1]) == (list(range(28)), 1)
        assert len(train(tmp_path / "packed", pack(COUNTED, 12), max_steps=3)[0]) == 3
        assert len(rows_in(train(tmp_path / "lists", batch_by_length(COUNTED, 28), max_steps=4)[0])) == 28

    on(1, work)


def subclass_options(name):
    if name == "seq2seq":
        return transformers.Seq2SeqTrainer, {"arguments": transformers.Seq2SeqTrainingArguments}
    trl = pytest.importorskip("trl", reason="the oldest environment does without it")
    options = {"arguments": trl.SFTConfig, "bf16": False, "gradient_checkpointing": False}
    return trl.SFTTrainer, {**options, "own": {"processing_class": causal.tokenizer()}}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["seq2seq", "trl"])
def test_subclasses_of_the_trainer(name, tmp_path):
    base, options = subclass_options(name)
    options |= {
        "kind": type("Own", (ResumableTrainerMixin, base), {}),
        "num_train_epochs": 2,
        "per_device_train_batch_size": 7,
    }

    def work(_):
        steps, weights = train(tmp_path, **options)
        assert sorted(rows_in(steps)) == sorted([*range(28)] * 2)
        assert train(tmp_path, checkpoint=tmp_path / "checkpoint-5", **options) == (steps[5:], weights)
        if name == "trl":
            with pytest.raises(ResumableError, match="Tokenize the source"):
                train(tmp_path, COUNTED.select_columns(["unused"]), **options)

    on(1, work)


@pytest.mark.slow
def test_a_killed_torchrun_job_ends_on_the_same_weights(tmp_path):
    def launch(action):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        command = [*launcher, f"--master-port={free_port()}", "-m", "tests.support.causal", tmp_path / "job", action]
        return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=110)

    expected = on(2, lambda _: train(tmp_path / "whole", **causal.JOB))
    assert "SIGKILL" in launch("die").stderr
    assert (resumed := launch("resume")).returncode == 0, resumed.stderr
    for rank, (steps, weights) in enumerate(expected):
        assert 1 < steps[6][1] < 2  # the step in which it was killed
        assert json.loads((tmp_path / "job" / f"rank{rank}.json").read_text()) == json.loads(
            json.dumps([steps[6:], weights])
        )
