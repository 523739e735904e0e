"""Whole jobs on CUDA against the same on the CPU: on the emulated GPU, and on a real one if there is one."""

import functools
import json
import os
import shutil
import signal
import struct
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from rig import BUILD, PREFIX, fortunes, lacking, wait_until

BLOCKS = {"n_layer": 2, "n_embd": 24, "n_head": 2}
GPT2 = {"type": "gpt2", "n_positions": 80, "vocab_size": 257, **BLOCKS}
VIT = {"type": "vit", "patch_size": 3, "num_channels": 1, **BLOCKS}
SGD = {"type": "SGD", "params": {"lr": 0.05, "momentum": 0.9}}


def emulated(order="forward", **more):
    module = BUILD / "tests/device/emulator/libdsparam-cuda-emulated.so"
    if not module.exists():
        lacking("the CUDA toolkit")
    visible = ",".join(map(str, range(int(more.get("DSPARAM_EMULATED_GPUS", 1)))))
    return {
        "DSPARAM_CUDA_MODULE": str(module),
        "DSPARAM_FIBER_ORDER": order,
        "CUDA_VISIBLE_DEVICES": visible,
        **more,
    }


@functools.cache
def absence_of_a_gpu():
    """dsworker opens its device before it reads a model."""
    command = [PREFIX / "bin/dsworker", "--device=cuda", "--sample=/absent"]
    log = subprocess.run(command, capture_output=True, text=True).stderr
    return None if "using cuda" in log else log.strip()


