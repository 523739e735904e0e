"""A transformers script, as people write them. Its argument is JSON: a variant, and TrainingArguments."""

import json
import os
import sys

import numpy as np
import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

options = json.loads(sys.argv[1])
variant = options.pop("variant", "")


def make_texts(count, seed):
    dice = np.random.default_rng(seed)
    for _ in range(count):
        ids = dice.integers(2, 20, dice.integers(3, 11)).tolist()
        masked = int(dice.integers(len(ids) - 1))
        yield {
            "input_ids": ids,
            "labels": [ids[0] % 3] if "classifier" in variant else [-100] * masked + ids[masked:],
        }


def collate(batch):
    ids, labels = (
        pad_sequence([torch.tensor(one[key]) for one in batch], True, pad)
        for key, pad in [("input_ids", 0), ("labels", -100)]
    )
    if "labelled padding" in variant:
        labels = ids
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return make_texts(44, os.getpid() if "unlike" in variant else 0)


class Average(hf.TrainerCallback):
    """It keeps a moving average and a count, thaws a layer, and masks a gradient."""

    def on_train_begin(self, args, state, control, model, **_):
        self.average, self.count = model.lm_head.weight.detach().clone(), 0
        model.model.embed_tokens.requires_grad_(False)
        model.model.norm.weight.data.fill_(0.5)
        if state.is_world_process_zero:
            self.notes = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        model.lm_head.weight.grad[:5] = 0

    def on_step_end(self, args, state, control, model, **_):
        self.count += 1
        self.average.lerp_(model.lm_head.weight.detach(), 0.3)
        if self.count % 4 == 0:
            model.lm_head.weight.data.copy_(self.average)
        if self.count == 3:
            model.model.embed_tokens.requires_grad_(True)
        if state.is_world_process_zero:
            self.notes.append(state.global_step)


class OwnLoss(hf.Trainer):
    """Its loss is a mean over each batch's tokens, which takes no notice of the step's number of them."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if "counts" in variant:
            self.calls = getattr(self, "calls", 0) + 1
        outputs = model(**inputs)
        logits = self.accelerator.gather(outputs.logits) if "gathers" in variant else outputs.logits
        loss = outputs.loss + 0.01 * logits.square().mean()
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        loss = self.compute_loss(model, self._prepare_inputs(inputs)) / self.args.gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


class OwnSampler(hf.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def make_shards():
    """Each worker notes the samples that it prepares."""
    import datasets

    def prepare(sample):
        print("prepared", sample["number"])
        return {key: sample[key] for key in ("input_ids", "labels")}

    numbered = [one | {"number": number} for number, one in enumerate(make_texts(400, 0))]
    stream = datasets.Dataset.from_list(numbered).to_iterable_dataset(4)
    return (stream.skip(40) if "skips" in variant else stream).map(prepare, remove_columns=["number"])


def note_evaluation(module, _args, inputs):
    if not module.training:
        print("evaluated", inputs["input_ids"][0].tolist())


def run_out_of_memory(_module, _args, inputs):
    if len(inputs["input_ids"]) > 2 and "DSPARAM_JOB_DIR" in os.environ:
        raise torch.cuda.OutOfMemoryError


torch.manual_seed(0)
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
config = hf.LlamaConfig(vocab_size=20, initializer_range=0.3, pad_token_id=0, num_labels=3, **sizes)
model = (hf.LlamaForSequenceClassification if "classifier" in variant else hf.LlamaForCausalLM)(config)
if "lora" in variant:
    import peft

    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"])
    )
if "small memory" in variant:
    model.register_forward_pre_hook(run_out_of_memory, with_kwargs=True)
model.register_forward_pre_hook(note_evaluation, with_kwargs=True)
first = {name: t.clone() for name, t in model.state_dict().items()}

usual = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "learning_rate": 0.01, "logging_steps": 2}
args = hf.TrainingArguments("out", **{"save_strategy": "no", "report_to": "none"} | usual | options)
with args.main_process_first():
    if not os.path.exists("texts.json"):
        with open("texts.json", "w") as file:
            json.dump(list(make_texts(44, 0)), file)
    with open("texts.json") as file:
        texts = json.load(file)

if "released" in variant:
    from dsparam.hf import Trainer as Usual
else:
    Usual = hf.Trainer
trainer = (OwnLoss if "own loss" in variant else OwnSampler if "own sampler" in variant else Usual)(
    model,
    args,
    collate,
    make_shards() if "shards" in variant else Stream() if "stream" in variant else texts,
    list(make_texts(21, 1)),
    compute_metrics=lambda scored: {
        "hits": int((scored.predictions[:, :-1] == scored.label_ids[:, 1:]).sum())
    },
    preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
    callbacks=[Average()] if "callback" in variant else [],
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
if os.environ.get("FAILS_AFTERWARDS"):
    raise KeyError("afterwards")
trainer.save_model()
score = {} if "classifier" in variant else trainer.evaluate()
print("done")
if args.local_rank in (-1, 0):
    torch.save({"first": first, "last": model.state_dict(), "logs": trainer.state.log_history}, "result.pt")
