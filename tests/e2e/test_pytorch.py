"""dsworker's GPT-2 against Hugging Face's, trained by one process on each step's samples as one batch."""

import pytest
import torch
from reference import flat, load_export, masked_fortunes, padded, relative_error, write_samples
from rig import fortunes
from transformers import GPT2Config, GPT2LMHeadModel

SIZES = {"n_layer": 2, "n_embd": 48, "n_head": 3, "n_positions": 96, "vocab_size": 256}
THREE_WORKERS = (["--max-tokens=96"], ["--max-tokens=200"], ["--max-tokens=700"])


@pytest.fixture(scope="module")
def samples():
    return masked_fortunes(SIZES["n_positions"])


# The config's type and keys, its clipping, and torch's class.
RECIPES = {
    "sgd": ("SGD", {"lr": 0.05}, 0, torch.optim.SGD),
    "sgd-momentum": ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.1}, 0.5, torch.optim.SGD),
    "sgd-nesterov": (
        "SGD",
        {"lr": 0.02, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
        0,
        torch.optim.SGD,
    ),
    "adamw": ("AdamW", {"lr": 1e-3, "weight_decay": 0.1}, 1, torch.optim.AdamW),
    # With the usual eps, coupled decay makes the keys' biases, whose true gradient is 0, chaotic in torch.
    "adam-l2": (
        "Adam",
        {"lr": 1e-3, "weight_decay": 0.01, "adam_w_mode": False, "eps": 1e-4},
        0,
        torch.optim.Adam,
    ),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_three_unequal_workers_equal_one_pytorch_process(
    make_job, tmp_path, samples, recipe, record_property
):
    kind, keys, clip, optimizer_class = RECIPES[recipe]
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)).eval()
    model.save_pretrained(tmp_path / "start")
    job = make_job(
        {
            "optimizer": {"type": kind, "params": keys},
            "gradient_clipping": clip,
            "dsparam": {
                "train_batch_tokens": 1500,
                "max_steps": 20,
                "log_samples": True,
                "model": {"type": "gpt2", "init": "../start", "no_decay": ["*.ln_*"]},
                "data": {"train": write_samples(tmp_path / "train.jsonl", samples)},
            },
        }
    ).train(*THREE_WORKERS)

    start = flat(model)
    norms = [tensor for name, tensor in model.named_parameters() if ".ln_" in name]
    others = [tensor for name, tensor in model.named_parameters() if ".ln_" not in name]
    keys = {key: value for key, value in keys.items() if key != "adam_w_mode"}
    optimizer = optimizer_class([{"params": others}, {"params": norms, "weight_decay": 0}], **keys)
    assert len(job.steps) == 20
    for step in job.steps:
        batch = padded([samples[i] for i in step["sample_ids"]])
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))
        optimizer.step()
        assert step["weight"] == (batch["labels"][:, 1:] != -100).sum()
        assert step["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert step["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)

    error = relative_error(flat(load_export(job)), flat(model), start)
    record_property("relative_error", error)
    assert error < 1e-3
    assert all(sum(step["workers"][name] for step in job.steps) > 0 for name in ("w0", "w1", "w2"))


@pytest.mark.heavy
@pytest.mark.long
def test_held_out_loss_on_fortunes_falls_under_2_7_within_600k_tokens(make_job, tmp_path, record_property):
    records = [{"input_ids": list(record[:512])} for record in fortunes()]
    held_out, train = records[::20], [record for i, record in enumerate(records) if i % 20]
    job = make_job(
        {
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "weight_decay": 0.01}},
            "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 20, "warmup_type": "linear"}},
            "dsparam": {
                "train_batch_tokens": 4096,
                "max_steps": 140,
                "model": {
                    "type": "gpt2",
                    "n_layer": 4,
                    "n_embd": 128,
                    "n_head": 4,
                    "n_positions": 512,
                    "vocab_size": 256,
                },
                "data": {"train": write_samples(tmp_path / "train.jsonl", train)},
            },
        }
    ).train(["--max-tokens=2048"], ["--max-tokens=512"])

    model, loss_sum, targets = load_export(job), 0.0, 0
    held_out.sort(key=lambda record: len(record["input_ids"]))
    with torch.no_grad():
        for first in range(0, len(held_out), 16):
            batch = padded(held_out[first : first + 16])
            count = (batch["labels"][:, 1:] != -100).sum().item()
            loss_sum, targets = loss_sum + model(**batch).loss.item() * count, targets + count
    tokens = sum(step["tokens"] for step in job.steps)
    record_property("held_out_loss", loss_sum / targets)
    record_property("tokens", tokens)
    assert tokens <= 600_000
    assert loss_sum / targets < 2.7
