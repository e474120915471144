"""A Trainer that resumes logs the same figures and takes the same decisions as one that was never cut."""

import os
import signal
import time

import pytest
from transformers import EarlyStoppingCallback, TrainerCallback

from resumable import ResumableDataset, mix
from resumable.transformers import ResumableTrainer
from tests.support import causal, llama
from tests.support.causal import COUNTED, UNCOUNTED, logged, on

pytestmark = pytest.mark.filterwarnings("ignore")

STOPS = {"metric_for_best_model": "loss", "greater_is_better": True, "num_train_epochs": 9}
CASES = {
    "logs between saves": {"logging_strategy": "steps", "logging_steps": 3, "max_steps": 7, "eval_on_start": True},
    "logs by epoch": {"logging_strategy": "epoch", "eval_strategy": "epoch", "num_train_epochs": 2},
    "stops by epoch": {**STOPS, "eval_strategy": "epoch", "per_device_train_batch_size": 14},
    "stops by step": {**STOPS, "eval_strategy": "steps", "eval_steps": 2},
    "restores callbacks": {
        **{**STOPS, "eval_strategy": "steps", "eval_steps": 1},
        "restore_callback_states_from_checkpoint": True,
    },
}


def run(folder, checkpoint=None, callbacks=(), source=COUNTED, **options):
    stoppers = [EarlyStoppingCallback(2)] if "metric_for_best_model" in options else []
    trainer = ResumableTrainer(
        causal.model(),
        causal.arguments(folder, **{"per_device_train_batch_size": 5, **options}),
        train_dataset=ResumableDataset(source),
        eval_dataset=ResumableDataset(causal.rows(3)),
        callbacks=[*stoppers, *callbacks],
    )
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return trainer.state.global_step, trainer.state.best_metric, logged(trainer), llama.weights(trainer.model)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("name", "ranks"), [*((name, 1) for name in CASES), ("logs between saves", 2)])
def test_every_checkpoint_resumes_as_the_same_run(name, ranks, tmp_path):
    def work(_):
        whole = run(tmp_path / "whole", **CASES[name])
        assert 1 < whole[0] < 13
        for step in range(1, whole[0] + 1):
            causal.assert_same_run(
                run(tmp_path / "again", tmp_path / "whole" / f"checkpoint-{step}", **CASES[name]), whole
            )

    on(ranks, work)


@pytest.mark.slow
def test_a_sigterm_on_one_rank_saves_all_at_a_steps_end(tmp_path):
    options = {"logging_strategy": "epoch", "eval_strategy": "epoch", "num_train_epochs": 2, "save_strategy": "no"}

    class Signalling(TrainerCallback):
        def on_substep_end(self, args, state, *_, **__):
            if state.global_step == 1 and args.process_index:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(3.5)  # the Trainer waits three seconds before it acts

    def work(_):
        options.update(per_device_train_batch_size=2, gradient_accumulation_steps=2, enable_jit_checkpoint=True)
        assert run(tmp_path, callbacks=[Signalling()], **options)[0] == 2
        causal.assert_same_run(run(tmp_path, tmp_path / "checkpoint-2", **options), run(tmp_path, **options))

    if not hasattr(causal.TrainingArguments, "enable_jit_checkpoint"):
        pytest.skip("transformers 4 has no such option")
    on(2, work)


def test_intervals_that_are_shares_of_a_run_without_a_length(tmp_path):
    def work(_):
        shares = {"save_steps": 0.25, "eval_steps": 0.5, "logging_steps": 0.25}
        strategies = {"eval_strategy": "steps", "logging_strategy": "steps", "lr_scheduler_type": "constant"}
        _, _, rows, _ = run(
            tmp_path, source=UNCOUNTED, per_device_train_batch_size=7, num_train_epochs=2, **shares, **strategies
        )
        return [[row["step"] for row in rows if name in row] for name in ("loss", "eval_loss")]

    assert on(1, work) == [[[2, 4, 6, 8], [4, 8]]]
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"checkpoint-{step}" for step in (2, 4, 6, 8)]


def test_a_callback_steers_the_mixture_and_its_shares_are_logged(tmp_path):
    class Steering(TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **_):
            if state.global_step == 2:
                train_dataloader.set_weights({"a": 0, "b": 1})

    def work(_):
        source = mix({"a": COUNTED, "b": causal.rows(60)})
        options = {"source": source, "per_device_train_batch_size": 4, "max_steps": 4, "callbacks": [Steering()]}
        whole = run(tmp_path / "whole", logging_strategy="steps", logging_steps=2, **options)
        for step in (1, 2, 3):
            checkpoint = tmp_path / "whole" / f"checkpoint-{step}"
            causal.assert_same_run(
                run(tmp_path, checkpoint, logging_strategy="steps", logging_steps=2, **options), whole
            )
        return [row["data/b/share"] for row in whole[2] if "loss" in row]

    assert on(1, work) == [[0.5, 0.75]]
