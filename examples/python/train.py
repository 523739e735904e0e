"""An ordinary transformers script, which knows nothing of dsparam. Run it with python, torchrun or dsrun.

It trains a small Llama on the bytes of Python's own help text, so it downloads nothing. Its options are those
of TrainingArguments, such as --max_steps and --learning_rate.
"""

from pydoc_data.topics import topics

import torch
import transformers

LENGTH = 128

parser = transformers.HfArgumentParser(transformers.TrainingArguments)  # type: ignore[arg-type]
parser.set_defaults(
    output_dir="output",
    max_steps=60,
    learning_rate=3e-3,
    per_device_train_batch_size=16,
    logging_steps=20,
    report_to="none",
)
[arguments] = parser.parse_args_into_dataclasses()
transformers.set_seed(arguments.seed)

text = torch.tensor(list("".join(topics.values()).encode()))
samples = [{"input_ids": piece, "labels": piece} for piece in text.unfold(0, LENGTH, LENGTH)]
config = transformers.LlamaConfig(
    vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
)
model = transformers.LlamaForCausalLM(config)

trainer = transformers.Trainer(model, arguments, train_dataset=samples)
trainer.train()
trainer.save_model()
