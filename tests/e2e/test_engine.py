"""The Python engine with leased data, against one PyTorch process."""

import gc
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import dsparam
import numpy as np
import pytest
import torch
import toy
from rig import is_running, wait_until
from scripted import sgd, together
from torch import nn
from torch.optim import lr_scheduler


def learn(engine, indices):
    tokens = toy.batch_of(indices)
    engine.backward(engine(tokens), weight=toy.targets(tokens))
    engine.step()


def train(engine):
    for indices in engine.batches(toy.LENGTHS):
        learn(engine, indices)
    engine.finish()


def start(job, make_optimizer=toy.sgd, make_scheduler=None, model=None, **options):
    model = model or toy.Model()
    optimizer = make_optimizer(model)
    return dsparam.initialize(
        model, optimizer, make_scheduler and make_scheduler(optimizer), job_dir=job.dir, **options
    )


def adamw_groups(model):
    groups = [
        {"params": [model.embed.weight, model.frozen]},
        {"params": [*model.mix.parameters(), model.rare], "lr": 0.03, "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, [0.05, 0.02], total_steps=21)


def warm_then_cosine(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4),
        lr_scheduler.CosineAnnealingLR(optimizer, 16),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [4])


@pytest.mark.parametrize(
    "make_optimizer, make_scheduler, clip",
    [
        (toy.sgd, warm_then_cosine, 0),
        (adamw_groups, one_cycle, 0.3),
        (lambda model: torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.1), None, 0),
        (lambda model: torch.optim.Adagrad(model.parameters(), 0.1, lr_decay=0.1), None, 0),
    ],
    ids=["sgd", "adamw", "adam", "adagrad"],
)
def test_two_unequal_workers_equal_one_process(
    make_job, make_optimizer, make_scheduler, clip, record_property
):
    job = make_job(toy.config(max_steps=20) | {"gradient_clipping": clip})
    daemon = job.daemon("--workers=2")
    engines = [start(job, make_optimizer, make_scheduler, max_tokens=cap) for cap in (8, 30)]
    together([(train, engine) for engine in engines])
    daemon.exits(0)
    history = toy.one_process(job, make_optimizer, make_scheduler, clip)
    record_property("distance", toy.distance(toy.exported(job), history))
    assert toy.distance(toy.exported(job), history) < 1e-5
    for engine in engines:
        assert torch.equal(toy.flat(engine.module), toy.exported(job)) and engine.global_steps == 20
        assert engine.head.weight is engine.embed.weight and engine.frozen.tolist() == [1] * 6
    assert sum(engine.micro_steps for engine in engines) == sum(step["micro_steps"] for step in job.steps)


