"""Nodes of several emulated GPUs, with a daemon on each."""

import re
import sys
from pathlib import Path

import dsparam
import emulator
import fit
import paper
import pytest
import torch
import torch_gpus
from habits import data
from hosts import Machine
from rig import wait_until
from test_cuda import GPT2, SGD, assert_equals_twin, config, emulated, twin_of  # noqa: F401
from test_node_sums import relayed

TINY = GPT2 | {"n_layer": 1, "n_embd": 8, "n_head": 1}


def dsrun(job, *args, **options):
    return job.start("dsrun", "--job-dir", job.dir, "--config", job.config, *args, **options)


def gpus(home, count, name="gpus", **more):
    """The environment of one node. Its directory has the accounts of its memory, and takes its faults."""
    (directory := home / name).mkdir()
    places = {"DSPARAM_EMULATED_MACHINE": str(directory), "DSPARAM_EMULATED_FAULTS": str(directory)}
    return emulated(DSPARAM_EMULATED_GPUS=str(count), **places, **more)


def devices_of_daemons(run):
    return sorted(re.findall(r"(?:dsparamd|shard-\d+|relay): using (cuda:\d|cpu)", run.log))


# The launcher.


@pytest.mark.parametrize(
    "options, quirk, devices, path",
    [
        ([], "", ["cuda:0", "cuda:1"], "from GPU to GPU\n"),
        (["--device=cuda:1"], "", ["cuda:1"], "from GPU to GPU\n"),
        (["--daemon-device=cpu"], "", ["cpu"], "in place"),
        ([], "exclusive", ["cpu"], "in place"),
        ([], "no-peer", ["cuda:0", "cuda:1"], "partly from GPU to GPU"),
    ],
    ids=["default", "one-gpu", "on-the-cpu", "exclusive", "no-peer"],
)
def test_dsrun_places_daemons_and_each_worker_has_a_gpu(make_job, config, options, quirk, devices, path):  # noqa: F811
    job = make_job(settings := config(TINY, steps=2))
    env = gpus(job.home, 2, DSPARAM_EMULATED_QUIRK=quirk)
    run = dsrun(job, *options, env=env).exits(0)
    assert devices_of_daemons(run) == devices and run.log.count(f"its data moves {path}") == 2
    assert min(emulator.peak_bytes(job.home / "gpus")) > 32 << 20
    assert_equals_twin(job, twin_of(make_job, settings))


def test_a_daemon_device_that_cannot_be_is_refused(make_job):
    job = make_job({})
    dsrun(job, "--daemon-device=cuda:1").fails(2, "takes auto, cpu or cuda")
    env = gpus(job.home, 2, DSPARAM_EMULATED_QUIRK="exclusive")
    dsrun(job, "--daemon-device=cuda", env=env).fails(2, "exclusive-process", "--daemon-device cpu")


@pytest.mark.parametrize("shape, mib", [("--shards=2", "440"), ("--replicas=2", "490")])
def test_a_shard_has_its_memory_before_a_worker_takes_what_is_left(make_job, config, shape, mib):  # noqa: F811
    """The shard is late, and there is room for the worker's largest micro-batches only without it."""
    settings = config(TINY | {"n_positions": 500_000, "vocab_size": 4000}, steps=1)
    job = make_job(settings | {"optimizer": {"type": "AdamW"}})
    env = gpus(job.home, 1, DSPARAM_EMULATED_MIB=mib)
    head = job.listening(shape)
    worker = job.worker("--device=cuda", "--max-tokens=4000", env=env)
    wait_until(lambda: sum(emulator.used_bytes(job.home / "gpus")) > 80 << 20, "the worker's vectors")
    shard = job.shard(1, "--device=cuda", env=env)
    for process in (worker, shard, head):
        process.exits(0)
    assert "not 4000" in worker.log and "warning" not in head.log


def test_a_replica_holds_no_vector_when_the_update_is_on_the_workers(make_job):
    job, parameters = make_job(fit.config(10**6, replicas=2)), 1_000_000
    job.listening("--device=cuda", env=gpus(job.home, 1, "primary"))
    job.shard(1, "--device=cuda", env=gpus(job.home, 1, "replica"))
    fit.start(job, "a", ballast=parameters)
    job.status_when(lambda status: status["step"] > 0 and not status["single_copy"])
    primary, replica = (sum(emulator.used_bytes(job.home / name)) for name in ("primary", "replica"))
    assert primary - replica >= 4 * parameters - (1 << 20)  # Every copy has 1 MiB of scratch space.


