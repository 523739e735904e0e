"""A machine behind a home router joins by one command, over a link that may be slow, long or down."""

import contextlib
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import dsparam
import far
import launched
import numpy as np
import paper
import pytest
import torch
import toy
from dsparam._barrier import Barriers
from dsparam._guest_store import GuestStore
from reference import flat, load_export, masked_fortunes, padded, relative_error, write_samples
from rig import wait_until
from transformers import GPT2Config, GPT2LMHeadModel

SIZES = {"n_layer": 2, "n_embd": 48, "n_head": 3, "n_positions": 96, "vocab_size": 256}


def join(job, site, *args):
    """The guest has none of the job's files."""
    env = {"DSPARAM_INVITATION": job.invite("ann")}
    return job.start(
        "dsrun", "--join", "--device=cpu", "--threads=1", *args, under=site.away(job.home), env=env
    )


def shares_of(job, name):
    return sum(
        count for step in job.steps for worker, count in step["workers"].items() if worker.startswith(name)
    )


@pytest.mark.heavy
def test_a_guest_behind_a_home_router_trains_as_pytorch_does_and_the_link_shows_nothing(make_job, tmp_path):
    torch.manual_seed(0)
    samples = masked_fortunes(SIZES["n_positions"])
    model = GPT2LMHeadModel(GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)).eval()
    ours = {"train_batch_tokens": 1500, "max_tokens": 200, "max_steps": 12, "log_samples": True}
    ours["data"] = {"train": "corpus/telltale.jsonl"}
    ours["model"] = {"type": "gpt2"} | SIZES
    job = make_job({"optimizer": {"type": "AdamW", "params": {"lr": 1e-3}}, "dsparam": ours})
    model.save_pretrained(job.home / "start")
    (job.home / "corpus").mkdir()
    write_samples(job.home / "corpus/telltale.jsonl", samples)
    shutil.copytree(job.home / "corpus", tmp_path / "elsewhere")
    shutil.copytree(job.home / "start", tmp_path / "elsewhere/start")

    with far.site(capture=tmp_path / "capture") as site:
        options = [f"--listen={site.endpoint}", "--workers=2", "--shards=2", "--set=dsparam.model.init=start"]
        home = [job.listening(*options, under=site.head.enter), job.shard(1, under=site.head.enter)]
        home.append(job.worker(under=site.head.enter))
        home[0].says(" invite NAME")
        guest = join(job, site, f"--data-root={tmp_path / 'elsewhere'}")
        for process in [guest, *home]:
            process.exits(0)

    start, optimizer = flat(model), torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    for step in job.steps:
        optimizer.zero_grad()
        model(**padded([samples[i] for i in step["sample_ids"]])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    assert len(job.steps) == 12 and shares_of(job, "ann") >= 6
    assert relative_error(flat(load_export(job)), flat(model), start) < 1e-3

    captured, first = (tmp_path / "capture").read_bytes(), start.float().numpy()
    assert len(captured) > 6 * first.nbytes
    known = [first[at : at + 4] for at in range(0, first.size - 4, 997)]
    known = [run.tobytes() for run in known if len(set(run)) == 4] + [
        b"telltale",
        b"AdamW",
        b"transformer.h.0",
    ]
    assert len(known) > 50 and not any(text in captured for text in known)


@pytest.mark.heavy
def test_a_guests_workers_send_one_sum_and_are_restarted(make_job):
    parameters = 400_000
    job = make_job(paper.every_worker_in_every_step(parameters))
    with far.site() as site:
        home = job.dsrun(f"--listen={site.endpoint}", "--shards=2", under=site.head.enter)
        wait_until((job.dir / "endpoint").exists, "the head")
        guest = join(job, site, "--workers=3")
        job.status_when(lambda status: sum(worker["relayed"] for worker in status["workers"]) == 3)
        job.goes_on()

        first, before = job.status()["step"], site.head.bytes_on_the_link()
        job.status_when(lambda status: status["step"] >= first + 40)
        after, last = site.head.bytes_on_the_link(), job.status()["step"]
        copies = (np.array(after) - before) / (last - first) / (4 * parameters)
        assert all(0.85 < count < 1.25 for count in copies)  # Each worker for itself would make it 3.

        pids = subprocess.check_output(["ip", "netns", "pids", site.guest.name], text=True).split()
        job.kill(next(int(p) for p in pids if open(f"/proc/{p}/comm").read() == "dsworker\n"))  # noqa: SIM115
        wait_until(lambda: home.log.count("worker ann/worker-") >= 5, "the worker's return")
        paper.ends_unharmed(job, home, guest)


def train_far(job, site):
    head = job.listening(f"--listen={site.endpoint}", under=site.head.enter)
    home = job.worker("--name=home", under=site.head.enter)
    job.goes_on()
    guest = join(job, site)
    wait_until(lambda: shares_of(job, "ann"), "the guest's share")
    return head, home, guest


@pytest.mark.heavy
def test_at_10_mbit_and_100_ms_nobody_is_evicted(make_job):
    """Each transfer takes longer than the silence that is allowed, so heartbeats must pass the payloads."""
    job = make_job(paper.every_worker_in_every_step(800_000, worker_timeout_s=2))
    with far.site(10e6, 0.2) as site:
        head, *workers = train_far(job, site)
        wait_until(lambda: shares_of(job, "ann") >= 3, "more of its shares")
        times = next(worker for worker in job.status()["workers"] if worker["guest"])
        assert times["transfer_seconds"] > 4
        job.dsctl("stop").exits(0)
        for process in [head, *workers]:
            process.exits(0)
    assert "warning" not in head.log + workers[1].log
    paper.check(job)


@pytest.mark.heavy
def test_a_small_models_transfer_time_has_the_round_trip(make_job):
    job = make_job(paper.every_worker_in_every_step(1000))
    with far.site(1e9, 0.1) as site:
        train_far(job, site)
        wait_until(lambda: shares_of(job, "ann") >= 4, "more of its shares")
        assert (
            next(worker for worker in job.status()["workers"] if worker["guest"])["transfer_seconds"] >= 0.1
        )


@pytest.mark.heavy
@pytest.mark.long
def test_a_link_that_drops_for_30_s_comes_back_by_itself(make_job):
    job = make_job(paper.every_worker_in_every_step(1000, worker_timeout_s=5) | {"steps_per_print": 10**6})
    with far.site(10e6, 0.2) as site:
        head, *workers = train_far(job, site)
        with site.router.cut_off():
            back_s = time.monotonic() + 30
            head.says("lost worker ann")
            job.goes_on()
            job.dsctl("pause").exits(0)
            wait_until(lambda: time.monotonic() > back_s, "the end of the outage")
        wait_until(lambda: len(job.status()["workers"]) == 2, "the guest's return")
        before = shares_of(job, "ann")
        job.dsctl("resume").exits(0)
        wait_until(lambda: shares_of(job, "ann") > before, "its next share")
        paper.ends_unharmed(job, head, *workers)
    assert "restart" not in workers[1].log


def test_other_data_at_the_guests_path_is_refused(make_job, tmp_path):
    job = make_job(paper.endless(data={"train": "sub/words.txt"}, model={"type": "gpt2"} | SIZES))
    for directory, text in ((job.home / "sub", "one\ntwo\n"), (tmp_path / "copy", "one\nTWO\n")):
        directory.mkdir()
        (directory / "words.txt").write_text(text)
    job.listening()
    job.worker()
    job.goes_on()
    invitation = job.invite("ann")
    job.guest(invitation, f"--data-root={tmp_path / 'copy'}").fails(1, "the samples differ in content")
    job.guest(invitation, f"--data-root={tmp_path}").fails(2, f"cannot open {tmp_path}/words.txt")


@pytest.mark.heavy
@pytest.mark.parametrize("script", ["trainer", "accelerate", "lightning"])
def test_an_unchanged_script_trains_on_a_guest(make_job, script):
    run = launched.Run(make_job({}), script).listen()
    guest = run.start_guest(run.job.invite("ann"))
    guest.says("waiting for a worker with the job's key")
    run.end(run.start("home"), guest)
    assert shares_of(run.job, "ann") > 0
    run.check(figures=("loss", "grad_norm"))


def thaw(options, step_number):
    model = toy.Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    engine = dsparam.initialize(model, optimizer, update="workers", micro_batch=1, **options)
    for step in engine.steps(toy.DATA, toy.LENGTHS, collate_fn=toy.collate):
        model.frozen.requires_grad_(step.number >= step_number)
        for tokens in step:
            engine.backward(model(tokens))
        optimizer.step()
        optimizer.zero_grad()
    engine.finish()


def test_a_guest_that_unfreezes_alone_is_refused(make_job):
    job = make_job(toy.config(max_steps=paper.FOREVER))
    job.listening("--workers=2")
    job.fork(thaw, {"job_dir": job.dir}, paper.FOREVER)
    guest = job.fork(thaw, {"invitation": job.invite("ann")}, 3)
    assert "a tensor that the job's other workers keep frozen" in guest.exits(1).log
    reloads = job.status_when(lambda status: status["state"] == "running")["reloads"]
    job.goes_on()
    assert job.status()["reloads"] == reloads


def test_a_guest_unfreezes_with_the_others(make_job):
    job = make_job(toy.config(max_steps=12))
    head = job.listening("--workers=2")
    for process in [
        *(job.fork(thaw, how, 3) for how in ({"job_dir": job.dir}, {"invitation": job.invite("ann")})),
        head,
    ]:
        process.exits(0)
    assert (job.weights["frozen"] != 1).all() and "keep frozen" not in head.log


@pytest.mark.heavy
def test_a_guest_resumes_from_its_own_copy_of_a_checkpoint(make_job):
    run = launched.Run(make_job({}), "trainer", {"resume_from_checkpoint": "checkpoint-4"})
    run.refer(resume_from_checkpoint=None, save_strategy="steps", save_steps=4)
    shutil.copytree(run.job.home / "plain/out/checkpoint-4", run.job.home / "checkpoint-4")
    shutil.copytree(run.job.home / "checkpoint-4", run.job.home / "guest/checkpoint-4")
    run.listen().start_main("home")
    run.job.status_when(lambda status: status["workers"] or status["joining"])
    shutil.rmtree(run.job.home / "checkpoint-4")
    run.start_guest(run.job.invite("ann"))
    wait_until(lambda: shares_of(run.job, "ann"), "the guest's share")


def prepare(home):
    os.chdir(home)
    with Barriers(GuestStore(None), lambda: False, contextlib.nullcontext).main_first("barrier"):
        Path("inside").touch(exist_ok=False)
        wait_until(lambda: Path("done").exists() or is_lock_awaited(home), "the other worker")
        Path("done").touch()
        Path("inside").unlink()


def is_lock_awaited(folder):
    return re.search(rf"-> FLOCK.*:{folder.stat().st_ino} ", Path("/proc/locks").read_text())


def test_a_guests_workers_prepare_their_files_in_turn(make_job):
    job = make_job({})
    for process in [job.fork(prepare, job.home) for _ in range(2)]:
        process.exits(0)
    assert (job.home / "done").exists()
