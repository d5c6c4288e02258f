"""TRL, Lightning and sentence-transformers, as their quick starts have them, with one line added.

Each trains a tiny model in eager PyTorch and under a size, and must end with the same weights. A
size of one byte must be refused, which shows that the trainer has not passed Refold by.
"""

import random

import lightning
import pytest
import sentence_transformers as st
import torch
import transformers as hf
import trl
from datasets import Dataset
from peft import LoraConfig
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

import refold
import refold.torch

pytestmark = pytest.mark.filterwarnings("ignore")

WORDS = ["<pad>", "<eos>", *[f"w{number}" for number in range(30)]]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        eos_token="<eos>",
        model_input_names=["input_ids", "attention_mask"],
    )


def columns(*names):
    dice = random.Random(0)
    return Dataset.from_dict(
        {name: [" ".join(dice.choices(WORDS[2:], k=8)) + " " for _ in range(8)] for name in names}
    )


def settings(folder):
    return {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "save_strategy": "no",
        "report_to": "none",
    }


def supervised(prepare, folder):
    trainer = trl.SFTTrainer(
        hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)),
        trl.SFTConfig(**settings(folder)),
        train_dataset=columns("prompt", "completion"),
        processing_class=tokenizer(),
        peft_config=LoraConfig(target_modules="all-linear"),
    )
    return prepare(trainer.model), trainer.train


def preferences(prepare, folder):
    trainer = trl.DPOTrainer(
        prepare(hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))),
        args=trl.DPOConfig(**settings(folder)),
        train_dataset=columns("prompt", "chosen", "rejected"),
        processing_class=tokenizer(),
        peft_config=LoraConfig(target_modules="all-linear"),
    )
    return trainer.model, trainer.train


def embeddings(prepare, folder):
    config = hf.BertConfig(**SIZES, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    hf.BertModel(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    model = prepare(st.SentenceTransformer(str(folder), device="cpu"))
    arguments = st.SentenceTransformerTrainingArguments(**settings(folder))
    data, loss = columns("anchor", "positive"), MultipleNegativesRankingLoss(model)
    return model, st.SentenceTransformerTrainer(model, arguments, data, loss=loss).train


class Classifier(lightning.LightningModule):
    """As in Lightning's tutorial, its step never calls its own `forward`."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))

    def training_step(self, batch):
        self.log("loss", loss := nn.functional.cross_entropy(self.layers(batch[0]), batch[1]))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def classification(prepare, folder):
    model = prepare(Classifier())
    batches = [(torch.randn(6, 8), torch.arange(6) % 3) for _ in range(3)]
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=folder)
    return model, lambda: trainer.fit(model, torch.utils.data.DataLoader(batches, None))


def changes(job, prepare, folder):
    torch.manual_seed(0)
    model, train = job(prepare, folder)
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    train()
    return nn.utils.parameters_to_vector(model.parameters()).detach() - before


@pytest.mark.parametrize("job", [supervised, preferences, embeddings, classification])
def test_a_trainer_keeps_to_the_size_and_to_eagers_weights(job, tmp_path):
    expected = changes(job, lambda model: model, tmp_path)
    with pytest.raises(refold.BudgetError):
        changes(job, lambda model: refold.torch.prepare(model, 1), tmp_path)
    found = changes(job, lambda model: refold.torch.prepare(model, "16MiB"), tmp_path)
    assert (found - expected).norm() < 1e-3 * expected.norm()
