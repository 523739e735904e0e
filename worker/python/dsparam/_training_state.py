"""The training state of a worker that makes the update: all that another needs to go on in its place.

It travels, and is kept in checkpoints, as a safetensors file. The model's tensors are there under their own
names, except for frozen ones that have never changed. All else is one pickle, whose tensors follow it under
numbers. The file is written and read a tensor at a time, so it never exists whole in a worker's memory.
"""

import io
import json
import pickle
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ._binding import bytes_of, download
from ._export import TYPES
from ._library import DsparamError
from ._own_tensors import OwnTensors
from ._user_state import Stateful
from ._worker import log

Move = Callable[[Tensor], None]  # It sends or fills a contiguous tensor on the CPU.

_OBJECTS = "@objects"
_DTYPES = {name: dtype for dtype, name in TYPES.items()}


class Drift(NamedTuple):
    """The largest change that a load has made to a parameter, as a part of that parameter's largest value."""

    size: float = 0.0
    name: str = ""


def _is_plain(t: Tensor) -> bool:
    return (
        type(t) in (Tensor, nn.Parameter) and t.layout is torch.strided and not (t.is_quantized or t.is_meta)
    )


def _checksum(t: Tensor) -> Tensor:
    """Adds up the bits as integers, which is exact in any order, and so on any device."""
    raw = t.detach().contiguous().reshape(-1).view(torch.uint8)
    raw = raw.clone() if raw.storage_offset() % 8 else raw
    whole = len(raw) // 8 * 8
    total = raw[:whole].view(torch.int64).sum()
    return total if whole == len(raw) else total + raw[whole:].sum()


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    sums = [_checksum(t) if _is_plain(t.data) else torch.tensor(0) for t in tensors]
    return [int.from_bytes(one.numpy().data, "little", signed=True) for one in download(sums)]


def _measure_drift(old: Tensor, new: Tensor) -> float:
    """A 16-bit type's own rounding does not count."""
    if not new.is_floating_point() or torch.equal(old, new):
        return 0.0
    size = float((old.double() - new).abs().max() / new.abs().max().double().clamp(min=1e-12))
    return max(size - 2 * torch.finfo(new.dtype).eps, 0) if size == size else torch.inf


class _Pickler(pickle.Pickler):
    """Leaves tensors out, and refers to the model's parameters by name."""

    def __init__(self, file: io.BytesIO, names: dict[int, str]) -> None:
        super().__init__(file)
        self._names = names
        self._numbers: dict[int, int] = {}
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or id(value) in self._names:
            return self._names.get(id(value))
        if not _is_plain(value):
            return None
        number = self._numbers.setdefault(id(value), len(self.tensors))
        if number == len(self.tensors):
            self.tensors.append(value)
        strides = torch.empty_like(value, device="meta").stride()
        return number, value.dtype, tuple(value.shape), strides, value.device.type


class _Unpickler(pickle.Unpickler):
    """Makes empty tensors, for the caller to fill."""

    def __init__(self, file: io.BytesIO, tensors: OwnTensors) -> None:
        super().__init__(file)
        self._own = tensors
        self.tensors: dict[str, Tensor] = {}

    def persistent_load(self, key: Any) -> Tensor:
        if isinstance(key, str):
            return self._own.parameters[key]
        number, dtype, shape, strides, kind = key
        if (name := f"@{number}") not in self.tensors:
            device = "cpu" if kind == "cpu" else self._own.device
            self.tensors[name] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return self.tensors[name]


