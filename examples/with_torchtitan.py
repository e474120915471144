"""A torchtitan configuration that trains on the text files in `data/`. Its checkpoints resume exactly.

PYTHONPATH=examples torchrun --nproc-per-node 8 -m torchtitan.train --module with_torchtitan --config llama3_on_text
"""

import datasets
from torchtitan.components.checkpointer.dcp import CheckpointManager
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

from resumable import Pipeline
from resumable.torchtitan import ResumableTitanLoader


def documents(tokenizer):
    lines = datasets.load_dataset("text", data_files="data/*.txt", split="train", streaming=True)
    return Pipeline(lines).map(lambda row: {"input_ids": tokenizer.encode(row["text"], add_bos=True, add_eos=True)})


def llama3_on_text(seq_len=2048):
    config = llama3_debugmodel(seq_len)
    config.dataloader = ResumableTitanLoader.Config(
        source=documents, shuffle_buffer=1000, max_num_documents=config.dataloader.max_num_documents
    )
    config.checkpointer = CheckpointManager.Config()
    return config
