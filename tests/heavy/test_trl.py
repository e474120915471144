"""TRL's own trainers are the oracle for what is trained on, and the uninterrupted run for a resume."""

from functools import partial

import datasets
import pytest
import transformers
import trl

from resumable import Origin, ResumableDataset, ResumableError, from_shards, mix, pack
from resumable.transformers import ResumableTrainerMixin
from resumable.trl import ResumableDPOTrainer, ResumableGRPOTrainer, ResumableSFTTrainer
from tests.support import causal, llama
from tests.support.causal import on
from tests.support.data import flat
from tests.support.option_tables import assert_classed

pytestmark = pytest.mark.filterwarnings("ignore")


def turn(role, content):
    return {"role": role, "content": content}


CHATS = [{"messages": [turn("user", f"w{n} " * (1 + n % 3)), turn("assistant", f"yes w{n}")]} for n in range(12)]
PREFERENCES = [{"prompt": f"w{n}", "chosen": f" yes w{n}", "rejected": " no"} for n in range(12)]
PROMPTS = [{"prompt": f"w{n}"} for n in range(8)]


def stream(rows):
    return datasets.Dataset.from_list(rows).to_iterable_dataset(2)


def in_order(rows):
    return ResumableDataset(rows, shuffle_buffer=0)


def config(folder, kind, **options):
    return causal.arguments(folder, kind, bf16=False, gradient_checkpointing=False, **options)


def sft(folder, dataset, kind=ResumableSFTTrainer, own=None, **options):
    arguments = config(folder, trl.SFTConfig, **options)
    return kind(llama.model(), arguments, train_dataset=dataset, processing_class=llama.tokenizer(), **own or {})


def dpo(folder, dataset, kind=ResumableDPOTrainer, **options):
    arguments = config(folder, trl.DPOConfig, **options)
    return kind(llama.model(), llama.model(), arguments, train_dataset=dataset, processing_class=llama.tokenizer())


def trained(trainer, checkpoint=None):
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return llama.weights(trainer.model)


SFT_OPTIONS = [
    {},
    {"assistant_only_loss": True, "max_length": 6},
    {"padding_free": True},
    {"max_length": 5, "truncation_mode": "keep_end", "pad_to_multiple_of": 4, "pad_token": "?", "eos_token": "yes"},
]


@pytest.mark.parametrize("options", SFT_OPTIONS)
def test_sft_trains_as_trl_does(options, tmp_path):
    def work(_):
        options.update(max_steps=4, **{"max_length": None} if "padding_free" in options else {})
        stock = sft(tmp_path, stream(CHATS), trl.SFTTrainer, **options)
        expected, loss = trained(stock), stock.evaluate(datasets.Dataset.from_list(CHATS))["eval_loss"]
        for make in (stream, in_order):
            trainer = sft(tmp_path, make(CHATS), own={"eval_dataset": make(CHATS)}, **options)
            assert trained(trainer) == expected
            assert trainer.evaluate()["eval_loss"] == pytest.approx(loss)
            assert trainer.evaluate(make(CHATS))["eval_loss"] == pytest.approx(loss)

    on(1, work)


def test_packed_chats_have_the_loss_of_the_chats_apart(tmp_path):
    def work(_):
        options = {"assistant_only_loss": True, "max_steps": 1, "per_device_train_batch_size": 12}
        documents = list(sft(tmp_path, datasets.Dataset.from_list(CHATS), trl.SFTTrainer, **options).train_dataset)
        packing = {"packing": True, "max_length": 20}
        mixed = type("Mixed", (ResumableTrainerMixin, trl.SFTTrainer), {})
        trainers = [
            sft(tmp_path, stream(CHATS), **options, **packing),
            sft(tmp_path, ResumableDataset(CHATS), **options, **packing),
            sft(
                tmp_path,
                ResumableDataset(pack(documents, 20, method="fit")),
                **options | {"assistant_only_loss": False},
            ),
            sft(
                tmp_path,
                ResumableDataset(pack(documents, 20, method="fit")),
                mixed,
                max_steps=1,
                per_device_train_batch_size=12,
            ),
        ]
        losses = [trainer.train().training_loss for trainer in trainers]
        assert losses == pytest.approx([llama.loss_apart(documents)] * 4, rel=1e-5)

    on(1, work)


