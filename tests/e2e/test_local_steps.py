"""dsworker with local steps does what DiLoCo does in plain PyTorch, on the shares that the job has logged."""

import json
import re
import shutil
import signal

import diloco
import far
import numpy as np
import paper
import pytest
import torch
from reference import flat, load_export, masked_fortunes, padded, relative_error, write_samples
from rig import ROOT, wait_until
from transformers import GPT2Config, GPT2LMHeadModel

SIZES = {"n_layer": 1, "n_embd": 32, "n_head": 2, "n_positions": 64, "vocab_size": 256}
SAMPLES = 4096  # Of the synthetic model.
GENTLE = 1e-4


def synthetic(parameters=1000, steps=paper.FOREVER, **ours):
    ours = {"max_steps": steps, "local_steps": 6, "outer_optimizer": diloco.OUTER} | ours
    made = paper.config(parameters, {"ms_per_token": 0.004, "samples": SAMPLES}, ours)
    made["optimizer"]["params"]["momentum"] = 0  # So a worker that joins again has no state to keep.
    return made


def refer(job, rate=paper.LR):
    """The synthetic model's values repeat, so the reference has one period of them."""
    size = job.weights["weight"].size
    period, repeats = map(torch.tensor, np.unique(np.arange(size) % 251, return_counts=True))
    model = torch.nn.ParameterList([period.double() / 128 - 1])

    def loss_of(own, ids):
        squares = ((own[0] - (torch.tensor(ids).double() % 61 / 64)[:, None]) ** 2).mean(0) / 2
        return squares.sum() + (squares @ (repeats.double() - 1)).detach(), len(ids)

    diloco.train(job, model, lambda own: torch.optim.SGD(own.parameters(), rate), loss_of)
    diloco.check_samples(job, SAMPLES)
    return np.resize(model[0].detach().numpy(), size)


def check(job):
    np.testing.assert_allclose(job.weights["weight"], refer(job), atol=1e-5)


def has_rounds_with(job, *names, count=2):
    seen = len(job.steps_so_far)
    wait_until(
        lambda: (
            sum(all(line["workers"].get(name) for name in names) for line in job.steps_so_far[seen:]) >= count
        ),
        f"rounds with {names}",
    )


def stop(job, *processes):
    job.dsctl("stop").exits(0)
    for process in processes:
        process.exits(0)


@pytest.mark.heavy
@pytest.mark.parametrize("shards", [1, 2])
def test_gpt2_on_unequal_workers_is_diloco(make_job, shards, record_property):
    """At three times this rate, PyTorch in fp32 differs from itself in fp64 by more than the tolerance."""
    torch.manual_seed(0)
    samples = masked_fortunes(SIZES["n_positions"])
    model = GPT2LMHeadModel(GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)).eval()
    ours = {"train_batch_tokens": 900, "max_tokens": 256, "max_steps": 42, "log_samples": True}
    ours |= {"local_steps": 8, "outer_optimizer": diloco.OUTER, "data": {"train": "corpus.jsonl"}}
    ours["model"] = {"type": "gpt2", "init": "start"} | SIZES
    warm = {"warmup_max_lr": 6e-4, "warmup_num_steps": 20, "warmup_type": "linear", "warmup_min_lr": 3e-4}
    job = make_job(
        {
            "optimizer": {"type": "AdamW", "params": {"lr": 6e-4, "weight_decay": 0.1, "eps": 1e-6}},
            "scheduler": {"type": "WarmupLR", "params": warm},
            "dsparam": ours,
        }
    )
    model.save_pretrained(job.home / "start")
    write_samples(job.home / "corpus.jsonl", samples)
    daemons = job.sharded(shards, "--workers=2")
    workers = [job.worker("--name=fast", "--slowdown=3"), job.worker("--name=slow", "--slowdown=9")]
    for process in (*daemons, *workers):
        process.exits(0)
    assert "not exactly that of one process" in daemons[0].log

    def loss_of(own, ids):
        batch = padded([samples[i] for i in ids])
        return own(**batch).loss, int((batch["labels"][:, 1:] >= 0).sum())

    start, rates = flat(model), {line["step"]: line["lr"] for line in job.steps}
    rate_at = lambda step: 3e-4 + 3e-4 * min(max(step - 2, 0) / 20, 1)  # noqa: E731
    assert rates == pytest.approx({step: rate_at(step) for step in rates})
    make_optimizer = lambda own: torch.optim.AdamW(own.parameters(), weight_decay=0.1, eps=1e-6)  # noqa: E731
    diloco.train(job, model, make_optimizer, loss_of, rate_at, clip=1)
    error = relative_error(flat(load_export(job)), flat(model), start)
    record_property("error", error)
    assert error < 1e-4
    diloco.check_samples(job, len(samples))
    ends = {line["step"] for line in job.steps if line["ends_epoch"]}
    assert ends and set(rates) == {8, 16, 24, 32, 40, 42} | ends
    shares = [diloco.shares_of(line) for line in job.steps]
    fast, slow = (sum(len(ids) for one in shares for _, ids in one[name]) for name in ("fast", "slow"))
    assert fast > slow > 0


