"""A filter for duplicates, whose memory is part of the checkpoint. Kill it, and start it again.

python examples/stateful_stage.py --die-at 12
python examples/stateful_stage.py
"""

import argparse
import hashlib
import os
import signal
from pathlib import Path

import torch

from resumable import Pipeline, ResumableDataLoader, ResumableDataset

CHECKPOINT, REMEMBERED = Path("distinct.pt"), 50_000


class Distinct:
    """Drops a text that is among the last that this lane has given. The bound keeps the state small."""

    def __init__(self):
        self.recent = {}

    def __call__(self, text):
        digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
        if digest not in self.recent:
            self.recent[digest] = None
            if len(self.recent) > REMEMBERED:
                del self.recent[next(iter(self.recent))]
            yield text

    def state_dict(self):
        return {"recent": b"".join(self.recent)}

    def load_state_dict(self, state):
        self.recent = {state["recent"][at : at + 8]: None for at in range(0, len(state["recent"]), 8)}


def main(die_at):
    texts = Pipeline([f"text {number % 200}" for number in range(1000)]).stateful(Distinct)
    loader = ResumableDataLoader(ResumableDataset(texts, shuffle_buffer=1000), batch_size=8)
    trained = []  # it stands for the model: each row that it has been trained on
    if CHECKPOINT.exists():
        checkpoint = torch.load(CHECKPOINT)
        trained = checkpoint["trained"]
        loader.load_state_dict(checkpoint["data"])
    for batch in loader:
        trained += batch
        if loader.step == die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if loader.step % 5 == 0:
            torch.save({"trained": trained, "data": loader.state_dict()}, "checkpoint.new")
            os.replace("checkpoint.new", CHECKPOINT)
    print(f"trained on {len(trained)} texts, of which {len(set(trained))} differ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--die-at", type=int, help="the step at which the job kills itself")
    main(parser.parse_args().die_at)
