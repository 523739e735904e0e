"""GPT-2 on Debian's fortunes. Peers replay the steps that dsparam logged, and must see the same losses."""

import contextlib
import ctypes as c
import functools
import multiprocessing
import os
import time
from pathlib import Path

import numpy as np
from cluster import start_daemons
from harness import Row, answer, in_turn, run_ranks, scratch_job
from rig import fortunes

BLAS = "libopenblas.so.0"
SMALL = {"n_layer": 4, "n_embd": 128, "n_head": 4, "n_positions": 512, "vocab_size": 256}
LARGE = {"n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024, "vocab_size": 50257}
OPTIMIZER = {"lr": 3e-4, "weight_decay": 0.01}
WARM_UP, TIMED = 4, 40
# The cap holds DDP's largest micro-batch, which is half of a step and its padding.
BY_TOKENS = {"train_batch_tokens": 4096, "max_tokens": 2304, "group_by_length": True}
IN_CACHE = BY_TOKENS | {"max_tokens": 1024}  # dsworker is faster so. PyTorch is not.
SAME_BLAS = {"LD_PRELOAD": BLAS, "OPENBLAS_NUM_THREADS": "1"}  # torch takes its sgemm from there.
# Otherwise malloc() gives activations back after each micro-batch, or not, by the luck of the heap's layout.
KEEP_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(1 << 32), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}


@functools.cache
def blas():
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    library = c.CDLL(BLAS)
    library.openblas_get_corename.restype = c.c_char_p
    return library


def sgemm_rate(side):
    a, b, out = (np.random.rand(side, side).astype("f4").ctypes.data_as(c.c_void_p) for _ in range(3))
    row_major, plain, one, zero = 101, 111, c.c_float(1), c.c_float(0)
    started, products = time.monotonic(), 0
    while (seconds := time.monotonic() - started) < 1:
        blas().cblas_sgemm(row_major, plain, plain, side, side, side, one, a, side, b, side, zero, out, side)
        products += 1
    return 2 * side**3 * products / seconds / 1e9


def machine_sgemm_rate():
    """Of two at once, at their best size."""
    with multiprocessing.Pool(2) as pool:
        return max(sum(pool.map(sgemm_rate, [side] * 2, 1)) for side in (256, 512, 1024, 2048))


def flops(lengths):
    """Of the products, forward and back. Attention counts only its causal half."""
    layers, width = SMALL["n_layer"], SMALL["n_embd"]
    weights = 12 * layers * width**2 + SMALL["vocab_size"] * width
    return sum(6 * weights * n + 6 * layers * width * n * (n + 1) for n in lengths)


class Course:
    """A model's first weights, the data, and a way to cut it into steps."""

    def __init__(self, job, sizes, longest, batching, steps=WARM_UP + TIMED, shortest=0):
        import torch
        from reference import write_samples
        from transformers import GPT2Config, GPT2LMHeadModel, logging

        logging.disable_progress_bar()
        torch.manual_seed(0)
        still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
        GPT2LMHeadModel(GPT2Config(**sizes, **still)).save_pretrained(job.home / "start")
        samples = [{"input_ids": list(record[:longest])} for record in fortunes() if len(record) >= shortest]
        self.lengths = [len(sample["input_ids"]) for sample in samples]
        self.settings = {
            "start": str(job.home / "start"),
            "data": write_samples(job.home / "train.jsonl", samples),
            "optimizer": OPTIMIZER,
        }
        self.batching, self.step_count, self.steps = batching, steps, None

    def config(self, **ours):
        batching = dict(self.batching)
        top = {key: batching.pop(key) for key in ["train_batch_size"] if key in batching}
        ours |= batching | {"max_steps": self.step_count, "log_samples": True}
        return top | {"optimizer": {"type": "AdamW", "params": OPTIMIZER}, "dsparam": ours}

    def take(self, trainer, steps):
        """Returns real tokens a second."""
        self.steps = self.steps or steps
        losses, expected = ([step["loss"] for step in run] for run in (steps, self.steps))
        np.testing.assert_allclose(losses, expected, rtol=1e-3, err_msg=trainer)
        timed = slice(min(WARM_UP, len(steps) - 1), None)
        return sum(step["tokens"] for step in self.steps[timed]) / sum(
            step["seconds"] for step in steps[timed]
        )

    def dsworker(self, **more):
        model = {"type": "gpt2", "init": self.settings["start"]}
        with scratch_job(self.config(model=model, data={"train": self.settings["data"]}, **more)) as job:
            return self.take("dsworker", job.train([], []).steps)

    def python(
        self,
        trainer,
        workers=2,
        watch=lambda processes: None,
        env=SAME_BLAS | KEEP_HEAP,
        machines=None,
        **more,
    ):
        """`more` are settings for text_rank.py."""
        settings = self.settings | {"trainer": trainer} | more
        config = {
            key: value for key, value in self.config().items() if (key, trainer) != ("optimizer", "workers")
        }
        if more.get("halves"):
            config["communication_data_type"] = config["dsparam"]["broadcast_data_type"] = "bf16"
        with scratch_job(config) as job:
            if trainer != "ddp":
                start_daemons(job, workers, machines)
            else:
                settings["steps"] = [step["sample_ids"] for step in self.steps]
            ranks = run_ranks(job, "text_rank.py", settings, workers, machines, env=lambda _: env)
            watch(job.processes)
            steps, *_ = [answer(rank) for rank in ranks]
            job.processes[0].exits(0)
            return self.take(trainer, steps or job.steps)


