"""GRPO, in which each prompt comes several times in a row, and a group may span ranks.

So every rank reads all prompts, which costs little beside generating, and takes its own part of each batch.
"""

import copy
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from typing import Any

from trl import GRPOTrainer

from resumable.dataset import ResumableDataset, rebuilt, runtime_of
from resumable.errors import OptionError
from resumable.loader import control_of
from resumable.sources.huggingface.samples import is_stream, table_of
from resumable.transformers import stand_ins
from resumable.trl.trainers import WrappingMixin

STREAM_BUFFER = 1000  # that of `datasets`, with which TRL shuffles a stream


class ResumableGRPOTrainer(WrappingMixin, GRPOTrainer):
    """A `GRPOTrainer` that resumes with exactly the next prompts.

    A checkpoint holds no completions. If it lies among the steps of one generation, those prompts are completed anew.

    Args:
        *args: As for `GRPOTrainer`. A dataset may also be a `ResumableDataset` of prompts.
        **kwargs: As for `GRPOTrainer` and `ResumableSFTTrainer`. With `last_step="pad"`, the default, a lane's last
            prompts are repeated to fill their batch. With "drop" they are left out, as in TRL.

    Example::

        trainer = ResumableGRPOTrainer(model, reward, GRPOConfig("out", max_steps=1000), train_dataset=prompts)
        trainer.train(resume_from_checkpoint=True)
    """

    def get_train_dataloader(self) -> Any:
        args, dataset = self.args, rebuilt(self.train_dataset, undivided=True)
        if runtime_of(dataset).gives_batches:
            raise OptionError("GRPO needs as many prompts in each batch. Leave out batch_by_length or bucket.")
        prompts = args.generation_batch_size // self.num_generations
        own = self._train_batch_size * args.steps_per_generation
        first = self.accelerator.process_index * own
        collator = self._get_collator_with_removed_columns(self.data_collator, description="Training")
        collator = partial(_own_part, collator, prompts, self.num_generations, range(first, first + own))
        drop_last = args.dataloader_drop_last or self._train_options["last_step"] == "drop"
        loader = self._loader(dataset, prompts, collator, drop_last=drop_last, **self._train_options)
        control_of(loader).advises_on_lanes = False
        if not self._start:
            return loader
        self._step, self._buffered_inputs = self._start[0].repeats_done, None
        return self._begin_run(loader, repeats=self.num_iterations * args.steps_per_generation)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = stand_ins.real(self.eval_dataset[dataset] if isinstance(dataset, str) else dataset)
        if isinstance(dataset, ResumableDataset):
            eval_dataset = table_of(rebuilt(dataset, undivided=True))
        return super().get_eval_dataloader(eval_dataset)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """For evaluation, in which TRL has grouped the prompts."""
        return GRPOTrainer._get_dataloader(self, *args, **kwargs)

    def _order_of(self, dataset: Any) -> dict[str, Any]:
        if not self.shuffle_dataset:
            return {}
        return {"shuffle_buffer": STREAM_BUFFER if is_stream(dataset) else max(1, len(dataset)), "seed": self.args.seed}

    def _refuse_own_sampler(self) -> None:
        if type(self)._get_train_sampler is not GRPOTrainer._get_train_sampler:
            super()._refuse_own_sampler()


def _own_part(collator: Callable[[Any], Any], count: int, generations: int, places: range, rows: list[Any]) -> Any:
    prompts = list(islice(cycle(rows), count))
    return collator([copy.deepcopy(prompts[place // generations]) for place in places])
