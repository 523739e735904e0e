"""Python's loops, and scripts that know nothing of dsparam, in a job with local steps."""

import json
import os
import runpy
import signal
import sys

import diloco
import dsparam
import pytest
import torch
import toy
import transformers
from habits import distance
from launched import SCRIPTS, Run
from rig import wait_until

H = 4
UNCHANGED = {"lr": 1, "momentum": 0}  # With this outer optimizer, one worker trains as it would alone.


def config(steps, **ours):
    return toy.config(max_steps=steps, local_steps=H, outer_optimizer=diloco.OUTER, **ours)


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.02)


def rate_at(step):
    return 0.02 * 0.95 ** (step - 1)


def loss_of(model, ids):
    tokens = toy.batch_of(ids)
    return model(tokens), int(toy.targets(tokens))


def nothing(*_):
    pass


def work(job_dir, name, loop, after=nothing, before_update=nothing, **options):
    """It saves its model at the end, and prints each step's number and what it then has."""
    model = toy.Model()
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 0.95**done)
    options = options or {"job_dir": job_dir}
    update = "workers" if loop == "workers" else "daemons"
    engine = dsparam.initialize(
        model, optimizer, scheduler, update=update, name=name, micro_batch=3, **options
    )
    if loop == "batches":
        for ids in engine.batches(toy.LENGTHS):
            engine.backward(*loss_of(model, ids))
            engine.step()
    for step in engine.steps(toy.DATA, toy.LENGTHS, collate_fn=toy.collate) if loop != "batches" else ():
        for tokens in step:
            engine.backward(model(tokens), toy.targets(tokens))
        before_update(engine, step)
        if loop == "workers":
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        facts = [engine.has_jobs_parameters, toy.flat(model).sum().item(), scheduler.get_last_lr()[0]]
        print(json.dumps([step.number + 1, *facts]), flush=True)
        after(engine, step)
    engine.finish()
    torch.save(toy.flat(model), job_dir.parent / f"{name}.pt")


def _work(job_dir, name, loop, options):
    work(job_dir, name, loop, **options)


def start(job, name, loop="workers", **options):
    return job.fork(_work, job.dir, name, loop, options)


def check(job, *names):
    want = diloco.train(job, toy.Model(), adamw, loss_of, rate_at)
    diloco.check_samples(job, len(toy.DATA))
    for got in [toy.exported(job), *(torch.load(job.home / f"{name}.pt") for name in names)]:
        assert toy.distance(got, [toy.flat(toy.Model()), toy.flat(want)]) < 1e-4


@pytest.mark.parametrize("loop", ["batches", "daemons", "workers"])
def test_each_kind_of_loop_is_diloco(make_job, loop):
    job = make_job(config(19))
    workers = [start(job, name, loop) for name in "ab"]
    for process in (job.daemon("--workers=2"), *workers):
        process.exits(0)
    check(job, "a", "b")
    assert all(any(line["workers"][name] for line in job.steps) for name in "ab")
    if loop != "batches":
        a, b = ([json.loads(line) for line in worker.out.splitlines()] for worker in workers)
        assert [one[0] for one in a] == [one[0] for one in b] == list(range(1, 20))
        assert [one for one in a if one[1]] == [one for one in b if one[1]]
        assert [one[0] for one in a if one[1]] == [line["step"] for line in job.steps]


class At:
    """Does something after a step, the first time that it comes."""

    def __init__(self, job, step, action):
        self.job, self.step, self.action = job.home, step, action

    def __call__(self, engine, step):
        if step.number + 1 == self.step:
            self.step = None
            self.action(self.job, engine)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def await_late(_home, engine):
    wait_until(
        lambda: any(w["name"] == "late" for w in engine._worker.request(cmd="status")["workers"]), "late"
    )


@pytest.mark.parametrize("loop", ["daemons", "workers"])
def test_a_worker_dies_and_another_joins_on_the_jobs_schedule(make_job, loop):
    job = make_job(config(40))
    head, main = job.listening("--workers=2"), start(job, "main", loop, after=At(job, 13, await_late))
    start(job, "victim", loop, after=At(job, 6, die)).exits(-signal.SIGKILL)
    job.status_when(lambda status: status["step"] >= 12)
    late = start(job, "late", loop)
    for process in (head, main, late):
        process.exits(0)
    assert any(line["workers"].get("late") for line in job.steps)
    check(job, "main", "late")


