"""Ends the process if it calls libdsparam while a real GPU could still be at work on its buffers."""

import ctypes
import os
import sys
import traceback

import torch

STATUS = 70

# These may read, write, move or free the buffers, or let the library's thread do so.
_CALLS = {
    f"dsp_worker_{verb}"
    for verb in ("join", "next", "report", "hold", "attend", "drop_sum", "out_of_memory", "close")
}

_runtime = ctypes.CDLL("libcuda.so.1")
_runtime.runtime_note_work.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p]
_runtime.runtime_pending_work.restype = ctypes.c_char_p


def note(op, tensor):
    """`op` uses this tensor, on the current stream. PyTorch can resize all memory but what it was lent."""
    if not tensor.untyped_storage().resizable():
        gpu = tensor.get_device()
        _runtime.runtime_note_work(gpu, torch._C._cuda_getCurrentRawStream(gpu), str(op).encode())


def _check(name, args):
    if name == "dsp_worker_hold" and not getattr(args[1], "value", args[1]):  # It only lets the job go on.
        return
    if work := _runtime.runtime_pending_work():
        for frame in sys._current_frames().values():
            traceback.print_stack(frame)
        print(f"{name}() was called while {work.decode()} was pending on its buffers", file=sys.stderr)
        sys.stderr.flush()
        os._exit(STATUS)


def install():
    stock = ctypes.CDLL.__getitem__

    def find_function(library, name):
        if name not in _CALLS:
            return stock(library, name)

        class Checked(library._FuncPtr):
            _flags_, _restype_ = library._FuncPtr._flags_, library._FuncPtr._restype_

            def __call__(self, *args):
                _check(name, args)
                return super().__call__(*args)

        return Checked((name, library))

    ctypes.CDLL.__getitem__ = find_function
