"""Pre-training on three kinds of source, annealed by a schedule. Kill it, and start it again on any ranks.

torchrun --nproc-per-node 2 examples/pretraining_mixture.py --die-at 30
python examples/pretraining_mixture.py
"""

import argparse
import json
import os
import signal
import sysconfig
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from resumable import ResumableDataLoader, ResumableDataset, Schedule, mix, open_tokens, pack

PAD, EOS, VOCABULARY, LENGTH = 0, 1, 258, 256
LIBRARY = Path(sysconfig.get_path("stdlib"))
CHECKPOINT, TOKENS = Path("mixture.pt"), Path("email.bin")


def tokenize(text):
    """One token for each byte. Any tokenizer goes here."""
    return np.frombuffer(text.encode(), np.uint8).astype(np.uint16) + 2


def sources():
    files = sorted(map(str, LIBRARY.glob("[a-b]*.py")))
    code = datasets.load_dataset("text", data_files=files, sample_by="paragraph", split="train", streaming=True)
    paragraphs = [paragraph for name in sorted(topics)[:25] for paragraph in topics[name].split("\n\n")]
    return {
        "code": code.map(lambda row: {"input_ids": tokenize(row["text"])}, remove_columns="text"),  # streamed files
        "prose": [{"input_ids": tokenize(paragraph)} for paragraph in paragraphs],  # a map-style dataset
        "email": open_tokens(TOKENS, 127, dtype="uint16"),  # tokenized ahead
    }


def make_loader():
    early, late = {"code": 8, "prose": 1, "email": 1}, {"code": 3, "prose": 6, "email": 1}
    schedule = Schedule({0: early, 100_000: early, 300_000: late}, interpolate=True)  # by the tokens of the whole job
    mixture = mix(sources(), schedule, until="all", by="input_ids", max_passes={"email": 2})
    dataset = ResumableDataset(pack(mixture, LENGTH, eos=EOS), shuffle_buffer=200)
    return ResumableDataLoader(dataset, batch_size=8, lanes=2, last_step="uneven", num_workers=1, seed_steps=True)


def train(rank, die_at):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 16), torch.nn.Dropout(), torch.nn.Linear(16, VOCABULARY))
    loader, parts = make_loader(), {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.01)}
    parts["data"] = loader
    if rank == 0:
        estimate = loader.estimate()
        passes = ", ".join(f"{name} {each['passes']:.2f}" for name, each in estimate["sources"].items())
        print(f"expecting {estimate['steps']} steps, and these passes: {passes}", flush=True)
    for name, state in torch.load(CHECKPOINT).items() if CHECKPOINT.exists() else ():
        parts[name].load_state_dict(state)
    for path in Path("batches").iterdir() if rank == 0 else ():
        if int(path.name[:5]) > loader.step:  # the steps after the checkpoint are trained again
            path.unlink()
    shared = DistributedDataParallel(model) if dist.is_initialized() else model
    with shared.join() if dist.is_initialized() else torch.enable_grad():  # the last step may leave a rank out
        for batch in loader:
            logits = shared(batch["input_ids"][:, :-1])
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten()).backward()
            parts["optimizer"].step()
            parts["optimizer"].zero_grad()
            Path(f"batches/{loader.step:05}-{rank}.json").write_text(json.dumps(batch["input_ids"].tolist()))
            if loader.step == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
            if loader.step % 10 == 0 and rank == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, "mixture.new")
                os.replace("mixture.new", CHECKPOINT)


def account():
    """Compare what was trained on with an uninterrupted run, and with the sources themselves."""
    trained = [json.loads(path.read_text()) for path in sorted(Path("batches").iterdir())]
    loader, uninterrupted = make_loader(), []
    for batch in loader:
        uninterrupted.append(batch["input_ids"].tolist())
        shown = loader.progress()["sources"]
    tokens = Counter(token for batch in trained for row in batch for token in row if token != PAD)
    rows = (row for source in sources().values() for row in ResumableDataset(source))
    missing = Counter(token for row in rows for token in np.asarray(row["input_ids"]).tolist()) - tokens
    print("same batches as an uninterrupted run:", "yes" if trained == uninterrupted else "no")
    print(f"tokens trained on: {tokens.total()}, drawn: {sum(each['tokens'] for each in shown.values())}")
    print("tokens of the sources that were never trained on:", missing.total())
    for name, each in shown.items():
        print(f"  {name}: {each['share']:.1%} of the tokens, {each['passes']:.2f} passes")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--die-at", type=int, help="the step at which the job kills itself")
    die_at, rank = parser.parse_args().die_at, int(os.environ.get("RANK", 0))
    if rank == 0:
        tokenize((LIBRARY / "email" / "utils.py").read_text("utf-8")).tofile(TOKENS)
        Path("batches").mkdir(exist_ok=True)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("gloo")
    train(rank, die_at)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    if rank == 0:
        account()


if __name__ == "__main__":
    main()
