"""Jobs whose update is on the workers, as machines come and go. test_habits.py has what scripts do in
them."""

import functools
import json
import random
import re
import shutil
import signal

import dsparam
import fit
import pytest
import torch
from fit import Gate, bodies, check, config, start
from habits import data, mlp, mse
from rig import ROOT, wait_until
from torch.utils.data import default_collate

BALLAST = 200_000
MESSAGES = {"DSPARAM_DATA_PATH": "messages"}


def end(*processes):
    for process in processes:
        process.exits(0)


def has_newcomer(status):
    return any(w["detail"] == "waiting for the training state" for w in status["joining"])


@pytest.mark.parametrize("env", [{}, MESSAGES], ids=["mapped", "messages"])
def test_a_newcomer_loads_a_state_of_several_pieces_through_sharded_daemons(make_job, env):
    job = make_job(config(8, compare_every=1))
    daemons, gate = job.sharded(2), Gate(job, 3)
    first = start(job, "first", env, after=gate, ballast=BALLAST)
    gate.wait()
    late = start(job, "late", env, ballast=BALLAST)
    job.status_when(has_newcomer)
    gate.open()
    end(first, late, *daemons)
    assert bodies(first) == list(range(8)) and bodies(late) == list(range(4, 8))
    assert "drift" not in daemons[0].log and "rounds unlike" not in daemons[0].log
    check(job, 8, "first", "late", ballast=BALLAST)


# Losing daemons.


@pytest.mark.parametrize("where", ["before", "inside", "after"])
def test_killing_the_only_daemon_loses_no_step(make_job, where):
    job = make_job(config(10, checkpoint_every=0, shuffle=False))
    head, gate = job.listening("--workers=2"), Gate(job, 6)
    workers = [start(job, name, **{where: gate}) for name in "ab"]
    gate.wait()
    job.status_when(lambda status: status["step"] == 6 + (where == "after"))
    wait_until(lambda: all(5 + (where == "after") in bodies(w) for w in workers), "both workers' updates")
    head.kill()
    head.wait()
    assert job.checkpoints == [0]
    head = job.listening("--workers=2")
    gate.open()
    end(*workers, head)
    assert f"going on after step {6 + (where == 'after')}" in head.log
    assert [len(w.out.splitlines()) for w in workers] == [10, 10]
    assert bodies(workers[0]) == bodies(workers[1]) == list(range(10))
    check(job, 10, "a", "b", sample_ids=fit.in_order(10))


@pytest.mark.parametrize("replicas", [1, 2])
def test_daemons_that_are_killed_at_any_instant_never_undo_an_update(make_job, replicas):
    job = make_job(config(10**6, checkpoint_every=0, shuffle=False, replicas=replicas))
    daemons, dice = job.sharded(2, "--workers=2"), random.Random(1)
    workers = [start(job, name) for name in "ab"]
    for victim in [0, 1] * 3:
        step = job.status_when(lambda status: len(status["workers"]) == 2)["step"] + dice.randrange(2, 12)
        job.status_when(lambda status, step=step: status["step"] >= step)
        daemons[victim].kill()
        daemons[victim].wait()
        daemons[victim] = job.shard(1) if victim else job.listening("--shards=2")
    job.goes_on()
    job.dsctl("stop").exits(0)
    end(*workers, *daemons)
    steps = len(job.steps)
    assert all(bodies(w) == sorted(set(bodies(w))) for w in workers)
    assert set(bodies(workers[0]) + bodies(workers[1])) == set(range(steps))
    check(job, steps, sample_ids=fit.in_order(steps))


def test_a_job_that_loses_every_worker_goes_back_to_its_checkpoint_and_says_so(make_job):
    job = make_job(config(8, checkpoint_every=4, worker_timeout_s=2))
    head, gate = job.listening(), Gate(job, 5)
    doomed = start(job, "doomed", after=gate)
    gate.wait()
    doomed.kill()
    head.says("no worker is left that has the training state of step 6")
    end(heir := start(job, "heir"), head)
    assert "resuming after step 4: the job had got to step 6" in head.log
    assert bodies(heir) == [4, 5, 6, 7]
    check(job, 8, "heir")


# Ending.


@pytest.mark.parametrize("whom", ["head", "workers", "all"])
def test_sigterm_in_mid_step_loses_nothing(make_job, whom):
    job = make_job(config(8, checkpoint_every=0))
    head, gate = job.listening("--workers=2"), Gate(job, 4)
    workers = [start(job, name, inside=gate) for name in "ab"]
    gate.wait()
    for process in {"head": [head], "workers": workers, "all": [head, *workers]}[whom]:
        process.terminate()
    if whom != "head":
        job.status_when(lambda status: all(w["draining"] for w in status["workers"]))
    gate.open()
    if whom == "head":
        head.exits(75)
        for worker in workers:
            worker.terminate()
    for worker in workers:
        worker.exits(-signal.SIGTERM)
    if whom != "workers":
        head.exits(75)
        head = job.listening()
    assert job.checkpoints[-1] == 5
    end(heir := start(job, "heir"), head)
    assert bodies(heir) == [5, 6, 7]
    check(job, 8, "heir")


