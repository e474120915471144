"""A tiny Llama, which keeps packed documents apart if it gets their positions, and a tokenizer with a chat template."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<pad>", "<eos>", "?", "user", "assistant", "yes", "no", *(f"w{number}" for number in range(57))]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}{{ m.content }} <eos> "
    "{% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def model(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **tokens, initializer_range=0.5, **options))


def tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<eos>",
        chat_template=TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )


def loss_apart(documents):
    """The mean loss of all labelled tokens, with each document given to the model alone."""
    total = count = 0
    for document in documents:
        tokens = torch.tensor([document["input_ids"]])
        labels = torch.tensor([document.get("labels", document["input_ids"])])
        labelled = int((labels[:, 1:] != -100).sum())
        total, count = total + model()(tokens, labels=labels).loss.item() * labelled, count + labelled
    return total / count


def weights(module):
    return torch.cat([each.detach().flatten() for each in module.parameters()]).tolist()
