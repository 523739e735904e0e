"""A step is the same amount of work on any cluster, by any data path and on either device."""

import signal

import numpy as np
import paper
import pytest
from rig import BUILD, lacking

DATA_PATHS = ["auto", "messages"]


@pytest.mark.parametrize("quota", [{}, {"train_batch_tokens": 400}], ids=["samples", "tokens"])
def test_one_three_and_seven_workers_take_the_same_steps(make_job, tmp_path, quota):
    data, lengths = paper.uneven_data(tmp_path, 150)
    config = paper.config(dsparam={"data": data, "max_steps": None, "epochs": 2} | quota)
    jobs = [
        make_job(config).train(*([f"--max-tokens={60 + 40 * i}"] for i in range(count)))
        for count in (1, 3, 7)
    ]

    assert jobs[0].sample_ids == jobs[1].sample_ids == jobs[2].sample_ids
    epochs = [
        [i for step in jobs[0].steps if step["epoch"] == epoch for i in step["sample_ids"]]
        for epoch in (0, 1)
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(150)) and epochs[0] != epochs[1]
    for step, following in zip(jobs[0].steps, jobs[0].steps[1:], strict=False):
        if step["epoch"] == following["epoch"] and quota:
            assert step["tokens"] <= 400 < step["tokens"] + lengths[following["sample_ids"][0]]
        elif step["epoch"] == following["epoch"]:
            assert step["samples"] == 16
    for job in jobs:
        paper.check(job, lengths)


def test_the_seed_chooses_the_order_and_shuffle_false_keeps_the_files(make_job):
    seeded, other, plain = (
        make_job(paper.config(dsparam=keys)).train([]).sample_ids
        for keys in ({"seed": 1}, {"seed": 2}, {"shuffle": False})
    )
    assert seeded != other
    assert plain == np.arange(320).reshape(20, 16).tolist()


def test_a_micro_steps_boundary_waits_for_each_workers_turns(make_job):
    config = paper.config(train_batch_size=None, gradient_accumulation_steps=3)
    job = make_job(config).train(["--micro-batch=8"], ["--micro-batch=2"])
    assert all(step["workers"] == {"w0": 3, "w1": 3} and step["samples"] == 30 for step in job.steps)
    paper.check(job)


def test_a_fast_worker_does_more_of_every_step(make_job):
    config = paper.config(model={"ms_per_token": 0.01}, train_batch_size=32)
    job = make_job(config).train(["--micro-batch=8"], ["--micro-batch=2", "--slowdown=20"])
    assert all(step["samples"] == 32 for step in job.steps)
    slow_samples_at_most = 2 * sum(step["workers"]["w1"] for step in job.steps)
    assert slow_samples_at_most < 20 * 32 / 3
    paper.check(job)


@pytest.mark.parametrize("drop_last, sizes", [(False, [4, 4, 2]), (True, [4, 4])])
def test_an_epochs_short_last_step_is_divided_by_its_own_weight_or_dropped(make_job, drop_last, sizes):
    config = paper.config(
        model={"samples": 10}, dsparam={"max_steps": None, "drop_last": drop_last}, train_batch_size=4
    )
    job = make_job(config).train([], [])
    assert [step["samples"] for step in job.steps] == sizes
    assert ("2 dropped" in job.processes[0].log) == drop_last
    paper.check(job)


def test_data_path_thread_count_and_simd_level_change_no_bit(make_job):
    config = paper.config(paper.SEVERAL_CHUNKS, optimizer={"type": "AdamW"})
    in_place = make_job(config).train([], daemon=["--threads=1"])
    messages = make_job(config).train(
        [], daemon=["--threads=3", "--data-path=messages"], env={"DSPARAM_SIMD": "portable"}
    )
    assert "moves in place" in in_place.processes[0].log and "moves as messages" in messages.processes[0].log
    assert np.array_equal(in_place.weights["weight"], messages.weights["weight"])
    assert [step["grad_norm"] for step in in_place.steps] == [step["grad_norm"] for step in messages.steps]


