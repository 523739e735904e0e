"""A node's daemons sum its workers' gradients, so that one copy crosses the network each way."""

import signal
import time

import paper
import pytest
from hosts import Machine, hosts
from rig import BUILD, wait_until
from test_reproducible import ON, assert_same

PARAMETERS = paper.SEVERAL_CHUNKS


def relayed(job, count):
    """Waits until so many workers have relays, and for steps that they have taken through them."""
    wait_until((job.dir / "control.sock").exists, "the head")
    job.status_when(lambda status: sum(worker["relayed"] for worker in status["workers"]) == count)
    job.goes_on()


def bytes_in_a_step(job, host):
    """Each way. A pause lets nothing new begin, and what is on its way then is in both counts or in
    neither."""

    def count():
        job.dsctl("pause").exits(0)
        counts = [None, host.bytes_on_the_link()]
        while counts[-2] is None or sum(counts[-1]) - sum(counts[-2]) > 100_000:
            job.dsctl("status").exits(0)
            counts.append(host.bytes_on_the_link())
        step = job.status()["step"]
        job.dsctl("resume").exits(0)
        return step, counts[-1]

    first, before = count()
    job.status_when(lambda status: status["step"] >= first + 60)
    last, after = count()
    return [(end - start) / (last - first) for start, end in zip(before, after, strict=True)]


@pytest.mark.heavy
@pytest.mark.parametrize("shards", [2, 1], ids=["a-shard-on-each", "one-only-relays"])
def test_one_copy_crosses_the_link_each_way(make_job, shards, record_property):
    config = paper.config(PARAMETERS, dsparam={"max_steps": paper.FOREVER, "boundary": "micro_steps"})
    del config["train_batch_size"]
    job = make_job(config | {"gradient_accumulation_steps": 1})
    with hosts(2) as (first, second):
        options = ["--nodes=2", "--workers=3", f"--listen={first.address}:0"]
        runs = [
            job.dsrun(*options, "--node=0", f"--shards={shards}", under=first.enter),
            job.dsrun(*options, "--node=1", under=second.enter + Machine(job).enter),
        ]
        relayed(job, 3 * shards)
        copies = [count / (4 * PARAMETERS) for count in bytes_in_a_step(job, second)]
        record_property("copies_each_way", copies)
        assert all(0.95 < count < 1.2 for count in copies)  # Each worker for itself would make it 3.
        assert len(job.status()["relays"]) == 2 - shards
        paper.ends_unharmed(job, *runs)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda n: n.name)
def test_a_lost_relay_costs_no_step_and_its_workers_no_fault(make_job, number):
    job = make_job(paper.endless(300_000, worker_timeout_s=1))
    head = job.listening()
    guest = job.start(
        "dsrun", "--job-dir", job.dir, "--join", "--workers=2", "--device=cpu", under=Machine(job).enter
    )
    relayed(job, 2)
    lost = job.status()["relays"][0]["pid"]
    job.kill(lost, number)
    head.says("a relay has failed")
    job.goes_on()
    job.status_when(lambda status: [relay["pid"] for relay in status["relays"]] not in ([], [lost]))
    relayed(job, 2)
    assert "resuming" not in head.log and not job.status()["faults"]
    paper.ends_unharmed(job, head, guest)


def test_a_relay_that_keeps_failing_is_left_alone_for_longer_each_time(make_job):
    job = make_job(paper.endless(worker_timeout_s=1))
    head, other = job.listening(), Machine(job).enter
    broken = {"LD_LIBRARY_PATH": str(BUILD / "tests/proto"), "DSPARAM_EMULATED_QUIRK": "mute-ucx"}
    relay = job.start("dsparamd", "--job-dir", job.dir, "--relay", "--device=cpu", under=other, env=broken)
    workers = [job.worker("--micro-batch=1", under=other) for _ in range(2)]
    failures = []
    for count in range(1, 5):
        wait_until(lambda count=count: head.log.count("because a relay has failed") >= count, "a failure")
        failures.append((time.monotonic(), job.status()["step"]))
    assert (
        failures[3][0] - failures[1][0] > 2 and failures[3][1] > failures[1][1] + 10
    )  # It pauses 1 s and 2 s.
    paper.ends_unharmed(job, head, relay, *workers)


def test_workers_that_join_on_the_shard_s_machine_get_no_relay(make_job):
    job = make_job(paper.endless())
    head = job.listening()
    guest = job.start("dsrun", "--job-dir", job.dir, "--join", "--workers=2", "--device=cpu")
    paper.ends_unharmed(job, head, guest)
    assert "relay" not in head.log.replace(str(job.home), "") + guest.log.replace(str(job.home), "")


def on_two_machines(job):
    """The second has a shard, a daemon that only relays, and three of the five workers."""
    other = Machine(job).enter
    started = [job.listening("--shards=3", "--workers=5"), job.shard(1), job.shard(2, under=other)]
    started.append(job.start("dsparamd", "--job-dir", job.dir, "--relay", "--device=cpu", under=other))
    started[0].says("relay 3 joined")
    started += [job.worker(under=under) for under in [[]] * 2 + [other] * 3]
    for process in started:
        process.exits(0)
    assert "share 1 relay to 1 shard" in started[0].log and "share 2 relays to 2 shards" in started[0].log
    return job


def test_a_reproducible_job_has_the_same_bits_through_relays(make_job):
    config = paper.config(
        2_000_003,
        dsparam=ON | {"max_steps": 4},
        optimizer={"type": "Lamb", "params": {"lr": 0.01}},
        gradient_clipping=1,
    )
    assert_same(on_two_machines(make_job(config)), make_job(config).train([]))


def test_a_sum_of_16_bits_is_rounded_once_and_does_not_overflow(make_job):
    """A worker's sum is of up to 130,000 tokens, whose gradients are about 1."""
    config = paper.config(
        dsparam={"max_steps": 8, "broadcast_data_type": "fp16"},
        model={"sample_length": 8192},
        communication_data_type="fp16",
        train_batch_size=80,
    )
    job, twin = on_two_machines(make_job(config)), make_job(config).train([])
    assert not any(step["skipped"] for step in job.steps)
    assert 0 < abs(job.weights["weight"] - twin.weights["weight"]).max() < 2**-10


def test_a_relay_that_is_told_to_stop_waits_for_its_workers(make_job):
    job = make_job(paper.endless())
    head, other = job.listening(), Machine(job).enter
    relay = job.start("dsparamd", "--job-dir", job.dir, "--relay", "--device=cpu", under=other)
    workers = [job.worker(under=other) for _ in range(2)]
    relayed(job, 2)
    relay.terminate()
    job.goes_on()
    for worker in workers:
        worker.terminate()
        worker.exits(0)
    relay.exits(75)
    assert "warning: lost" not in head.log and "has failed" not in head.log
    paper.ends_unharmed(job, job.worker(), head)
    job.shard(1, "--relay").fails(2, "one with --shard relays anyway")
