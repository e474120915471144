"""Fine-tuning on a stream of chats with TRL. Run it again, and it resumes from its last checkpoint.

python examples/with_trl.py --model Qwen/Qwen3-0.6B --data chats.jsonl
"""

import argparse
from pathlib import Path

import datasets
import torch
from trl import SFTConfig

from resumable.trl import ResumableSFTTrainer

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True, help="JSON Lines with a list of messages in each")
    options = parser.parse_args()

    chats = datasets.load_dataset("json", data_files=options.data, split="train", streaming=True)
    settings = SFTConfig(
        "chat-model",
        max_steps=20,
        save_steps=10,
        max_length=256,
        assistant_only_loss=True,
        bf16=torch.cuda.is_available(),
    )
    trainer = ResumableSFTTrainer(options.model, settings, train_dataset=chats.shuffle(seed=0, buffer_size=1000))
    trainer.train(resume_from_checkpoint=any(Path("chat-model").glob("checkpoint-*")))
    print(f"weights: {next(trainer.model.parameters()).flatten()[-3:].tolist()}")