@contextlib.contextmanager
def course(*args, **options):
    with scratch_job({}) as job:
        yield Course(job, *args, **options)


def dsworker(quick):
    with course(SMALL, 512, IN_CACHE) as grouped:
        contenders = {"dsworker": grouped.dsworker, "ddp": lambda: grouped.python("ddp")}
        rates = in_turn(contenders | {"sgemm": machine_sgemm_rate}, quick)
        lengths = [grouped.lengths[i] for step in grouped.steps[WARM_UP:] for i in step["sample_ids"]]
    work, ours = "`dsworker`, GPT-2 on fortunes, 2 workers", rates["dsworker"]
    yield Row(work, ours, "DDP, length-grouped", rates["ddp"], "tokens/s", 1.5)
    useful = ours * flops(lengths) / sum(lengths) / 1e9
    yield Row(work, useful, "two sgemms at once", rates["sgemm"], "GFLOP/s", 0.65)


def reproducible(quick):
    for steps, batching in (("grouped", IN_CACHE), ("shuffled", IN_CACHE | {"group_by_length": False})):
        with course(SMALL, 512, batching) as one:
            rates = in_turn(
                {on: functools.partial(one.dsworker, reproducible=on) for on in (False, True)}, quick
            )
        work = f"`dsworker`, reproducible, {steps} samples"
        yield Row(work, rates[True], "the ordinary mode", rates[False], "tokens/s", 0.85)


def engine(quick):
    with course(SMALL, 512, BY_TOKENS) as grouped, course(SMALL, 512, {"train_batch_size": 32}) as fixed:
        fixed.dsworker()
        contenders = {
            "engine": lambda: grouped.python("dsparam"),
            "grouped": lambda: grouped.python("ddp"),
            "fixed": lambda: fixed.python("ddp"),
        }
        rates = in_turn(contenders, quick)
    work = "The same in PyTorch, through the engine"
    yield Row(work, rates["engine"], "DDP, batches of 16", rates["fixed"], "tokens/s", 3)
    yield Row(work, rates["engine"], "DDP, length-grouped", rates["grouped"], "tokens/s", 1)


def proportional_size(pid, with_freed):
    """The kernel counts pages that a process has freed with MADV_FREE, until it needs them."""
    with contextlib.suppress(OSError, IndexError):
        text = Path(f"/proc/{pid}/smaps_rollup").read_text()
        size, freed = (int(text.split(f"\n{key}:")[1].split()[0]) / 1024 for key in ("Pss", "LazyFree"))
        return size if with_freed else size - freed
    return 0


def memory(quick):
    def peak(trainer, with_freed=False):
        totals = []

        def watch(processes):
            while any(process.poll() is None for process in processes):
                totals.append(sum(proportional_size(process.pid, with_freed) for process in processes))
                time.sleep(0.05)

        large.python(trainer, 4, watch, SAME_BLAS)
        return max(totals)

    with course(LARGE, 64, {"train_batch_size": 4}, 4) as large:
        trainers = ("dsparam", "workers", "ddp")
        contenders = {trainer: functools.partial(peak, trainer) for trainer in trainers}
        mib = in_turn(contenders | {"with_freed": functools.partial(peak, "workers", True)}, quick)
    work = "Peak PSS of the job, GPT-2 of 124M, 4 workers"
    yield Row(work, mib["dsparam"], "DDP", mib["ddp"], "MiB", at_most=0.85)
    yield Row(f"{work} that make the update", mib["workers"], "DDP", mib["ddp"], "MiB", at_most=1)
    yield Row(
        "The same, with the pages that the shard has freed", mib["with_freed"], "DDP", mib["ddp"], "MiB"
    )
