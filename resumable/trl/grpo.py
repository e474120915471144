"""GRPO, which repeats each prompt several times in a group that may span ranks.

Every rank therefore reads all prompts, which costs little beside generation, and takes its own part of each batch.
"""

import copy
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from trl import GRPOTrainer

from resumable.default_shuffle import STREAM_BUFFER, shuffled_for_trainer
from resumable.errors import OptionError
from resumable.interface import (
    ResumableDataset,
    StackSettings,
    dataset_info,
    stack_loader,
    undivided,
)
from resumable.sources.huggingface.samples import is_stream, table_of
from resumable.transformers import checkpoints, stand_ins
from resumable.transformers.checkpoints import Start
from resumable.transformers.run import TrainBatches
from resumable.trl.trainers import WrappingMixin


class ResumableGRPOTrainer(WrappingMixin, GRPOTrainer):  # type: ignore[misc]
    """A `GRPOTrainer` that resumes as the same run.

    A checkpoint between the steps of one generation contains its completions. With another world size or batch size,
    those prompts are completed again.

    Args:
        *args: As for `GRPOTrainer`. A dataset may also be a `ResumableDataset` of prompts.
        **kwargs: As for `GRPOTrainer` and `ResumableSFTTrainer`. A lane's last prompts are left out if they do not
            fill a batch, as in TRL. With `last_step="pad"` they are repeated to fill it.

    Examples:
        ```python
        trainer = ResumableGRPOTrainer(model, reward, GRPOConfig("out", max_steps=1000), train_dataset=prompts)
        trainer.train(resume_from_checkpoint=True)
        ```
    """

    def get_train_dataloader(self) -> Any:
        args = self.args
        dataset = undivided(self._shuffled(self.train_dataset))
        if self.accelerator.split_batches:
            raise OptionError("GRPO divides each generation among the ranks itself. Leave out split_batches=True.")
        if dataset_info(dataset).yields_batches:
            raise OptionError("GRPO needs as many prompts in each batch. Leave out batch_by_length or bucket.")
        prompts = args.generation_batch_size // self.num_generations
        rank_rows = self._train_batch_size * args.steps_per_generation
        first = self.accelerator.process_index * rank_rows
        collator = self._get_collator_with_removed_columns(self.data_collator, description="Training")
        collator = partial(_own_part, collator, prompts, self.num_generations, range(first, first + rank_rows))
        last_step = self._train_options["last_step"]
        start = self._start[0] if self._start else Start()
        drops = last_step == "drop" or (last_step is None and start.rules.follows_trainer_options)
        loader = self._loader(
            dataset, prompts, collator, drop_last=drops or args.dataloader_drop_last, **self._train_options
        )
        stack_loader(loader).configure(StackSettings(chose_lanes=True))
        if not self._start:
            return loader
        self._step = start.progress.repeats_done
        self._buffered_inputs = None
        self._load(loader)
        run = self._begin_run(loader, repeats=self.num_iterations * args.steps_per_generation)
        return TrainBatches(run, lambda batch: batch)

    def _save_own_state(self, folder: Path) -> dict[str, Any] | None:
        saved = {**(super()._save_own_state(folder) or {}), "step": self._step}
        if self._run and self._run.progress.repeats_done and self._buffered_inputs is not None:
            checkpoints.write(self._completions_file(folder), self._buffered_inputs)
            saved["generation"] = self._generation_shape()
        return saved

    def _load_own_state(self, saved: dict[str, Any], folder: Path) -> None:
        super()._load_own_state(saved, folder)
        if saved["step"] % (self.num_iterations * self.args.steps_per_generation) == self._step:
            self._step = saved["step"]
        if saved.get("generation") == self._generation_shape():
            path = self._completions_file(folder)
            device = self.args.device
            self._buffered_inputs = checkpoints.read(path, "the completions in use", device)

    def _completions_file(self, folder: Path) -> Path:
        return folder / f"resumable_completions_{self.args.process_index}.pt"

    def _generation_shape(self) -> list[int]:
        args = self.args
        return [args.world_size, self._train_batch_size, args.steps_per_generation, self.num_iterations]

    def _shuffled(self, dataset: ResumableDataset) -> ResumableDataset:
        seed = self.args.seed if self.shuffle_dataset and dataset is not self._wrapped else None
        return shuffled_for_trainer(dataset, seed, seed)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = stand_ins.real(self.eval_dataset[dataset] if isinstance(dataset, str) else dataset)
        if isinstance(dataset, ResumableDataset):
            eval_dataset = table_of(undivided(dataset))
        return super().get_eval_dataloader(eval_dataset)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Build an evaluation loader with TRL's own code, which groups the prompts."""
        return GRPOTrainer._get_dataloader(self, *args, **kwargs)

    def _order_of(self, dataset: Any) -> dict[str, Any]:
        if not self.shuffle_dataset:
            return {}
        return {"shuffle_buffer": STREAM_BUFFER if is_stream(dataset) else max(1, len(dataset)), "seed": self.args.seed}

    def _own_sampling(self) -> tuple[str, str] | None:
        return None if type(self)._get_train_sampler is GRPOTrainer._get_train_sampler else super()._own_sampling()

    def _needs_sampler(self) -> bool:
        return False


def _own_part(collator: Callable[[Any], Any], count: int, generations: int, places: range, rows: list[Any]) -> Any:
    prompts = list(islice(cycle(rows), count))
    return collator([copy.deepcopy(prompts[place // generations]) for place in places])
