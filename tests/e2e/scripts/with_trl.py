"""A TRL script. Its argument is JSON: the kind of trainer, and its config."""

import json
import sys

import datasets
import numpy as np
import torch
import transformers as hf
import trl
from tokenizers import Tokenizer, models, pre_tokenizers

options = json.loads(sys.argv[1])
kind = options.pop("variant")
words = ["<pad>", "<eos>", *"abcdefghijklmnopqr"]
core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")
dice = np.random.default_rng(0)


def make_data(count):
    columns = ["text"] if kind == "SFT" else ["prompt", "chosen", "rejected"]
    return datasets.Dataset.from_dict(
        {
            name: [" " + " ".join(dice.choice(words[2:], dice.integers(2, 7))) + " " for _ in range(count)]
            for name in columns
        }
    )


def make_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=20, initializer_range=0.3, pad_token_id=0, num_labels=1, **sizes)
    return (hf.LlamaForSequenceClassification if kind == "Reward" else hf.LlamaForCausalLM)(config)


usual = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "learning_rate": 0.01, "logging_steps": 2}
args = getattr(trl, f"{kind}Config")(
    "out", bf16=False, report_to="none", **{"save_strategy": "no"} | usual | options
)
model = make_model()
first = {name: t.clone() for name, t in model.state_dict().items()}
trainer = getattr(trl, f"{kind}Trainer")(
    model,
    args=args,
    train_dataset=make_data(48),
    eval_dataset=make_data(16),
    processing_class=tokenizer,
    **{"ref_model": make_model()} if kind in ("DPO", "KTO") else {},
)
trainer.train()
trainer.save_model()
trainer.evaluate()
if trainer.is_world_process_zero():
    torch.save({"first": first, "last": model.state_dict(), "logs": trainer.state.log_history}, "result.pt")
