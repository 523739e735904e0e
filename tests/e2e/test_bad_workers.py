"""Workers that return wrong sums, crash or hang, beside healthy ones."""

import json
import signal

import faulty
import numpy as np
import pytest
from faulty import worker
from rig import wait_until
from safetensors.numpy import load_file
from scripted import Worker, constant, run_together, sgd, together


def train(job, *bad, healthy=2):
    head = job.listening(f"--workers={healthy + 1}")
    others = [worker(job, f"good{i}") for i in range(healthy)]
    worker(job, "bad", *bad)
    for process in [head, *others]:
        process.exits(0)
    return head.log, json.loads((job.dir / "status.json").read_text())["faults"]


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (["--fault=nan"], "its gradient was not finite"),
        (["--fault=nan", "--every=5"], "its gradient was not finite"),
        (["--fault=loss"], "its loss was not finite"),
        (["--fault=1e10"], "times its peers'"),
        (["--fault=1e10", "--from-step=20"], "times its peers'"),
        (["--fault=weight"], "its weight was"),
    ],
    ids=lambda value: "".join(value) if isinstance(value, list) else "",
)
def test_a_wrong_sum_is_redone_by_others_and_its_worker_evicted(make_job, fault, finding):
    job = make_job(faulty.config(60))
    log, faults = train(job, *fault)
    faulty.check(job)
    assert "lost worker bad: evicted" in log and finding in log
    assert list(faults) == ["bad"] and finding in faults["bad"][0]


@pytest.mark.parametrize(
    "extra", [{}, {"reproducible": True, "max_tokens": 10}], ids=["plain", "reproducible"]
)
def test_one_healthy_peer_is_enough_for_a_nan(make_job, extra):
    job = make_job(faulty.config(30, **extra))
    assert list(train(job, "--fault=nan", "--every=3", healthy=1)[1]) == ["bad"]
    faulty.check(job)


@pytest.mark.parametrize(("fault", "measure"), [("1e10", "gradient"), ("weight", "weight")])
def test_with_one_peer_an_outlier_is_only_named(make_job, fault, measure):
    job = make_job(faulty.config(10) | {"gradient_clipping": 1})
    log, faults = train(job, f"--fault={fault}", healthy=1)
    assert log.count("worker bad may be faulty") == 1 and "lost worker" not in log
    assert list(faults) == ["bad"] and f"its {measure} was" in faults["bad"][0]


def test_healthy_workers_are_never_named_even_when_the_gradient_is_all_noise(make_job):
    config = faulty.config(1500, shuffle=True) | {"optimizer": {"type": "SGD", "params": {"lr": 0.3}}}
    job = make_job(config | {"train_batch_size": 6})
    head = job.listening("--workers=3")
    for process in [worker(job, f"w{i}", microseconds=0) for i in range(3)] + [head]:
        process.exits(0)
    assert job.steps[-1]["loss"] < 1e-10
    assert "warning" not in head.log and "again" not in head.log


def test_a_gradient_that_adam_cannot_square_is_an_overflow(make_job):
    job = make_job(faulty.config(6) | {"optimizer": {"type": "Adam"}})
    head = job.listening()
    worker(job, "alone", "--fault=1e30", "--every=3").exits(0)
    head.exits(0)
    assert [step["skipped"] for step in job.steps] == [False, False, True] * 2
    moment = load_file(job.dir / "checkpoints/step-6/vectors.safetensors")["moment2"]
    assert np.isfinite(moment).all() and moment.any()


def run_with_a_bad_sample(job):
    """Returns how often sample 5 was run."""
    head, runs = job.listening("--workers=2"), []

    def compute(one, step, samples):
        runs.extend(sample for sample in samples if sample == 5)
        one.gradient["p"] += np.nan if 5 in samples else 0
        return constant(one, step, samples)

    with Worker(job) as a, Worker(job) as b:
        run_together([one.declare({"p": 1}).join([1] * 12) for one in (a, b)], compute)
        assert a.params["p"].tolist() == [-2]
    assert [step["skipped"] for step in job.steps] == [False, True, False]
    assert "lost worker" not in head.exits(0).log
    return len(runs)


def test_a_bad_sample_is_tried_on_one_other_worker_and_then_its_step_is_skipped(make_job):
    assert run_with_a_bad_sample(make_job(sgd(4, 3))) == 2


def test_an_overflow_under_a_dynamic_loss_scale_is_not_run_twice(make_job):
    assert run_with_a_bad_sample(make_job(sgd(4, 3) | {"fp16": {"enabled": True}})) == 1


def test_but_a_worker_cannot_drive_that_scale_down(make_job):
    """A larger micro-batch may overflow sooner, so the cap keeps their sizes from depending on timing."""
    job = make_job(faulty.config(60, max_tokens=1) | {"fp16": {"enabled": True}})
    assert list(train(job, "--fault=nan", "--every=2")[1]) == ["bad"]
    assert sum(step["skipped"] for step in job.steps) == 4 and job.steps[-1]["loss_scale"] == 2**13