def test_each_sample_is_used_once_through_kills_and_joins(make_job):
    job = make_job(synthetic())
    head, steady = job.listening(), job.worker("--name=steady")
    for number in range(6):
        victim = job.worker(f"--name=victim{number}")
        has_rounds_with(job, f"victim{number}", count=1)
        victim.kill()
    frozen = job.worker("--name=frozen")
    has_rounds_with(job, "frozen")
    frozen.send_signal(signal.SIGSTOP)
    job.dsctl("evict", "frozen").exits(0)
    job.status_when(lambda status: status["epoch"] > 0)
    stop(job, head, steady)
    check(job)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_job_goes_on_after_its_head_is_killed(make_job, replicas):
    job = make_job(synthetic(checkpoint_every=30, replicas=replicas))
    head, shard = job.sharded(2)
    workers = [job.worker("--name=a"), job.worker("--name=b")]
    has_rounds_with(job, "a", "b", count=8)
    if replicas > 1:
        head.says("every shard has two copies")
    head.kill()
    head.wait()
    reached, head = job.steps_so_far[-1]["step"], job.listening("--shards=2")
    head.says("from the daemons' copies" if replicas > 1 else "resuming after step")
    job.status_when(lambda status: status["step"] > reached + 12)
    stop(job, head, shard, *workers)
    assert ("has cost" not in head.log) >= (replicas > 1)
    check(job)


def test_a_round_ends_for_each_validation_and_checkpoint(make_job, tmp_path):
    data = {name: tmp_path / f"{name}.txt" for name in ("train", "validation")}
    data["train"].write_text(("x" * 128 + "\n") * SAMPLES)
    data["validation"].write_text(("x" * 128 + "\n") * 40)
    data = {name: str(path) for name, path in data.items()}
    config = synthetic(steps=20, eval_every=9, checkpoint_every=10, keep_checkpoints=9, data=data)
    del config["dsparam"]["model"]["samples"]
    job = make_job(config).train([], [])
    assert [line["step"] for line in job.steps] == [6, 9, 10, 12, 18, 20]
    assert [score["step"] for score in job.scores] == [9, 18, 20] and job.checkpoints == [0, 10, 20]
    curve = json.loads((job.dir / "checkpoints/step-20/manifest.json").read_text())["losses"]["means"]
    assert curve == pytest.approx([line["loss"] for line in job.steps for _ in range(line["local_steps"])])
    assert "dsparam.eval_every is no multiple of dsparam.local_steps" in job.processes[0].log
    check(job)
    misses = job.weights["weight"][None] - (np.arange(40) % 61 / 64)[:, None]
    assert job.scores[-1]["loss"] == pytest.approx((misses**2).sum(1).mean() / 2, rel=1e-4)


def bytes_of(job, name):
    worker = next(one for one in job.status()["workers"] if one["name"] == name)
    return worker["bytes_sent"], worker["bytes_received"]


def compressed(size, bits):
    """Its rate is so low that an error, once made, would stay."""
    config = synthetic(size, compress_bits=bits)
    config["optimizer"]["params"]["lr"] = GENTLE
    return config


def check_compressed(job, bits):
    """Only the last rounds' rounding may be left. Without feedback, that of every round would be."""
    got = job.weights["weight"]
    want, first = refer(job, GENTLE), np.arange(got.size) % 251 / 128 - 1
    error = np.linalg.norm(got - want) / np.linalg.norm(want - first)
    assert 0 < error < 2.0 ** (1 - bits) * 2 / len(job.steps) + 2e-4


