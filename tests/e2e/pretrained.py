"""Tiny transformers models, and what their exports are compared with."""

import json

import dsparam
import torch
import transformers
from safetensors.torch import load_file

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "rope_theta": 777.0}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
PAIR = {
    "vocab_size": 40,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
PAIR |= {"d_model": 16} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}

MODELS = {
    "vit": ("ViTForImageClassification", VISION),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "text_config": DECODER | {"model_type": "llama"},
        },
    ),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 3}),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        DECODER | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    ),
    "gpt-neox": ("GPTNeoXForCausalLM", TEXT),
    # Its frozen table is as large as the largest Whisper's.
    "whisper": ("WhisperForConditionalGeneration", PAIR | {"max_source_positions": 120_000}),
    "marian": ("MarianMTModel", PAIR),
    "llama": ("LlamaForCausalLM", DECODER),
    "llama-tied": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "bert": ("BertForMaskedLM", TEXT),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2},
    ),
}

CONFIG = {
    "train_batch_size": 1,
    "gradient_clipping": 0,
    "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
    "dsparam": {"max_steps": 2},
}


def make(name, **changes):
    class_name, settings = MODELS[name]
    kind = getattr(transformers, class_name)
    torch.manual_seed(0)
    return kind(kind.config_class(**json.loads(json.dumps(settings | changes))))


def train(job, model):
    return train_with(dsparam.initialize(model, job_dir=job.dir))


def train_with(engine):
    """The loss moves every element, each by another amount, and needs no input that suits the model."""
    model = engine.module
    trained = [p for p in model.parameters() if p.requires_grad]
    for _ in engine.batches([1] * 4):
        engine.backward(sum((p * torch.randn_like(p)).sum() for p in trained), weight=1)
        engine.step()
    engine.finish()
    return model


def assert_same(these, those):
    assert sorted(these) == sorted(those), sorted(these.keys() ^ those.keys())
    for name, tensor in these.items():
        assert tensor.dtype == those[name].dtype and torch.equal(tensor, those[name]), name


def assert_is_as_saved(export, model, saved):
    model.save_pretrained(saved)
    assert sorted(path.name for path in export.iterdir() if path.is_file()) == sorted(
        path.name for path in saved.iterdir()
    )
    assert_same(load_file(export / "model.safetensors"), load_file(saved / "model.safetensors"))
    for path in saved.glob("*.json"):
        assert_includes(json.loads((export / path.name).read_text()), json.loads(path.read_text()))
    ours, theirs = (model.config_class.from_pretrained(folder).to_dict() for folder in (export, saved))
    assert_includes(ours, theirs)


def assert_includes(ours, theirs):
    """An export's config also has some settings under their former names."""
    for key, value in theirs.items():
        if isinstance(value, dict) and "model_type" in value:
            assert_includes(ours[key], value)
        else:
            assert ours[key] == value, key


def load(folder):
    """Fails unless the folder has every tensor that this version of transformers wants, and no other."""
    [class_name] = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, class_name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model
