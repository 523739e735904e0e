"""The same model.safetensors, bit for bit, on any shape of cluster and through any fault."""

import hashlib
import json
import random
import shutil

import dsparam
import numpy as np
import paper
import pytest
import test_chaos as chaos
import torch
import toy
from rig import fortunes
from test_cuda import gpu  # noqa: F401

GPT2 = {"type": "gpt2", "n_layer": 1, "n_embd": 32, "n_head": 2, "n_positions": 64, "vocab_size": 256}
ON = {"reproducible": True, "max_tokens": 256}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "text").write_bytes(b"\n".join(record.split(b"\n")[0][:64] for record in fortunes()[:300]))

    def make(optimizer="AdamW", **ours):
        usual = {"train_batch_tokens": 2000, "max_steps": 12, "model": GPT2, "data": {"train": "../text"}}
        return {"optimizer": {"type": optimizer, "params": {"lr": 0.01}}, "dsparam": ON | usual | ours}

    return make


def sha256(job):
    return hashlib.sha256((job.dir / "model/model.safetensors").read_bytes()).hexdigest()


def diff(first, second):
    return first.start("dsctl", "diff", first.dir, second.dir)


def assert_same(first, second):
    assert sha256(first) == sha256(second)
    assert f"bit for bit up to step {len(first.steps)}, where both end" in diff(first, second).exits(0).out


def train(job, workers, shards=1, daemon=(), worker=(), env=None):
    started = [job.daemon(f"--workers={workers}", f"--shards={shards}", *daemon, env=env)]
    started += [job.shard(i, *daemon, env=env) for i in range(1, shards)]
    started += [job.worker(*worker, env=env) for _ in range(workers)]
    for process in started:
        process.exits(0)
    return job


@pytest.mark.parametrize("optimizer", ["AdamW", "Lamb"])
def test_any_number_of_workers_shards_and_threads_on_either_path(make_job, config, optimizer):
    settings = config(optimizer)
    alone = train(make_job(settings), 1, daemon=["--threads=1"])
    crowd = train(make_job(settings), 7, 3)
    assert sum(share > 0 for share in crowd.steps[0]["workers"].values()) > 3
    assert_same(alone, crowd)
    larger = ["--threads=3", "--max-tokens=999"]
    assert_same(alone, train(make_job(settings), 2, 2, ["--threads=3", "--data-path=messages"], larger))


def test_it_is_the_ordinary_mode_s_result_within_rounding_which_itself_varies(make_job, config):
    exact = train(make_job(config("SGD")), 2)
    ordinary = [train(make_job(config("SGD", reproducible=False)), workers) for workers in (1, 3)]
    assert sha256(ordinary[0]) != sha256(ordinary[1])
    for name, values in exact.weights.items():
        np.testing.assert_allclose(values, ordinary[0].weights[name], atol=1e-6)
    assert "digest" not in ordinary[0].steps[0]
    assert "parameters were not compared" in diff(ordinary[0], ordinary[0]).exits(0).out


def test_resumed_on_another_shape(make_job, config):
    job = train(make_job(config(max_steps=5, ema_decay=0.9)), 3, 2)
    job.config.write_text(json.dumps(config(ema_decay=0.9)))
    job.dsrun("--workers=2", "--shards=3").exits(0)
    calm = train(make_job(config(ema_decay=0.9)), 1)
    assert_same(job, calm)
    assert len({(one.dir / "model/ema/model.safetensors").read_bytes() for one in (job, calm)}) == 1


def test_a_copied_checkpoint_replays_an_operator_s_changes(make_job, config):
    settings = config(max_steps=3, checkpoint_every=0)
    job = train(make_job(settings), 1)
    replay = make_job(settings)
    shutil.copytree(job.dir / "checkpoints/step-3", replay.dir / "checkpoints/step-3")
    daemon = job.listening(f"--set=dsparam.max_steps={paper.FOREVER}")
    for _ in range(2):
        job.worker()
    for change in (("lr", "0.003"), ("quota", "700")):
        job.goes_on()
        first = json.loads(job.dsctl("--json", "set", *change).exits(0).out)["from_step"]
    job.status_when(lambda status: status["step"] > first)
    job.dsctl("stop").exits(0)
    daemon.exits(0)

    last = len(job.steps)
    shutil.copy(job.dir / "changes.jsonl", replay.dir)
    replay.train([], daemon=[f"--set=dsparam.max_steps={last}"])
    assert sha256(job) == sha256(replay)
    assert f"bit for bit from step 4 up to step {last}, where both end" in diff(job, replay).exits(0).out


