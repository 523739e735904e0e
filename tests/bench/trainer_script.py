"""A Trainer script that knows nothing of dsparam: a byte-level Llama on the records of a JSON file."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

home, steps = Path(sys.argv[1]), int(sys.argv[2])


class Clock(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            with (home / "times").open("a") as file:
                print(time.monotonic(), os.getpid(), file=file)


def collate(batch):
    labels = pad_sequence([torch.tensor(one["input_ids"]) for one in batch], True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


hf.set_seed(0)
sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
trainer = hf.Trainer(
    hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=256, **sizes)),
    hf.TrainingArguments(
        home / "out",
        use_cpu=True,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=4,
        max_steps=steps,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        ddp_find_unused_parameters=False,
    ),
    collate,
    [{"input_ids": ids} for ids in json.loads((home / "records.json").read_text())],
    callbacks=[Clock()],
)
trainer.train()
trainer.save_state()