def die_once_the_other_has_pushed(_home, engine):
    wait_until(lambda: engine._worker.request(cmd="status")["waiting_for"] == ["victim"], "the other's push")
    die()


def test_samples_that_come_back_after_a_rounds_last_step_get_one_more(make_job):
    job = make_job(config(12) | {"train_batch_size": 5})
    head, main = job.listening("--workers=2"), start(job, "main")
    start(job, "victim", before_update=At(job, 8, die_once_the_other_has_pushed)).exits(-signal.SIGKILL)
    for process in (head, main):
        process.exits(0)
    assert list(diloco.shares_of(job.steps[1])) == ["main"]
    assert [json.loads(line)[0] for line in main.out.splitlines()] == [*range(1, 9), *range(8, 13)]
    check(job, "main")


def test_a_scripts_schedule_goes_back_with_the_job(make_job):
    job = make_job(config(30, checkpoint_every=8, checkpoint_every_s=0) | {"train_batch_size": 4})

    head, worker = job.listening(), start(job, "w", after=At(job, 14, wait_here))
    wait_until((job.home / "there").exists, "the worker")
    job.status_when(lambda status: status["checkpoint"] == 8)
    head.kill()
    head.wait()
    head = job.listening()
    (job.home / "go").touch()
    for process in (head, worker):
        process.exits(0)
    diloco.check_samples(job, len(toy.DATA))
    rates = [json.loads(line) for line in worker.out.splitlines()]
    assert [one[0] for one in rates].count(10) == 2
    assert all(one[3] == pytest.approx(rate_at(one[0] + 1)) for one in rates)


def wait_here(home, _engine):
    (home / "there").touch()
    wait_until((home / "go").exists, "the test")


def test_deltas_leave_a_guest_with_exactly_the_jobs_parameters(make_job):
    job = make_job(config(30, compress_bits=4))
    head = job.listening("--workers=2")
    for process in (start(job, "home"), start(job, "far", invitation=job.invite("ann")), head):
        process.exits(0)
    assert any(count for line in job.steps for name, count in line["workers"].items() if "ann" in name)
    assert torch.equal(torch.load(job.home / "far.pt"), toy.exported(job))


class WithMasterWeights(torch.optim.SGD):
    def step(self):
        super().step()
        for p in self.param_groups[0]["params"]:
            self.state[p]["master"] = p.detach().clone()


def surprise(job_dir, kind):
    model = toy.Model()
    optimizer = (WithMasterWeights if kind == "master" else torch.optim.Adam)(model.parameters(), 0.01)
    update = "daemons" if kind in ("on_step", "asks") else "workers"
    engine = dsparam.initialize(model, optimizer, job_dir=job_dir, update=update)
    engine.on_step(nothing)
    engine.register_state("more", torch.nn.Linear(1000, 1000 if kind == "large" else 1))
    if kind == "asks":
        for _ in engine.batches(toy.LENGTHS):
            print(engine.has_jobs_parameters)
    for step in engine.steps(toy.DATA, toy.LENGTHS, collate_fn=toy.collate):
        for tokens in step:
            engine.backward(model(tokens))
        optimizer.step()
        optimizer.zero_grad()
    engine.finish()


@pytest.mark.parametrize(
    "kind, words",
    [
        ("master", "WithMasterWeights keeps a copy of the weights as its state 'master'"),
        ("large", "the registered state takes 4 MB"),
        ("on_step", "on_step is called once for each round"),
        ("asks", "loop over engine.steps() to ask"),
        ("plain", ""),
    ],
)
def test_what_would_surprise_a_loop_is_said(make_job, kind, words):
    job = make_job(config(8))
    job.daemon()
    log = job.fork(surprise, job.dir, kind).exits(int(kind == "asks")).log
    assert words in log and ("dsparam: warning" in log) == (kind != "plain")


# Unchanged scripts.


@pytest.mark.heavy
def test_a_script_that_is_past_a_round_that_must_be_redone_restarts_before_it_saves(make_job):
    run = run_of(make_job, "trainer", {"save_strategy": "steps", "save_steps": H})
    main = run.listen().start_main("main")
    run.start("victim", dies_last_in=H - 1).exits(-signal.SIGKILL)
    assert "the script cannot go back" in main.exits(75).log and "inside a round" not in main.log
    assert not (run.job.home / f"out/checkpoint-{H}").exists()
    run.end(run.start("again"))
    diloco.check_samples(run.job, 44)


