"""libdsparam through ctypes, so that a test can be the worker and decide each move."""

import ctypes as c
import json
import queue
import threading

import numpy as np
from rig import PATIENCE_S, PREFIX

OK, DONE, INPUT, MISMATCH, TIMEOUT, LOST, TRAINING, RELEASED, RESTORED = 0, 1, 2, 8, 9, 10, 11, 12, 13
LEASED, CLAIMED, VALIDATION, RECORD, EPOCH_END = range(5)


def struct(**fields):
    return type("Struct", (c.Structure,), {"_fields_": list(fields.items())})


size_t, text, u32, u64, pointer = c.c_size_t, c.c_char_p, c.c_uint32, c.c_uint64, c.POINTER
Error = struct(code=c.c_int, text=c.c_char * 508)
Options = struct(
    size=size_t,
    job_dir=text,
    server=text,
    key_file=text,
    name=text,
    connect_timeout_s=c.c_double,
    log=c.c_void_p,
    log_context=c.c_void_p,
    watches=c.c_bool,
)
Tensor = struct(name=text, shape=pointer(u64), rank=u32, group=u32)
Model = struct(
    size=size_t,
    tensors=pointer(Tensor),
    tensor_count=size_t,
    tensor_size=size_t,
    groups=pointer(text),
    group_count=size_t,
    config_offer=text,
    export_config=text,
    frozen_fingerprint=u64,
)
State = struct(
    size=size_t,
    name=text,
    bytes=text,
    byte_count=size_t,
    own=c.c_bool,
    type=text,
    shape=pointer(u64),
    rank=u32,
)
Standing = struct(size=size_t, step=u64, updates=u64, epoch=u64, index=u32, main=c.c_bool)
Set = struct(name=text, sample_count=size_t)
Data = struct(
    size=size_t,
    lengths=pointer(u32),
    sample_count=size_t,
    fingerprint=u64,
    max_tokens=u32,
    micro_batch=u32,
    padded=c.c_bool,
    stream=c.c_bool,
    validation_sets=pointer(Set),
    validation_set_count=size_t,
    validation_lengths=pointer(u32),
)
Batch = struct(
    size=size_t,
    step=u64,
    samples=pointer(u32),
    sample_count=size_t,
    kind=c.c_int,
    max_length=u32,
    loss_scale=c.c_double,
)
Result = struct(
    size=size_t,
    weight=c.c_double,
    loss_sum=c.c_double,
    used=pointer(c.c_bool),
    correct=c.c_double,
    tokens=u64,
)

lib = c.CDLL(PREFIX / "lib/libdsparam.so")
lib.dsp_worker_parameters.restype = lib.dsp_worker_gradient.restype = pointer(c.c_float)
lib.dsp_worker_get_state.restype = c.c_void_p
lib.dsp_worker_is_ready.restype = c.c_bool


class Failure(Exception):
    def __init__(self, error):
        super().__init__(error.text.decode())
        self.code = error.code


def call(function, *args):
    error = Error()
    if function(*args, c.byref(error)) != OK:
        raise Failure(error)


def sized(kind, **fields):
    return c.byref(kind(size=c.sizeof(kind), **fields))


def array(kind, items):
    return (kind * len(items))(*items)


