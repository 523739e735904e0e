"""What an operator sees and does: status, stopping, the job directory, and the daemon's manners."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import paper
import pytest
from hosts import hosts
from rig import wait_until
from scripted import Worker


def test_status_shows_whom_the_job_waits_for(make_job):
    job = make_job(paper.config(train_batch_size=4))
    job.listening("--workers=2")
    name = 'Zoë "the GPU"\x1b[2J'
    with Worker(job, name).declare({"p": 1}).join([1] * 8, micro_batch=1) as first:
        job.status_when(lambda status: status["detail"] == "1 of 2 workers have joined")
        assert "waiting: 1 of 2" in job.dsctl().exits(0).out
        with Worker(job, name).declare({"p": 1}).join([1] * 8, micro_batch=1):
            first.next()
            first.report(1)
            job.status_when(lambda status: status["progress"] == 1)
            status = json.loads(job.dsctl("status", "--json").exits(0).out)
            table = job.dsctl("status").exits(0).out

    names = ['Zoë "the GPU"\\x1b[2J', 'Zoë "the GPU"\\x1b[2J.2']
    facts = {
        "state": "running",
        "step": 0,
        "boundary": "samples",
        "quota": 4,
        "shards": 1,
        "waiting_for": names,
    }
    assert status == status | facts
    assert [(w["name"], w["pid"], w["micro_steps"], w["micro_steps_total"]) for w in status["workers"]] == [
        (names[0], os.getpid(), 1, 1),
        (names[1], os.getpid(), 0, 0),
    ]
    assert "1 of 4 samples" in table and "\x1b" not in table


def test_the_status_table_flags_only_a_worker_that_is_late(make_job):
    job = make_job(paper.every_worker_in_every_step(worker_timeout_s=600))
    job.listening("--workers=2")
    job.worker("--name=well")
    frozen = job.worker("--name=frozen")
    job.goes_on()

    def healthy_table():  # On a busy machine, a step of a millisecond may really take a second.
        table = job.dsctl().exits(0).out
        return table if "Waiting:" not in table else None

    assert not any("awaited" in wait_until(healthy_table, "a step on time") for _ in range(10))
    job.status_when(lambda status: status["waiting_for"])
    frozen.send_signal(signal.SIGSTOP)
    job.status_when(lambda status: [wait["for"] for wait in status["waits"] if wait["seconds"] > 2])
    table = wait_until(lambda: "awaited" in (out := job.dsctl().exits(0).out) and out, "a flag")
    assert [line.split()[0] for line in table.splitlines() if "<- awaited" in line] == ["frozen"]


def test_stop_exports_and_everyone_exits_0(make_job):
    job = make_job(paper.endless(), name="a path too long for the address of a socket " * 3)
    early = [job.dsctl("wait"), job.worker()]
    early[1].says("waiting up to")
    daemon = job.listening()
    job.goes_on()
    assert [(job.dir / name).stat().st_mode & 0o777 for name in ("job.key", "control.sock")] == [0o600] * 2
    assert early[0].poll() is None

    job.dsctl("stop").exits(0)
    paper.check(job)
    for process in [daemon, *early, job.dsctl("wait"), job.dsctl("stop")]:
        process.exits(0)
    status = json.loads(job.dsctl("status", "--json").exits(0).out)
    assert (status["state"], status["step"]) == ("finished", len(job.steps))
    assert status["workers"][0]["micro_steps_total"] >= sum(step["micro_steps"] for step in job.steps)
    assert "already ended" in job.worker().exits(0).log
    assert not (job.dir / "endpoint").exists() and not (job.dir / "control.sock").exists()


def test_a_line_of_the_log_has_every_field(make_job):
    for step in make_job(paper.config()).train([], []).steps:
        assert " ".join(step) == (
            "step epoch samples tokens weight micro_steps loss grad_norm lr loss_scale skipped "
            "seconds boundary_seconds workers ends_epoch sample_ids"
        )
        assert step["micro_steps"] == sum(step["workers"].values())
        assert 0 < step["boundary_seconds"] <= step["seconds"]


def test_a_model_that_cannot_be_exported_fails_the_job_if_the_operator_gives_up(make_job):
    job = make_job(paper.config())
    daemon = job.listening()
    (job.dir / "model").write_text("in the way")
    worker = job.worker()
    daemon.says("send SIGINT twice")
    daemon.send_signal(signal.SIGINT)
    job.status()  # Two signals that are pending at once would be merged.
    daemon.send_signal(signal.SIGINT)
    worker.fails(1, "model.safetensors")
    daemon.fails(1, "model.safetensors")


def test_wait_does_not_wait_for_a_daemon_that_was_killed_and_the_next_takes_its_port(make_job):
    job = make_job(paper.config())
    daemon = job.listening()
    waiting, endpoint, key = job.dsctl("wait"), job.endpoint, (job.dir / "job.key").read_text()
    daemon.kill()
    waiting.fails(1, "no job is running")
    paper.check(job.train([], daemon=["--listen", endpoint]))
    assert (job.dir / "job.key").read_text() == key


def test_a_job_without_a_shared_directory(make_job):
    job = make_job(paper.endless())
    job.dir.mkdir()
    for path in (job.dir / "job.key", job.home / "copy"):
        path.write_text("a key that the operator chose" + "\r\n" * (path.name == "copy"))
    daemon = job.listening("--control", job.dir / "elsewhere.sock")
    env = {"DSPARAM_SERVER": job.endpoint, "DSPARAM_KEY_FILE": str(job.home / "copy")}
    worker = job.start("dsworker", env=env)
    daemon.says("step 1:")
    for place in (["--control", job.dir / "elsewhere.sock"], ["--job-dir", job.dir], []):
        assert "running" in job.start("dsctl", *place, "status", env=env).exits(0).out
    assert json.loads(job.start("dsctl", "stop", "--json", env=env).exits(0).out)["state"] == "finished"
    worker.exits(0)
    paper.check(job)


def wakeups_and_ticks(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    switches = sum(
        int(n) for task in tasks for n in re.findall(r"ctxt_switches:\s+(\d+)", (task / "status").read_text())
    )
    return switches, sum(map(int, Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[11:13]))


def falls_asleep(pid):
    """Whether none of its threads runs at all for a whole second."""
    before = wakeups_and_ticks(pid)
    time.sleep(1)
    return wakeups_and_ticks(pid) == before


def test_an_idle_daemon_uses_no_cpu(make_job):
    job = make_job(paper.config(train_batch_size=1))
    daemon = job.listening("--threads=4")
    assert any(falls_asleep(daemon.pid) for _ in range(5))
    with Worker(job).declare({"p": 1_000_000}).join([1]) as worker:
        worker.next()
        worker.report(1)
        assert worker.next()[0] == 2
        assert any(falls_asleep(daemon.pid) for _ in range(5))


@pytest.mark.heavy
@pytest.mark.long
def test_status_answers_while_124m_parameters_are_updated(make_job, record_property):
    job = make_job(
        paper.config(124_000_000, dsparam={"max_steps": paper.FOREVER}, optimizer={"type": "AdamW"})
    )
    daemon = job.listening()
    job.worker()
    answers = {}  # By step, the times of the replies that came during its update.

    def ask():
        started = time.monotonic()
        status = job.status()
        if status["detail"] == "updating":
            answers.setdefault(status["step"], []).append(time.monotonic() - started)
        return status["step"] > 4

    wait_until(ask, "five steps")
    job.dsctl("stop").exits(0)
    daemon.exits(0)
    # A loop that did the arithmetic itself could give one such reply before each of the two passes.
    assert sum(len(times) > 2 for times in answers.values()) >= 3
    record_property("slowest_status_ms", 1000 * max(max(times) for times in answers.values()))
    record_property("boundary_ms", [round(1000 * step["boundary_seconds"]) for step in job.steps])
    shutil.rmtree(job.dir)


def listening_hosts(pid, under=()):
    lines = subprocess.check_output([*under, "ss", "-Hltnp"], text=True).splitlines()
    return [line.split()[3].rsplit(":", 1)[0] for line in lines if f"pid={pid}," in line]


def test_by_default_nothing_listens_beyond_loopback(make_job):
    job = make_job(paper.endless())
    daemon, worker = job.listening(), job.worker()
    job.goes_on()
    assert listening_hosts(daemon.pid) == ["127.0.0.1"] * 2
    assert listening_hosts(worker.pid) == ["127.0.0.1"]


@pytest.fixture
def two_hosts():
    with hosts(2) as both:
        yield [host.enter for host in both]


def test_between_hosts_only_the_jobs_interface_is_opened(make_job, two_hosts):
    job = make_job(paper.endless(paper.SEVERAL_CHUNKS))
    daemon = job.listening("--listen=192.0.2.1:7000", "--data-path=messages", under=two_hosts[0])
    worker = job.start(
        "dsworker", "--server=192.0.2.1:7000", "--key-file", job.dir / "job.key", under=two_hosts[1]
    )
    job.goes_on()
    assert listening_hosts(daemon.pid, two_hosts[0]) == ["192.0.2.1"] * 2
    assert listening_hosts(worker.pid, two_hosts[1]) == ["192.0.2.2"]
    job.dsctl("stop").exits(0)
    worker.exits(0)
    paper.check(job)


def test_clients_of_a_second_try_are_not_misled_by_the_first(make_job):
    job = make_job(paper.config(dsparam={"max_tokens": 100}))
    job.dsrun().exits(2)
    early = [job.worker("--max-tokens=128"), job.dsctl("wait")]
    early[0].says("its last run has ended: sample")
    for process in [job.daemon(), *early]:
        process.exits(0)
    paper.check(job)