FRAMEWORKS = {
    "trainer": {"eval_strategy": "steps", "eval_steps": H},
    "accelerate": {},
    "lightning": {},
}


def run_of(make_job, framework, options=None, workers=2, outer=diloco.OUTER):
    ours = {"local_steps": H, "outer_optimizer": outer, "log_samples": True}
    return Run(make_job({"dsparam": ours}), framework, FRAMEWORKS[framework] | (options or {}), workers)


@pytest.mark.heavy
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_lone_worker_ends_as_under_python(make_job, framework):
    run = run_of(make_job, framework, workers=1, outer=UNCHANGED).calmly()
    run.check(figures=("loss", "learning_rate"))
    assert max(line["local_steps"] for line in run.job.steps) == H


def make_trainer(run, monkeypatch):
    """Runs the script up to its training."""

    def stop(trainer, **_):
        raise SystemExit(trainer)

    monkeypatch.setattr(transformers.Trainer, "train", stop)
    monkeypatch.setattr(sys, "argv", ["", json.dumps(run.options)])
    monkeypatch.chdir(run.job.home)
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(SCRIPTS / "with_trainer.py"))
    return stopped.value.code


@pytest.mark.heavy
def test_a_trainer_is_diloco_through_a_death_and_a_joiner(make_job, monkeypatch):
    options = {
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 5,
        "learning_rate": 1e-3,
        "use_cpu": True,
    }
    run = run_of(make_job, "trainer", options)
    main = run.listen().start_main("main", awaits_in=12)
    run.start("victim", dies_in=0).exits(-signal.SIGKILL)
    run.job.status_when(lambda status: status["step"] >= 12 or main.poll())
    run.end(main, run.start("late"))
    assert any(line["workers"].get("late") for line in run.job.steps)

    trainer = make_trainer(run, monkeypatch)

    steps = [list(enumerate(trainer.train_dataset))[at : at + 8] for at in range(0, 44, 8)]
    # The job leases positions, and each step's samples stand there longest first.
    placed = [
        one
        for step in steps
        for _, one in sorted(step, key=lambda pair: (len(pair[1]["input_ids"]), pair[0]))[::-1]
    ]

    def loss_of(model, ids):
        batch = trainer.data_collator([placed[i] for i in ids])
        return model(**batch).loss, int((batch["labels"][:, 1:] >= 0).sum())

    make_optimizer = lambda model: torch.optim.AdamW(model.parameters(), weight_decay=0)  # noqa: E731
    want = diloco.train(
        run.job, trainer.model, make_optimizer, loss_of, lambda step: 1e-3 * (31 - step) / 30, 1
    )
    diloco.check_samples(run.job, 44)
    assert distance(run.result["last"], want.state_dict(), run.result["first"]) < 1e-4


@pytest.mark.heavy
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_worker_that_has_joined_late_ends_the_script(make_job, framework):
    run = run_of(make_job, framework)
    first = run.listen().start_main("first", awaits_in=6, dies_in=7)
    run.start("second", dies_in=0).exits(-signal.SIGKILL)
    run.job.status_when(lambda status: status["step"] >= 6 or first.poll())
    late = run.start("late")
    first.exits(-signal.SIGKILL)
    run.end(late)
    got, want = run.result, run.refer()
    assert [one["step"] for one in got["logs"]] == [one["step"] for one in want["logs"]]
    rates = [[one.get("learning_rate") for one in result["logs"]] for result in (got, want)]
    assert rates[0] == rates[1]
    diloco.check_samples(run.job, 46 if framework == "accelerate" else 44)
    exported = {name: torch.tensor(values) for name, values in run.job.weights.items()}
    assert all(torch.equal(got["last"][name], values) for name, values in exported.items())
    assert distance(got["last"], want["last"], want["first"]) < 0.9


@pytest.mark.heavy
@pytest.mark.parametrize(
    "framework, options, words",
    [
        ("trainer", {"eval_steps": 3}, "inside a round of local steps, where the model is this worker's own"),
        ("accelerate", {"variant": "breaks last"}, "has left an epoch early"),
        ("lightning", {"variant": "thaws"}, "has been unfrozen, but with dsparam.local_steps"),
    ],
)
def test_what_differs_under_local_steps_is_said(make_job, framework, options, words):
    run = run_of(make_job, framework, options, workers=1).listen()
    run.start("w").says(words)
