"""TRL's own trainers are the oracle for what is trained on, and the uninterrupted run for a resume."""

import datasets
import pytest
import trl

from resumable import Origin, ResumableDataset, ResumableError, from_shards, mix, pack
from resumable.transformers import ResumableTrainerMixin
from resumable.trl import ResumableDPOTrainer, ResumableGRPOTrainer, ResumableSFTTrainer
from tests.support import causal, llama
from tests.support.data import flat
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


def turn(role, content):
    return {"role": role, "content": content}


CHATS = [{"messages": [turn("user", f"w{n} " * (1 + n % 3)), turn("assistant", f"yes w{n}")]} for n in range(12)]
PREFERENCES = [{"prompt": f"w{n}", "chosen": f" yes w{n}", "rejected": " no"} for n in range(12)]
PROMPTS = [{"prompt": f"w{n}"} for n in range(8)]


def on(ranks, work):
    return run_ranks(ranks, work, limit=200, join=False)


def stream(rows):
    return datasets.Dataset.from_list(rows).to_iterable_dataset(2)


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


@pytest.mark.parametrize("options", [{}, {"assistant_only_loss": True, "max_length": 6}, {"padding_free": True}])
def test_sft_trains_as_trl_does(options, tmp_path):
    def work(_):
        options.update(max_steps=4, **{"max_length": None} if "padding_free" in options else {})
        stock = sft(tmp_path, stream(CHATS), trl.SFTTrainer, **options)
        expected, loss = trained(stock), stock.evaluate(datasets.Dataset.from_list(CHATS))["eval_loss"]
        for make in (stream, ResumableDataset):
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


def test_dpo_trains_as_trl_does(tmp_path):
    def work(_):
        expected = trained(dpo(tmp_path, stream(PREFERENCES), trl.DPOTrainer, max_steps=4))
        for make in (stream, ResumableDataset):
            assert trained(dpo(tmp_path, make(PREFERENCES), max_steps=4)) == expected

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
            assert resumed == expected[step // steps_a_generation :]

    on(ranks, work)


def test_grpo_skips_no_prompt_of_a_shuffled_mixture(tmp_path):
    def work(_):
        source = mix({"a": PROMPTS[:3], "b": PROMPTS[3:7]}, {"a": 1, "b": 1}, until="all", max_passes=1)
        dataset = ResumableDataset(source, shuffle_buffer=4)
        return grpo(tmp_path, dataset, num_generations=2, num_train_epochs=1, max_steps=4)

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
            arguments = config(tmp_path, trl.GRPOConfig, max_steps=1, shuffle_dataset=False, **options)
            data = {"train_dataset": stream(PROMPTS), "eval_dataset": make(PROMPTS)}
            ResumableGRPOTrainer(
                llama.model(), reward, arguments, processing_class=llama.tokenizer(), **data
            ).evaluate()
            assert seen[::2] == seen[1::2]
            assert sorted(seen[::2]) == [*range(8)]

    on(1, work)