class Cluster(chaos.Cluster):
    def worker(self, index):
        return self.job.worker(f"--name=w{index}")


@pytest.mark.heavy
@pytest.mark.parametrize("path", ["auto", pytest.param("messages", marks=pytest.mark.long)])
def test_workers_and_daemons_that_are_killed_and_frozen(make_job, path):
    job = make_job(paper.endless(150_000, checkpoint_every=3, worker_timeout_s=1, **ON))
    chaos.suffer(Cluster(job, "--data-path", path), random.Random(path))
    assert_same(job, make_job(paper.config(150_000, dsparam=ON | {"max_steps": len(job.steps)})).train([]))
    paper.check(job)


@pytest.mark.heavy
def test_on_a_gpu(make_job, config, gpu):  # noqa: F811
    settings = config("Lamb", max_steps=2, train_batch_tokens=200, max_tokens=64, model=GPT2 | {"n_embd": 8})
    cuda = ["--device=cuda"]
    alone = train(make_job(settings), 1, 1, cuda, cuda, gpu)
    assert_same(alone, train(make_job(settings), 3, 2, cuda, cuda, gpu))
    assert_same(alone, train(make_job(settings), 2, 1, [*cuda, "--data-path=messages"], cuda, gpu))
    for name, values in train(make_job(settings), 1).weights.items():
        np.testing.assert_allclose(values, alone.weights[name], atol=1e-3)


def noisy_collate(samples):
    tokens = toy.collate(samples)
    tokens[:, 0] = (
        torch.randint(3, (len(tokens),)) + random.randrange(3) + np.random.randint(3)
    ) % toy.VOCABULARY
    return tokens


def train_with_dropout(job_dir, loaders, threads):
    torch.set_num_threads(threads)
    model = toy.Model()
    model.embed.register_forward_hook(lambda _, __, output: torch.dropout(output, 0.3, True))
    engine = dsparam.initialize(model, torch.optim.AdamW(model.parameters()), job_dir=job_dir)
    assert torch.get_num_threads() == 1
    groups = [i % 2 for i in range(len(toy.DATA))]
    for tokens in engine.loader(
        toy.DATA, toy.LENGTHS, collate_fn=noisy_collate, groups=groups, num_workers=loaders
    ):
        engine.backward(engine(tokens), weight=toy.targets(tokens) / 3)
        engine.step()
    engine.finish()


def test_the_engine_seeds_dropout_and_augmentation_by_the_micro_batch(make_job):
    def run(*workers, seed=0):
        job = make_job(toy.config(16, epochs=3, reproducible=True, max_tokens=24, seed=seed, shuffle=False))
        started = [job.daemon(f"--workers={len(workers)}")]
        for process in started + [job.fork(train_with_dropout, job.dir, *worker) for worker in workers]:
            process.exits(0)
        return job

    alone = run((0, 1))
    assert_same(alone, run((0, 2), (1, 1), (2, 3)))
    assert "part at step 1:\n  loss" in diff(alone, run((0, 1), seed=1)).exits(1).out


def train_with_batch_norm(job_dir):
    model = torch.nn.BatchNorm1d(1)
    engine = dsparam.initialize(model, toy.sgd(model), job_dir=job_dir)
    for _ in engine.batches(8):
        engine.backward(engine(torch.randn(2, 1)).sum())
        engine.step()


def test_a_buffer_that_changes_is_refused(make_job):
    job = make_job(toy.config(**ON))
    job.listening()
    assert (
        "'running_mean' has changed, which a reproducible job cannot"
        in job.fork(train_with_batch_norm, job.dir).exits(1).log
    )