@pytest.mark.parametrize(
    "paths",
    [["auto"] * 3, ["messages"] * 6, ["auto", "messages", "auto", "messages"]],
    ids=["in-place", "messages", "mixed"],
)
def test_several_workers_on_any_data_paths_equal_one_process(make_job, tmp_path, paths):
    data, lengths = paper.uneven_data(tmp_path)
    job = make_job(paper.config(paper.SEVERAL_CHUNKS, dsparam={"data": data}))
    workers = [job.worker("--max-tokens=100", env={"DSPARAM_DATA_PATH": path}) for path in paths]
    daemon = job.daemon("--workers", len(paths))
    for process in [daemon, *workers]:
        process.exits(0)
    assert daemon.log.count("moves as messages") == paths.count("messages")
    assert "lost" not in daemon.log and "UCX" not in "".join(p.log for p in job.processes)
    paper.check(job, lengths)


def test_a_worker_whose_memory_cannot_be_mapped_falls_back_to_messages(make_job):
    job = make_job(paper.config(100_000))
    worker = job.worker(under=["prlimit", "--fsize=100000"])
    assert "as messages, because the worker has no memory that can be shared" in job.daemon().exits(0).log
    worker.exits(0)
    paper.check(job)


@pytest.mark.heavy
@pytest.mark.parametrize("order, path", [("forward", "auto"), ("reverse", "messages")])
def test_a_daemon_on_the_emulated_gpu_equals_one_on_the_cpu(make_job, order, path):
    module = BUILD / "tests/device/emulator/libdsparam-cuda-emulated.so"
    if not module.exists():
        lacking("the CUDA toolkit")
    config = paper.config(300_001, optimizer={"type": "AdamW", "params": {"weight_decay": 0.1}})
    env = {"DSPARAM_CUDA_MODULE": str(module), "DSPARAM_FIBER_ORDER": order}
    gpu = make_job(config).train([], daemon=["--device=auto", "--data-path", path], env=env)
    assert "using cuda:0 (emulated" in gpu.processes[0].log
    assert np.array_equal(gpu.weights["weight"], make_job(config).train([]).weights["weight"])


@pytest.mark.parametrize("path", DATA_PATHS)
def test_workers_that_are_killed_and_replaced_cost_no_sample(make_job, path):
    job = make_job(paper.endless(paper.SEVERAL_CHUNKS, shuffle=False))
    daemon = job.listening("--data-path", path)
    workers = []
    for i in range(10):
        workers.append(job.worker("--micro-batch=3", "--name", f"w{i}"))
        job.status_when(
            lambda s, i=i: any(w["name"] == f"w{i}" and w["micro_steps_total"] > 2 for w in s["workers"])
        )
        if i >= 2:
            workers.pop(0).kill()
    paper.ends_unharmed(job, daemon, *workers)
    assert daemon.log.count("lost worker") == 8
    assert job.sample_ids == (np.arange(16 * len(job.steps)) % 100_000).reshape(-1, 16).tolist()


@pytest.mark.parametrize("path", DATA_PATHS)
def test_a_frozen_worker_is_named_then_evicted_and_joins_as_new_when_it_wakes(make_job, path):
    job = make_job(paper.endless(paper.SEVERAL_CHUNKS, worker_timeout_s=2))
    daemon = job.listening("--workers=2", "--data-path", path)
    steady, frozen = job.worker("--name=steady"), job.worker("--name=frozen")
    job.goes_on()
    frozen.send_signal(signal.SIGSTOP)
    job.status_when(lambda status: status["waiting_for"] == ["frozen"])
    daemon.says("lost worker frozen: the connection was silent for 2 s")
    frozen.send_signal(signal.SIGCONT)
    job.status_when(lambda s: any(w["name"] == "frozen" and w["micro_steps_total"] > 2 for w in s["workers"]))
    assert "joining the job again" in frozen.log
    job.dsctl("stop").exits(0)
    frozen.exits(0)
    steady.exits(0)
    paper.check(job)


def test_frozen_workers_in_mid_transfer_do_not_make_a_healthy_one_look_late(make_job):
    job = make_job(paper.endless(4_000_000, lease_timeout_s=5))
    daemon = job.listening("--workers=9", "--data-path=messages")
    healthy, others = job.worker("--name=healthy"), [job.worker() for _ in range(8)]
    job.status_when(lambda status: status["step"] > 1 and status["detail"] == "updating")
    for worker in others:
        worker.send_signal(signal.SIGSTOP)
    status = job.status_when(lambda status: len(status["workers"]) <= 1)
    assert [worker["name"] for worker in status["workers"]] == ["healthy"]
    job.goes_on()
    job.dsctl("stop").exits(0)
    healthy.exits(0)
    assert "lost worker healthy" not in daemon.exits(0).log
    paper.check(job)
