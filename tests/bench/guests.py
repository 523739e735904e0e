"""A guest behind a home router: what local steps cost in loss, and what they gain on a slow link."""

import contextlib
import functools
import json
import sys

import far
import numpy as np
from harness import HERE, Row, answer, scratch_job
from rig import fortunes, wait_until
from text import KEEP_HEAP

SIZES = {"n_layer": 2, "n_embd": 64, "n_head": 4, "n_positions": 128, "vocab_size": 256}
LOCAL = {"local_steps": 25, "compress_bits": 4}
HELD_OUT = 1000
LR, BETAS = 5e-3, (0.9, 0.95)


@contextlib.contextmanager
def corpus():
    """Debian's fortunes as bytes, in pieces that fill the model's context. Yields the two files."""
    text, length = b"".join(fortunes()), SIZES["n_positions"]
    pieces = [list(text[at : at + length]) for at in range(0, len(text) - length, length)]
    order = np.random.default_rng(0).permutation(len(pieces))
    with scratch_job({}) as job:
        files = {"validation": job.home / "held-out.jsonl", "train": job.home / "train.jsonl"}
        for path, part in zip(files.values(), np.split(order, [HELD_OUT]), strict=True):
            path.write_text("".join(json.dumps({"input_ids": pieces[i]}) + "\n" for i in part))
        yield {name: str(path) for name, path in files.items()}


# The held-out loss, and the bytes.


def train_with_a_guest(data, seed, lr, workers, **ours):
    """One of the workers is the guest. Returns the held-out loss, and the MB that have crossed its link."""
    steps, cosine = 1200, {"warmup_num_steps": 120, "warmup_type": "linear", "cos_min_ratio": 0.1}
    ours |= {"max_steps": steps, "eval_every": steps, "seed": seed, "data": data, "max_tokens": 1024}
    config = {
        "train_batch_size": 64,
        "optimizer": {"type": "AdamW", "params": {"lr": lr, "betas": BETAS}},
        "scheduler": {"type": "WarmupCosineLR", "params": cosine | {"total_num_steps": steps}},
        "dsparam": ours | {"model": {"type": "gpt2"} | SIZES},
    }
    with scratch_job(config) as job, far.site(10e9, 0) as site:
        started = [job.listening(f"--listen={site.endpoint}", f"--workers={workers}", under=site.head.enter)]
        started += [job.worker(under=site.head.enter) for _ in range(workers - 1)]
        started.append(job.guest(job.invite("ann"), under=site.guest.apart))
        for process in started:
            process.wait(1200)
            process.exits(0)
        return job.scores[-1]["loss"], sum(site.head.bytes_on_the_link()) / 1e6


def mean_over_seeds(quick, run):
    return np.mean([run(seed) for seed in range(1 if quick else 3)], axis=0)


def quality(quick):
    @functools.cache
    def run(lr, workers, outer=None, is_local=True):
        ours = LOCAL if is_local else {}
        ours = ours | ({"outer_optimizer": {"lr": outer[0], "momentum": outer[1]}} if outer else {})
        return mean_over_seeds(quick, lambda seed: train_with_a_guest(data, seed, lr, workers, **ours))

    def loss_row(work, lr, *args, aim=None):
        return Row(work, run(lr, *args)[0], "exact training", run(lr, 2, None, False)[0], "nats", at_most=aim)

    with corpus() as data:
        yield loss_row("Held-out loss, two workers with 25 local steps at 4 bits", LR, 2, aim=1.03)
        yield Row(
            "Bytes on the guest's link",
            run(LR, 2)[1],
            "exact training",
            run(LR, 2, None, False)[1],
            "MB",
            100,
        )
        yield loss_row("Held-out loss, four workers", LR, 4)
        for outer in ((1, 0), (0.7, 0.4), (0.7, 0.9)):
            yield loss_row("Two workers, outer rate {} and momentum {}".format(*outer), LR, 2, outer)
        yield loss_row("Two workers, with twice the learning rate for both", 2 * LR, 2)


# A slow link, and a slow worker behind it.

BATCH, STEPS, SLOWDOWNS = 48, 1000, (1, 3)
OUTER = {"lr": 0.7, "momentum": 0.6}


