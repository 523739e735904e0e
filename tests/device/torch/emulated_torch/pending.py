"""Ends the process if it calls libdsparam while a real GPU could still be at work on its buffers."""

import ctypes as c
import faulthandler
import os
import sys

import torch

# These may read, write, move or free any of the buffers, or let the library's thread do so.
_VERBS = {"join", "next", "report", "hold", "attend", "drop_sum", "out_of_memory", "close"}

_runtime = c.CDLL("libcuda.so.1")
_runtime.runtime_note_work.argtypes = [c.c_int, c.c_void_p, c.c_void_p, c.c_size_t, c.c_char_p]
_runtime.runtime_pending_work.argtypes = [c.c_void_p]
_runtime.runtime_pending_work.restype = c.c_char_p

_tensor_counts = {}  # By the address of the worker.


def note(op, tensor):
    """`op` uses this tensor, on the current stream. PyTorch can resize all memory but what it was lent."""
    if not (storage := tensor.untyped_storage()).resizable():
        gpu = tensor.get_device()
        stream = torch._C._cuda_getCurrentRawStream(gpu)
        _runtime.runtime_note_work(gpu, stream, storage.data_ptr(), storage.nbytes(), str(op).encode())


def _find_pending(library, verb, worker, *args):
    if verb == "declare":
        _tensor_counts[worker.value] = args[0]._obj.tensor_count
        return None
    if verb == "push_early":  # It takes the gradients from that tensor on.
        released = range(args[0].value, _tensor_counts[worker.value])
        gradients = (library.dsp_worker_gradient(worker, c.c_size_t(index)) for index in released)
        return next(filter(None, map(_runtime.runtime_pending_work, filter(None, gradients))), None)
    if verb == "hold" and not args[0]:  # The end of a hold only lets the job go on.
        return None
    return _runtime.runtime_pending_work(None)


def install():
    stock = c.CDLL.__getitem__

    def find_function(library, name):
        verb = name.removeprefix("dsp_worker_")
        if verb == name or verb not in _VERBS | {"declare", "push_early"}:
            return stock(library, name)

        class Checked(library._FuncPtr):
            _flags_, _restype_ = library._FuncPtr._flags_, library._FuncPtr._restype_

            def __call__(self, *args):
                if work := _find_pending(library, verb, *args):
                    faulthandler.dump_traceback()
                    print(
                        f"{name}() was called while {work.decode()} was pending", file=sys.stderr, flush=True
                    )
                    os._exit(os.EX_SOFTWARE)
                return super().__call__(*args)

        return Checked((name, library))

    c.CDLL.__getitem__ = find_function
