"""Jobs with two copies of each shard, as daemons and hosts are lost. DSPARAM_FAULTS sets how many processes
the random test kills."""

import hashlib
import json
import random
import re
import signal
import struct
import time
from pathlib import Path

import numpy as np
import paper
import pytest
from hosts import hosts
from rig import FAULTS, wait_until
from scripted import Failure, Worker, constant, sgd
from test_cuda import emulated
from test_nodes import node

NO_CHECKPOINTS = {"checkpoint_every_s": 0}


def endless(parameters=1000, **dsparam):
    return paper.endless(parameters, replicas=2, **NO_CHECKPOINTS, **dsparam)


def start_daemons(job, shards, *args):
    return [job.listening(f"--shards={shards}", *args)] + [job.shard(i) for i in range(1, max(shards, 2))]


def has_two_copies(job):
    job.goes_on()
    return job.status_when(lambda status: status["state"] == "running" and not status["single_copy"])


def kill(process):
    process.kill()
    process.wait()


class StepLog:
    """Fails if a whole line of steps.jsonl ever goes or changes."""

    def __init__(self, job):
        self.path, self.seen = job.dir / "steps.jsonl", b""

    def look(self):
        text = self.path.read_bytes()
        assert text.startswith(self.seen)
        self.seen = text[: text.rfind(b"\n") + 1]
        return self.seen.count(b"\n")

    def grows(self):
        count = self.look()
        wait_until(lambda: self.look() > count + 1, "two more steps")


def sha256(job):
    return hashlib.sha256((job.dir / "model/model.safetensors").read_bytes()).hexdigest()


