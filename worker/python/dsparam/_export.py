"""Says how the head is to export a model, so that from_pretrained() loads it.

transformers renames and fuses a checkpoint's tensors on loading, and save_pretrained() undoes that. The head
exports with no worker present, so the worker traces that conversion beforehand, and declares it as the export
plan of docs/export.md.
"""

import ctypes as c
import json
import re
import sys
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from . import _tokenizer_files, _views
from ._worker import Worker, log

# Frozen tensors go to the head, into each checkpoint and to each worker that joins. This is enough for the
# tables that models freeze by themselves, of which Whisper's is 7.3 MiB.
_MOST_FROZEN_BYTES = 32 << 20
_MOST_PLAN_BYTES = 6 << 20  # The whole manifest may have 8 MiB.
_ADVICE = "call save_pretrained() at the end of the script"

TYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


_tokenizers: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def attach_tokenizer(model: nn.Module, tokenizer: Any) -> None:
    """Has the model's export carry a tokenizer or a processor. It comes before declaring the model."""
    _tokenizers[getattr(model, "_orig_mod", model)] = tokenizer


def _files_of(tokenizer: Any) -> dict[str, bytes]:
    try:
        return {} if tokenizer is None else _tokenizer_files.collect(tokenizer)
    except Exception as why:  # Saving is the tokenizer's own code, which may raise anything.
        log.warning(f"dsparam: the export will have no tokenizer, because it cannot be saved ({why!r})")
        return {}


class _IncompleteError(Exception):
    """The head will not have all that the model needs."""


def _is_pretrained(model: nn.Module) -> bool:
    """A script that has such a model has imported transformers, which takes seconds."""
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def _add_former_keys(values: dict[str, Any], config: Any) -> None:
    """Version 5 has renamed some settings, for which version 4 would silently take its defaults. Version 5
    reads both spellings."""
    for former, present in config.attribute_map.items():
        if former.endswith("_experts") and present in values:
            values.setdefault(former, values[present])
    rope = dict(values.get("rope_parameters") or {})
    if "rope_theta" in rope:  # Otherwise it has a section for each type of layer.
        for key in rope.keys() & {"rope_theta", "partial_rotary_factor"}:
            values.setdefault(key, rope.pop(key))
        if rope != {"rope_type": "default"}:
            values.setdefault("rope_scaling", values["rope_parameters"])
    for key in config.sub_configs:
        if isinstance(values.get(key), dict) and hasattr(getattr(config, key), "sub_configs"):
            _add_former_keys(values[key], getattr(config, key))


def _config_of(model: nn.Module) -> dict[str, Any] | None:
    to_json = getattr(getattr(model, "config", None), "to_json_string", None)
    if not to_json:
        return None
    config: dict[str, Any] = json.loads(to_json()) | {"architectures": [type(model).__name__]}
    config.pop("_name_or_path", None)  # Workers may differ in it.
    if _is_pretrained(model):
        config["dtype"] = str(model.dtype).removeprefix("torch.")
        _add_former_keys(config, model.config)
    else:
        config.pop("transformers_version", None)
    return config


def _saved_tensors(model: Any) -> dict[str, Tensor]:
    """Returns what save_pretrained() keeps of the state dict."""
    state = model.state_dict(keep_vars=True)
    for name in model._keys_to_ignore_on_save or ():
        state.pop(name, None)
    patterns = [
        f"{prefix}.{pattern}" if prefix else pattern
        for prefix, module in model.named_modules()
        for pattern in getattr(module, "_tied_weights_keys", None) or ()
    ]
    aliases: dict[int, list[str]] = {}
    for name in sorted(state):
        aliases.setdefault(id(state[name]), []).append(name)
    for names in filter(lambda names: len(names) > 1, aliases.values()):
        tied = [name for name in names if any(re.search(pattern, name) for pattern in patterns)]
        for name in tied[: len(names) - 1]:
            del state[name]
    return dict(state)


