"""Fine-tune a pretrained model on streamed and packed text. Stop it at any time, and start it again.

python examples/finetune_causal_lm.py [--model distilbert/distilgpt2]
"""

import argparse
import sysconfig
from pathlib import Path

import datasets
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, default_data_collator

from resumable import ResumableDataset, pack
from resumable.transformers import ResumableTrainer

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
parser.add_argument("--length", type=int, default=64, help="the tokens in a row")
options = parser.parse_args()

tokenizer, model = AutoTokenizer.from_pretrained(options.model), AutoModelForCausalLM.from_pretrained(options.model)
files = sorted(map(str, Path(sysconfig.get_path("stdlib")).glob("*.py")))
source = datasets.load_dataset("text", data_files=files, sample_by="paragraph", split="train", streaming=True)
source = source.map(lambda batch: {"input_ids": tokenizer(batch["text"])["input_ids"]}, batched=True)
dataset = ResumableDataset(pack(source.shuffle(seed=0, buffer_size=1000), options.length, eos=tokenizer.eos_token_id))

arguments = TrainingArguments(
    "finetuned", max_steps=20, save_steps=10, logging_steps=5, per_device_train_batch_size=2, report_to=[]
)
trainer = ResumableTrainer(model, arguments, train_dataset=dataset, data_collator=default_data_collator)
trainer.train(resume_from_checkpoint=any(Path("finetuned").glob("checkpoint-*/trainer_state.json")))
print(f"weights: {next(model.parameters()).flatten()[:4].tolist()}")