def test_a_relay_whose_gpu_hangs_is_named_and_given_up(make_job):
    job = make_job(paper.endless(worker_timeout_s=1))
    head, other, env = job.listening(), Machine(job).enter, gpus(job.home, 1)
    relay = job.start("dsparamd", "--job-dir", job.dir, "--relay", "--device=cuda", under=other, env=env)
    workers = [job.worker(under=other) for _ in range(2)]
    relayed(job, 2)
    (job.home / "gpus/hang").touch()
    job.status_when(lambda status: "relay 1" in status["waiting_for"])
    head.says("the device of relay 1 has made no progress")
    paper.ends_unharmed(job, head, *workers)
    relay.exits(1)


def resident_bytes(pid):
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.mark.heavy
@pytest.mark.parametrize("path", ["auto", "messages"])
def test_a_worker_on_a_gpu_keeps_no_copy_of_its_vectors_on_the_host(make_job, config, path):  # noqa: F811
    job, env = make_job(config(TINY | {"n_positions": 2_000_000}, steps=10**6)), emulated()
    job.listening("--device=cuda", f"--data-path={path}", env=env)
    worker = job.worker("--device=cuda", env=env)
    job.status_when(lambda status: status["step"] > 0)
    regions = [fd for fd in Path(f"/proc/{worker.pid}/fd").iterdir() if "memfd:dsparam" in str(fd.resolve())]
    assert len(regions) == (path == "auto")
    assert resident_bytes(worker.pid) + sum(512 * fd.stat().st_blocks for fd in regions) < 4 * 16_000_000


@pytest.mark.heavy
@pytest.mark.parametrize("nodes", [1, 2])
def test_the_job_recovers_from_a_sticky_error_of_any_process(make_job, config, nodes):  # noqa: F811
    job = make_job(settings := config(TINY, steps=10**6))
    each, runs = 4 // nodes, []
    for node in range(nodes):
        options = [f"--nodes={nodes}", f"--node={node}", "--listen=127.0.0.1:0", "--micro-batch=1"]
        where = {"env": gpus(job.home, each, f"gpus-{node}"), "under": Machine(job).enter if node else ()}
        runs.append(dsrun(job, *options, "--set=dsparam.checkpoint_every=1", **where))

    def settle():
        def is_whole():
            try:
                status = job.status()
            except (OSError, ValueError):  # The head is being started.
                return False
            workers = [worker for worker in status["workers"] if worker["relayed"] == (nodes > 1)]
            return len(workers) == 4 and status["state"] == "running" and status["device_error"] is None

        wait_until(is_whole, "all four workers")
        job.goes_on()

    last = nodes - 1
    for node, fault in [(last, "1-dsworker"), (last, "1-dsparamd"), (0, "0-dsparamd")]:
        settle()
        restarts = runs[node].log.count("; restart ")
        (job.home / f"gpus-{node}/fail-once-{fault}").touch()
        wait_until(lambda run=runs[node], had=restarts: run.log.count("; restart ") > had, "a restart")
    settle()
    job.dsctl("stop").exits(0)
    for run in runs:
        assert {*devices_of_daemons(run.exits(0))} == {f"cuda:{gpu}" for gpu in range(each)}
    settings["dsparam"]["max_steps"] = len(job.steps)
    assert_equals_twin(job, twin_of(make_job, settings))


# PyTorch.

BALLAST, STEPS = 700_000, 5
PHASES = {1: "read", 2: "reduce", 3: "write"}


def work(job_dir, name, machine, update, gates):
    if machine:
        machine.move_here()
    model = fit.make_model(BALLAST)[0].cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    engine = dsparam.initialize(model, optimizer, job_dir=job_dir, name=name, update=update, micro_batch=1)
    for step in engine.steps(data()):
        for gate in gates:
            gate(engine, step)
        for batch in step:
            engine.backward(fit.loss_of(model, [tensor.cuda() for tensor in batch]))
        if update == "workers":
            optimizer.step()
            optimizer.zero_grad()
    engine.finish()
    torch.save({key: t.cpu() for key, t in model.state_dict().items()}, job_dir.parent / f"{name}.pt")


class Daemon:
    """One that has a directory of faults to itself, so that its GPU alone can be made to hang."""

    def __init__(self, job, name, *args, **options):
        (faults := job.home / f"faults-{name}").mkdir()
        self.hang = faults / "hang"
        env = {"DSPARAM_EMULATED_FAULTS": str(faults), "DSPARAM_EMULATED_TORCH": ""}
        self.process = job.start("dsparamd", "--job-dir", job.dir, *args, env=env, **options)