@pytest.fixture(params=["emulated", "real"])
def gpu(request):
    """The environment that selects it."""
    if request.param == "emulated":
        return emulated()
    if absence_of_a_gpu():
        pytest.skip(absence_of_a_gpu())
    # The driver maps memory in a range that ASan would otherwise keep for itself.
    return {"ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":protect_shadow_gap=0"}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "text").write_bytes(b"\n".join(record.split(b"\n")[0][:80] for record in fortunes()[:200]))
    (tmp_path / "held-out").write_text("A few more bytes,\nto validate on.\n")
    pixels = np.random.default_rng(0).bytes(20 * 12 * 12)
    (tmp_path / "images").write_bytes(struct.pack(">4i", 0x803, 20, 12, 12) + pixels)
    (tmp_path / "labels").write_bytes(struct.pack(">2i", 0x801, 20) + bytes(i % 3 for i in range(20)))
    images = {"path": "../images", "labels": "../labels"}
    data = {
        "gpt2": {"train": "../text", "validation": "../held-out"},
        "vit": {"train": [images, images | {"resize": 27}], "validation": images | {"resize": 3}},
    }

    def make(model, steps=3, **keys):
        section = {"train_batch_tokens": 200, "max_steps": steps, "eval_every": 2, "max_tokens": 100}
        return {"optimizer": SGD, "dsparam": section | {"model": model, "data": data[model["type"]]}, **keys}

    return make


def train(job, env, *workers):
    """With a daemon on the GPU, and a worker for each list of arguments."""
    started = [job.daemon("--device=cuda", "--workers", len(workers), env=env)]
    started += [job.worker("--name", f"w{i}", *args, env=env) for i, args in enumerate(workers)]
    for process in reversed(started):
        process.exits(0)
    assert "using cuda" in started[0].log and "using cuda" in started[1].log
    return job


def data_paths(job):
    status = json.loads(job.dsctl("status", "--json").exits(0).out)
    return [worker["data_path"] for worker in status["workers"]]


def flat(job):
    return np.concatenate([tensor.ravel() for _, tensor in sorted(job.weights.items())])


def distance(make_job, config, job):
    """From the same job on the CPU, as a share of how far that moves the parameters."""
    twin = make_job(config).train([])
    still = make_job(config | {"optimizer": {"type": "SGD", "params": {"lr": 0}}}).train([])
    assert [step["weight"] for step in job.steps] == [step["weight"] for step in twin.steps]
    losses = [[line["loss"] for line in one.steps + one.scores] for one in (job, twin)]
    apart = np.linalg.norm(flat(job) - flat(twin)) / np.linalg.norm(flat(twin) - flat(still))
    return np.max([apart, *np.abs(np.divide(*losses) - 1)])


@pytest.mark.parametrize("model", [GPT2, VIT], ids=["gpt2", "vit"])
def test_a_job_on_the_gpu_equals_one_on_the_cpu(make_job, config, gpu, model, record_property):
    job = train(make_job(config(model)), gpu, ["--device=cuda"])
    apart = distance(make_job, config(model), job)
    record_property("relative_error", float(apart))
    assert job.scores and apart < 1e-5
    assert "moves from GPU to GPU\n" in job.processes[0].log and data_paths(job) == ["gpu"]


@pytest.mark.parametrize("bits, tolerance", [(0, 1e-5), (8, 2**-7)])
def test_local_steps_on_the_gpu_equal_those_on_the_cpu(make_job, config, gpu, bits, tolerance):
    """With compression, the last bit of a change can decide which level it is rounded to."""
    config = config(GPT2, steps=4)
    config["dsparam"] |= {"local_steps": 2, "compress_bits": bits}
    job = train(make_job(config), gpu, ["--device=cuda"])
    assert len(job.steps) == 2 and distance(make_job, config, job) < tolerance


def test_a_gpu_worker_and_a_cpu_worker_share_a_job(make_job, config, gpu):
    job = train(make_job(config(GPT2)), gpu, ["--device=cuda"], ["--device=cpu", "--slowdown=20"])
    assert all(sum(step["workers"].get(name, 0) for step in job.steps) > 0 for name in ("w0", "w1"))
    assert distance(make_job, config(GPT2), job) < 1e-5


# A product's two factors are each rounded by up to half of the type's epsilon.
@pytest.mark.parametrize(
    "model, section, keys, epsilon",
    [(GPT2, "bf16", {}, 2**-7), (VIT, "fp16", {"initial_scale_power": 8}, 2**-10)],
    ids=["gpt2-bf16", "vit-fp16"],
)
def test_16_bit_products_cost_only_their_rounding(make_job, config, gpu, model, section, keys, epsilon):
    config = config(model, steps=2, **{section: {"enabled": True, **keys}})
    job = train(make_job(config), gpu, ["--device=cuda"])
    assert f"matrix products take {section}" in job.processes[1].log
    assert not any(step["skipped"] for step in job.steps)
    assert epsilon / 100 < distance(make_job, config, job) < epsilon


def test_the_order_of_threads_and_blocks_changes_no_bit(make_job, config):
    config = config(GPT2, steps=1, bf16={"enabled": True})
    jobs = [train(make_job(config), emulated(order), ["--device=cuda"]) for order in ("forward", "reverse")]
    assert np.array_equal(*map(flat, jobs))


def test_a_worker_that_runs_out_of_memory_halves_its_cap(make_job, config):
    wide = GPT2 | {"n_layer": 1, "vocab_size": 4000}  # 16 kB of logits for each token.
    # The device takes 48 MiB and leaves 256 spare, libdsparam takes 20.5, and the data has 9,000 tokens.
    job = make_job(config(wide | {"vocab_size": 3_000_000}))
    job.daemon()
    worker = job.worker("--device=cuda", env=emulated(DSPARAM_EMULATED_MIB="304"))
    worker.fails(1, "the parameters and their gradient", "out of memory")
    job = make_job(config(wide, steps=1))
    daemon = job.daemon()
    worker = job.worker("--device=cuda", "--max-tokens=4000", env=emulated(DSPARAM_EMULATED_MIB="325"))
    worker.fails(1, "micro-batches of 80 tokens", "out of memory")  # The longest sample.
    worker = job.worker("--device=cuda", "--max-tokens=4000", env=emulated(DSPARAM_EMULATED_MIB="327"))
    assert "going on with micro-batches of 2000 tokens, not 4000" in worker.exits(0).log
    assert "at most 125 tokens at a time" in worker.log
    daemon.exits(0)
    assert job.steps[0]["micro_steps"] > 1


@pytest.mark.parametrize(
    "device, task, taken", [("auto", "1", 1), ("cuda", "3", 1), ("cuda", "2", 0), ("cuda:0", "1", 0)]
)
def test_slurms_tasks_take_the_gpus_in_turn(make_job, device, task, taken):
    env = emulated(DSPARAM_EMULATED_GPUS="2", SLURM_LOCALID=task)
    make_job({}).start("dsworker", "--device", device, "--sample=/absent", env=env).says(
        f"using cuda:{taken} "
    )


def test_the_synthetic_model_keeps_to_the_host(make_job):
    section = {"train_batch_tokens": 256, "max_steps": 2, "model": {"type": "synthetic", "parameters": 100}}
    config = {"optimizer": SGD, "dsparam": section}
    job = train(make_job(config), emulated(), ["--device=cuda"])
    assert np.array_equal(flat(job), flat(make_job(config).train([])))


# The ways between a GPU worker and its shards.

# Its vector has two chunks, nearly all of them positions, which cost the emulator no arithmetic.
LONG = GPT2 | {"n_layer": 1, "n_embd": 8, "n_head": 1, "n_positions": 34_000}
CUDA_UCX = {"LD_LIBRARY_PATH": str(BUILD / "tests/proto")}
HALVES = {"communication_data_type": "bf16"}
ON_GPU, ON_CPU, FAR = ["--device=cuda"], ["--device=cpu"], ["--device=cuda", "--data-path=messages"]
STAGED, DIRECT = "messages are staged through the host: ", "go straight between the GPU and UCX"
TWINS = {}


@pytest.fixture
def long_config(config):
    def make(steps=2, tokens=100, broadcast="fp32", **keys):
        # Decay moves the positions that no sample reaches, so a chunk that stays behind shows.
        made = config(LONG, steps, **keys) | {
            "optimizer": SGD | {"params": SGD["params"] | {"weight_decay": 0.5}}
        }
        made["dsparam"] |= {"train_batch_tokens": tokens, "eval_every": 100, "broadcast_data_type": broadcast}
        return made

    return make


def twin_of(make_job, config, *daemon):
    """The parameters that the same job ends with on the CPU, and its gradient norms."""
    key = json.dumps([config, daemon])
    if key not in TWINS:
        job = make_job(config).train([], daemon=daemon)
        TWINS[key] = flat(job), [step["grad_norm"] for step in job.steps]
    return TWINS[key]


def assert_equals_twin(job, twin):
    """A step's decay alone moves every parameter by 2.5%."""
    parameters, norms = twin
    assert np.linalg.norm(flat(job) - parameters) < 1e-6 * np.linalg.norm(parameters)
    assert np.allclose([step["grad_norm"] for step in job.steps], norms, rtol=1e-5, atol=0)


def run_with(job, shards, quirk="", **worker_env):
    """Returns the head's log and the worker's."""
    env = emulated(DSPARAM_EMULATED_QUIRK=quirk, DSPARAM_EMULATED_GPUS="2")
    started = [job.daemon(f"--shards={len(shards)}", *shards[0], env=env)]
    started += [job.shard(index, *args, env=env) for index, args in enumerate(shards[1:], 1)]
    started += [job.worker("--device=cuda", env=env | worker_env)]
    for process in reversed(started):
        process.exits(0)
    return started[0].log, started[-1].log


@pytest.mark.parametrize(
    "shards, quirk, worker_env, path, head_says, worker_says",
    [
        ([ON_GPU, ON_GPU], "", {}, "gpu", "moves from GPU to GPU\n", ""),
        ([ON_GPU, ON_CPU, FAR], "", {}, "mixed", "partly from GPU to GPU, because", STAGED),
        ([ON_CPU], "", {}, "in_place", "in place, because the daemon is not on a GPU", ""),
        ([ON_GPU], "no-ipc", {}, "in_place", "in place, because GPU 0: cannot reach another", ""),
        (
            [ON_GPU],
            "wrong-ipc,no-pinning",
            {},
            "in_place",
            "does not show what the worker wrote",
            "be slower",
        ),
        ([["--device=cuda:1"]], "", {}, "gpu", "moves from GPU to GPU\n", ""),
        ([["--device=cuda:1"]], "no-peer", {}, "in_place", "in place, because GPU 1: cannot reach", ""),
        ([ON_GPU], "lost-writes", {}, "in_place", "in place, because the worker cannot offer", "an IOMMU"),
        ([ON_GPU], "no-vmm", {}, "in_place", "its driver cannot share memory", ""),
        ([FAR], "no-pinning", {}, "messages", "reach the GPU more slowly", STAGED + "this UCX has no CUDA"),
        ([FAR], "", CUDA_UCX, "messages", "moves as messages", DIRECT),
        ([FAR], "lossy-ucx", CUDA_UCX, "messages", "moves as messages", STAGED + "UCX spoilt a trial"),
    ],
    ids=[
        "ipc",
        "mixed",
        "cpu-daemon",
        "no-ipc",
        "wrong-ipc",
        "peer",
        "no-peer",
        "lost-writes",
        "no-vmm",
        "staged",
        "direct",
        "lossy-ucx",
    ],
)
def test_each_way_to_a_shard_is_taken_logged_and_equal(
    make_job, long_config, shards, quirk, worker_env, path, head_says, worker_says
):
    job = make_job(long_config())
    head, worker = run_with(job, shards, quirk, **worker_env)
    assert head_says in head and worker_says in worker and data_paths(job) == [path]
    assert_equals_twin(job, twin_of(make_job, long_config()))


def test_16_bit_messages_are_staged_even_if_ucx_takes_the_gpus_memory(make_job, long_config):
    config = long_config(broadcast="bf16", **HALVES)
    job = make_job(config)
    assert DIRECT in run_with(job, [FAR], **CUDA_UCX)[1]
    twin = twin_of(make_job, config, "--data-path=messages")
    assert_equals_twin(job, twin)
    assert not np.allclose(twin[0], twin_of(make_job, long_config())[0], rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "daemon, worker_env, says",
    [
        (ON_GPU, {}, "from GPU to GPU"),
        (ON_CPU, {}, "in place"),
        (FAR, {}, "as messages"),
        (FAR, CUDA_UCX, "as messages"),
    ],
    ids=["ipc", "cpu-daemon", "staged", "direct"],
)
def test_workers_in_c_make_the_update_from_a_gradient_on_the_gpu(make_job, gpu, daemon, worker_env, says):
    job = make_job({"train_batch_size": 16, "dsparam": {"max_steps": 6, "epochs": 2, "log_samples": True}})
    head = job.listening("--workers=2", *daemon, env=gpu)
    env = gpu | {"DSPARAM_JOB_DIR": str(job.dir)} | (worker_env if "DSPARAM_CUDA_MODULE" in gpu else {})
    for process in [*(job.start(BUILD / "tests/e2e/own_update_worker", env=env) for _ in range(2)), head]:
        process.exits(0)
    assert f"its data moves {says}" in head.log and "rounds unlike" not in head.log

    line, momentum = np.zeros(2), np.zeros(2)
    for step, ids in enumerate(job.sample_ids, 1):
        x = np.array(ids) / 32 - 1
        miss = line[0] * x + line[1] - (3 * x - 2)
        momentum = 0.5 * momentum + [2 * np.mean(miss * x), 2 * np.mean(miss) * (step >= 3)]
        line -= 0.1 * momentum
    assert len(job.steps) == 6 and np.allclose(job.weights["line"], line, rtol=1e-5, atol=0)


def test_a_worker_that_is_killed_in_mid_step_costs_the_daemons_gpu_nothing(make_job, long_config, gpu):
    config = long_config(steps=1, tokens=300)  # More samples than one worker is leased at once.
    job = make_job(config)
    daemon = job.listening("--device=cuda", "--workers=2", env=gpu)
    survivor = job.worker("--device=cuda", "--micro-batch=1", env=gpu)
    job.status_when(lambda status: status["detail"].startswith("1 of 2 workers"))
    survivor.send_signal(signal.SIGSTOP)  # Its lease keeps the first step open.
    doomed = job.worker("--device=cuda", "--micro-batch=1", env=gpu)
    status = job.status_when(lambda status: any(worker["micro_steps"] for worker in status["workers"]))
    doomed.kill()
    job.status_when(lambda status: len(status["workers"]) == 1)
    survivor.send_signal(signal.SIGCONT)
    survivor.exits(0)
    assert status["step"] == 0 and daemon.exits(0).log.count("moves from GPU to GPU") == 2
    assert_equals_twin(job, twin_of(make_job, config))


def test_two_workers_on_the_gpu_share_a_job(make_job, long_config, gpu):
    config = long_config(tokens=300)
    job = train(make_job(config), gpu, *[["--device=cuda", "--micro-batch=1"]] * 2)
    assert data_paths(job) == ["gpu"] * 2 and all(job.steps[0]["workers"][name] for name in ("w0", "w1"))
    assert_equals_twin(job, twin_of(make_job, config))


def test_a_gpu_worker_owns_up_to_a_gradient_that_is_not_finite(make_job, long_config):
    job = make_job(long_config(steps=3) | {"optimizer": {"type": "SGD", "params": {"lr": 1e30}}})
    job.worker("--name=w0", "--device=cuda", env=emulated())
    job.daemon().says("the gradient of worker w0 was not finite in step 2")


@pytest.mark.parametrize("path", ["auto", "messages"])
def test_a_gpu_that_fails_in_a_transfer_ends_only_its_worker(make_job, long_config, path):
    job = make_job(long_config())
    daemon = job.daemon("--data-path", path)
    job.worker("--device=cuda", env=emulated(DSPARAM_EMULATED_QUIRK="no-downloads")).fails(
        1, "cudaMemcpyAsync"
    )
    job.worker().exits(0)
    assert "emulated failure" in daemon.exits(0).log
    assert_equals_twin(job, twin_of(make_job, long_config()))


def emulated_memory(process):
    """The inodes of its allocations and attachments."""
    lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "emulated GPU" in line or "memory-" in line}


