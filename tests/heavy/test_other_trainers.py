"""Trainers and models of libraries that build on transformers."""

import datasets
import pytest
import torch
import transformers

from resumable import ResumableError
from resumable.transformers import ResumableTrainerMixin
from tests.support import causal, llama
from tests.support.causal import on
from tests.transformers.test_model_inputs import inputs_of, stock_model

pytestmark = pytest.mark.filterwarnings("ignore")


def test_prompt_tuning_is_refused_for_packed_rows_and_lora_is_not(tmp_path):
    def work(_):
        import peft

        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        with pytest.raises(ResumableError, match="does not keep the documents"):
            inputs_of(peft.get_peft_model(stock_model("llama"), config), tmp_path)
        config = peft.LoraConfig(task_type="CAUSAL_LM")
        assert "position_ids" in inputs_of(peft.get_peft_model(stock_model("llama"), config), tmp_path)

    on(1, work)


def test_a_sentence_transformer_trains_as_stock_and_resumes(tmp_path):
    def work(_):
        import sentence_transformers as library
        from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
        dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        transformers.BertModel(transformers.BertConfig(vocab_size=64, **sizes, **dropout)).save_pretrained(tmp_path)
        llama.tokenizer().save_pretrained(tmp_path)
        words = [f"w{number}" for number in range(22)]
        pairs = datasets.Dataset.from_dict({"anchor": words, "positive": [f"{word} yes" for word in words]})

        def train(*mixins, checkpoint=None):
            model = library.SentenceTransformer(str(tmp_path), device="cpu")
            kind = type("Own", (*mixins, library.SentenceTransformerTrainer), {})
            options = {"num_train_epochs": 2, "batch_sampler": "no_duplicates", "per_device_train_batch_size": 4}
            arguments = causal.arguments(tmp_path / "run", library.SentenceTransformerTrainingArguments, **options)
            kind(model, arguments, pairs, loss=MultipleNegativesRankingLoss(model)).train(checkpoint)
            return torch.tensor(llama.weights(model))

        stock = train()
        whole = train(ResumableTrainerMixin)
        assert (tmp_path / "run" / "checkpoint-8" / "resumable_state.pt").exists()
        assert torch.equal(whole, stock)
        assert torch.equal(train(ResumableTrainerMixin, checkpoint=str(tmp_path / "run" / "checkpoint-8")), whole)

    on(1, work)