DATA = {
    "stream": lambda rows: stream(rows).shuffle(seed=1, buffer_size=5),
    "table": datasets.Dataset.from_list,
    "mixture": lambda rows: ResumableDataset(
        mix({"a": rows[:5], "b": stream(rows[5:])}, {"a": 1, "b": 1}), shuffle_buffer=4
    ),
}


@pytest.mark.parametrize(
    ("make", "rows", "data", "ranks", "options"),
    [
        (sft, CHATS, "stream", 2, {"packing": True, "max_length": 16, "per_device_train_batch_size": 1}),
        (sft, CHATS, "table", 1, {}),
        (sft, CHATS, "mixture", 2, {"packing": True, "max_length": 16, "dataloader_num_workers": 1}),
        (dpo, PREFERENCES, "stream", 2, {}),
        (dpo, PREFERENCES, "mixture", 1, {}),
    ],
)
def test_a_resume_ends_on_the_same_weights(make, rows, data, ranks, options, tmp_path):
    def work(_):
        def trainer():
            return make(tmp_path, DATA[data](rows), max_steps=8, **options)

        expected = trained(trainer())
        assert expected != llama.weights(llama.model())
        assert trained(trainer(), tmp_path / "checkpoint-2") == expected

    on(ranks, work)


@pytest.mark.parametrize("options", [{}, {"max_length": 3, "truncation_mode": "keep_end", "pad_to_multiple_of": 4}])
def test_dpo_trains_as_trl_does(options, tmp_path):
    def work(_):
        expected = trained(dpo(tmp_path, stream(PREFERENCES), trl.DPOTrainer, max_steps=4, **options))
        for make in (stream, in_order):
            assert trained(dpo(tmp_path, make(PREFERENCES), max_steps=4, **options)) == expected

    on(1, work)


def test_the_options_of_a_wrapped_dataset_hold(tmp_path):
    def work(_):
        source = from_shards(["chats"], lambda _, start: [*CHATS, {"messages": None}][start:])
        dataset = ResumableDataset(source, exclude=[Origin(None, "chats", 0)], max_bad_rows=1, shuffle_buffer=9)
        firsts = [
            row["input_ids"][1] - llama.WORDS.index("w0") for row in sft(tmp_path, dataset, max_steps=1).train_dataset
        ]
        assert firsts != sorted(firsts) == [*range(1, 12)]

    on(1, work)


def grpo(folder, dataset, kind=ResumableGRPOTrainer, checkpoint=None, **options):
    """The prompts of each generation, on this rank."""
    generations = []

    def reward(prompts, completions, **_):
        generations.append([int(prompt[1:]) for prompt in prompts])
        return [float(len(completion)) for completion in completions]

    arguments = config(folder, trl.GRPOConfig, max_completion_length=3, **{"shuffle_dataset": False, **options})
    trainer = kind(llama.model(), reward, arguments, train_dataset=dataset, processing_class=llama.tokenizer())
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return generations