def stall_after_3_steps(home, _engine):
    samples = data()
    for number, ids in enumerate(fit.in_order(6)):
        if number == 3:
            wait_until((home / "more").exists, "more data")
        yield default_collate([samples[i] for i in ids])


def test_a_second_sigint_ends_a_head_whose_only_worker_is_blocked_on_its_data(make_job):
    job = make_job({"dsparam": {"checkpoint_every": 0}})
    head = job.listening()
    worker = start(job, "a", source=functools.partial(stall_after_3_steps, job.home), micro_batch=8)
    job.status_when(lambda status: status["step"] == 3)
    head.send_signal(signal.SIGINT)
    head.says("stopping once a worker has given its training state; send SIGINT twice")
    head.send_signal(signal.SIGINT)
    assert "giving up on saving step 3" in head.exits(75).log and job.checkpoints == [0]
    head = job.listening()
    (job.home / "more").touch()
    end(worker, head)
    assert "the job had got to step 3" in head.log  # The worker had yet to take that step's gradient.
    check(job, 5, "a", sample_ids=[ids for number, ids in enumerate(fit.in_order(6)) if number != 2])


def test_a_checkpoint_is_refused_while_only_the_workers_have_the_last_steps(make_job):
    job = make_job(config(8, checkpoint_every=0))
    (head, shard), gate = job.sharded(2), Gate(job, 3)
    worker = start(job, "a", before=gate)
    gate.wait()
    shard.kill()
    job.status_when(lambda status: status["step"] == 0)
    job.dsctl("checkpoint").fails(1, "step 3 cannot be saved until the job has its shards")
    gate.open()
    end(job.shard(1), worker, head)
    check(job, 8, "a")


def give_half_a_state(_engine, step):
    if step.number == 2:
        dsparam._training_state._write_file = lambda _, send: send(torch.ones(3, dtype=torch.uint8))


def test_a_training_state_that_is_not_whole_displaces_no_checkpoint(make_job):
    job = make_job(config(10**6, checkpoint_every=1))
    head = job.listening()
    start(job, "a", after=give_half_a_state)
    head.says("step 3 was not saved: the training state that a worker gave is not a whole safetensors file")
    job.status_when(lambda status: status["step"] > 6)
    assert job.checkpoints == [1, 2]


def test_an_operators_pause_checkpoint_and_stop_come_between_steps(make_job):
    job = make_job(config(100, checkpoint_every=0))
    head, gate = job.listening("--workers=2"), Gate(job, 2)
    workers = [start(job, name, inside=gate) for name in "ab"]
    gate.wait()
    job.dsctl("set", "lr", "0.1").fails(2, "update is on the workers")
    job.dsctl("pause").exits(0)
    gate.open()
    assert job.status_when(lambda status: status["state"] == "paused")["step"] == 3
    head.says("paused after step 3")
    job.dsctl("checkpoint").exits(0)
    assert job.checkpoints[-1] == 3 and job.status()["update"] == "workers"
    job.dsctl("stop").exits(0)
    end(*workers, head)
    assert [len(w.out.splitlines()) for w in workers] == [3, 3]
    check(job, 3, "a", "b")


def break_at_4(_engine, step):
    return "break" if step.number == 4 else None


@pytest.mark.parametrize("update", ["workers", "daemons"])
@pytest.mark.parametrize("where, steps", [("before", 4), ("after", 5)])
def test_a_script_that_leaves_its_loop_ends_the_job_there(make_job, update, where, steps):
    job = make_job(config(100))
    end(*[start(job, name, update=update, **{where: break_at_4}) for name in "ab"], job.daemon("--workers=2"))
    check(job, steps, "a", "b")


@pytest.mark.parametrize("update", ["workers", "daemons"])
def test_a_job_that_resumes_takes_its_length_from_the_script_again_or_from_the_config(make_job, update):
    job = make_job({"gradient_clipping": 0, "dsparam": {"log_samples": True}})
    for steps, flags in ((3, []), (5, []), (5, ["--set=dsparam.max_steps=7"])):
        end(job.listening(*flags), worker := start(job, "a", update=update, batch_size=8, max_steps=steps))
    assert bodies(worker) == [5, 6]
    check(job, 7, "a")


def test_a_stored_checkpoint_of_format_2_resumes(make_job):
    """fit.py wrote it, with a max_steps of 3."""
    job = make_job(config(6))
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-2", job.dir)
    end(job.listening(), worker := start(job, "a"))
    assert bodies(worker) == [3, 4, 5]
    check(job, 6, "a")


