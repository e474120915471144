"""A tiny language model under a Trainer. `torchrun -m tests.support.causal FOLDER die|resume` trains it."""

import json
import os
import re
import signal
import sys

import datasets
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments

from resumable import ResumableDataset
from resumable.transformers import ResumableTrainer
from tests.support.ranks import run_ranks

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
# On CPU ranks, any Trainer of transformers 4 loads its optimizer onto "cpu:0", a place that torch does not know.
torch.serialization.register_package(
    99, lambda _: None, lambda storage, location: storage if location == "cpu:0" else None
)


def rows(count):
    tokens = [[number, number % 7, 3, number % 5] for number in range(count)]
    table = datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens, "unused": ["text"] * count})
    return table.to_iterable_dataset(3)


COUNTED = rows(28).shuffle(seed=0, buffer_size=6)
UNCOUNTED = rows(35).filter(lambda row: row["input_ids"][0] % 5).shuffle(seed=0, buffer_size=6)


def model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))  # with dropout


def tokenizer():
    words = Tokenizer(models.WordLevel({"<pad>": 0, "other": 1, "self": 2, "=": 3, "def": 4}, "other"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<pad>")


def arguments(folder, kind=TrainingArguments, **options):
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 3, "learning_rate": 0.01, "save_steps": 1}
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
    return kind(str(folder), **{**sizes, **quiet, **options})


class Recording(TrainerCallback):
    """Each optimizer step's number, epoch and batches."""

    def __init__(self, module, die_at=None):
        self.steps, self._batches, self._die_at = [], [], die_at
        module.register_forward_pre_hook(self._note, with_kwargs=True)

    def _note(self, module, _, inputs):
        self._batches += [inputs["input_ids"][:, 0].tolist()] * module.training

    def on_step_end(self, args, state, control, **_):
        self.steps.append((state.global_step, round(state.epoch, 12), self._batches))
        self._batches = []
        if state.global_step == self._die_at:
            os.kill(os.getpid(), signal.SIGKILL)


def train(folder, source=COUNTED, checkpoint=None, kind=ResumableTrainer, own=None, die_at=None, **options):
    """The steps, and the weights."""
    recording = Recording(module := model(), die_at)
    dataset = source if isinstance(source, ResumableDataset) else ResumableDataset(source)
    settings = arguments(folder, options.pop("arguments", TrainingArguments), **options)
    trainer = kind(model=module, args=settings, train_dataset=dataset, callbacks=[recording], **own or {})
    trainer.train(resume_from_checkpoint=checkpoint and (checkpoint is True or str(checkpoint)))
    return recording.steps, torch.cat([each.flatten() for each in module.parameters()]).tolist()


def on(ranks, work):
    """Accelerate keeps its state in the process, so each case runs in processes of its own."""
    return run_ranks(ranks, work, limit=200, join=False)


def logged(trainer):
    """Each row of the log but the summary, without the figures that a clock gives."""
    timed = re.compile("runtime|per_second|waiting|_time")
    rows = [row for row in trainer.state.log_history if "train_runtime" not in row]
    return [{name: value for name, value in row.items() if not timed.search(name)} for row in rows]


def assert_same_run(resumed, whole):
    """Transformers 4 adds a resumed loss in another order, and rounds its log."""
    *figures, rows, weights = resumed
    is_old = transformers.__version__.startswith("4.")
    assert rows == ([pytest.approx(row, abs=2e-4) for row in whole[-2]] if is_old else whole[-2])
    assert (*figures, weights) == (*whole[:-2], whole[-1])


JOB = {
    "source": UNCOUNTED,
    "max_steps": 10,
    "save_steps": 2,
    "gradient_accumulation_steps": 2,
    "dataloader_num_workers": 1,
}

if __name__ == "__main__":
    folder = sys.argv[1]
    resumes = sys.argv[2] == "resume"
    result = train(folder, checkpoint=resumes, die_at=None if resumes else 7, **JOB)
    with open(f"{folder}/rank{os.environ['RANK']}.json", "w") as file:
        json.dump(result, file)
