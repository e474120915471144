"""Work that runs ahead of the loop, and a checkpoint that holds only what was trained on.

python examples/rollouts.py prefetch --die-at 12    # a thread fetches ahead; run it again to resume
python examples/rollouts.py rollouts --die-at 12    # rollouts finish in any order
"""

import argparse
import os
import queue
import random
import signal
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path

import torch

from resumable import ResumableDataLoader, ResumableDataset

IN_FLIGHT = 6


def prefetched(loader):
    """Batches come in their order, so `ack()` needs no ticket."""
    batches = queue.Queue(IN_FLIGHT)

    def fetch():
        for batch in loader:
            batches.put(batch)
        batches.put(None)

    threading.Thread(target=fetch, daemon=True).start()
    while (batch := batches.get()) is not None:
        yield None, batch


def roll_out(ticket, prompts):
    time.sleep(random.uniform(0, 0.02))
    return ticket, prompts


def rollouts(loader):
    """Each comes when it is finished, with the ticket of its prompts."""
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        running = set()
        for prompts in loader:
            running.add(pool.submit(roll_out, loader.ticket, prompts))
            if len(running) == IN_FLIGHT:
                finished, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (each.result() for each in finished)
        yield from (each.result() for each in running)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("way", choices=["prefetch", "rollouts"])
    parser.add_argument("--die-at", type=int)
    arguments = parser.parse_args()

    loader = ResumableDataLoader(ResumableDataset(range(200), shuffle_buffer=200), batch_size=4, auto_ack=False)
    checkpoint, trained = Path(f"{arguments.way}.pt"), []  # `trained` stands for the weights
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        loader.load_state_dict(saved["data"])
        trained = saved["trained"]

    source = prefetched if arguments.way == "prefetch" else rollouts
    for step, (ticket, batch) in enumerate(source(loader) if loader.epoch == 0 else (), 1):
        trained += batch.tolist()
        loader.ack(ticket)
        if step % 5 == 0:
            torch.save({"data": loader.state_dict(), "trained": trained}, "new.pt")
            os.replace("new.pt", checkpoint)
        if step == arguments.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
    print(f"trained on {len(trained)} rows, of which {len(set(trained))} differ")


if __name__ == "__main__":
    main()
