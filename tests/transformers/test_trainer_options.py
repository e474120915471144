"""Each option that bears on the data, by what the model gets from our Trainer and from the stock one."""

import datasets
import pytest
import torch
import transformers
from accelerate import DataLoaderConfiguration
from transformers.trainer_pt_utils import AcceleratorConfig

from resumable import ResumableDataset, ResumableError, batch_by_length, mix
from resumable.transformers import ResumableTrainer
from tests.support import causal, llama
from tests.support.causal import on
from tests.support.data import flat
from tests.support.option_tables import assert_classed

pytestmark = pytest.mark.filterwarnings("ignore")

TABLE = datasets.Dataset.from_list(list(causal.rows(23)))
IS_NEW = hasattr(transformers.TrainingArguments, "train_sampling_strategy")


def given(folder, dataset, kind=ResumableTrainer, own=None, **options):
    """The batches that the model gets, in training and in evaluation, and the evaluations' figures."""
    model, seen = llama.model(), []

    def note(module, _, inputs):
        seen.append((module.training, sorted(inputs), inputs["input_ids"][:, 0].tolist()))

    model.register_forward_pre_hook(note, with_kwargs=True)
    arguments = causal.arguments(folder, **{"num_train_epochs": 1, "save_strategy": "no", **options})
    trainer = kind(model, arguments, train_dataset=dataset, **own or {})
    trainer.train()
    return seen, [row for row in causal.logged(trainer) if "eval_loss" in row]


def rows_given(*arguments, **options):
    return flat(rows for _, _, rows in given(*arguments, **options)[0])


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return None


def count_rows(result, compute_result=True):
    inputs = getattr(result, "inputs", None)
    return {"rows": len(result.label_ids), "has_inputs": inputs is not None}


EVALUATES = {"eval_strategy": "epoch"}
OPTIONS = [
    {"per_device_train_batch_size": 5, "num_train_epochs": 2, "gradient_accumulation_steps": 2},
    {"max_steps": 14, "dataloader_drop_last": True, "ignore_data_skip": True},
    {"dataloader_num_workers": 1, "dataloader_prefetch_factor": 1, "dataloader_persistent_workers": True},
    {"dataloader_pin_memory": False, "label_names": ["labels"], "remove_unused_columns": True},
    {**EVALUATES, "per_device_eval_batch_size": 4, "eval_on_start": True, "eval_accumulation_steps": 2},
    {**EVALUATES, "include_for_metrics": ["inputs"], "average_tokens_across_devices": False},
    {**EVALUATES, "batch_eval_metrics": True},
    {**EVALUATES, "eval_do_concat_batches": False, "eval_use_gather_object": True},
    {"eval_strategy": "steps", "eval_steps": 0.5, "eval_delay": 7, "prediction_loss_only": True},
    {"auto_find_batch_size": True, "accelerator_config": {"non_blocking": True}},
]
if IS_NEW:
    OPTIONS += [{"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options)[:60])
def test_the_model_gets_what_the_stock_trainer_gives_it(options, tmp_path):
    def work(_):
        own = {"eval_dataset": TABLE, "compute_metrics": count_rows}
        batches, figures = given(tmp_path, TABLE, InOrder, own, **options)
        own["eval_dataset"] = ResumableDataset(TABLE)
        ours = given(tmp_path, ResumableDataset(TABLE, shuffle_buffer=0), own=own, **options)
        assert ours == (batches, [pytest.approx(each) for each in figures])

    on(1, work)


def test_split_batches_gives_each_rank_its_part(tmp_path):
    def work(_):
        options = {"per_device_train_batch_size": 8, "accelerator_config": {"split_batches": True}}
        table = TABLE.select(range(16))
        runs = given(tmp_path, table, InOrder, **options), given(tmp_path, ResumableDataset(table), **options)
        with pytest.raises(ResumableError, match="multiple of the 2 ranks"):
            given(tmp_path, ResumableDataset(table), **options | {"per_device_train_batch_size": 7})
        uneven = {"accelerator_config": {"even_batches": False}}
        with pytest.raises(ResumableError, match='last_step="drop"'):
            given(tmp_path, ResumableDataset(table), **uneven)
        assert len(rows_given(tmp_path, ResumableDataset(table), own={"last_step": "drop"}, **uneven)) == 8
        return [[len(rows) for _, _, rows in batches] for batches, _ in runs]

    assert on(2, work) == [[[4, 4], [4, 4]]] * 2


def test_what_the_stock_trainer_shuffles_is_shuffled_by_its_seed(tmp_path):
    def work(_):
        def order(source=TABLE, dataset=None, **options):
            return rows_given(tmp_path, ResumableDataset(source, **dataset or {}), **options)

        in_order, usual = list(range(23)), order(num_train_epochs=2)
        assert sorted(usual[:23]) == sorted(usual[23:]) == in_order != usual[:23] != usual[23:]
        assert order(seed=1) == order(seed=2, data_seed=1) == order(dataset={"seed": 1}) != usual[:23]
        assert order(list(TABLE)) == usual[:23]
        assert order(dataset={"shuffle_buffer": 0}) == order(causal.rows(23)) == in_order
        own = ResumableDataset(TABLE, shuffle_buffer=5, seed=3)
        assert order(dataset={"shuffle_buffer": 5, "seed": 3}) == [row["input_ids"][0] for row in own]
        mixed = order(mix({"table": TABLE, "stream": causal.rows(60).skip(37)}, max_passes=1))
        of_table, of_stream = [row for row in mixed if row < 23], [row for row in mixed if row > 23]
        assert (sorted(of_table), of_stream) == (in_order, list(range(37, 60)))
        assert of_table != in_order
        assert not IS_NEW or order(train_sampling_strategy="sequential") == in_order

    on(1, work)


def test_grouping_by_length_is_refused_unless_the_dataset_does_it(tmp_path):
    def work(_):
        if not IS_NEW:  # its own constructor refuses the option for every stream
            with pytest.raises(ValueError, match=r"group_by_length.*not `IterableDataset"):
                given(tmp_path, ResumableDataset(TABLE), group_by_length=True)
            return
        options = {"train_sampling_strategy": "group_by_length"}
        with pytest.raises(ResumableError, match=r"group_by_length.*batch_by_length"):
            given(tmp_path, ResumableDataset(TABLE), **options)
        assert sorted(rows_given(tmp_path, ResumableDataset(batch_by_length(TABLE, 20)), **options)) == [*range(23)]

    on(1, work)


def test_a_smaller_batch_size_that_is_found_loses_no_row(tmp_path):
    class Small(ResumableTrainer):
        def compute_loss(self, model, inputs, **options):
            if len(inputs["input_ids"]) > 4:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().compute_loss(model, inputs, **options)

    def work(_):
        options = {"auto_find_batch_size": True, "per_device_train_batch_size": 6}
        return sorted(rows_given(tmp_path, ResumableDataset(TABLE), Small, **options))

    assert on(1, work) == [list(range(23))]


def test_the_tables_class_every_field():
    assert_classed("TrainingArguments", transformers.TrainingArguments)
    assert_classed("DataLoaderConfiguration", DataLoaderConfiguration)
    assert_classed("DataLoaderConfiguration", AcceleratorConfig)
