"""Replaces each of PyTorch's CUDA kernels with the CPU's, run on the same bytes.

They are replaced in the dispatcher, below autograd, autocast and tensor subclasses, and for every thread. So
all of those do what they do on a GPU, and no script can tell by looking.
"""

import contextlib
import faulthandler
import functools

import torch
from torch import Tensor

from . import pending

CPU = torch.device("cpu")

# These launch no kernel, and nor does any view.
_NATIVE = {
    "_coalesced_",
    "_dimI",
    "_dimV",
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "_nnz",
    "_sparse_coo_tensor_with_dims",
    "_sparse_coo_tensor_with_dims_and_tensors",
    "clone",
    "copy_sparse_to_sparse_",
    "dense_dim",
    "empty",
    "empty_like",
    "empty_strided",
    "is_coalesced",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "resize_as_sparse_",
    "set_",
    "sparse_dim",
    "sparse_resize_",
    "sparse_resize_and_clear_",
}

# These have one function for all devices, which launches kernels without the dispatcher.
_UNDISPATCHED = ["copy_", "convolution", "convolution_backward"]

# Their other arguments may be on the CPU, or on another GPU.
_MIX_DEVICES = {"copy_", "_foreach_copy_", "index", "_index_put_impl_"}

_library = torch.library.Library("aten", "IMPL")


def register(name, function, key="CUDA"):
    _library.impl(name, function, key)


def _map(function, value):
    if isinstance(value, Tensor):
        return function(value)
    return type(value)(_map(function, one) for one in value) if type(value) in (list, tuple) else value


def _alias(t):
    """Returns a tensor on the CPU with the same memory."""
    storage = t.untyped_storage()
    host = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    alias = torch.empty(0, dtype=t.dtype).set_(host, t.storage_offset(), t.shape, t.stride())
    return alias.conj() if t.is_conj() else alias._neg_view() if t.is_neg() else alias


def _map_sparse(function, t):
    indices, values = function(t._indices()), function(t._values())
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        t.sparse_dim(),
        t.dense_dim(),
        t.shape,
        indices,
        values,
        dtype=t.dtype,
        layout=t.layout,
        device=values.device,
        is_coalesced=t.is_coalesced(),
    )


def _upload(t, device):
    if t.is_sparse:
        return _map_sparse(lambda part: _upload(part, device), t)
    dense = torch.empty_like(t, device=device)
    _alias(dense).copy_(t)
    return dense


@contextlib.contextmanager
def _drawing_from(generator):
    """As with Philox, the numbers depend only on its seed and its offset, which advances."""
    before, offset = torch.get_rng_state(), generator.get_offset()
    torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**32)
    generator.set_offset(offset + 4)
    try:
        yield
    finally:
        torch.set_rng_state(before)


class _Call:
    """The tensors of one call of an operator."""

    def __init__(self, op):
        self.op, self.devices, self.pairs = op, set(), {}

    def to_host(self, t, is_output=False):
        if not t.is_cuda:
            self.devices |= {t.device} if t.dim() else set()
            return t
        self.devices.add(t.device)
        if t.is_sparse:
            host = _map_sparse(self.to_host, t).clone()
        else:
            pending.note(self.op, t)
            host = torch.empty(0, dtype=t.dtype) if is_output and not t.numel() else _alias(t)
        self.pairs[id(host)] = host, t
        return host

    def to_device(self, host, device):
        if id(host) not in self.pairs:
            return _upload(host, device)
        t = self.pairs[id(host)][1]
        if t.is_sparse:
            torch.ops.aten.copy_sparse_to_sparse_(t, _upload(host, device))
        elif t.shape != host.shape:
            _alias(t.resize_(host.shape)).copy_(host)
        return t


def _choose_device(op, devices, options):
    if len(devices) > 1 and op._opname not in _MIX_DEVICES:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {found}")
    device = options.get("device") or next(one for one in devices if one != CPU)
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def _choose_overload(op, args):
    """A number that PyTorch has wrapped as a tensor arrives as a number, which few operators take back."""
    if not torch._C._should_allow_numbers_as_tensors(op._opname):
        for value, argument in zip(args, op._schema.arguments, strict=False):
            if isinstance(value, int | float | complex) and isinstance(argument.type, torch.TensorType):
                return op.overloadpacket
    return op


def run_on_cpu(op, *args, **options):
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        call = _Call(op)
        args = _map(call.to_host, args)
        outputs = {one.name for one in op._schema.arguments if one.is_out} if options else ()
        for name, value in options.items():
            options[name] = _map(functools.partial(call.to_host, is_output=name in outputs), value)
        device = _choose_device(op, call.devices, options)
        if "device" in options:
            options["device"] = CPU
        if torch.Tag.nondeterministic_seeded in op.tags:
            generator = options.get("generator") or torch.cuda.default_generators[device.index]
            if generator.device.type != "cuda":
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            with _drawing_from(generator):
                result = op(*args, **options | ({"generator": None} if "generator" in options else {}))
        else:
            result = _choose_overload(op, args)(*args, **options)
        return _map(lambda t: call.to_device(t, device), result)


def _copy(target, source, non_blocking=False):
    """A copy to or from the host waits for its stream, unless it is told not to."""
    op = torch.ops.aten.copy_.default
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        op(*_map(_Call(op).to_host, (target, source)))
        if target.is_cuda != source.is_cuda and not non_blocking:
            torch.cuda.current_stream((target if target.is_cuda else source).device).synchronize()
    return target


def _run_named(name, *args, **options):
    return run_on_cpu(_find_op(name), *args, **options)


@functools.cache
def _find_op(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _needs_kernel(name):
    packet, _, overload = name.partition(".")
    if packet in _NATIVE:
        return False
    results = torch._C._get_schema(f"aten::{packet}", overload).returns
    return not any(one.alias_info and not one.alias_info.is_write for one in results)


def install():
    faulthandler.enable()  # It shows which line has launched a kernel that is not replaced.
    for key in ("CUDA", "SparseCUDA"):
        names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
        names = [name.removeprefix("aten::") for name in names if name.startswith("aten::")]
        for name in filter(_needs_kernel, names + (_UNDISPATCHED if key == "CUDA" else [])):
            is_copy = (name, key) == ("copy_", "CUDA")
            register(name, _copy if is_copy else functools.partial(_run_named, name), key)