def _to_checkpoint(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Converts as save_pretrained() does. Before version 5, it only renames, and only for some models."""
    utils = sys.modules["transformers.modeling_utils"]
    if hasattr(utils, "revert_weight_conversion"):
        return dict(utils.revert_weight_conversion(model, state))
    classes = [kind.__name__.lower() for kind in type(model).__mro__]
    if not any(family in name for family in getattr(utils, "VLMS", ()) for name in classes):
        return state
    reverse = {new: old for old, new in model._checkpoint_conversion_mapping.items()}

    def rename(name: str) -> str:
        new = next((new for new in reverse if re.search(new, name)), None)
        return re.sub(new, re.sub(r"\(.*\)", "", reverse[new].lstrip("^")), name) if new else name

    return {rename(name): tensor for name, tensor in state.items()}


def _entries(model: nn.Module, state: dict[str, Tensor], source_of: dict[str, str]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for name, (shape, views) in _views.trace(lambda inputs: _to_checkpoint(model, inputs), state).items():
        first = views[0].source if views else name
        if shape == state[first].shape and len(views) <= 1 and all(_is_in_order(view) for view in views):
            entries[name] = source_of[first]
            continue
        listed = [
            [source_of[source], offset, [size for size, _ in axes], [stride for _, stride in axes]]
            for source, offset, axes in views
        ]
        entries[name] = {"shape": shape, "views": listed}
    if len(_encode(entries)) > _MOST_PLAN_BYTES:
        raise _views.NoViewError(f"its {len(entries)} tensors are too many to declare")
    return entries


def _is_in_order(view: _views.View) -> bool:
    return all(stride == 1 for _, stride in view.axes)


def _without_defaults(entries: dict[str, Any]) -> dict[str, Any]:
    """A source that no entry uses is exported as it is, so it needs no entry to say that."""
    used = set()
    for name, entry in entries.items():
        if entry != name:
            used |= {entry} if isinstance(entry, str) else {view[0] for view in entry["views"]}
    return {name: entry for name, entry in entries.items() if entry != name or name in used}


def _encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _exported_type(tensor: Tensor) -> torch.dtype:
    """Frozen parameters are exported in fp32, as the trained ones are."""
    return torch.float32 if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() else tensor.dtype


class Export:
    """`config` and `plan` are for struct dsp_model. `declared` has the names of that struct's tensors."""

    def __init__(self, model: nn.Module, declared: Collection[str]) -> None:
        self.config: bytes | None = None
        self.plan: bytes | None = None
        self._frozen: dict[str, Tensor] = {}  # By the name of its blob.
        self._files = _files_of(_tokenizers.get(model))
        try:
            if _is_pretrained(model):
                self.plan = _encode(self._make_plan(model, declared))
            elif any(name not in declared for name, _ in model.named_parameters()):
                if hasattr(model, "save_pretrained"):  # As PEFT's wrappers have.
                    raise _IncompleteError("the rest is frozen")
                return
        except _IncompleteError as why:
            log.warning(
                "dsparam: the export will have only the trained tensors and the buffers, and "
                f"from_pretrained() will not load it, because {why}; {_ADVICE}"
            )
            return
        if config := _config_of(model):
            self.config = json.dumps(config, indent=2, sort_keys=True).encode()

    def _make_plan(self, model: Any, declared: Collection[str]) -> dict[str, Any]:
        if getattr(model, "hf_quantizer", None) or getattr(model, "peft_config", None):
            raise _IncompleteError("the model is quantized or has adapters")
        state, in_state = _saved_tensors(model), model.state_dict(keep_vars=True)
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in in_state}
        names = {id(tensor): name for name, tensor in (*buffers.items(), *model.named_parameters())}
        if strays := [name for name, tensor in state.items() if id(tensor) not in names]:
            raise _IncompleteError(f"{strays[0]} is neither a parameter nor a buffer")
        source_of = {name: names[id(tensor)] for name, tensor in state.items()}

        try:
            entries = _entries(model, state, source_of)
        except Exception as why:  # The conversion is transformers' own code, which may raise anything.
            log.warning(
                "dsparam: the export will have the tensors as they are in memory, which other versions of "
                f"transformers may not load, because they cannot be converted for it ({why}); {_ADVICE}"
            )
            entries = source_of
        plan: dict[str, Any] = {"tensors": _without_defaults(entries), "sources": {}}

        frozen = {
            source: state[name]
            for name, source in source_of.items()
            if source not in declared and source not in buffers
        }
        size = sum(tensor.numel() * _exported_type(tensor).itemsize for tensor in frozen.values())
        if size > _MOST_FROZEN_BYTES:
            raise _IncompleteError(
                f"{size / 2**20:.0f} MiB are frozen, and the head takes only {_MOST_FROZEN_BYTES >> 20}"
            )
        for name, tensor in (frozen | buffers if plan["tensors"] else frozen).items():
            if _exported_type(tensor) not in TYPES:
                raise _IncompleteError(f"{name} is {tensor.dtype}")
            plan["sources"][name] = {"dtype": TYPES[_exported_type(tensor)], "shape": tensor.shape}
        for index, (name, tensor) in enumerate(frozen.items()):
            blob = plan["sources"][name]["blob"] = f"dsparam.frozen.{index}"
            self._frozen[blob] = tensor
        if model.can_generate() and getattr(model, "generation_config", None):
            plan["generation_config"] = model.generation_config.to_json_string()
        return plan

    def send_blobs(self, worker: Worker) -> None:
        """Comes between declaring the model and joining."""
        for blob, tensor in self._frozen.items():
            values = tensor.detach().to("cpu", _exported_type(tensor)).contiguous()
            worker.set_state(blob, values.data_ptr(), values.nbytes)
        for name, content in self._files.items():
            worker.set_state(f"dsparam.file.{name}", c.cast(c.c_char_p(content), c.c_void_p), len(content))