@pytest.mark.parametrize("bits", [4, 8])
def test_compression_sends_few_bytes_and_loses_nothing_for_good(make_job, bits):
    size = 300_001
    job = make_job(compressed(size, bits))
    daemons, home = job.sharded(2), job.worker("--name=home", "--slowdown=3")
    guest = job.guest(job.invite("ann"))
    has_rounds_with(job, "ann", count=40)
    job.dsctl("pause").exits(0)
    sent, received = bytes_of(job, "ann")
    stop(job, *daemons, home, guest)
    rounds, per_round = [line for line in job.steps if "ann" in line["workers"]], size * (bits / 8 + 2 / 64)
    assert 0.9 < sent / per_round / sum(line["workers"]["ann"] > 0 for line in rounds) < 1.1
    assert received < 4 * size + 1.1 * len(rounds) * per_round
    check_compressed(job, bits)


@pytest.mark.heavy
def test_a_guests_workers_send_one_compressed_sum(make_job):
    size = 400_000
    job = make_job(compressed(size, 4) | {"train_batch_size": 48})
    with far.site() as site:
        options = [f"--listen={site.endpoint}", "--shards=2"]
        daemons = [job.listening(*options, under=site.head.enter), job.shard(1, under=site.head.enter)]
        home, env = (
            job.worker("--name=home", under=site.head.enter),
            {"DSPARAM_INVITATION": job.invite("ann")},
        )
        guest = job.start(
            "dsrun", "--join", "--device=cpu", "--workers=2", under=site.away(job.home), env=env
        )
        job.status_when(lambda status: sum(worker["relayed"] for worker in status["workers"]) == 2)
        job.dsctl("drain", "home").exits(0)
        names = "ann/worker-0", "ann/worker-1"
        has_rounds_with(job, *names)
        first, before = len(job.steps_so_far), site.head.bytes_on_the_link()
        has_rounds_with(job, *names, count=40)
        after, last = site.head.bytes_on_the_link(), len(job.steps_so_far)
        stop(job, *daemons, home, guest)
    copies = (np.array(after) - before) / (last - first) / (size * (4 / 8 + 2 / 64))
    assert all(0.85 < count < 1.4 for count in copies)
    check_compressed(job, 4)


@pytest.mark.heavy
def test_status_suggests_them_when_the_network_takes_most_of_a_step(make_job):
    job = make_job(paper.config(200_000, {"ms_per_token": 0.004}, {"max_steps": paper.FOREVER}))
    with far.site(20e6, 0.02) as site:
        job.listening(f"--listen={site.endpoint}", under=site.head.enter)
        job.worker("--name=home", under=site.head.enter)
        assert job.status_when(lambda status: status["step"] > 5)["advice"] is None
        job.guest(job.invite("ann"), under=site.guest.apart)
        job.status_when(lambda status: status["advice"])
        shown = job.dsctl("status").exits(0).out
    assert re.search(r"Advice: .* --set dsparam.local_steps=\d+ .* not be exact", shown)


def test_a_job_directory_of_format_4_resumes_with_its_outer_momentum(make_job):
    """The fixture has the first 12 steps of this job."""
    config = compressed(7, 4)
    config["dsparam"]["max_steps"] = 24
    calm, resumed = make_job(config).train([]), make_job(config)
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-4", resumed.dir)
    assert "resuming after step 12" in resumed.dsrun().exits(0).log
    check_compressed(resumed, 4)
    np.testing.assert_allclose(resumed.weights["weight"], calm.weights["weight"], atol=3e-5)


def test_an_operators_rate_reaches_the_workers(make_job):
    job = make_job(synthetic(outer_optimizer={"lr": 1, "momentum": 0}))
    head, worker = job.listening(), job.worker("--name=w")
    has_rounds_with(job, "w")
    job.dsctl("set", "optimizer.params.lr", "0").exits(0)
    has_rounds_with(job, "w", count=3)
    stop(job, head, worker)
    assert job.steps[0]["grad_norm"] > 0 and (job.steps[-1]["lr"], job.steps[-1]["grad_norm"]) == (0, 0)


@pytest.mark.parametrize("before, after", [(0, 6), (6, 0)])
def test_a_job_cannot_resume_with_another_kind_of_update(make_job, before, after):
    job = make_job(synthetic(steps=6, local_steps=before)).train([])
    job.daemon(f"--set=dsparam.local_steps={after}", "--set=dsparam.max_steps=12").fails(
        2, "dsparam.local_steps", "another --job-dir"
    )
    assert json.loads((job.dir / "checkpoints/step-6/manifest.json").read_text())["format"] == (
        4 if before else 1
    )
