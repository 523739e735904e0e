"""libdsparam as ctypes sees it. dsparam.h has the contracts. ctypes releases the GIL during every call."""

import ctypes as c
import functools
import os
from enum import IntEnum
from pathlib import Path
from typing import Any

# A wheel has an installed tree here: bin, lib and share.
NATIVE = Path(__file__).parent / "native"

OptionalPath = str | os.PathLike[str] | None

_PACKAGES = {
    "libuv": "libuv1",
    "libcrypto": "libssl3",
    "libssl": "libssl3",
    "libjansson": "libjansson4",
    "libmicrohttpd": "libmicrohttpd12",
    "libprotobuf-c": "libprotobuf-c1",
    "libsodium": "libsodium23",
}


class Status(IntEnum):
    OK = 0
    DONE = 1
    INPUT = 2
    SYSTEM = 3
    KEY = 7
    MISMATCH = 8
    RELEASED = 12
    RESTORED = 13
    UNANSWERED = 14


class Kind(IntEnum):
    LEASED = 0
    CLAIMED = 1
    VALIDATION = 2
    RECORD = 3
    EPOCH_END = 4
    STEP_BEGIN = 5
    STEP_END = 6
    SAVE = 7
    LOAD = 8
    ROUND_END = 9


class DsparamError(RuntimeError):
    """A failure, in the words of the library or the daemon. `code` is an `enum dsp_status`."""

    def __init__(self, text: str, code: int = Status.INPUT) -> None:
        super().__init__(text)
        self.code = code


class JobEnded(SystemExit):
    """The job was over before this worker could join it. Left alone, this exits with status 0."""


class Restart(SystemExit):
    """The script cannot go on in this process, but can in a new one. dsrun starts that."""

    def __init__(self, why: str) -> None:
        super().__init__(os.EX_TEMPFAIL)
        self.why = why


def _struct(**fields: Any) -> Any:
    return type("Struct", (c.Structure,), {"_fields_": list(fields.items())})


def _sized_struct(**fields: Any) -> Any:
    """Makes a struct that begins with its own size, which every instance fills in."""
    kind = _struct(size=size_t, **fields)
    return functools.partial(kind, size=c.sizeof(kind))


size_t, text, u32, u64, real, flag = c.c_size_t, c.c_char_p, c.c_uint32, c.c_uint64, c.c_double, c.c_bool
pointer, address = c.POINTER, c.c_void_p

Log = c.CFUNCTYPE(None, address, text)
Error = _struct(code=c.c_int, text=c.c_char * 508)
Options = _sized_struct(
    job_dir=text,
    server=text,
    key_file=text,
    name=text,
    connect_timeout_s=real,
    log=Log,
    log_context=address,
    watches=flag,
    invitation=text,
)
Job = _struct(
    config=text,
    places=text,
    directory=text,
    seed=u64,
    max_tokens=u32,
    micro_batch=u32,
    reproducible=flag,
    is_guest=flag,
    data_root=text,
    local_steps=u32,
)
Tensor = _struct(name=text, shape=pointer(u64), rank=u32, group=u32)
Model = _sized_struct(
    tensors=pointer(Tensor),
    tensor_count=size_t,
    tensor_size=size_t,
    groups=pointer(text),
    group_count=size_t,
    config_offer=text,
    export_config=text,
    frozen_fingerprint=u64,
    gpu=u32,
    export_plan=text,
    update_on_workers=flag,
    frozen=pointer(flag),
    device=text,
    config_defaults=text,
    own_optimizer=flag,
)
State = _sized_struct(
    name=text,
    bytes=address,
    byte_count=size_t,
    own=flag,
    type=text,
    shape=pointer(u64),
    rank=u32,
    at_once=flag,
)
Data = _sized_struct(
    lengths=address,
    sample_count=size_t,
    fingerprint=u64,
    max_tokens=u32,
    micro_batch=u32,
    padded=flag,
    stream=flag,
    validation_sets=address,
    validation_set_count=size_t,
    validation_lengths=address,
    follows=flag,
    is_cut_into_steps=flag,
)
Standing = _sized_struct(step=u64, updates=u64, epoch=u64, index=u32, main=flag, generation=u64)
Batch = _sized_struct(
    step=u64,
    samples=pointer(u32),
    sample_count=size_t,
    kind=c.c_int,
    max_length=u32,
    loss_scale=real,
    update=u64,
    record=text,
    seed=u64,
    layout=u64,
    used=pointer(flag),
    wants_digest=flag,
    ends_round=flag,
)
Metric = _struct(name=text, sum=real)
Result = _sized_struct(
    weight=real,
    loss_sum=real,
    used=address,
    correct=real,
    tokens=u64,
    samples=u32,
    rates=pointer(real),
    momenta=pointer(real),
    group_options=text,
    metrics=pointer(Metric),
    metric_count=size_t,
    digest=u64,
    digest_s=real,
    drift=real,
    drifted_tensor=text,
)
Budget = _sized_struct(max_tokens=u64, max_sentences=u64, required_batch_size_multiple=u64)

_RESULTS = {
    "dsp_version": text,
    "dsp_worker_job": pointer(Job),
    "dsp_worker_name": text,
    "dsp_worker_parameters": address,
    "dsp_worker_gradient": address,
    "dsp_worker_get_state": address,
    "dsp_worker_confirm": flag,
    "dsp_worker_is_ready": flag,
    "dsp_worker_peek": flag,
    "dsp_worker_push_early": flag,
}


def array(kind: Any, items: Any) -> Any:
    return (kind * len(items))(*items)


def whole(what: str, value: Any, limit: int = 2**32) -> int:
    """Checks the range, since ctypes would silently wrap a number around. None is 0, the default."""
    if value is not None and not (0 <= value < limit and value == int(value)):
        raise ValueError(f"{what} must be a whole number from 0 to {limit - 1}, not {value!r}")
    return int(value or 0)


def locate(file: str) -> str:
    """The wheel's copy of a library, or else the name by which the system's loader seeks it."""
    bundled = NATIVE / "lib" / file
    return str(bundled) if bundled.exists() else file


def open_library(name: str, path: str) -> c.CDLL:
    """If it or a library that it needs is missing, the error names the package to install."""
    try:
        return c.CDLL(path)
    except OSError as error:
        package = _PACKAGES.get(str(error).partition(".so")[0].rpartition("/")[2])
        advice = f"; on Debian or Ubuntu, install the package {package}" if package else ""
        raise DsparamError(f"cannot load {name}: {error}{advice}", Status.SYSTEM) from None


@functools.cache
def load() -> c.CDLL:
    lib = open_library("libdsparam", os.environ.get("DSPARAM_LIBRARY") or locate("libdsparam.so.0"))
    for name, result in _RESULTS.items():
        getattr(lib, name).restype = result
    return lib


def call(function: str, *args: Any) -> None:
    """Calls a function whose last argument is its error, and raises that error."""
    error = Error()
    if getattr(load(), function)(*args, c.byref(error)) != Status.OK:
        raise DsparamError(error.text.decode(errors="replace"), error.code)


def version() -> str:
    return str(load().dsp_version().decode())


def ucx_version() -> str:
    """Which UCX this process uses: its version, whether it is the wheel's or the system's, and its place."""
    description = text()
    call("dsp_ucx_version", c.byref(description))
    return os.fsdecode(description.value or b"")