@pytest.mark.parametrize(
    ("ranks", "options", "steps_a_generation"),
    [
        (1, {"num_generations": 2, "gradient_accumulation_steps": 2}, 1),
        (2, {"num_generations": 4}, 1),  # a group spans the ranks
        (2, {"num_generations": 2, "steps_per_generation": 2, "num_iterations": 2}, 4),
    ],
)
def test_grpo_groups_as_trl_does_and_resumes_with_the_same_prompts(ranks, options, steps_a_generation, tmp_path):
    def work(_):
        expected = grpo(
            tmp_path / "stock", datasets.Dataset.from_list(PROMPTS), trl.GRPOTrainer, max_steps=10, **options
        )
        assert grpo(tmp_path, stream(PROMPTS), max_steps=10, **options) == expected
        for step in (4, 5):
            resumed = grpo(
                tmp_path, stream(PROMPTS), checkpoint=tmp_path / f"checkpoint-{step}", max_steps=10, **options
            )
            assert resumed == expected[-(-step // steps_a_generation) :]

    on(ranks, work)


def test_grpo_skips_no_prompt_of_a_shuffled_mixture(tmp_path):
    def work(_):
        source = mix({"a": PROMPTS[:3], "b": PROMPTS[3:7]}, {"a": 1, "b": 1}, until="all", max_passes=1)
        dataset = ResumableDataset(source, shuffle_buffer=4)
        return grpo(tmp_path, dataset, partial(ResumableGRPOTrainer, last_step="pad"), num_generations=2, max_steps=4)

    first, second = on(2, work)
    assert all(len(set(group)) == 1 for group in first + second)
    assert sorted(flat(first + second[:-1])) == sorted([*range(7)] * 2)


def test_the_bare_mixin_refuses_grpo(tmp_path):
    def work(_):
        with pytest.raises(ResumableError, match="ResumableGRPOTrainer"):
            kind = type("Mixed", (ResumableTrainerMixin, trl.GRPOTrainer), {})
            grpo(tmp_path, ResumableDataset(PROMPTS), kind, num_generations=2, max_steps=1)

    on(1, work)


def test_dataset_options_reach_a_raw_stream(tmp_path):
    def work(_):
        trainer = sft(tmp_path, stream(CHATS), own={"dataset_options": {"shuffle_buffer": 9}}, max_steps=1)
        firsts = [row["input_ids"][1] - llama.WORDS.index("w0") for row in trainer.train_dataset]
        assert firsts != sorted(firsts) == [*range(12)]

    on(1, work)


def test_grpo_evaluates_each_prompt_as_a_group(tmp_path):
    def work(_):
        for make in (stream, ResumableDataset):
            seen = []

            def reward(prompts, seen=seen, **_):
                seen += [int(prompt[1:]) for prompt in prompts]
                return [0.0] * len(prompts)

            options = {"num_generations": 2, "per_device_eval_batch_size": 4, "max_completion_length": 2}
            options["num_generations_eval"] = 2
            arguments = config(tmp_path, trl.GRPOConfig, max_steps=1, shuffle_dataset=False, **options)
            data = {"train_dataset": stream(PROMPTS), "eval_dataset": make(PROMPTS)}
            ResumableGRPOTrainer(
                llama.model(), reward, arguments, processing_class=llama.tokenizer(), **data
            ).evaluate()
            assert seen[::2] == seen[1::2]
            assert sorted(seen[::2]) == [*range(8)]

    on(1, work)


def test_grpo_drops_the_prompts_that_fill_no_batch(tmp_path):
    def work(_):
        options = {"num_generations": 2, "per_device_train_batch_size": 8, "num_train_epochs": 2}
        table = datasets.Dataset.from_list(PROMPTS[:5])
        expected = grpo(tmp_path, table, trl.GRPOTrainer, **options)
        assert grpo(tmp_path, table, **options) == grpo(tmp_path, ResumableDataset(table), **options) == expected
        return expected

    assert on(1, work) == [[[0, 0, 1, 1, 2, 2, 3, 3]] * 2]


def test_shuffle_dataset_shuffles_a_dataset_that_has_no_shuffle(tmp_path):
    def work(_):
        def prompts(source, **options):
            sizes = {"num_generations": 2, "max_steps": 1, "per_device_train_batch_size": 16}
            return grpo(tmp_path, ResumableDataset(source), **sizes, **options)[0][::2]

        def chats(**options):
            trainer = sft(tmp_path, ResumableDataset(stream(CHATS)), max_steps=1, **options)
            return flat(batch["input_ids"][:, 1].tolist() for batch in trainer.get_train_dataloader())

        for source in (PROMPTS, stream(PROMPTS)):
            assert prompts(source) == sorted(mixed := prompts(source, shuffle_dataset=True)) != mixed
            assert prompts(source, shuffle_dataset=True, seed=1) != mixed
        assert chats() == sorted(mixed := chats(shuffle_dataset=True)) != mixed

    on(1, work)


PAIRS = [{"prompt": f"w{n} w{n}", "completion": " no"} for n in range(20, 26)]
TEXTS = [{"text": f"w{n} yes"} for n in range(30, 36)]


def examples(trainer):
    """The tokens and labels that the model gets, row by row and without padding."""
    pairs = (
        zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True)
        for batch in trainer.get_train_dataloader()
    )
    return sorted([each for each in zip(*row, strict=True) if each != (0, -100)] for row in flat(pairs))


@pytest.mark.parametrize("options", [{}, {"completion_only_loss": False}, {"max_length": 3}])
def test_each_source_is_prepared_as_trl_prepares_it_alone(options, tmp_path):
    def work(rank):
        parts = {"chats": CHATS, "pairs": PAIRS, "texts": TEXTS}
        tables = map(datasets.Dataset.from_list, parts.values())
        expected = sorted(flat(examples(sft(tmp_path, each, trl.SFTTrainer, **options)) for each in tables))
        for first in parts:
            data = mix(parts, {name: 9 if name == first else 1 for name in parts}, max_passes=1)
            assert examples(sft(tmp_path, ResumableDataset(data), max_steps=1, **options)) == expected
        with pytest.raises(ResumableError, match="needs conversations"):
            sft(tmp_path, ResumableDataset(mix({"a": CHATS, "b": PAIRS})), max_steps=1, assistant_only_loss=True)

    on(1, work)


@pytest.mark.parametrize(
    ("columns", "options", "is_masked"),
    [
        (["completion_mask"], {"completion_only_loss": True}, True),
        (["completion_mask"], {}, False),
        (["completion_mask", "prompt", "completion"], {}, True),
        (["assistant_masks"], {}, True),
    ],
)
def test_packed_masks_choose_the_labels_as_in_trl(columns, options, is_masked, tmp_path):
    values = {"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 0, 1, 1], "prompt": "w1", "completion": "w2"}
    rows = [{"input_ids": [7, 8, 9, 10 + n], **{name: values[name] for name in columns}} for n in range(6)]

    def work(_):
        stock = sft(tmp_path, datasets.Dataset.from_list(rows), trl.SFTTrainer, **options)
        ours = sft(tmp_path, ResumableDataset(pack(rows, 8)), max_steps=1, **options)
        return [
            sorted(label for token, label in flat(examples(each)) if token != 7 and label != -100)
            for each in (stock, ours)
        ]

    ((stock, ours),) = on(1, work)
    assert ours == stock
    assert (8 not in ours) == is_masked


def test_wrapped_packing_is_plain_text_and_other_packing_is_checked(tmp_path):
    def work(_):
        options = {"packing": True, "max_length": 8, "packing_strategy": "wrapped"}
        stock = sft(tmp_path, datasets.Dataset.from_list(CHATS), trl.SFTTrainer, **options)
        assert examples(sft(tmp_path, in_order(CHATS), max_steps=1, **options)) == examples(stock)
        assert sft(tmp_path, in_order(CHATS), max_steps=1, **options).train().global_step == 1
        config_of_model = transformers.BloomConfig(vocab_size=64, hidden_size=16, n_layer=1, n_head=2)
        for data in (stream(CHATS), in_order(CHATS)):
            arguments = config(tmp_path, trl.SFTConfig, max_steps=1, packing=True, max_length=16, loss_type="nll")
            model = transformers.BloomForCausalLM(config_of_model)
            with pytest.raises(ResumableError, match="does not keep the documents"):
                ResumableSFTTrainer(model, arguments, train_dataset=data, processing_class=llama.tokenizer()).train()

    on(1, work)


def test_the_options_for_preparing_text_hold(tmp_path):
    def work(_):
        (tmp_path / "chat.jinja").write_text(llama.TEMPLATE.replace("{{ m.role }}", "?"))
        ready = [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}] * 2
        for rows, options in (
            ([{"body": "w1 w2"}] * 2, {"dataset_text_field": "body"}),
            (CHATS, {"chat_template_path": str(tmp_path / "chat.jinja")}),
            (ready, {"dataset_kwargs": {"skip_prepare_dataset": True}, "max_length": 2}),
        ):
            stock = sft(tmp_path, datasets.Dataset.from_list(rows), trl.SFTTrainer, **options)
            assert examples(sft(tmp_path, in_order(rows), max_steps=1, **options)) == examples(stock)
        own = {"eval_dataset": in_order(CHATS)}
        trainer = sft(tmp_path, in_order(CHATS), own=own, max_steps=1, packing=True, eval_packing=False)
        assert sum(len(batch["input_ids"]) for batch in trainer.get_eval_dataloader()) == len(CHATS)

    on(1, work)


def test_rows_that_trl_cannot_cut_are_refused_only_if_they_are_too_long(tmp_path):
    def work(_):
        mixed, rows = type("Mixed", (ResumableTrainerMixin, trl.SFTTrainer), {}), [{"input_ids": [5, 6, 7]}]
        assert len(examples(sft(tmp_path, in_order(rows), mixed, max_steps=1, max_length=3))) == 1
        with pytest.raises(ResumableError, match="max_length=2"):
            examples(sft(tmp_path, in_order(rows), mixed, max_steps=1, max_length=2))
        with pytest.raises(ValueError, match="precompute_ref_log_probs"):
            dpo(tmp_path, in_order(PREFERENCES), max_steps=1, precompute_ref_log_probs=True)
        options = {"max_steps": 2, "precompute_ref_log_probs": True, "train_sampling_strategy": "sequential"}
        table = datasets.Dataset.from_list(PREFERENCES)
        assert trained(dpo(tmp_path, table, **options)) == trained(dpo(tmp_path, table, trl.DPOTrainer, **options))

    on(1, work)


def grpo_trainer(folder, dataset, **options):
    def reward(completions, **_):
        return [float(len(completion)) for completion in completions]

    arguments = config(folder, trl.GRPOConfig, max_completion_length=3, num_generations=2, **options)
    return ResumableGRPOTrainer(
        llama.model(), reward, arguments, train_dataset=dataset, processing_class=llama.tokenizer()
    )


@pytest.mark.parametrize(
    ("make", "rows", "ranks", "options"),
    [
        (sft, CHATS, 1, {}),
        (dpo, PREFERENCES, 1, {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        (grpo_trainer, PROMPTS, 1, {"num_iterations": 2}),
        (grpo_trainer, PROMPTS, 2, {"num_iterations": 2, "generation_batch_size": 8}),
    ],
)
def test_a_resume_logs_the_same_figures(make, rows, ranks, options, tmp_path):
    def work(_):
        def run(checkpoint=None):
            logs = {"logging_strategy": "steps", "logging_steps": 3}
            trainer = make(tmp_path / str(bool(checkpoint)), stream(rows), max_steps=6, **logs, **options)
            weights = trained(trainer, checkpoint)
            return causal.logged(trainer), weights

        whole = run()
        assert len(whole[0]) == 2
        for step in (1, 2, 5):
            assert run(tmp_path / "False" / f"checkpoint-{step}") == whole, step

    on(ranks, work)


@pytest.mark.parametrize("kind", [trl.SFTConfig, trl.DPOConfig, trl.GRPOConfig])
def test_the_tables_class_every_field(kind):
    assert_classed(kind.__name__, kind, transformers.TrainingArguments)
