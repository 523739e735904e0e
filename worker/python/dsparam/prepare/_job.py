"""Fetches a pretrained GPT-2, and makes the config of a job that fine-tunes it."""

import json
import math
import os
from collections import Counter
from pathlib import Path
from typing import Any

from ._log import InputError

_FILES = ["config.json", "generation_config.json", "model.safetensors"]
_BATCH_SAMPLES, _EPOCHS = 8, 3  # As transformers' Trainer has them.
_LEAST_STEPS = 40  # After fewer, Adam has not settled, and the model repeats its commonest tokens.


def _fetch(name: str, files: list[str]) -> Path:
    """Returns the model's folder. The Hub has the weights in several formats, of which one is enough."""
    if os.path.isdir(name):
        return Path(name).resolve()
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"--write-config: {name} is no folder, and cannot be fetched: {cause}") from None


def fetch_model(name: str) -> Path:
    config = _fetch(name, ["config.json"]) / "config.json"
    kind = json.loads(config.read_bytes()).get("model_type") if config.exists() else None
    if kind != "gpt2":
        what = f"a {kind} model" if kind else "no model"
        raise InputError(
            f"--write-config is for a GPT-2, and {name} is {what}; train "
            "other models with a script for transformers' Trainer, by dsrun SCRIPT.py"
        )
    folder = _fetch(name, _FILES)
    if not (folder / "model.safetensors").exists():
        raise InputError(f"--write-config: {name} has no model.safetensors, which dsworker needs")
    return folder


def _count_samples(lengths: Counter[int], model: Path) -> int:
    """dsworker splits what is longer than the model into samples that overlap by one token."""
    stride = json.loads((model / "config.json").read_bytes()).get("n_positions", 1024) - 1
    return sum(count * max(math.ceil((length - 1) / stride), 1) for length, count in lengths.items())


def make_config(model: Path, data: Path, lengths: Counter[int], config_path: Path) -> dict[str, Any]:
    """`lengths` counts the samples of each length."""
    steps = max(_EPOCHS * math.ceil(_count_samples(lengths, model) / _BATCH_SAMPLES), _LEAST_STEPS)
    return {
        "train_batch_size": _BATCH_SAMPLES,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "scheduler": {
            "type": "WarmupCosineLR",
            "params": {
                "warmup_type": "linear",
                "warmup_num_steps": steps // 20,
                "total_num_steps": steps,
                "cos_min_ratio": 0.1,
            },
        },
        "gradient_clipping": 1.0,
        "dsparam": {
            "max_steps": steps,
            "model": {"type": "gpt2", "init": str(model), "no_decay": ["*.bias", "*.ln_*"]},
            "data": {"train": os.path.relpath(data.resolve(), config_path.resolve().parent), "long": "split"},
        },
    }