def _write_file(tensors: dict[str, Tensor], send: Move) -> None:
    header, end = {}, 0
    for name, t in tensors.items():
        size = t.numel() * t.element_size()
        form = (
            {"dtype": "U8", "shape": [size]}
            if name[0] == "@"
            else {"dtype": TYPES[t.dtype], "shape": t.shape}
        )
        header[name] = form | {"data_offsets": [end, end := end + size]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    send(torch.frombuffer(bytearray(len(text).to_bytes(8, "little") + text), dtype=torch.uint8))
    for t in tensors.values():
        send(bytes_of(t))


def _read(receive: Move, shape: Iterable[int], dtype: torch.dtype) -> Tensor:
    receive(values := torch.empty(tuple(shape), dtype=dtype, device="cpu"))
    return values


def _read_bytes(receive: Move, size: int) -> bytes:
    return _read(receive, [size], torch.uint8).numpy().tobytes()


def _load_optimizer(optimizer: Optimizer, parameters: list[list[Tensor]], saved: dict[str, Any]) -> None:
    """The groups become the saved ones, and stay the same objects, since the script may have kept them."""
    groups = optimizer.param_groups
    for ours, theirs in zip(groups, saved.get("param_groups", ()), strict=False):
        if "initial_lr" in ours and ours["initial_lr"] != theirs.get("initial_lr", ours["initial_lr"]):
            log.warning(
                "dsparam: warning: the script's learning rate is %g, but the job goes on with the schedule "
                "that it began with, from %g. To change that, start a new job from a saved model",
                ours["initial_lr"],
                theirs["initial_lr"],
            )
            break
    groups[:] = [groups[i] if i < len(groups) else dict(optimizer.defaults) for i in range(len(parameters))]
    for group, members in zip(groups, parameters, strict=True):
        group["params"] = members
    optimizer.load_state_dict(saved)
    for group, loaded in zip(groups, [dict(one) for one in optimizer.param_groups], strict=True):
        group.clear()
        group.update(loaded)
    if optimizer.param_groups is not groups:
        optimizer.param_groups = groups

    # torch has converted each tensor to its parameter's type, though an optimizer may keep another.
    for number, p in enumerate(p for members in parameters for p in members):
        for key, value in saved.get("state", {}).get(number, {}).items():
            now = optimizer.state[p].get(key)
            if isinstance(value, Tensor) and isinstance(now, Tensor) and now.dtype != value.dtype:
                optimizer.state[p][key] = value.to(now.device)


class TrainingState:
    def __init__(self, tensors: OwnTensors) -> None:
        self._tensors = tensors
        self.holders: dict[str, Stateful] = {}
        self._frozen = dict(zip(tensors.frozen, checksums(tensors.frozen.values()), strict=True))

    def add(self, name: str, holder: Stateful) -> None:
        if name in self.holders:
            raise ValueError(f"a state named {name!r} is registered already")
        self.holders[name] = holder

    def digest(self) -> int:
        return hash(tuple(checksums(self._tensors.parameters.values()))) % 2**64

    def _find_changed(self) -> list[str]:
        """Returns the parameters that a worker which has just started does not have."""
        own = self._tensors
        frozen = {name: p for name, p in own.parameters.items() if name not in own.ever_trained}
        now = dict(zip(frozen, checksums(frozen.values()), strict=True))
        return [name for name in own.parameters if name not in now or now[name] != self._frozen[name]]

    def save(self, send: Move) -> None:
        own = self._tensors
        own.find_parameters()
        state = own.model.state_dict(keep_vars=True)
        buffers = {name: buffer for name, buffer in own.model.named_buffers() if name in state}
        model = {name: own.parameters[name] for name in self._find_changed()} | buffers
        exported = {name: t for name, t in model.items() if t.dtype in TYPES and _is_plain(t.data)}
        objects = {
            "others": {name: t.detach() for name, t in model.items() if name not in exported},
            "extra": {name: value for name, value in state.items() if name.endswith("_extra_state")},
            "trained": [name for name, p in own.parameters.items() if p.requires_grad],
            "holders": {name: holder.state_dict() for name, holder in self.holders.items()},
            "groups": {
                name: [list(group["params"]) for group in holder.param_groups]
                for name, holder in self.holders.items()
                if isinstance(holder, Optimizer)
            },
        }
        pickler = _Pickler(file := io.BytesIO(), {id(p): name for name, p in own.parameters.items()})
        pickler.dump(objects)
        pickled = {_OBJECTS: torch.frombuffer(file.getbuffer(), dtype=torch.uint8)}
        _write_file(pickled | exported | {f"@{i}": t for i, t in enumerate(pickler.tensors)}, send)

    def _load_tensor(self, name: str, values: Tensor, measure: bool) -> Drift:
        own = self._tensors
        is_parameter = name in own.parameters
        target = own.parameters[name] if is_parameter else own.model.get_buffer(name)
        values = values.to(own.device if target is None else target.device)
        if target is None or (target.shape, target.dtype) != (values.shape, values.dtype):
            if is_parameter:
                raise DsparamError(f"{name} is {values.dtype} in the job, and {target.dtype} in this worker")
            path, _, leaf = name.rpartition(".")
            setattr(own.model.get_submodule(path), leaf, values)
            return Drift()
        drift = Drift(_measure_drift(target.data, values) if is_parameter and measure else 0, name)
        target.data.copy_(values)
        return drift

    def load(self, receive: Move, measure: bool) -> Drift:
        """With `measure`, it also finds out how far this worker had drifted."""
        own = self._tensors
        own.find_parameters()
        header = json.loads(_read_bytes(receive, int.from_bytes(_read_bytes(receive, 8), "little")))
        # It is a pickle, from someone with the job's key or from its directory. Both are trusted.
        unpickler = _Unpickler(io.BytesIO(_read_bytes(receive, header.pop(_OBJECTS)["shape"][0])), own)
        objects = unpickler.load()
        self._check_fit(objects, header.keys() | objects["others"].keys())

        drifts = [Drift()]
        for name, form in header.items():
            if name[0] != "@":
                values = _read(receive, form["shape"], _DTYPES[form["dtype"]])
                drifts.append(self._load_tensor(name, values, measure))
            elif (t := unpickler.tensors[name]).is_cpu and t.is_contiguous():
                receive(t)
            else:
                t.copy_(_read(receive, t.shape, t.dtype))
        drifts += [self._load_tensor(name, values, measure) for name, values in objects["others"].items()]
        if objects["extra"]:
            own.model.load_state_dict(objects["extra"], strict=False)
        trained = set(objects["trained"])
        for name, p in own.parameters.items():
            p.requires_grad_(name in trained)
        own.ever_trained |= header.keys() & own.parameters.keys()
        for name, saved in objects["holders"].items():
            if isinstance(holder := self.holders[name], Optimizer):
                _load_optimizer(holder, objects["groups"][name], saved)
            else:
                holder.load_state_dict(saved)
        return max(drifts)

    # With local steps, workers share all but the model and the optimizers' moments.

    def dump_shared(self) -> bytes:
        saved = {
            name: [
                {key: value for key, value in group.items() if key != "params"}
                for group in holder.param_groups
            ]
            if isinstance(holder, Optimizer)
            else holder.state_dict()
            for name, holder in self.holders.items()
        }
        pickler = _Pickler(
            file := io.BytesIO(), {id(p): name for name, p in self._tensors.parameters.items()}
        )
        pickler.dump(saved)
        return pickle.dumps((file.getvalue(), [bytes_of(t).numpy().tobytes() for t in pickler.tensors]))

    def load_shared(self, content: bytes) -> None:
        # It is a pickle, from someone with the job's key or from its directory. Both are trusted.
        objects, values = pickle.loads(content)
        unpickler = _Unpickler(io.BytesIO(objects), self._tensors)
        saved = unpickler.load()
        self._check_holders(saved)
        for number, raw in enumerate(values):
            if raw:
                t = unpickler.tensors[f"@{number}"]
                t.copy_(torch.frombuffer(bytearray(raw), dtype=t.dtype).view(t.shape))
        for name, state in saved.items():
            if isinstance(holder := self.holders[name], Optimizer):
                for group, options in zip(holder.param_groups, state, strict=False):
                    group.update(options)
            else:
                holder.load_state_dict(state)

    def _check_holders(self, saved: dict[str, Any]) -> None:
        if missing := saved.keys() - self.holders.keys():
            raise DsparamError(
                f"the job has a state named {min(missing)!r}, and this worker has none. Every worker must "
                "make and register the same optimizers, schedulers and states, before its loop"
            )

    def _check_fit(self, objects: dict[str, Any], sent: set[str]) -> None:
        self._check_holders(objects["holders"])
        own = self._tensors
        unsent = {name: p for name, p in own.parameters.items() if name not in sent}
        for name, checksum in zip(unsent, checksums(unsent.values()), strict=True):
            if checksum != self._frozen.get(name):
                raise DsparamError(
                    f"{name} has changed in this worker, but is still as it began in the job; "
                    "a worker that is started again will have it right"
                )