def test_a_stream_whose_loss_was_not_finite_supplies_no_more_buffers(make_job):
    job = make_job(sgd(2, 3, boundary="micro_steps") | {"train_micro_batch_size_per_gpu": 1})
    head = job.listening("--workers=2")

    def train(one, spoils):
        def compute(_, step, samples):
            is_spoilt = spoils and step >= 2
            one.set_state("mean", np.float32([np.nan if is_spoilt else step]), buffer="F32")
            one.gradient["p"] += np.nan if is_spoilt and step == 2 else 1
            return 1, np.nan if is_spoilt and step == 2 else 1

        one.run_stream([[0]] * 3, compute)

    with Worker(job) as first, Worker(job) as second:
        for one in (first, second):
            one.declare({"p": 1}).set_state("mean", np.float32([0]), buffer="F32")
            one.join(stream=True)
        together([(train, first, True), (train, second, False)])
    head.exits(0)
    assert [step["skipped"] for step in job.steps] == [False, True, False] and job.weights["mean"] == [3]


def test_a_convicted_worker_returns_when_its_wait_is_over_even_to_an_idle_head(make_job):
    job = make_job(faulty.config(worker_timeout_s=1e6, lease_timeout_s=1e6))
    head = job.listening("--workers=2")
    good = worker(job, "good")
    worker(job, "bad", "--fault=nan", "--from-step=3")
    head.says("has returned a wrong sum")
    job.dsctl("pause").exits(0)
    good.kill()
    wait_until(lambda: head.log.count("worker bad joined") > 1, "its return")


def test_a_worker_that_keeps_crashing_is_kept_waiting_and_no_sample_is_blamed(make_job):
    job = make_job(faulty.config())
    head = job.listening("--workers=3")
    worker(job, "good0"), worker(job, "good1")
    with faulty.restarted(job, "bad", "--fault=abort") as lives:
        status = job.status_when(lambda s: len(s["faults"].get("bad", ())) >= 3 and s["joining"])
        assert status["joining"][0]["name"] == "bad" and "kept out" in status["joining"][0]["detail"]
        lives[-1].says("keeps failing")
        faulty.advances(job, 10)
        assert "kept out" in job.dsctl("status").exits(0).out
        faulty.stop_and_check(job, head)


def test_nor_is_one_blamed_if_that_worker_is_the_only_one(make_job):
    job = make_job(faulty.config(3))
    head = job.listening()
    for _ in range(12):
        worker(job, "bad", "--fault=abort").exits(-signal.SIGABRT)
    worker(job, "good").exits(0)
    head.exits(0)
    faulty.check(job)


def test_nor_for_many_unrelated_kills_in_one_step(make_job):
    job = make_job(sgd(40))
    head = job.listening()
    for _ in range(8):
        with Worker(job).declare({"p": 1}).join([1] * 40, micro_batch=2) as one:
            one.report(*constant(one, *one.next()))
            one.next()
    with Worker(job).declare({"p": 1}).join([1] * 40) as one:
        assert one.run(constant).params["p"].tolist() == [-1]
    head.exits(0)


def test_a_hung_worker_is_named_with_its_wait_and_can_be_evicted(make_job):
    job = make_job(faulty.config(worker_timeout_s=1))
    head = job.listening("--workers=2")
    worker(job, "good"), worker(job, "bad", "--fault=hang", "--from-step=3")
    head.says("for worker bad to run a micro-batch")
    status = job.status_when(lambda s: s["seconds_since_step"] > 1.5)
    ((name, what, seconds),) = [wait.values() for wait in status["waits"]]
    assert (name, what) == ("bad", "to run a micro-batch") and 1 < seconds <= status[
        "seconds_since_step"
    ] + 0.1
    assert head.log.count("for worker bad") == 1
    assert "bad to run a micro-batch" in job.dsctl("status").exits(0).out

    job.dsctl("evict", "nobody").fails(1, "named 'nobody'")
    job.dsctl("evict", "bad").exits(0)
    assert "evicted on request" in faulty.advances(job, 5)["faults"]["bad"][0]
    faulty.stop_and_check(job, head)


def test_a_worker_that_is_evicted_while_frozen_does_not_come_back(make_job):
    job = make_job(faulty.config())
    head = job.listening("--workers=2")
    worker(job, "good")
    frozen = worker(job, "frozen")
    job.goes_on()
    frozen.send_signal(signal.SIGSTOP)
    job.dsctl("evict", "frozen").exits(0)
    faulty.advances(job, 5)
    frozen.send_signal(signal.SIGCONT)
    frozen.exits(0)
    faulty.stop_and_check(job, head)
