"""Exports across model types and versions of transformers. tests/export-matrix runs this."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from pretrained import CONFIG, MODELS, assert_is_as_saved, assert_same, load, make, train
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto

MOST_PARAMETERS = 30_000_000
SMALL = {
    2: "num_hidden_layers num_layers encoder_layers decoder_layers depth num_experts_per_tok moe_topk",
    4: "num_attention_heads num_key_value_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts",
    16: "head_dim",
    48: "intermediate_size moe_intermediate_size encoder_ffn_dim decoder_ffn_dim ffn_dim d_ff",
    64: "hidden_size d_model",
}
CLASSES = {
    kind: names if isinstance(names, str) else names[0]
    for table in ("", "FOR_CAUSAL_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_")
    for kind, names in getattr(modeling_auto, f"MODEL_{table}MAPPING_NAMES").items()
}


def shrink(config):
    for size, keys in SMALL.items():
        for key in keys.split():
            with contextlib.suppress(Exception):  # Some are read-only, or differ by layer.
                if isinstance(getattr(config, key), int):
                    setattr(config, key, min(size, getattr(config, key)))
    for key, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            shrink(value)
        elif key.endswith("layer_types") and isinstance(value, list):
            setattr(config, key, value[: getattr(config, "num_hidden_layers", None)])
    return config


@pytest.mark.parametrize("kind", CLASSES)
def test_every_type_is_exported_as_save_pretrained_writes_it(make_job, tmp_path, kind, caplog):
    try:
        model_class = getattr(transformers, CLASSES[kind])
        config = shrink(model_class.config_class())
        with torch.device("meta"):
            count = model_class(config).num_parameters()
        assert 0 < count < MOST_PARAMETERS, f"it has {count} parameters"
        model = model_class(config)
        model.save_pretrained(tmp_path / "saved")
    except Exception as why:
        pytest.skip(f"no small model can be made and saved: {why!r:.100}")
    job = make_job(CONFIG | {"dsparam": {"max_steps": 1}})
    daemon = job.listening()
    train(job, model)
    daemon.exits(0)
    if "as they are in memory" in caplog.text:
        assert_same(load(job.dir / "model").state_dict(), model.state_dict())
        pytest.xfail(caplog.text)
    assert_is_as_saved(job.dir / "model", model, tmp_path / "saved")
    shutil.rmtree(job.dir)  # All of them together would take gigabytes.
    shutil.rmtree(tmp_path / "saved")


def in_old_version(script, *args):
    path = f"{os.environ['OLD_TRANSFORMERS']}:{os.environ['PYTHONPATH']}"
    prelude = "from pretrained import *; from pathlib import Path; import sys, types\n"
    prelude += "assert transformers.__version__.startswith('4.57.')\n"
    subprocess.run(
        [sys.executable, "-c", prelude + script, *args], env=os.environ | {"PYTHONPATH": path}, check=True
    )


@pytest.mark.parametrize("name", MODELS)
def test_the_old_version_loads_an_export_of_the_new(make_job, name):
    job = make_job(CONFIG)
    job.listening()
    if name == "llava":  # Version 5 keeps a prefix that version 4 needs only if the checkpoint had it.
        in_old_version("make('llava').save_pretrained(sys.argv[1])", job.home / "base")
    model = train(job, load(job.home / "base") if name == "llava" else make(name))
    script = """model = load(Path(sys.argv[1]))
model.save_pretrained(sys.argv[2])
torch.save([b for name, b in model.named_buffers() if name.endswith(".inv_freq")], sys.argv[3])"""
    in_old_version(script, job.dir / "model", job.home / "again", job.home / "frequencies")
    assert_same(load_file(job.home / "again/model.safetensors"), job_tensors(job))
    frequencies = [buffer for name, buffer in model.named_buffers() if name.endswith(".inv_freq")]
    torch.testing.assert_close(torch.load(job.home / "frequencies"), frequencies)


@pytest.mark.parametrize("name", MODELS)
def test_both_versions_load_an_export_of_the_old(make_job, name):
    job = make_job(CONFIG)
    job.listening()
    script = """job = types.SimpleNamespace(dir=Path(sys.argv[1]))
model = train(job, make(sys.argv[2]))
assert_is_as_saved(job.dir / "model", model, job.dir.parent / "saved")
assert_same(load(job.dir / "model").state_dict(), model.state_dict())"""
    in_old_version(script, job.dir, name)
    load(job.dir / "model").save_pretrained(job.home / "again")
    assert_same(load_file(job.home / "again/model.safetensors"), job_tensors(job))


def job_tensors(job):
    return load_file(job.dir / "model/model.safetensors")