@pytest.mark.parametrize(
    "change, reason",
    [
        ("dsparam.boundary=micro_steps", "a step's samples depend on the workers"),
        ("communication_data_type=bf16", "would round each worker's share"),
        (None, "needs dsparam.max_tokens"),
    ],
)
def test_configs_that_are_refused(make_job, change, reason):
    job = make_job(paper.config(dsparam=ON if change else {"reproducible": True}))
    job.daemon(*(["--set", change] if change else [])).fails(2, "dsparam.reproducible", reason)


def test_a_plan_has_no_micro_batch_size_and_warns_of_what_depends_on_the_workers(make_job):
    def plan(*args, **top):
        job = make_job({"optimizer": {"type": "SGD"}, "dsparam": ON} | top)
        return job.start("dsctl", "plan", job.config, "--workers=3", "--samples=100", *args).exits(0).out

    sized = json.loads(plan("--json", train_batch_size=16))
    assert (sized["warnings"], sized["steps_per_epoch"], sized["wire_bytes_per_parameter"]) == ([], 7, 20)
    assert sized["train_micro_batch_size_per_gpu"] is sized["micro_steps_per_worker_per_epoch"] is None
    text = plan(train_batch_size=16, train_micro_batch_size_per_gpu=2)
    assert "cut in advance" in text and "has no effect" in text
    assert not any(claim in text for claim in ("2 samples", "at most 2", "own caps", "push in fp32"))
    assert "depends on the number of workers" in plan(train_micro_batch_size_per_gpu=2)


def test_streams_are_refused(make_job, config, tmp_path):
    job = make_job(config())
    daemon = job.listening()
    job.worker("--stream", tmp_path / "text")
    daemon.fails(2, "dsparam.reproducible", "cannot go with streams")


def test_a_worker_that_cannot_hold_a_micro_batch_is_refused_and_the_job_goes_on(make_job):
    job = make_job(paper.endless(**ON))
    job.listening()
    job.worker("--max-tokens=255").fails(1, "which is 256", "only 255 tokens")
    job.worker("--name=w")
    job.goes_on()
    job.worker("--micro-batch=2").fails(1, "reproducible", "only 2 samples")
    assert "every worker's cap" in job.dsctl("set", "workers.w.max_tokens", "128").exits(2).log
    job.goes_on()


def test_diff_names_the_first_step_at_which_runs_part(make_job):
    def run(steps, **top):
        return make_job(paper.config(dsparam=ON | {"max_steps": steps}, **top)).train([])

    first, shorter, other = run(9), run(4), run(6)
    assert "up to step 4, where the second ends" in diff(first, shorter).exits(0).out

    other.config.write_text(json.dumps(paper.config(dsparam=ON | {"max_steps": 9})))
    other.train([], daemon=["--set", "optimizer.params.momentum=0.5000001"])
    out = diff(first, other).exits(1).out
    assert out.splitlines()[0] == "The runs part at step 7:" and [
        line.split()[0] for line in out.splitlines()[1:]
    ] == ["digest"]

    with (shorter.dir / "steps.jsonl").open("a") as steps:
        steps.write('{"step": 5, "lo')
        steps.flush()
        diff(first, shorter).exits(0)
        steps.write("\n")
    diff(first, shorter).fails(2, "steps.jsonl:5:")
    first.start("dsctl", "diff", first.dir, "absent").fails(2, "absent/steps.jsonl")


def test_diff_pairs_steps_by_their_numbers(make_job):
    def logged(*steps, **odd):
        job = make_job({})
        job.dir.mkdir()
        lines = [{"step": step, "loss": odd.get(f"at{step}", 0.1)} for step in steps]
        (job.dir / "steps.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return job

    whole = logged(1, 2, 3, 4, 5)
    assert "from step 2 up to step 4, where the first ends" in diff(logged(2, 4), whole).exits(0).out
    parting = "The runs part at step 4:\n  loss        0.1 against 0.2\n"
    assert diff(whole, logged(3, 4, at4=0.2)).exits(1).out == parting
    assert diff(whole, logged(1, 4, at4=0.2)).exits(1).out.startswith(parting + "Step 3 is not in both")
    diff(whole, logged(6, 7)).fails(2, "no step in common")
    diff(whole, logged(None)).fails(2, "steps.jsonl:1: this is not a step")
    diff(logged(), whole).fails(2, "has no step yet")
