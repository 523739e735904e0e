"""Daemons that pause, and daemons whose device hangs or fails."""

import json
import signal

import faulty
import pytest
from faulty import worker
from test_cuda import emulated


@pytest.mark.parametrize("victim", [0, 1], ids=["head", "shard"])
def test_a_daemon_that_only_paused_is_taken_back(make_job, victim):
    job = make_job(faulty.config(worker_timeout_s=1, lease_timeout_s=1))
    daemons = job.sharded(2, "--workers=2", "--data-path=messages")
    workers = [worker(job, f"w{i}", "--padding=100") for i in range(2)]
    step = faulty.advances(job, 20)["step"]
    daemons[victim].send_signal(signal.SIGSTOP)
    daemons[1 - victim].says("has been silent")
    if victim:
        status = job.status_when(lambda s: s["waits"][-1]["seconds"] > 3)
        assert (status["state"], status["waits"][-1]["for"]) == ("waiting", "shard 1")
    else:
        workers[0].says("joining the job again")
    daemons[victim].send_signal(signal.SIGCONT)
    status = job.status_when(lambda s: len(s["workers"]) == 2 and s["step"] > step + 20)
    assert status["faults"] == {} and status["checkpoint"] == 0
    assert "resuming" not in daemons[0].log and daemons[1 - victim].log.count("has been silent") == 1
    faulty.stop_and_check(job, daemons[0])


def test_a_shard_leaves_a_silent_head_once_its_patience_ends(make_job):
    job = make_job(faulty.config(worker_timeout_s=0.5, reconnect_timeout_s=1))
    head, shard = job.sharded(2)
    shard.says("joined the head")
    head.send_signal(signal.SIGSTOP)
    shard.fails(1, "gave up waiting for the head")


@pytest.mark.parametrize("fault", ["hang", "fail"])
@pytest.mark.parametrize("victim", [0, 1], ids=["head", "shard"])
def test_a_daemon_whose_device_is_gone_exits_and_no_worker_is_blamed(make_job, victim, fault):
    job = make_job(faulty.config(worker_timeout_s=1, lease_timeout_s=2))
    env = emulated(DSPARAM_EMULATED_FAULTS=str(job.home))

    def start(index):
        options = {"env": env} if index == victim else {}
        device = ["--device=cuda"] if index == victim else []
        return job.shard(1, *device, **options) if index else job.listening("--shards=2", *device, **options)

    daemons = [start(0), start(1)]
    only = worker(job, "w", "--padding=100")
    faulty.advances(job, 5)
    (job.home / fault).touch()
    if fault == "hang":
        daemons[0].says(f"for shard {victim} to")
    daemons[victim].exits(1 if victim else 75)
    if victim:
        assert job.status()["faults"] == {}
    else:
        last = json.loads((job.dir / "status.json").read_text())
        assert last["state"] == "waiting" and last["device_error"] and last["faults"] == {}

    (job.home / fault).unlink()
    daemons[victim] = start(victim)
    job.goes_on()
    faulty.stop_and_check(job, daemons[0])
    only.exits(0)