# Drift.


def nudge(size, engine, step):
    if step.number == 3 and not engine.is_main:
        engine.module[2].weight.data[1, 4] += size


@pytest.mark.parametrize("size, is_loud", [(0.01, True), (float("nan"), True), (2e-7, False)])
def test_a_worker_whose_parameters_are_nudged_is_found_and_mended(make_job, size, is_loud):
    job = make_job(config(8, compare_every=2))
    head = job.listening("--workers=2")
    end(*[start(job, name, after=functools.partial(nudge, size)) for name in "ab"], head)
    warnings = re.findall(r"warning: worker [ab] had drifted by step 4: its '2.weight' differed", head.log)
    assert len(warnings) == is_loud and ("rounds unlike the main worker" in head.log) != is_loud
    assert torch.equal(*(torch.load(job.home / f"{name}.pt")["2.weight"] for name in "ab"))
    check(job, 8, "a", "b")


def test_digests_are_compared_without_being_asked_for(make_job):
    job = make_job(config(10**6))
    head = job.listening("--workers=2")
    for name in "ab":
        start(job, name, after=functools.partial(nudge, 0.01))
    head.says("had drifted")


# Frozen tensors.


def mapped_bytes():
    regions = re.findall(r"^(\w+)-(\w+) .*memfd:dsparam", open("/proc/self/maps").read(), re.M)  # noqa: SIM115
    return sum(int(end, 16) - int(begin, 16) for begin, end in regions)


def train_with_a_frozen_table(job_dir):
    model = mlp()
    model.table = torch.nn.Parameter(torch.ones(2_000_000), requires_grad=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    engine, sizes = dsparam.initialize(model, optimizer, update="workers", job_dir=job_dir), []
    for step in engine.steps(data()):
        model.table.requires_grad_(step.number >= 2)
        for batch in step:
            engine.backward(mse(model, batch) + model.table[:2].sum())
        optimizer.step()
        optimizer.zero_grad()
        sizes.append(mapped_bytes())
    print(json.dumps(sizes))


def test_a_frozen_tensor_costs_no_buffer_and_no_bytes_until_it_is_unfrozen(make_job):
    job = make_job(config(4, checkpoint_every=2, keep_checkpoints=3))
    end(worker := job.fork(train_with_a_frozen_table, job.dir), job.daemon())
    assert [size // 8_000_000 for size in json.loads(worker.out)] == [0, 0, 1, 1]
    saved = [(job.dir / f"checkpoints/step-{step}/vectors.safetensors").stat().st_size for step in (2, 4)]
    assert saved[0] < 100_000 and saved[1] > 8_000_000
    assert job.weights["table"][:3].tolist() == pytest.approx([0.8, 0.8, 1])


# Reproducible jobs.


def reproducible(make_job):
    return make_job(config(6, reproducible=True, max_tokens=2))


def test_a_reproducible_job_gives_the_same_bits_on_any_number_of_like_workers(make_job):
    exports = []
    for count in (1, 3):
        job = reproducible(make_job)
        end(*[start(job, f"w{i}") for i in range(count)], job.daemon(f"--workers={count}"))
        exports.append((job.dir / "model/model.safetensors").read_bytes())
    assert exports[0] == exports[1]
    check(job, 6, "w0")


def work_on_another_torch(job_dir):
    torch.__version__ = "2.4.1"
    fit.work(job_dir, "other")


def test_a_reproducible_job_refuses_a_worker_that_would_update_unlike_the_others(make_job):
    job = reproducible(make_job)
    job.listening("--workers=2")
    start(job, "first")
    job.status_when(lambda status: status["workers"])
    log = job.fork(work_on_another_torch, job.dir).exits(1).log
    assert re.search(r"dsparam.reproducible with the update on the workers needs .* torch 2.4.1", log)


# Configs.


@pytest.mark.parametrize(
    "keys, words",
    [
        ({"optimizer": {"type": "AdamW"}}, "optimizer: cannot go with the update on the workers"),
        ({"dsparam": {"ema_decay": 0.9}}, "ema_decay: cannot go with the update on the workers"),
        ({"dsparam": {"update": "daemons"}}, 'the config has "daemons"'),
    ],
)
def test_a_config_that_does_not_go_with_it_is_refused_by_name(make_job, keys, words):
    job = make_job({"train_batch_size": 8} | keys)
    job.listening()
    assert words in start(job, "a").exits(1).log


def test_a_worker_of_the_other_kind_is_refused(make_job):
    job = make_job(config(5))
    job.listening("--workers=2")
    start(job, "first")
    job.status_when(lambda status: status["workers"])
    assert "the job's update is on the workers" in start(job, "other", update="daemons").exits(1).log
