"""Usage: gpu_check_trainer.py BATCH SAMPLES FILE

A transformers script that knows nothing of dsparam, with BATCH samples on each GPU in each step. It writes
how far each parameter has moved, one to a line.
"""

import sys

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence


def flatten(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()]).cpu().numpy()


def collate(texts):
    ids = pad_sequence([torch.tensor(text["input_ids"]) for text in texts], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def main(batch, samples, file):
    torch.manual_seed(0)
    dice = np.random.default_rng(0)
    texts = [{"input_ids": dice.integers(1, 256, dice.integers(4, 40)).tolist()} for _ in range(int(samples))]
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
    first = flatten(model)
    arguments = transformers.TrainingArguments(
        f"{file}.out",
        per_device_train_batch_size=int(batch),
        num_train_epochs=1,
        learning_rate=1e-3,
        adam_epsilon=1e-3,  # With the usual one, Adam would make much of the rounding in a small gradient.
        average_tokens_across_devices=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, collate, texts)
    trainer.train()
    if trainer.is_world_process_zero():
        np.savetxt(file, flatten(model) - first, "%.8e")


if __name__ == "__main__":
    main(*sys.argv[1:])