def race(data, seed, trainer, batches=(BATCH // 2, BATCH // 2), steps=STEPS):
    """Returns each rank's answer. The slow one is far away, and for a peer nothing is in its way."""
    settings = {
        "trainer": trainer,
        "seed": seed,
        "data": data,
        "sizes": SIZES,
        "steps": steps,
        "batches": batches,
    }
    settings |= {"lr": LR, "betas": BETAS, "local_steps": LOCAL["local_steps"], "outer": OUTER}
    config = {"train_batch_size": BATCH, "dsparam": LOCAL | {"max_steps": steps, "seed": seed}}
    with scratch_job(config) as job, far.site(50e6, 0.05, firewalled=trainer == "dsparam") as site:
        envs = [{"DSPARAM_JOB_DIR": str(job.dir), "GLOO_SOCKET_IFNAME": "job"}, {"GLOO_SOCKET_IFNAME": "lan"}]
        if trainer == "dsparam":
            job.listening(f"--listen={site.endpoint}", "--workers=2", under=site.head.enter)
            envs[1]["DSPARAM_INVITATION"] = job.invite("ann")
        settings["addresses"] = [site.head.address, site.guest.address]
        ranks = [
            job.start(
                sys.executable,
                HERE / "guests_rank.py",
                json.dumps(settings | {"rank": rank, "slowdown": SLOWDOWNS[rank]}),
                under=under,
                env=envs[rank] | KEEP_HEAP,
            )
            for rank, under in enumerate([site.head.enter, site.guest.apart])
        ]
        for rank in ranks:
            rank.wait(1200)
        return [answer(rank) for rank in ranks]


def seconds_to(loss, curve):
    return next(seconds for seconds, reached in curve if reached <= loss)


def slow_link(quick):
    """A peer's batches are equal, as its examples have them, or else split by hand by the known speeds."""
    by_speed = (BATCH * 3 // 4, BATCH // 4)

    def compare(seed):
        alone = sum(one["tokens_per_s"] for one in race(data, seed, "alone", by_speed, 150))
        ours = race(data, seed, "dsparam")[0]
        figures = [ours["tokens_per_s"], alone]
        for peer in (race(data, seed, "torchft")[0], race(data, seed, "torchft", by_speed)[0]):
            loss = max(ours["curve"][-1][1], peer["curve"][-1][1])
            figures += [seconds_to(loss, ours["curve"]), seconds_to(loss, peer["curve"])]
        return figures

    with corpus() as data:
        rate, alone, *times = mean_over_seeds(quick, compare)
    work = "Local steps at 50 Mbit/s and 50 ms, one worker 3 times slower"
    yield Row(work, rate, "their summed speeds", alone, "tokens/s", 0.9)
    yield Row("The same, to the same held-out loss", times[0], "torchft's DiLoCo", times[1], "s", 1.5)
    yield Row("The same", times[2], "torchft's, with batches split 3 to 1 by hand", times[3], "s")


# A fast, long link.


def long_link(quick):
    parameters, steps = 100_000_000, 3 if quick else 6
    config = {
        "train_batch_size": 1,
        "optimizer": {"type": "SGD"},
        "dsparam": {
            "max_steps": 10**6,
            "checkpoint_every": 0,
            "model": {"type": "synthetic", "parameters": parameters},
        },
    }
    with scratch_job(config) as job, far.site(1e9, 0.05) as site:
        job.listening(f"--listen={site.endpoint}", under=site.head.enter)
        founder = job.worker("--name=founder", under=site.head.enter)
        job.goes_on()
        job.dsctl("drain", "founder").exits(0)
        founder.exits(0)
        job.guest(job.invite("ann"), under=site.guest.apart)
        first, times = job.status()["step"], []
        for step in range(first + 2, first + 2 + steps):
            wait_until(lambda step=step: len(job.steps_so_far) >= step, "a step")
            times.append(job.status()["workers"][0]["transfer_seconds"])
    megabits = 2 * 4 * parameters * 8 / 1e6
    yield Row(
        "A guest's vectors at 1 Gbit/s and 50 ms",
        megabits / np.median(times),
        "the link",
        1000,
        "Mbit/s",
        0.9,
    )
