"""Workers whose control connection works, but whose data path is closed or slow."""

import contextlib

import faulty
import pytest
from faulty import worker
from hosts import hosts

PORT = 7000
PADDING = "--padding=500000"


@pytest.fixture
def machines():
    with hosts(4) as made:
        yield made


def start(job, home, *args):
    """The head, with two healthy workers beside it."""
    head = job.listening("--listen", f"{home.address}:{PORT}", *args, under=home.enter)
    for i in range(2):
        worker(job, f"good{i}", PADDING, under=home.enter)
    return head


def entry(status, name):
    return next((one for one in status["workers"] if one["name"] == name), {})


def test_a_worker_behind_a_firewall_never_gets_a_lease(make_job, machines):
    job = make_job(faulty.config(worker_timeout_s=2))
    head = start(job, machines[0], "--workers=2")
    job.goes_on()
    with machines[1].firewalled():
        walled = worker(job, "walled", PADDING, under=machines[1].apart)
        job.status_when(
            lambda status: [one["detail"] for one in status["joining"]] == ["proving its data path"]
        )
        faulty.advances(job, 3)
        for process in (head, walled):
            process.says("its data path to shard 0 did not work")
        assert "worker walled joined" not in head.log
    head.says("worker walled joined")
    faulty.stop_and_check(job, head)


def test_nor_does_the_first_step_wait_for_it(make_job, machines):
    job = make_job(faulty.config(5, worker_timeout_s=1))
    with machines[1].firewalled():
        worker(job, "walled", PADDING, under=machines[1].apart)
        assert "no longer waits for worker walled" in start(job, machines[0], "--workers=3").exits(0).log
    faulty.check(job)


def test_a_worker_whose_data_path_closes_is_evicted(make_job, machines):
    job = make_job(faulty.config(worker_timeout_s=2))
    head = job.listening("--listen", f"{machines[0].address}:{PORT}", under=machines[0].enter)
    worker(job, "cut", PADDING, under=machines[1].apart)
    job.goes_on()
    with machines[1].cut_off_but_for(PORT):
        worker(job, "good", PADDING, under=machines[0].enter)
        job.status_when(
            lambda s: (
                [w["what"] for w in s["waits"] if w["for"] == "cut"]
                in (["to push its sum"], ["to pull the parameters"])
            )
        )
        head.says("made no progress within dsparam.worker_timeout_s")
        assert "made no progress" in faulty.advances(job, 5)["faults"]["cut"][0]
    faulty.stop_and_check(job, head)


def test_a_transfer_that_moves_may_outlast_the_timeout(make_job, machines):
    job = make_job(faulty.config(1, worker_timeout_s=1.5, lease_timeout_s=1.5))
    machines[1].limit("60mbit")
    head = job.listening("--listen", f"{machines[0].address}:{PORT}", under=machines[0].enter)
    worker(job, "slow", "--padding=5000000", under=machines[1].apart).exits(0)
    assert "lost worker" not in head.exits(0).log and job.steps[0]["boundary_seconds"] > 2.5
    faulty.check(job)


def test_a_worker_on_a_slow_link_gets_no_share_until_it_is_needed(make_job, machines):
    job = make_job(faulty.config())
    machines[1].limit("50mbit")
    head = start(job, machines[0], "--workers=2")
    job.goes_on()
    worker(job, "slow", PADDING, under=machines[1].apart)
    head.says("worker slow gets no share for now: its transfers take")
    slow = entry(job.status_when(lambda status: entry(status, "slow")["left_out"]), "slow")
    assert slow["transfer_seconds"] > 0.03 and "would make each step" in job.dsctl("status").exits(0).out
    after = entry(faulty.advances(job, 100), "slow")
    assert after["micro_steps_total"] <= slow["micro_steps_total"] + 5

    for name in ("good0", "good1"):
        job.dsctl("drain", name).exits(0)
    job.status_when(lambda status: len(status["workers"]) == 1 and not entry(status, "slow")["left_out"])
    faulty.stop_and_check(job, head)


def test_two_healthy_workers_and_one_of_each_bad_kind_make_the_model_of_a_calm_run(make_job, machines):
    home, walled, cut, slow = machines
    job = make_job(faulty.config(worker_timeout_s=2, lease_timeout_s=3))
    slow.limit("50mbit")
    head = start(job, home, "--workers=2")
    job.goes_on()
    with contextlib.ExitStack() as stack:
        worker(job, "cut", PADDING, microseconds=10, under=cut.apart)
        head.says("worker cut joined")
        stack.enter_context(cut.cut_off_but_for(PORT))
        stack.enter_context(walled.firewalled())
        worker(job, "walled", PADDING, under=walled.apart)
        worker(job, "slow", PADDING, under=slow.apart)
        stack.enter_context(faulty.restarted(job, "crashing", PADDING, "--fault=abort", under=home.enter))
        for fault in ("nan", "1e30", "hang"):
            worker(job, fault, PADDING, f"--fault={fault}", "--every=5", under=home.enter)
        bad = {"cut", "walled", "crashing", "nan", "1e30", "hang"}
        job.status_when(lambda status: set(status["faults"]) >= bad and entry(status, "slow").get("left_out"))
        assert set(faulty.advances(job, 50)["faults"]) == bad
        job.dsctl("stop").exits(0)
    head.exits(0)
    faulty.check(job)