def kill_in_each_phase(job, near, far, workers, gates):
    """The `near` daemons have mapped the last workers, and `far` is shard 1. Each kill comes while some are
    stuck in their kernels: those that read the gradient, then one that reduces, then those that write."""

    def hang(daemons, hangs=True):
        for daemon in daemons:
            daemon.hang.touch() if hangs else daemon.hang.unlink()

    def kill():
        name, process = workers.popitem()
        process.kill()
        job.status_when(lambda status: name not in [worker["name"] for worker in status["workers"]])

    def all_have_run(status):
        return all(worker["micro_steps"] for worker in status["workers"])

    def only_far_reduces(status):
        return [(wait["for"], wait["what"]) for wait in status["waits"]] == [("shard 1", "to reduce the sum")]

    for number, phase in PHASES.items():
        for name in workers:
            gates[name][number - 1].wait()
        hang(stuck := near if phase == "read" else [far])
        for name in workers:
            gates[name][number - 1].open()
        status = job.status_when(all_have_run if phase == "read" else only_far_reduces)
        if phase == "write":
            hang(stuck := near)
            hang([far], False)
            status = job.status_when(lambda status, number=number: status["step"] > number)
        assert status["step"] == number + (phase == "write")
        kill()
        hang(stuck, False)


@pytest.mark.pytorch_on_gpu
@pytest.mark.sample("2-workers-kills")
@pytest.mark.parametrize("faults", ["calm", "kills"])
@pytest.mark.parametrize("update", ["daemons", "workers"])
@pytest.mark.parametrize("nodes", [1, 2])
def test_the_result_is_pytorch_s(make_job, nodes, update, faults):
    """The victims' node has four GPUs. With two nodes the head's has two, and the other has one shard and a
    relay."""
    if torch_gpus.has_real_gpu():
        pytest.skip("it makes emulated GPUs hang")
    settings = fit.config(STEPS, boundary="micro_steps", checkpoint_every=0)
    del settings["train_batch_size"]
    job = make_job(settings | {"gradient_accumulation_steps": 1}, env={"DSPARAM_EMULATED_GPUS": "4"})
    other = Machine(job) if nodes > 1 else None
    places = [(None, gpu) for gpu in range(2 * (nodes - 1))] + [(other, gpu) for gpu in range(4)]
    shards = len(places) - (nodes - 1) * 3
    roles = [["--config", job.config, f"--shards={shards}", f"--workers={len(places)}"]]
    roles += [[f"--shard={shard}"] for shard in range(1, shards)] + [["--relay"]] * (nodes - 1)
    daemons = [
        Daemon(job, i, *role, f"--device=cuda:{gpu}", under=machine.enter if machine else ())
        for i, (role, (machine, gpu)) in enumerate(zip(roles, places, strict=False))
    ]
    head = daemons[0].process
    head.says("relay 3 joined" if other else "listening on")
    workers, gates = {}, {}
    for name, (machine, gpu) in zip("abcdef", places, strict=False):
        gates[name] = [fit.Gate(job, number, name) for number in PHASES if faults == "kills"]
        env = {"CUDA_VISIBLE_DEVICES": str(gpu)}
        workers[name] = job.fork(work, job.dir, name, machine, update, gates[name], env=env)
    if faults == "kills":
        kill_in_each_phase(job, daemons[2:], daemons[1], workers, gates)
    for process in [*workers.values(), *(daemon.process for daemon in daemons)]:
        process.exits(0)
    assert head.log.count("from GPU to GPU") == len(places) and "resuming" not in head.log
    assert not other or ("share 2 relays to 2 shards" in head.log and "has failed" not in head.log)
    fit.check(job, STEPS, *workers, ballast=BALLAST)


ADAMW_SCRIPT = """
import dsparam, torch
model = torch.nn.ParameterList([torch.ones(1 << 20) for _ in range(96)]).cuda()
engine = dsparam.initialize(model, torch.optim.AdamW(model.parameters()), batch_size=8, micro_batch=1)
for step in engine.steps(range(16)):
    for sample in step:
        engine.backward(sum(p.sum() for p in model))
engine.finish()
"""


@pytest.mark.pytorch_on_gpu
@pytest.mark.sample
def test_adamw_on_8_gpus_takes_at_most_11_bytes_a_parameter_on_each(make_job, record_property):
    """It takes about 14 GB of the host's memory."""
    job = make_job({"dsparam": {"max_steps": 2}})
    env = gpus(job.home, 8) | torch_gpus.environment(8)
    dsrun(job, "--", sys.executable, "-c", ADAMW_SCRIPT, env=env).wait(10 * 60)
    job.processes[0].exits(0)
    each = [peak / (96 << 20) for peak in emulator.peak_bytes(job.home / "gpus")]
    record_property("bytes_a_parameter", each)
    assert len(job.steps) == 2 and len(each) == 8 and all(10 <= count <= 11 for count in each), each