@pytest.mark.timeout(300 + 10 * FAULTS)
@pytest.mark.parametrize("optimizer, shards, kills", [("AdamW", 3, FAULTS), ("Lamb", 1, FAULTS // 4)])
def test_random_kills_undo_no_step_and_change_no_bit(make_job, optimizer, shards, kills, record_property):
    config = endless(600_000, reproducible=True, max_tokens=512, ema_decay=0.5)
    config["optimizer"] = {"type": optimizer, "params": {"lr": 0.01}}
    job, dice = make_job(config), random.Random(optimizer)
    starts = {"head": lambda: job.listening(f"--shards={shards}")}
    starts |= {f"shard {i}": lambda i=i: job.shard(i) for i in range(1, max(shards, 2))}
    starts |= {f"w{i}": lambda i=i: job.worker(f"--name=w{i}") for i in range(2)}
    processes, log = {name: start() for name, start in starts.items()}, StepLog(job)
    victims = dice.sample(list(starts) * kills, kills)
    for victim in victims:
        step_s = has_two_copies(job)["seconds"]
        time.sleep(dice.uniform(0, 2 * step_s))  # This waits for nothing: it picks the point of the step.
        log.look()
        kill(processes[victim])
        log.look()
        processes[victim] = starts[victim]()
        log.grows()
    assert job.checkpoints == [0]
    job.dsctl("stop").exits(0)
    assert [step["step"] for step in job.steps] == list(range(1, log.look() + 1))
    assert not any("resuming after" in process.log for process in job.processes)

    config["dsparam"] |= {"max_steps": len(job.steps), "replicas": 1}
    calm = make_job(config).train([])
    assert [step["digest"] for step in job.steps] == [step["digest"] for step in calm.steps]
    assert sha256(job) == sha256(calm)
    record_property("kills", {name: victims.count(name) for name in starts})


def test_a_twin_serves_at_once_and_status_shows_what_has_one_copy(make_job):
    job = make_job(endless(worker_timeout_s=1e6, lease_timeout_s=1e6))
    (head, first, second), worker = start_daemons(job, 3), job.worker()
    copies = has_two_copies(job)["copies"]
    assert [(one["primary"], one["replica"]) for one in copies] == [(0, 1), (1, 2), (2, 0)]
    kill(first)
    head.says("daemon 2 serves shard 1 from now on")
    job.goes_on()
    assert job.status()["single_copy"] == [0, 1]
    assert "Copies:     only one of shards 0, 1\n" in job.dsctl("status").exits(0).out
    assert "dsparam_shards_with_one_copy 2\n" in job.dsctl("metrics").exits(0).out
    assert "2 shards have only one copy" in job.dsctl("top").exits(0).out
    first = job.shard(1)
    assert has_two_copies(job)["steps_lost"] == 0
    assert "Copies:     two of each shard, but not on two hosts\n" in job.dsctl("status").exits(0).out
    paper.ends_unharmed(job, head, first, second, worker)


def test_the_other_daemons_take_the_copies_of_one_that_stays_frozen(make_job):
    job = make_job(endless(worker_timeout_s=1))
    (head, first, second), worker = start_daemons(job, 3), job.worker()
    has_two_copies(job)
    first.send_signal(signal.SIGSTOP)

    def holders(status):
        return {one[role] for one in status["copies"] for role in ("primary", "replica")}

    job.status_when(lambda status: not status["single_copy"] and holders(status) == {0, 2})
    first.send_signal(signal.SIGCONT)
    job.status_when(lambda status: len(status["daemons"]) == 3)
    paper.ends_unharmed(job, head, first, second, worker)
    assert "resuming after" not in head.log


def test_with_both_copies_lost_the_job_goes_back_and_says_what_that_cost(make_job):
    job = make_job(sgd(1, 9, replicas=2, checkpoint_every=4))
    head, shard = start_daemons(job, 1)
    with Worker(job).declare({"p": 99}).join([1] * 9) as worker:
        while (batch := worker.next())[0] < 7:
            worker.report(*constant(worker, *batch))
        wait_until(lambda: job.checkpoints[-1] == 4 and len(job.steps) == 6, "the files")
        kill(head), kill(shard)
        head, shard = start_daemons(job, 1)
        head.says("going back to the checkpoint has cost 2 steps: the job had got to step 6")
        assert job.status()["steps_lost"] == 2
        worker.report(*constant(worker, *batch))
        assert worker.run(constant).params["p"].tolist() == [-9] * 99
    assert [step["step"] for step in job.steps] == list(range(1, 10))


def test_a_new_head_has_the_workers_state_as_of_the_last_step(make_job):
    job = make_job(sgd(1, 9, replicas=2, **NO_CHECKPOINTS))
    head, _ = start_daemons(job, 1)

    def join():
        worker = Worker(job).declare({"p": 99})
        worker.set_state("steps", np.int64(0))
        return worker.join([1] * 9)

    with join() as worker:
        while (batch := worker.next())[0] < 6:
            worker.set_state("steps", np.int64(batch[0]))
            worker.report(*constant(worker, *batch))
        kill(head)
    job.listening().says("going on after step 5, from the daemons' copies")
    with join() as worker:
        assert worker.get_state("steps", np.int64).tolist() == [5]
        assert worker.next()[0] == 6 and worker.params["p"].tolist() == [-5] * 99


def test_dsrun_starts_a_second_daemon_for_one_shard_and_restarts_either(make_job):
    job = make_job(paper.endless(**NO_CHECKPOINTS))
    dsrun, log = job.dsrun("--replicas=2"), StepLog(job)
    dsrun.says("dsrun: step")
    for daemon in (1, 0):
        job.kill(has_two_copies(job)["daemons"][daemon]["pid"])
        dsrun.says(f"{'shard 1' if daemon else 'dsparamd'} was killed by signal 9")
        log.grows()
    paper.ends_unharmed(job, dsrun)
    assert "resuming after" not in dsrun.log


def test_dsrun_goes_on_without_a_daemon_that_is_past_its_restarts(make_job):
    job = make_job(endless())
    dsrun = job.dsrun("--restarts=0")
    dsrun.says("dsrun: step")
    job.kill(has_two_copies(job)["daemons"][1]["pid"])
    dsrun.says("the other daemons go on")
    paper.ends_unharmed(job, dsrun)


def test_a_head_that_cannot_use_the_copies_says_so_and_leaves_them_for_the_next(make_job):
    job = make_job(endless())
    (head, shard), worker, log = start_daemons(job, 2), job.worker(), StepLog(job)
    has_two_copies(job)
    kill(head)
    log.look()
    job.daemon("--shards=2", "--replicas=1").fails(2, "give --replicas 2")
    job.daemon().fails(2, "which no checkpoint has, for --shards 2")
    listed = (job.dir / "in-sync.json").read_text()
    (job.dir / "in-sync.json").write_text(listed[:20])
    job.daemon("--shards=2").fails(1, "cannot read", "in-sync.json")
    (job.dir / "in-sync.json").write_text(listed)
    head = job.listening("--shards=2")
    log.grows()
    has_two_copies(job)
    head.terminate()
    assert "only one copy" not in head.exits(75).log.partition("two copies")[2]
    head = job.listening("--shards=2")
    log.grows()  # The checkpoint has the last step, so the head waits only briefly for the copies.
    assert job.status()["steps_lost"] == 0
    paper.ends_unharmed(job, head, shard, worker)


def test_replicas_in_a_workers_offer_are_refused(make_job):
    job = make_job(sgd(1))
    head = job.listening()
    with Worker(job) as worker, pytest.raises(Failure, match="--replicas"):
        worker.declare({"p": 9}, offer={"dsparam": {"replicas": 2}}).join([1])
    head.fails(2, "dsparam.replicas must be in the daemon's config")


# Two heads.


def files_of(job):
    return {path: path.read_bytes() for path in job.dir.rglob("*") if path.is_file()}


def files_open_in(process, directory):
    paths = (link.readlink() for link in Path(f"/proc/{process.pid}/fd").iterdir())
    return [path for path in paths if path.is_relative_to(directory) and path.is_file()]


@pytest.mark.parametrize("lock", ["kept", "lapsed"])
def test_a_frozen_head_that_wakes_after_its_successor_changes_nothing(make_job, lock):
    job = make_job(endless(worker_timeout_s=1, checkpoint_every=1) | {"tensorboard": {"enabled": True}})
    (old, shard), worker = start_daemons(job, 1), job.worker()
    has_two_copies(job)
    wait_until((job.dir / "checkpoints/draft").exists, "a save to be under way")
    old.send_signal(signal.SIGSTOP)
    job.daemon().fails(1, "another dsparamd is using the job directory")
    if lock == "lapsed":
        (job.dir / "head.lock").unlink()
    assert any("tfevents" in path.name for path in files_open_in(old, job.dir))
    log = StepLog(job)
    log.look()
    new = job.listening("--take-over")
    log.grows()
    paper.ends_unharmed(job, new, shard, worker)
    assert files_open_in(old, job.dir) == []  # So it does not matter which write it was frozen before.
    files = files_of(job)
    old.send_signal(signal.SIGCONT)
    assert "another head has taken over the job" in old.exits(75).log
    assert files_of(job) == files


def test_a_successor_takes_a_control_socket_that_is_elsewhere(make_job, tmp_path):
    job, socket = make_job(endless(worker_timeout_s=1)), tmp_path / "job.sock"
    (old, _), _ = start_daemons(job, 1, f"--control={socket}"), job.worker()
    old.says("every shard has two copies")
    old.send_signal(signal.SIGSTOP)
    job.listening("--take-over", f"--control={socket}")
    old.send_signal(signal.SIGCONT)
    old.exits(75)
    assert json.loads(job.start("dsctl", "--control", socket, "status", "--json").exits(0).out)["term"] == 2


def test_a_head_that_exits_leaves_a_socket_that_is_not_its_own(make_job, tmp_path):
    control = tmp_path / "job.sock"
    first = make_job(paper.endless()).listening(f"--control={control}")
    control.unlink()
    make_job(paper.endless()).listening(f"--control={control}")
    first.terminate()
    first.exits(75)
    assert control.is_socket()


def test_dsrun_leaves_the_workers_store_to_the_successor_of_its_head(make_job):
    job = make_job(endless())
    dsrun = job.dsrun()
    dsrun.says("every shard has two copies")
    dsrun.send_signal(signal.SIGSTOP)
    job.listening("--take-over")
    (store := job.dir / "worker-store/run").mkdir(parents=True)
    dsrun.send_signal(signal.SIGCONT)
    dsrun.exits(75)
    assert store.exists()


def test_a_head_that_cannot_end_the_last_term_does_not_start(make_job):
    job = make_job(endless())
    (job.dir / "term-1").mkdir(parents=True)
    (job.dir / "term-1.ended").touch()
    job.daemon().fails(1, "cannot rename an earlier term's directory")


def test_a_head_that_cannot_start_replaces_none_and_one_without_replicas_is_not_replaced(make_job):
    job = make_job(endless())
    (head, shard), worker = start_daemons(job, 1), job.worker()
    has_two_copies(job)
    job.daemon("--take-over", "--set=dsparam.max_steps=abc").fails(2, "dsparam.max_steps")
    job.daemon("--take-over", "--device=abacus").fails(2, "abacus")
    job.daemon("--if-term=1").fails(2, "--if-term goes with --take-over")
    job.daemon("--take-over", "--if-term=7").fails(1, "is in term 1, not 7")
    assert has_two_copies(job)["term"] == 1
    paper.ends_unharmed(job, head, shard, worker)
    head, worker = job.listening("--replicas=1"), job.worker()
    job.goes_on()
    job.daemon("--take-over").fails(1, "the job cannot be taken over")
    paper.ends_unharmed(job, head, worker)


def test_a_head_that_has_the_only_copy_is_not_replaced(make_job):
    job = make_job(endless())
    (head, shard), worker = start_daemons(job, 1), job.worker()
    has_two_copies(job)
    kill(shard)
    head.says("only one copy for now")
    job.daemon("--take-over").fails(1, "its head has the only copy of a shard")
    paper.ends_unharmed(job, head, worker)


@pytest.mark.parametrize("returns, shards", [("in time", 1), ("too late", 3)])
def test_the_job_goes_on_without_the_heads_host_which_does_no_harm_when_it_returns(make_job, returns, shards):
    job = make_job(endless(paper.SEVERAL_CHUNKS // 10, worker_timeout_s=2))
    with hosts(3) as machines:
        options = ("--nodes=3", f"--shards={shards}", f"--listen={machines[0].address}:7000")
        own = [["--set=dsparam.max_steps=999999"], [], []]
        nodes = [job.dsrun(*options, f"--node={i}", *own[i], under=machines[i].apart) for i in range(3)]
        nodes[0].says("every shard has two copies")
        job.status_when(lambda status: len(status["workers"]) == 3)
        has_two_copies(job)
        for other in nodes[1:]:
            other.says("will start a head if the present one is lost")
        log = StepLog(job)
        with machines[0].cut_off():
            log.look()
            wait_until(
                lambda: any("from the daemons' copies" in node.log for node in nodes[1:]), "a new head"
            )
            log.grows()
            assert not job.endpoint.startswith(f"{machines[0].address}:")
            status = job.status_when(
                lambda s: not s["single_copy"] and all(one["apart"] for one in s["copies"])
            )
            assert status["max_steps"] == 999999
            if returns == "too late":
                paper.ends_unharmed(job, *nodes[1:])
                files = files_of(job)
        if returns == "too late":
            nodes[0].exits(0)
            assert files_of(job) == files
        else:
            job.status_when(lambda status: (len(status["workers"]), len(status["daemons"])) == (3, 4))
            paper.ends_unharmed(job, *nodes)
        log.look()
    assert not any("resuming after" in node.log for node in nodes)


def two_nodes(job):
    nodes = [node(job, index) for index in (0, 1)]
    nodes[1].says("will start a head if the present one is lost")
    has_two_copies(job)
    return nodes


@pytest.mark.heavy
def test_another_node_goes_on_when_the_heads_node_gets_sigterm(make_job):
    job = make_job(endless(worker_timeout_s=1))
    (first, second), log = two_nodes(job), StepLog(job)
    first.terminate()
    first.exits(75)
    log.grows()
    head = job.status()["daemons"][0]
    assert "--if-term=1" in Path(f"/proc/{head['pid']}/cmdline").read_text().split("\0")
    paper.ends_unharmed(job, second)


@pytest.mark.heavy
def test_no_node_goes_on_when_the_heads_node_gets_sigint(make_job):
    job = make_job(endless(worker_timeout_s=1, reconnect_timeout_s=13))
    first, second = two_nodes(job)
    first.send_signal(signal.SIGINT)
    first.exits(75)
    assert "this node starts one" not in second.exits(1).log
    assert job.checkpoints[-1] == len(job.steps)


def test_a_replica_is_on_another_host_than_its_primary(make_job):
    job = make_job(endless())
    with hosts(2) as (near, far):
        job.listening("--shards=4", f"--listen={near.address}:7000", under=near.apart)
        for shard, host in ((1, near), (2, far), (3, far)):
            job.shard(shard, under=host.apart)
        job.worker(under=near.apart)
        copies = has_two_copies(job)["copies"]
    assert sorted(one["replica"] for one in copies) == [0, 1, 2, 3]
    assert all(one["primary"] // 2 != one["replica"] // 2 for one in copies)


# Drift.


def test_a_replica_on_a_gpu_has_the_bits_of_its_primary_on_a_cpu(make_job):
    config = endless(reproducible=True, max_tokens=512)
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.01}}
    job = make_job(config)
    head, _, _ = job.listening(), job.shard(1, "--device=cuda", env=emulated()), job.worker()
    has_two_copies(job)
    assert job.status_when(lambda status: status["step"] > 20)["copies"][0]["drift"] == 0
    kill(head)
    head = job.listening()
    job.goes_on()
    job.dsctl("stop").exits(0)
    assert "daemon 1 serves shard 0" in head.exits(0).log
    config["dsparam"] |= {"max_steps": len(job.steps), "replicas": 1}
    assert sha256(job) == sha256(make_job(config).train([]))


def overwrite(pid, old, new):
    """Returns in how many places of the process's private memory it found `old`."""
    count = 0
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        for start, end in re.findall(r"^(\w+)-(\w+) rw-p", Path(f"/proc/{pid}/maps").read_text(), re.M):
            if (size := int(end, 16) - int(start, 16)) < 1 << 26:
                memory.seek(int(start, 16))
                for found in re.finditer(re.escape(old), memory.read(size)):
                    memory.seek(int(start, 16) + found.start())
                    count += bool(memory.write(new))
    return count


@pytest.mark.parametrize(
    "error, news, fills",
    [(2**-13, "rounds unlike its primary", 1), (1, "it has drifted from its primary on daemon 0", 2)],
)
def test_a_replica_that_drifts_is_noticed_and_mended(make_job, error, news, fills):
    job = make_job(sgd(1, paper.FOREVER, replicas=2, epochs=paper.FOREVER, **NO_CHECKPOINTS))
    (head, shard), value = start_daemons(job, 1), 1234.5
    with Worker(job).declare({"p": 64}, start=value).join([1] * 9) as worker:

        def train_until(condition):
            wait_until(lambda: (worker.next() and worker.report(1)) or condition(), "the head")

        train_until(lambda: job.status()["step"] > 1)
        assert overwrite(shard.pid, struct.pack("f", value) * 64, struct.pack("f", value + error) * 64) > 0
        train_until(lambda: news in head.log)
        train_until(lambda: head.log.count("every shard has two copies") == fills)
        kill(head)
    job.listening().says("daemon 1 serves shard 0 from now on")
    with Worker(job).declare({"p": 64}).join([1] * 9) as worker:
        assert worker.next() and worker.params["p"].tolist() == [value] * 64


# Checkpoints.


def bytes_written(process):
    return int(re.search(r"wchar: (\d+)", Path(f"/proc/{process.pid}/io").read_text())[1])


@pytest.mark.parametrize("replicas", [1, 2])
def test_each_daemon_writes_one_part_of_a_checkpoint_and_any_shape_resumes_it(make_job, replicas):
    values = 1 << 20
    job = make_job(sgd(1, 3, replicas=replicas, **NO_CHECKPOINTS))
    daemons = start_daemons(job, 3)
    with Worker(job).declare({"p": values}).join([1] * 3) as worker:
        worker.report(*constant(worker, *worker.next()))
        worker.next()
        before = [bytes_written(daemon) for daemon in daemons]
        job.dsctl("checkpoint").exits(0)
        written = [bytes_written(daemon) - count for daemon, count in zip(daemons, before, strict=True)]
        daemons[0].terminate()
        daemons[0].exits(75)
        for daemon in daemons:
            kill(daemon)
    saved = job.dir / "checkpoints/step-1"
    sizes = [(saved / f"vectors-{shard}.safetensors").stat().st_size for shard in range(3)]
    assert written == pytest.approx(sizes, abs=50_000)
    assert json.loads((saved / "manifest.json").read_text())["format"] == 3

    job.listening("--shards=2"), job.shard(1)
    with Worker(job).declare({"p": values}).join([1] * 3) as worker:
        assert set(worker.run(constant).params["p"].tolist()) == {-3}


def test_a_checkpoint_is_taken_from_the_replica(make_job):
    job = make_job(sgd(1, 3, replicas=2, **NO_CHECKPOINTS))
    head, shard = start_daemons(job, 1)
    with Worker(job).declare({"p": 1 << 20}).join([1] * 3) as worker:
        worker.report(*constant(worker, *worker.next()))
        worker.next()
        before = bytes_written(head), bytes_written(shard)
        job.dsctl("checkpoint").exits(0)
        assert bytes_written(head) - before[0] < 50_000 and bytes_written(shard) - before[1] > 4 << 20