class Worker:
    def __init__(self, job, name="", timeout_s=PATIENCE_S, server=None, watches=False):
        self.handle = c.c_void_p()
        remote = {"server": server and server.encode(), "key_file": bytes(job.dir / "job.key")}
        place = remote if server else {"job_dir": bytes(job.dir)}
        options = sized(Options, name=name.encode(), connect_timeout_s=timeout_s, watches=watches, **place)
        call(lib.dsp_worker_connect, options, c.byref(self.handle))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        lib.dsp_worker_close(self.handle)
        self.handle = None

    def declare(self, sizes, groups=(), offer=None, start=0, frozen=0):
        """`sizes` maps a tensor's name to its length. With `groups`, tensor i is in group i."""
        tensors = [
            Tensor(name.encode(), array(u64, [size]), 1, i if groups else 0)
            for i, (name, size) in enumerate(sizes.items())
        ]
        model = sized(
            Model,
            tensors=array(Tensor, tensors),
            tensor_count=len(tensors),
            tensor_size=c.sizeof(Tensor),
            groups=array(text, [json.dumps(group).encode() for group in groups]),
            group_count=len(groups),
            config_offer=offer and json.dumps(offer).encode(),
            frozen_fingerprint=frozen,
        )
        call(lib.dsp_worker_declare, self.handle, model)
        self.params, self.gradient = (
            {
                name: np.ctypeslib.as_array(find(self.handle, size_t(i)), (size,))
                for i, (name, size) in enumerate(sizes.items())
            }
            for find in (lib.dsp_worker_parameters, lib.dsp_worker_gradient)
        )
        for values in self.params.values():
            values[:] = start
        return self

    def join(self, lengths=(), validation=None, **fields):
        """`validation` maps a set's name to its lengths."""
        lengths = np.ascontiguousarray(lengths, np.uint32)
        sets = [Set(name.encode(), len(items)) for name, items in (validation or {}).items()]
        fields |= {
            "lengths": lengths.ctypes.data_as(pointer(u32)),
            "sample_count": len(lengths),
            "validation_sets": array(Set, sets),
            "validation_set_count": len(sets),
            "validation_lengths": array(u32, [n for items in (validation or {}).values() for n in items]),
        }
        call(lib.dsp_worker_join, self.handle, sized(Data, **fields))
        return self

    @property
    def standing(self):
        standing = Standing(size=c.sizeof(Standing))
        call(lib.dsp_worker_standing, self.handle, c.byref(standing))
        return standing

    def set_state(self, name, value, buffer=None, own=False):
        """`value` is NumPy's, and `buffer` its type in safetensors."""
        shape = value.shape if buffer else ()
        fields = {
            "type": buffer and buffer.encode(),
            "shape": array(u64, shape),
            "rank": len(shape),
            "own": own,
        }
        state = sized(State, name=name.encode(), bytes=value.tobytes(), byte_count=value.nbytes, **fields)
        call(lib.dsp_worker_set_state, self.handle, state)

    def get_state(self, name, dtype):
        size = size_t()
        found = lib.dsp_worker_get_state(self.handle, name.encode(), c.byref(size))
        return np.frombuffer(c.string_at(found, size.value), dtype)

    def claim(self, samples, tokens=0):
        call(lib.dsp_worker_claim, self.handle, u32(samples), u64(tokens))

    def out_of_memory(self):
        call(lib.dsp_worker_out_of_memory, self.handle)

    def request(self, **request):
        reply = text()
        call(lib.dsp_worker_request, self.handle, json.dumps(request).encode(), c.byref(reply))
        return json.loads(reply.value)

    def hold(self, hold=True):
        call(lib.dsp_worker_hold, self.handle, c.c_bool(hold))

    def enter_epoch(self, epoch):
        lib.dsp_worker_enter_epoch(self.handle, u64(epoch))

    def is_ready(self):
        return lib.dsp_worker_is_ready(self.handle)

    def end_stream(self):
        call(lib.dsp_worker_end_stream, self.handle, None)

    def next(self):
        """Returns the step and the samples, or None at the job's end. The rest is in `self.batch`."""
        batch = Batch(size=c.sizeof(Batch))
        try:
            call(lib.dsp_worker_next, self.handle, c.byref(batch))
        except Failure as failure:
            if failure.code == DONE:
                return None
            raise
        self.batch = batch
        return batch.step, batch.samples[: batch.sample_count]

    def report(self, weight, loss_sum=0.0, used=None, correct=0):
        flags = used and array(c.c_bool, [name in used for name in self.params])
        call(
            lib.dsp_worker_report,
            self.handle,
            sized(Result, weight=weight, loss_sum=loss_sum, used=flags, correct=correct),
        )

    def next_after_reporting(self):
        self.report(1)
        return self.next()

    def run(self, compute):
        """`compute(worker, step, samples)` adds a gradient and returns report()'s arguments."""
        while batch := self.next():
            self.report(*compute(self, *batch))
        return self

    def run_stream(self, batches, compute):
        """Likewise, but `compute` gets each of `batches` in place of leased samples."""
        for batch in batches:
            self.claim(len(batch))
            while (given := self.next()) and self.batch.kind == VALIDATION:
                self.report(*compute(self, *given))
            if not given:
                return self
            self.report(*compute(self, given[0], batch))
        self.end_stream()
        return self.run(compute)


def together(calls):
    """Raises the first failure at once, since the others may be waiting for the one that failed."""
    outcomes = queue.SimpleQueue()

    def run(function, *args):
        try:
            function(*args)
            outcomes.put(None)
        except BaseException as failure:
            outcomes.put(failure)

    for one in calls:
        threading.Thread(target=run, args=one, daemon=True).start()
    for _ in calls:
        if failure := outcomes.get():
            raise failure


def run_together(workers, compute):
    together([(worker.run, compute) for worker in workers])


def sgd(batch, steps=1, params=None, **dsparam):
    """A config whose every update can be worked out in the head."""
    return {
        "optimizer": {"type": "SGD", "params": {"lr": 1} | (params or {})},
        "gradient_clipping": 0,
        "train_batch_size": batch,
        "dsparam": {"max_steps": steps, "shuffle": False} | dsparam,
    }


def constant(worker, _step, samples):
    """Gives every sample a gradient of 1."""
    for gradient in worker.gradient.values():
        gradient += len(samples) * worker.batch.loss_scale
    return (len(samples),)
