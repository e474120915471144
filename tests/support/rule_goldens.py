"""For each order rule, a released state that resumes on other batches, or not at all, if that rule alone is flipped.

`python -m tests.support.rule_goldens` adds the missing ones of the format that the imported `resumable` writes. Put the
released commit's package first on the path. It never rewrites one.
"""

import json
import random
import shutil
import tempfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import datasets
import numpy as np
import torch

import resumable  # older releases lack some names, so each is looked up when it is used
from tests.support import data, token_files
from tests.support.data import loader_over

FOLDER = Path(__file__).parents[1] / "golden"


class Golden(NamedTuple):
    version: int  # a format that lacks the rule
    make_loader: Callable  # from a scratch folder
    steps: int = 3
    between_epochs: Callable = lambda loader: None


GOLDENS = {}


def golden(version, *arguments, **options):
    def register(make_loader):
        GOLDENS[make_loader.__name__] = Golden(version, make_loader, *arguments, **options)

    return register


def over(source, lanes=1, batch_size=4, **dataset):
    return loader_over(source, batch_size, dataset, lanes=lanes, collate_fn=list)


def text(folder, sizes, width=1):
    for number, size in enumerate(sizes):
        (folder / f"{number}.txt").write_text("".join(f"{number} {row:{width}}\n" for row in range(size)))
    return data.stream("text", sorted(folder.glob("*.txt")))


def shuffled(source):
    return source.shuffle(seed=7, buffer_size=10)


def ten_rows(shard, start):
    return [{"id": f"{len(str(shard))} {row}"} for row in range(start, 10)]


@golden(1)
def splits_by_bytes(folder):
    return over(text(folder, [80]), lanes=2)


@golden(1, 0)
def assigns_by_size(folder):
    return over(text(folder, [300, 5, 300, 5], width=500), lanes=2, batch_size=50)


def lopsided(first=0):
    def moved(sizes, by):
        return data.generated(sizes).map(lambda row: {"id": row["id"] + by})

    return {"a": moved([40, 2], first), "b": moved([2, 40], first + 100)}


@golden(1, 1)
def mixtures_end_job_wide(_):
    return over(resumable.mix(lopsided()), lanes=2)


@golden(1)
def seeds_by_generator_state(_):
    generator = np.random.default_rng(3).spawn(1)[0]
    return over(data.numbers(40).shuffle(generator=generator, buffer_size=10))


@golden(1)
def follows_exhaustion_policy(folder):
    from litdata import CombinedStreamingDataset, StreamingDataset

    from tests.support.chunks import item, write_litdata

    members = [StreamingDataset(str(write_litdata(folder / str(n), map(item, range(n, n + 30))))) for n in (0, 100)]
    options = {"weights": [0.8, 0.2], "iterate_over_all": False, "exhaustion_policy": "redistribute"}
    return over(CombinedStreamingDataset(members, **options))


@golden(1)
def samples_across_shards(folder):
    from tests.support.chunks import import_mosaic

    copy = shutil.copytree(FOLDER / "files" / "mds", folder / "mds")  # its constructor unpacks in place
    return over(import_mosaic().StreamingDataset(local=str(copy), epoch_size=30, batch_size=1))


@golden(2)
def names_keep_folders(_):
    return over(resumable.from_shards([("data/en/0.txt", 1), ("data/fra/0.txt", 1)], ten_rows))


@golden(2)
def digests_cover_more(_):
    return over([{"id": f"row/{number}"} for number in range(40)])


@golden(2, 2)
def reads_small_chunks(folder):
    return over(text(folder, [300], width=10_000), batch_size=70)


@golden(2, 1)
def extends_only_bare_mixtures(_):
    inner = datasets.interleave_datasets(list(lopsided().values())).map(dict, batched=True, batch_size=3)
    return over(resumable.mix({"inner": inner, "other": data.numbers(300, first=1000)}), lanes=2)


@golden(3)
def digests_stable_fields(_):
    def rows():
        noise = random.Random()
        for number in range(40):
            yield {"id": number, "noise": noise.random()}

    return over(datasets.IterableDataset.from_generator(rows))


@golden(3)
def refuses_doubtful_rows(_):
    clips = [{"id": number, "audio": np.zeros((2, 5))} for number in range(40)]
    return over(resumable.batch_by_length(clips, 8, column="audio"), batch_size=None)


@golden(3, between_epochs=lambda loader: loader.stream.set_epoch(5))
def follows_source_epoch(_):
    loader = over(stream := shuffled(data.numbers(40)))
    loader.stream = stream
    return loader


@golden(3)
def restores_shard_order(folder):
    return over(shuffled(text(folder, [10] * 6).map(lambda batch: batch, batched=True, batch_size=None)))


@golden(3)
def rotates_pieces(_):
    return over(shuffled(data.numbers(80)))


@golden(3)
def packs_by_mask(_):
    rows = [{"input_ids": [1 + number] * 3, "attention_mask": [1, 1, 0]} for number in range(40)]
    return over(resumable.pack(rows, 4))


@golden(3, 1)
def parses_json_by_object(folder):
    lines = [json.dumps({"id": number, "text": "x" * 900}) + "\n" for number in range(1500)]
    lines[700] = lines[700].strip()
    lines[600] += "\n"
    (file := folder / "a.jsonl").write_text("".join(lines))
    features = datasets.Features(id=datasets.Value("int64"), text=datasets.Value("string"))
    exclude = [resumable.Origin(None, "a.jsonl", None, len("".join(lines[:650])))]
    return over(data.stream("json", [file], features=features), lanes=2, batch_size=100, exclude=exclude)


@golden(3)
def finds_renamed_shards(folder):
    return over(text(folder, [20, 20]), exclude=[resumable.Origin(None, f"{folder.name}/1.txt", 3)])


