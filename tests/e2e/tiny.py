"""A tiny pretrained GPT-2 with a tokenizer of its own, and helpers for dsparam.prepare."""

import json

import torch
from dsparam import prepare
from tokenizers import ByteLevelBPETokenizer
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

TEXTS = [f"the {colour} {pet} sleeps, señor" for colour in ("red", "blue") for pet in ("fox", "owl", "cat")]
END = "<|end|>"
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}"
)


def make_tokenizer(texts=TEXTS, **settings):
    core = ByteLevelBPETokenizer()
    core.train_from_iterator(texts, 300, 1, show_progress=False, special_tokens=[END])
    return PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token=END, **settings)


def make_model(tokenizer):
    torch.manual_seed(0)
    end = tokenizer.eos_token_id
    sizes = {"n_layer": 1, "n_embd": 32, "n_head": 2, "n_positions": 48, "vocab_size": len(tokenizer)}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=end, eos_token_id=end)).eval()


def save_pretrained(folder):
    tokenizer = make_tokenizer()
    model = make_model(tokenizer)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return model, tokenizer


def run_prepare(*words):
    return prepare.main([str(word) for word in words])


def read_samples(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)