def loads_ahead(job_dir, die_at, seed=0):
    model = toy.Model(seed)
    optimizer = toy.sgd(model)
    engine = dsparam.initialize(model, optimizer, warm_then_cosine(optimizer), job_dir=job_dir, micro_batch=2)
    for tokens in engine.loader(
        toy.DATA, toy.LENGTHS, collate_fn=toy.collate, num_workers=2, multiprocessing_context="fork"
    ):
        assert torch.equal(tokens, toy.batch_of(engine.indices))
        engine.backward(engine(tokens), weight=toy.targets(tokens))
        if engine.micro_steps == die_at:
            print(Path(f"/proc/self/task/{os.getpid()}/children").read_text(), flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
        engine.step()
    engine.finish()


def test_a_worker_with_loaders_is_killed_in_mid_step_and_a_rollback_rewinds_the_schedule(make_job):
    job = make_job(toy.config(max_steps=20, checkpoint_every=4, worker_timeout_s=1e6))
    daemon = job.listening()
    first = job.fork(loads_ahead, job.dir, 13)
    loaders = [int(pid) for pid in wait_until(lambda: first.out.split(), "its loaders")]
    for pid in loaders:  # They have its descriptors, and must not hide its death.
        os.kill(pid, signal.SIGSTOP)
    first.kill()
    job.status_when(lambda status: not status["workers"])
    for pid in loaders:
        os.kill(pid, signal.SIGCONT)

    second = job.fork(loads_ahead, job.dir, 30, 1)  # With other initial values, which it must drop.
    wait_until(lambda: second.out and ") T " in Path(f"/proc/{second.pid}/stat").read_text(), "it to stop")
    job.status_when(lambda status: status["checkpoint"] == 8)
    daemon.kill()
    daemon.wait()
    daemon = job.listening()
    second.send_signal(signal.SIGCONT)
    second.exits(0)
    assert "resuming after step 8" in daemon.exits(0).log
    assert toy.distance(toy.exported(job), toy.one_process(job, toy.sgd, warm_then_cosine)) < 1e-5
    wait_until(lambda: not any(map(is_running, loaders)), "the orphans to exit")


def trains_on_a_gpu(job_dir, name, loop):
    model = toy.Model().cuda()
    engine = dsparam.initialize(
        model, toy.sgd(model), job_dir=job_dir, micro_batch=2 if loop == "leases" else 8
    )
    if loop == "leases":
        loaders = {"num_workers": 1, "multiprocessing_context": "fork", "pin_memory": True}
        batches = engine.loader(toy.DATA, toy.LENGTHS, collate_fn=toy.collate, **loaders)
    else:
        batches = (toy.batch_of(range(first, first + 8)) for first in range(0, 40, 8))
    for tokens in batches:
        tokens = tokens.cuda(non_blocking=True)
        engine.backward(engine(tokens), weight=toy.targets(tokens))
        engine.step()
    engine.finish()
    torch.save(toy.flat(model).cpu(), job_dir.parent / name)


@pytest.mark.pytorch_on_gpu
@pytest.mark.parametrize("loop, names", [("leases", "ab"), ("stream", "a")], ids=["leases", "stream"])
def test_deepspeeds_loop_on_a_gpu_equals_one_process_on_the_cpu(make_job, loop, names):
    job = make_job(toy.config())
    daemon = job.daemon(f"--workers={len(names)}", "--device=cuda")
    for process in [*(job.fork(trains_on_a_gpu, job.dir, name, loop) for name in names), daemon]:
        process.exits(0)
    in_order = [step | {"sample_ids": range(8 * i, 8 * i + 8)} for i, step in enumerate(job.steps)]
    history = toy.one_process(job if loop == "leases" else SimpleNamespace(steps=in_order))
    for got in [toy.exported(job), *(torch.load(job.home / name) for name in names)]:
        assert len(history) == 6 and toy.distance(got, history) < 1e-5


def scalar(dtype=torch.float32):
    model = nn.Linear(1, 1, bias=False, dtype=dtype)
    nn.init.zeros_(model.weight)
    return model


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_micro_batches_count_by_their_targets_and_one_without_any_is_harmless(make_job, order):
    job = make_job(sgd(3))
    job.daemon()
    engine = dsparam.initialize(scalar(), job_dir=job.dir, micro_batch=1)
    for (index,) in engine.batches(3):
        gradient, targets = [(4, 1), (0, 3), (np.nan, 0)][order[index]]
        engine.backward(engine(torch.ones(1)).sum() * gradient, weight=targets)
        engine.step()
        engine.module.zero_grad(set_to_none=False)
    assert engine.weight.item() == -1 and job.steps[0]["samples"] == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_4096_contributions_in_16_bits_sum_exactly(make_job, dtype):
    job = make_job(sgd(4096))
    job.daemon()
    engine = dsparam.initialize(scalar(dtype), job_dir=job.dir, micro_batch=1)
    for _ in engine.batches(4096):
        engine.backward(engine(torch.ones(1, dtype=dtype)).sum())
        engine.step()
    assert engine.weight.dtype == dtype and engine.weight.item() == job.weights["weight"].item() == -1


@pytest.mark.parametrize("section, dtype", [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_the_configs_precision_is_used_and_its_loss_scale_undone(make_job, section, dtype):
    job = make_job(sgd(1, 3) | {section: {"enabled": "true"}})
    job.daemon()
    engine = dsparam.initialize(scalar(), job_dir=job.dir)
    for _ in engine.batches(3):
        output = engine(torch.ones(1, 1))
        assert output.dtype == dtype
        engine.backward(output.sum())
        engine.step()
    skipped = 2 * (section == "fp16")  # 65,536 is over fp16's range.
    assert sum(step["skipped"] for step in job.steps) == skipped and engine.weight.item() == skipped - 3


def test_parameters_and_gradients_are_the_transports_memory_and_outlive_the_engine(make_job):
    def is_shared(tensor):
        spans = [
            line.split()[0].split("-")
            for line in Path("/proc/self/maps").read_text().splitlines()
            if "memfd:dsparam" in line
        ]
        return any(int(low, 16) <= tensor.data_ptr() < int(high, 16) for low, high in spans)

    job, model = make_job(sgd(1)), scalar()
    job.daemon()
    engine = dsparam.initialize(model, job_dir=job.dir)
    shared = []
    model.weight.register_post_accumulate_grad_hook(lambda p: shared.extend(map(is_shared, (p, p.grad))))
    for _ in engine.batches(1):
        engine.backward(engine(torch.ones(1)).sum())
        engine.step()
    engine.finish()
    assert shared == [True, True]
    view = model.weight.detach()
    del engine, model
    gc.collect()
    assert view.item() == -1


@pytest.mark.parametrize(
    ("where", "kind", "text"),
    [
        ("forward", torch.cuda.OutOfMemoryError, "CUDA out of memory"),
        ("backward", torch.cuda.OutOfMemoryError, "CUDA out of memory"),
        ("forward", RuntimeError, "CUDA error: out of memory"),
        ("backward", RuntimeError, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate()`"),
    ],
    ids=["forward", "backward", "driver", "cublas"],
)
def test_out_of_memory_drops_the_partial_gradient_and_shrinks_the_worker(make_job, where, kind, text):
    def check(size):
        if size > 2:
            raise kind(text)

    job = make_job(toy.config(max_steps=3))
    job.daemon()
    engine = start(job)
    engine.embed.register_full_backward_pre_hook(lambda _, gradients: check(len(gradients[0])))
    for indices in engine.batches(toy.LENGTHS):
        if where == "backward":
            learn(engine, indices)
            continue
        with engine.survive_out_of_memory():
            check(len(indices))
            learn(engine, indices)
    assert all(step["micro_steps"] >= 4 for step in job.steps)
    assert toy.distance(toy.exported(job), toy.one_process(job)) < 1e-5


def test_groups_never_share_a_micro_batch(make_job):
    job, groups = make_job(toy.config(max_steps=6)), torch.arange(40) % 3
    job.daemon()
    engine = start(job)
    for indices in engine.batches(toy.LENGTHS, groups):
        assert len({i % 3 for i in indices}) == 1
        learn(engine, indices)
    assert engine.micro_steps > 6 and toy.distance(toy.exported(job), toy.one_process(job)) < 1e-5


def test_a_loop_may_be_left_before_or_after_a_backward_and_no_sample_is_lost_or_repeated(make_job):
    job, groups = make_job(toy.config(max_steps=4)), torch.arange(40) % 3
    job.daemon()
    engine = start(job)
    indices = next(engine.batches(toy.LENGTHS, groups))
    while again := next(engine.batches(toy.LENGTHS, groups), None):
        assert engine.micro_steps > 0 or again == indices
        tokens = toy.batch_of(again)
        engine.backward(engine(tokens), weight=toy.targets(tokens))
    assert engine.finished and toy.distance(toy.exported(job), toy.one_process(job)) < 1e-5


def test_a_loop_that_is_left_after_running_out_of_memory_counts_the_next_batch_in_full(make_job):
    job = make_job(sgd(2))
    job.daemon()
    engine = dsparam.initialize(scalar(), job_dir=job.dir, micro_batch=2)
    next(engine.batches(2))
    with engine.survive_out_of_memory():
        engine.backward(engine(torch.ones(1)).sum())
        raise MemoryError
    for _ in engine.batches(2):
        engine.backward(engine(torch.ones(1)).sum())
        engine.step()
    assert job.steps[0]["weight"] == 2 and engine.weight.item() == -1


def test_batch_norm_reaches_a_late_joiner_and_the_export(make_job):
    def make():
        return nn.Sequential(nn.BatchNorm1d(2))

    job = make_job(sgd(4, 3))
    daemon = job.daemon()
    first, twin = dsparam.initialize(make(), job_dir=job.dir), make()
    for indices in first.batches(99):
        rows = torch.tensor(indices).float()[:, None].expand(-1, 2)
        twin(rows)
        first.backward(first(rows).sum())
        first.step()
        if first.global_steps == 2:
            with dsparam.initialize(make(), job_dir=job.dir) as late:
                late.batches(99)
                assert torch.equal(late.module[0].running_mean, twin[0].running_mean)
    daemon.exits(0)
    assert job.weights["0.running_var"].tolist() == twin[0].running_var.tolist()
    assert (
        job.weights["0.num_batches_tracked"].dtype == np.int64 and job.weights["0.num_batches_tracked"] == 3
    )


class Notes:
    def __init__(self):
        self.lines = []

    def state_dict(self):
        return {"lines": self.lines}

    def load_state_dict(self, state):
        self.lines = state["lines"]


def test_the_main_worker_sees_every_step_with_its_parameters_and_is_succeeded(make_job):
    job, seen = make_job(toy.config(max_steps=12)), {}
    daemon = job.daemon("--workers=2")
    engines, notes = [start(job, micro_batch=1) for _ in range(2)], [Notes(), Notes()]
    assert [(e.is_main, e.worker_index) for e in engines] == [(True, 0), (False, 1)]
    assert engines[0].seed != engines[1].seed

    def run(engine, own_notes):
        @engine.on_step
        def note(record):
            if engine.worker_index == 0 and record["step"] == 5:
                engine.close()
                return
            seen[record["step"]] = toy.flat(engine.module)
            own_notes.lines.append((record["step"], engine.worker_index))

        engine.register_state("notes", own_notes)
        train(engine)

    together([(run, *pair) for pair in zip(engines, notes, strict=True)])
    daemon.exits(0)
    assert notes[1].lines == [(step, int(step >= 5)) for step in range(1, 13)]
    for step, want in list(enumerate(toy.one_process(job)))[1:]:
        torch.testing.assert_close(seen[step], want, atol=1e-6, rtol=0)
    assert [(e.is_main, e.finished) for e in engines] == [(False, False), (True, True)]


def test_epochs_end_at_their_commit_and_the_main_worker_steers_between_them(make_job):
    job, ends = make_job(toy.config(16, epochs=9, lease_timeout_s=2, worker_timeout_s=1)), []

    def run(engine, last):
        for epoch in engine.epochs():
            for indices in engine.batches(toy.LENGTHS):
                learn(engine, indices)
            if engine.is_main and not engine.done:
                ends.append((epoch, engine.global_steps, toy.flat(engine.module)))
                if epoch == 0:
                    time.sleep(3)
                    assert job.status()["waiting_for"] == ["main"]
                engine.optimizer.param_groups[0]["lr"] /= 2
                if epoch == last:
                    engine.stop()
        engine.finish()

    for last, names in ((1, ["main", "other"]), (3, ["main"])):
        daemon = job.listening("--workers=2")
        together([(run, start(job, name=name, micro_batch=3), last) for name in names])
        assert "warning" not in daemon.exits(0).log
    history = toy.one_process(job, toy.sgd, lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.5))
    assert [end[:2] for end in ends] == [(0, 3), (1, 6), (2, 9), (3, 12)] and len(job.steps) == 12
    for _, step, got in ends:
        torch.testing.assert_close(got, history[step], atol=1e-6, rtol=0)


def test_a_callback_can_save_set_the_rate_and_stop_at_its_very_step(make_job):
    job = make_job(toy.config(max_steps=10**6))
    daemon = job.daemon("--workers=2")
    main, other = start(job), start(job)

    @main.on_step
    def steer(record):
        if record["step"] == 2:
            main.set_lr(0.25)
            main.checkpoint()
            assert job.checkpoints[-1] == 2
        if record["step"] == 4:
            main.stop()

    together([(train, main), (train, other)])
    daemon.exits(0)
    assert [step["lr"] for step in job.steps] == [0.1, 0.1, 0.25, 0.25]


@pytest.mark.parametrize("survives", [True, False])
@pytest.mark.parametrize("how", ["signal", "dsctl"])
def test_a_save_that_cuts_into_a_callback_has_it_redone(make_job, how, survives):
    job = make_job(toy.config(max_steps=4))
    daemons, seen = [job.listening()], []

    def interrupt():
        if how == "dsctl":
            job.dsctl("checkpoint").exits(0)
        daemons[0].send_signal(signal.SIGKILL if how == "dsctl" else signal.SIGTERM)
        daemons[0].wait()
        daemons.append(job.listening())
        if not survives:
            raise InterruptedError

    def run():
        with start(job) as engine:

            @engine.on_step
            def halve(record):
                seen.append(record["step"])
                engine.set_lr(engine.get_lr()[0] / 2)
                if seen == [1, 2]:
                    interrupt()

            train(engine)

    try:
        run()
    except InterruptedError:
        run()
    daemons[1].exits(0)
    assert seen == [1, 2, 2, 3, 4]
    assert [step["lr"] for step in job.steps] == [0.1, 0.05, 0.025, 0.0125]


def test_nothing_is_committed_during_a_hold_and_its_holder_is_not_late(make_job):
    job = make_job(toy.config(max_steps=3, lease_timeout_s=1))
    daemon = job.daemon()
    runner, holder = start(job), start(job, name="holder")
    with ThreadPoolExecutor() as pool:
        with holder.hold():
            first = runner.batches(toy.LENGTHS)  # It has the whole step, so only the hold is in the way.
            holder.batches(toy.LENGTHS)
            done = pool.submit(learn, runner, next(first))
            job.status_when(lambda status: status["progress"] == 8 and status["waiting_for"] == ["holder"])
            time.sleep(2)
            assert job.status()["step"] == 0
        done.result()
        together([(train, runner), (train, holder)])
    assert "warning" not in daemon.exits(0).log


def test_a_bf16_model_is_brought_up_to_date_after_a_hold_that_no_head_answered(make_job):
    def run_epoch(engine):
        for _ in engine.batches(4):
            seen.append((engine.global_steps, engine.module.weight.item()))
            engine.backward(engine.module.weight.float().sum())
            engine.step()

    def make():
        model = nn.Linear(1, 1, bias=False).bfloat16()
        nn.init.zeros_(model.weight)
        return dsparam.initialize(model, job_dir=job.dir, micro_batch=2)

    job, seen = make_job(sgd(2, 100)), []
    daemon = job.listening()
    with ThreadPoolExecutor() as pool, make() as main, make() as idle:
        for engine in (main, idle):
            engine.batches(4)
        main_epochs, idle_epochs = main.epochs(), idle.epochs()
        assert (next(main_epochs), next(idle_epochs)) == (0, 0)
        first_epoch = pool.submit(run_epoch, idle)
        run_epoch(main)
        next(main_epochs)
        first_epoch.result()
        run_epoch(main)
        wait_until(lambda: idle.global_steps == 4, "the idle worker's news of the second epoch")
        daemon.terminate()
        daemon.exits(75)
        with idle.hold():
            pass
        main.close()
        job.listening()
        seen.clear()
        while not seen:
            next(idle_epochs)
            run_epoch(idle)
    assert seen[0] == (4, -4)


def waits_for_ever(job_dir):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has background jobs ignore it.
    before = Path("/proc/self/status").read_text().split("SigIgn")[1].split("Cap")[0]
    engine = dsparam.initialize(scalar(), job_dir=job_dir)
    batches = engine.batches(9)
    after = Path("/proc/self/status").read_text().split("SigIgn")[1].split("Cap")[0]
    masks = [[int(word, 16) & 0x7FFFFFFF for word in text.split()[1::2]] for text in (before, after)]
    assert masks[0] == masks[1]
    threading.Thread(
        target=lambda: wait_until(lambda: print("alive", flush=True), "nothing"), daemon=True
    ).start()
    with pytest.raises(KeyboardInterrupt):
        next(batches)


def test_a_wait_lets_threads_run_and_ctrl_c_through_and_no_handler_is_touched(make_job):
    job = make_job(sgd(1))
    daemon = job.listening("--workers=2")
    worker = job.fork(waits_for_ever, job.dir)
    wait_until(lambda: worker.out.count("alive") > 50 or worker.poll() is not None, "its other thread")
    worker.send_signal(signal.SIGINT)
    worker.exits(0)
    daemon.says("has left: it was interrupted")


@pytest.mark.parametrize(
    "make_optimizer, make_scheduler, message",
    [
        (lambda m: torch.optim.RMSprop(m.parameters()), None, "RMSprop is not supported"),
        (
            lambda m: torch.optim.Adam(m.parameters(), amsgrad=True),
            None,
            "amsgrad=True, in the optimizer's group 0",
        ),
        (lambda m: toy.sgd(toy.Model()), None, "not the model's"),
        (toy.sgd, lr_scheduler.ReduceLROnPlateau, "depends on more than the step"),
    ],
)
def test_what_the_daemon_cannot_do_is_refused_by_name(make_job, make_optimizer, make_scheduler, message):
    job = make_job({})
    job.daemon()
    with pytest.raises(ValueError, match=message):
        start(job, make_optimizer, make_scheduler)


@pytest.mark.parametrize("tie", [lambda t: t, lambda t: t.T, lambda t: t[2:]], ids=["same", "turned", "part"])
def test_two_parameters_with_one_memory_are_refused(make_job, tie):
    job, model = make_job({}), toy.Model()
    job.daemon()
    model.head.weight = nn.Parameter(tie(model.embed.weight.data))
    with pytest.raises(ValueError, match=r"(embed|head)\.weight are two parameters with the same memory"):
        start(job, model=model)


def test_failures_are_exceptions_with_the_daemons_words(make_job):
    job = make_job(toy.config() | {"optimizer": {"type": "SGD", "params": {"lr": 0.5}}})
    with pytest.raises(dsparam.DsparamError, match=r"gave up waiting for the head after 0\.1 s"):
        start(job, connect_timeout_s=0.1)
    job.listening()
    with pytest.raises(dsparam.DsparamError, match=r"optimizer\.params\.lr: the first worker has 0\.1"):
        train(start(job))


def test_misuse_is_named_and_a_worker_that_is_too_late_exits_0(make_job):
    job = make_job(toy.config(max_steps=1))
    daemon = job.listening()
    engine = start(job)
    with pytest.raises(ValueError, match=r"sample 1 has length 2\.5"):
        engine.batches([1, 2.5])
    batches = engine.batches(toy.LENGTHS)
    with pytest.raises(ValueError, match="a job has one data set"):
        engine.batches(toy.LENGTHS[::-1])
    with pytest.raises(dsparam.DsparamError, match="comes between"):
        engine.backward(torch.zeros(()))
    indices, kept = next(batches), engine.rare.data
    engine.rare.data = kept.clone()
    with pytest.raises(dsparam.DsparamError, match="rare has been moved"):
        learn(engine, indices)
    engine.rare.data = kept
    learn(engine, indices)
    daemon.exits(0)
    with pytest.raises(SystemExit) as caught:
        start(job)
    assert caught.value.code is None


def test_token_budgets_need_no_job():
    assert dsparam.batch_by_size([3, 3, 3, 5, 1], 10) == [[0, 1, 2], [3, 4]]
    with pytest.raises(ValueError, match="sample 1"):
        dsparam.MaxTokensSampler([3, 99, 1], 10)
    sampler = dsparam.MaxTokensSampler(toy.LENGTHS, 20)
    loader = torch.utils.data.DataLoader(toy.DATA, batch_sampler=sampler, collate_fn=toy.collate)
    assert all(batch.numel() <= 20 for batch in loader)
    second, third = list(sampler), list(sampler)
    assert second != third and sorted(i for batch in second for i in batch) == list(range(40))
    sampler.set_epoch(1)
    assert list(sampler) == second and len(second) == len(loader)


def test_what_is_left_of_a_torch_loop_does_no_harm_and_a_plain_backward_is_refused(make_job):
    job = make_job(toy.config(epochs=2))
    job.daemon()
    engine = start(job, micro_batch=3)
    loader = engine.loader(toy.DATA, toy.LENGTHS, collate_fn=toy.collate)
    for _ in engine.epochs():
        for tokens in loader:
            engine(tokens).backward()
            with pytest.raises(dsparam.DsparamError, match=r"call engine\.backward"):
                engine.step()
            engine.backward(engine(tokens), weight=toy.targets(tokens))
            nn.utils.clip_grad_norm_(engine.parameters(), 0.1)
            engine.optimizer.step()
            engine.optimizer.zero_grad(set_to_none=False)
            engine.step()
    history = toy.one_process(job, set_to_none=False)
    assert len(job.steps) == 10 and toy.distance(toy.exported(job), history) < 1e-5


def test_a_successor_redoes_the_end_of_the_epoch_in_which_the_main_worker_was_lost(make_job):
    job, validated = make_job(toy.config(20, epochs=3)), []
    job.daemon("--workers=2")

    def run(engine):
        for epoch in engine.epochs():
            for indices in engine.batches(toy.LENGTHS):
                learn(engine, indices)
            if engine.is_main and (epoch, engine.worker_index) == (1, 0):
                engine.close()
            elif engine.is_main:
                validated.append((engine.global_steps, engine.worker_index))

    together([(run, start(job)) for _ in range(2)])
    assert validated == [(2, 0), (4, 1), (6, 1)]


def test_an_exception_at_an_epochs_end_lets_nobody_past_it(make_job):
    job, validated = make_job(toy.config(20, epochs=3)), []
    job.daemon("--workers=2")

    def run(engine):
        try:
            for epoch in engine.epochs():
                for indices in engine.batches(toy.LENGTHS):
                    learn(engine, indices)
                if engine.is_main and (epoch, engine.worker_index) == (1, 0):
                    raise OSError
                if engine.is_main:
                    validated.append((engine.global_steps, engine.worker_index))
        except OSError:
            with engine.hold():  # The head has then heard all that the loop said on its way out.
                assert job.status()["waiting_for"] == ["main"]
            engine.close()

    together([(run, start(job, name=name)) for name in ("main", "other")])
    assert validated == [(2, 0), (4, 1), (6, 1)]


def test_batches_go_on_past_an_epoch_whose_loop_was_left(make_job):
    job = make_job(toy.config(20, epochs=3))
    job.daemon()
    engine = start(job)
    for _ in engine.epochs():
        break
    train(engine)
    assert engine.finished and len(job.steps) == 6


def test_a_successor_has_the_shared_state_as_soon_as_it_knows_that_it_is_one(make_job):
    job, written, found = make_job(toy.config(20, epochs=3)), Notes(), Notes()
    job.daemon("--workers=3")
    main, other = start(job), start(job)
    for engine in (main, other):
        engine.batches(toy.LENGTHS)
    main.register_state("notes", written)
    with main.hold():
        written.lines.append("last words")
    main.close()
    wait_until(lambda: other.is_main, "the succession")
    other.register_state("notes", found)
    other.close()
    assert found.lines == ["last words"]


def test_a_rate_and_a_stop_that_a_lost_head_never_heard_take_effect_at_their_steps(make_job):
    job = make_job(toy.config(max_steps=20))
    daemons, once = [job.listening()], {3: lambda: engine.set_lr(0.25), 5: lambda: engine.stop()}
    engine = start(job)

    @engine.on_step
    def steer(record):
        if action := once.pop(record["step"], None):
            if record["step"] == 5:
                engine.checkpoint()
            daemons[-1].kill()
            daemons[-1].wait()
            daemons.append(job.listening())
            action()

    train(engine)
    assert engine.finished and [step["lr"] for step in job.steps] == [0.1] * 3 + [0.25] * 2


def test_a_main_worker_that_is_slow_to_join_gives_way(make_job):
    job, seen = make_job(toy.config(max_steps=3)), []
    job.daemon()
    with start(job) as slow, start(job) as quick:
        assert slow.is_main
        quick.on_step(lambda record: seen.append((record["step"], quick.global_steps)))
        train(quick)
        assert seen == [(1, 1), (2, 2), (3, 3)] and quick.is_main and not slow.is_main


@pytest.mark.heavy
def test_a_worker_trains_without_importing_the_compiler_which_would_double_its_start(make_job):
    job = make_job(sgd(2))
    script = """
import dsparam, sys, torch
engine = dsparam.initialize(torch.nn.Linear(1, 1))
for ids in engine.batches(2):
    engine.backward(engine(torch.ones(len(ids), 1)).mean())
    engine.step()
assert "torch._dynamo" not in sys.modules
"""
    job.dsrun("--restarts=0", "--", sys.executable, "-c", script).exits(0)
    assert job.steps