@golden(3, 1)
def reruns_without_excluded(folder):
    def pairs(batch):
        lines = batch["text"]
        return {"text": ["+".join(lines[start : start + 2]) for start in range(0, len(lines), 2)]}

    source = text(folder, [60]).map(pairs, batched=True, batch_size=10)
    return over(source, exclude=[resumable.Origin(None, "0.txt", 33)])


@golden(3)
def drops_empty_members(_):
    members = {"heavy": range(40), "a": range(1000, 1400), "b": range(5000, 5400), "c": range(8000, 8200)}
    weights = {"heavy": 9, "a": 2, "b": 2**0.5, "c": 1}
    return over(resumable.mix(members, weights, max_passes={"heavy": 1}), batch_size=40)


@golden(3)
def follows_trainer_options(folder):
    from transformers import TrainingArguments

    from resumable.transformers import ResumableTrainer
    from tests.support import llama

    dataset = resumable.ResumableDataset([{"input_ids": [number]} for number in range(40)])
    arguments = TrainingArguments(str(folder), use_cpu=True, report_to=[])
    trainer = ResumableTrainer(llama.model(), arguments, train_dataset=dataset)
    return resumable.ResumableDataLoader(trainer.get_train_dataloader().dataset, 4, collate_fn=list)


@golden(3)
def prepares_each_source(folder):
    import trl

    from resumable.trl import ResumableSFTTrainer
    from tests.support import llama

    dataset = resumable.ResumableDataset([{"text": f"w{number} yes"} for number in range(40)], shuffle_buffer=0)
    options = {"packing": True, "packing_strategy": "wrapped", "max_length": 5, "bf16": False}
    arguments = trl.SFTConfig(str(folder), use_cpu=True, report_to=[], **options)
    trainer = ResumableSFTTrainer(llama.model(), arguments, train_dataset=dataset, processing_class=llama.tokenizer())
    return resumable.ResumableDataLoader(trainer.train_dataset, 2, collate_fn=list)


@golden(3)
def names_hide_secrets(_):
    return over(resumable.from_shards([(f"https://host/{name}?sig=abc", 1) for name in ("a", "bb")], ten_rows))


@golden(3)
def reads_whole_indexes(folder):
    sequences = [[number, number] for number in range(40)]
    return over(resumable.open_documents(token_files.write_megatron(folder / "a.bin", sequences, range(30))))


@golden(3)
def finds_skipped_rows(_):
    return over(shuffled(data.numbers(80)).skip(10), lanes=2)


def with_credentials():
    shards = [{"url": f"https://host/{name}", "headers": {"Authorization": "Bearer abc"}} for name in ("a", "bb")]
    return resumable.from_shards(shards, ten_rows)


@golden(4)
def names_hide_credentials(_):
    return over(with_credentials())


@golden(4)
def excludes_by_name_with_credentials(_):
    return over(
        with_credentials(), exclude=[resumable.Origin(None, "[[headers, [[Authorization, Bearer abc]]], [url, bb]]", 7)]
    )


@golden(4)
def checks_on_proof(_):
    return over(resumable.mix({"list": data.shard_rows([20], 100)[0], "generator": shuffled(data.generated([9, 70]))}))


@golden(4)
def deals_indexed_batches(_):
    return over(data.table(50), lanes=2, shuffle_buffer=10)


@golden(4)
def shuffles_as_stock(folder):
    from transformers import TrainingArguments

    from resumable.transformers import ResumableTrainer
    from tests.support import llama

    packed = resumable.pack([{"input_ids": [number]} for number in range(90)], 2, separate=False)
    arguments = TrainingArguments(str(folder), use_cpu=True, report_to=[])
    trainer = ResumableTrainer(llama.model(), arguments, train_dataset=resumable.ResumableDataset(packed))
    return resumable.ResumableDataLoader(trainer.get_train_dataloader().dataset, 4, collate_fn=list)


@golden(5)
def follows_row_groups(folder):
    return over(shuffled(data.parquet(folder, [40, 40])), lanes=2)


@golden(6)
def rotates_inside_groups(folder):
    return over(shuffled(data.stream("parquet", data.write_parquet(folder, [60, 45], row_group_size=45))), lanes=2)


def summary(row):
    if not isinstance(row, dict):
        return row
    values = [row[name] for name in ("id", "input_ids", "labels") if name in row] or [" ".join(row["text"].split())]
    return np.asarray(values).tolist()


def following(case, loader, batches):
    """The rest of the epoch, and the next one."""
    rest = list(batches)
    case.between_epochs(loader)
    return [list(map(summary, batch)) for batch in [*rest, *loader]]


def path_of(name):
    return FOLDER / f"v{GOLDENS[name].version}" / "rules" / f"{name}.pt"


def build(name, folder):
    (scratch := Path(tempfile.mkdtemp(dir=folder), "data")).mkdir()
    return GOLDENS[name].make_loader(scratch)


def holds(name, folder):
    frozen = torch.load(path_of(name), weights_only=True)
    loader = data.resumed(build(name, folder), frozen["state"])
    return following(GOLDENS[name], loader, loader) == json.loads(frozen["after"])


def write_missing():
    version = over(data.numbers(4)).state_dict()["format_version"]
    for name, case in GOLDENS.items():
        if case.version == version and not path_of(name).exists():
            with tempfile.TemporaryDirectory() as folder:
                batches = iter(loader := build(name, folder))
                assert len(list(islice(batches, case.steps))) == case.steps, name
                state = loader.state_dict()
                after = json.dumps(following(case, loader, batches), separators=(",", ":"))
            path_of(name).parent.mkdir(exist_ok=True)
            torch.save({"state": state, "after": after}, path_of(name))


if __name__ == "__main__":
    write_missing()