def test_a_shard_that_was_replaced_keeps_no_way_to_write_to_the_worker(make_job, long_config):
    job, env = make_job(long_config(steps=5)), emulated()
    head = job.listening("--shards=2")
    old = job.shard(1, "--device=cuda", env=env)
    worker = job.worker("--device=cuda", env=env)
    job.status_when(lambda status: status["checkpoint"] is not None)
    old.send_signal(signal.SIGSTOP)
    job.status_when(lambda status: status["progress"] > 0)  # A step is one micro-batch.
    time.sleep(0.3)  # Having reported, the worker pulls in vain. Nothing shows that.
    assert len(emulated_memory(old) & emulated_memory(worker)) == 2
    head.kill()
    head.wait()
    wait_until(
        lambda: len(emulated_memory(old) & emulated_memory(worker)) == 1, "only the gradient to be shared"
    )
    head = job.listening("--shards=2")
    job.shard(1, "--device=cuda", env=env)
    worker.exits(0)
    assert "partly from GPU to GPU" in head.exits(0).log
    assert_equals_twin(job, twin_of(make_job, long_config(steps=5)))


@pytest.mark.parametrize("place", ["wheel", "wheel/dsparam"])
def test_the_library_seeks_the_module_beside_itself(make_job, long_config, tmp_path, place):
    """dsworker opens its own GPU with the module that is beside the program. The library's is broken."""
    for directory in ("wheel/dsparam", "bin/cuda"):
        (tmp_path / directory).mkdir(parents=True)
    shutil.copy(PREFIX / "bin/dsworker", tmp_path / "bin")
    (tmp_path / "bin/cuda/libdsparam-cuda.so").symlink_to(emulated()["DSPARAM_CUDA_MODULE"])
    shutil.copy(BUILD / "worker/libdsparam.so.0", tmp_path / "wheel")
    (tmp_path / place / "libdsparam-cuda.so").touch()
    job = make_job(long_config())
    job.daemon()
    env = {"LD_LIBRARY_PATH": str(tmp_path / "wheel")}
    worker = job.start(tmp_path / "bin/dsworker", "--job-dir", job.dir, "--device=cuda", env=env)
    worker.fails(1, f"cannot load the CUDA module: {tmp_path / place}/")
