"""The sbatch scripts, as they are installed, on a real cluster."""

import re
import shutil
import sys

import numpy as np
import paper
import pytest
import slurm
from rig import PREFIX, PROGRAMS, ROOT

pytestmark = pytest.mark.heavy
TRAIN, WORKERS = (PREFIX / f"share/dsparam/{name}.sbatch" for name in ("train", "workers"))
SUBMIT = PREFIX / "share/dsparam/submit"
QUIETLY = ("--device=cpu", "--threads=1")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with slurm.cluster(tmp_path_factory.mktemp("slurm")) as made:
        yield made


@pytest.fixture
def sbatch(cluster):
    batches = []

    def submit(job, *argv, **options):
        batches.append(slurm.Batch(cluster, job, *argv, **options))
        return batches[-1]

    yield submit
    for batch in batches:
        cluster.run("scancel", "--quiet", batch.id)
        print(f"--- job {batch.id}\n{batch.log[-8000:]}")


def leisurely():
    """It goes on for ever, and leaves the processor to Slurm."""
    return paper.config(model={"ms_per_token": 0.05}, dsparam={"max_steps": paper.FOREVER})


def names(status):
    return {worker["name"] for worker in status["workers"]}


def check_against_an_unbroken_run(job, make_job):
    unbroken = make_job(paper.config(dsparam={"max_steps": len(job.steps)})).train([])
    assert job.sample_ids == unbroken.sample_ids
    np.testing.assert_allclose(job.weights["weight"], unbroken.weights["weight"], atol=1e-6)
    paper.check(job)


def test_a_shard_on_each_node_and_a_worker_on_each_gpu_train_to_the_end(make_job, sbatch, cluster):
    job = make_job(paper.config(), name="a job's home")
    worker = (
        'echo "$DSPARAM_WORKER_NAME on $(hostname) has GPU $CUDA_VISIBLE_DEVICES,'
        ' of $SLURM_CPUS_ON_NODE CPUs"; exec "$0" --device=cpu'
    )
    command = ["--", "sh", "-c", worker, PROGRAMS / "dsworker"]
    batch = sbatch(job, "--gpus-per-node=2", TRAIN, "job", "config.json", "--shards=2", *command, by=[SUBMIT])
    batch.ends("COMPLETED")
    assert (job.dir / "run").read_text() == f"{batch.id}.0"
    assert sorted(re.findall(r"(\S+) on (\S+) has GPU (\S*), of 8 CPUs", batch.log)) == [
        (f"node{node}-worker-{gpu}", f"n{node + 1}", str(gpu)) for node in (0, 1) for gpu in (0, 1)
    ]
    assert f"listening on {cluster.machines[0].address}:" in batch.log and "waits for 4 workers" in batch.log
    assert re.search("shard 1 joined from n2", batch.log) and len(job.steps) == 20
    paper.check(job)


def test_cpus_and_memory_follow_the_gpus_unless_they_are_asked_for(make_job, sbatch):
    job = make_job({})
    own = job.home / "own.sbatch"
    own.write_text(TRAIN.read_text().replace("##SBATCH --gpus-per-node=8", "#SBATCH -G 4 --mem=3G  # -c 1"))
    for variables, argv, cpus, memory in [
        ([], ["--gpus-per-node=2", TRAIN], "gres:gpu:4", "gres:gpu:32768"),
        ([], ["--gres", "gpu:1", WORKERS], "gres:gpu:4", "gres:gpu:32768"),
        ([], ["--gres=gpu:1", "--gres-flags=disable-binding", WORKERS], "gres:gpu:4", "gres:gpu:32768"),
        ([], ["-G2", WORKERS], "gres:gpu:4", "gres:gpu:32768"),
        ([], ["--gpus-per-node=2", "-c6", TRAIN], None, "gres:gpu:32768"),
        ([], ["--gpus-per-node=2", "--cpus-per-gpu=2", "--mem", "5G", TRAIN], "gres:gpu:2", None),
        (["SBATCH_GPUS_PER_NODE=1", "SBATCH_MEM_PER_GPU=1G"], [TRAIN], "gres:gpu:4", "gres:gpu:1024"),
        ([], [own], "gres:gpu:4", None),
        ([], ["--gpus-per-node=0", TRAIN], None, None),
        ([], [TRAIN, "job", "config.json", "--", "train", "--gpus=2"], None, None),
    ]:
        batch = sbatch(job, "--hold", *argv, by=["env", *variables, SUBMIT])
        assert (batch["CpusPerTres"], batch["MemPerTres"]) == (cpus, memory), argv


def test_the_script_does_without_the_nodes_addresses_if_they_are_private(make_job, sbatch, cluster):
    """Root may see them all the same, so sinfo runs as an ordinary user who can reach the test's files."""
    job = make_job(paper.config())
    user = "setpriv --reuid=65534 --inh-caps=+dac_override --ambient-caps=+dac_override"
    sinfo = job.home / "sinfo"
    sinfo.write_text(f'#!/bin/sh\nexec {user} {shutil.which("sinfo")} "$@" 2>"$0.log"\n')
    sinfo.chmod(0o755)
    by = ["env", f"PATH={job.home}:{cluster.env['PATH']}", SUBMIT]
    sbatch(job, TRAIN, job.dir, job.config, *QUIETLY, by=by).ends("COMPLETED")
    assert "Access/permission denied" in (job.home / "sinfo.log").read_text()
    paper.check(job)


def test_a_python_command_trains_to_the_end(make_job, sbatch):
    job, example = make_job({}), ROOT / "examples/python/two_resolutions"
    options = ["--set=dsparam.max_steps=5", "--", sys.executable, f"{example}.py"]
    sbatch(job, TRAIN, job.dir, f"{example}.json", *options).ends("COMPLETED")
    assert [set(step["workers"]) for step in job.steps] == [{"node0-worker-0", "node1-worker-0"}] * 5


def test_a_requeue_at_the_time_limit_and_a_killed_head_change_nothing(make_job, sbatch, cluster):
    job = make_job(leisurely())
    batch = sbatch(job, TRAIN, job.dir, job.config, "--shards=2", *QUIETLY)
    batch.says("dsrun: step")
    reached = job.status()["step"]
    cluster.run("scancel", "--batch", "--signal=USR1", batch.id)
    batch.says("listening on", times=2)
    saved, resumed = map(
        int, re.search(r"Step (\d+) is saved.*resuming after step (\d+)", batch.log, re.S).groups()
    )
    assert 0 < reached <= saved <= resumed and batch["Restarts"] == "1"

    batch.says(
        "dsrun: step", times=batch.log.count("dsrun: step") + 1
    )  # By now it knows that training has begun.
    cluster.kill(job.status()["daemons"][0])
    batch.says("listening on", times=3)
    job.status_when(lambda status: len(status["workers"]) == 2)
    job.goes_on()
    job.dsctl("stop").exits(0)
    batch.ends("COMPLETED")
    check_against_an_unbroken_run(job, make_job)


def test_a_second_job_s_workers_join_are_cancelled_and_lose_nothing(make_job, sbatch, cluster):
    job = make_job(leisurely())
    batch = sbatch(job, TRAIN, job.dir, job.config, *QUIETLY)
    batch.says("listening on")
    extra = sbatch(job, "--nodes=2", WORKERS, job.dir, *QUIETLY)
    guests = {f"job{extra.id}-{node}-worker-0" for node in ("n1", "n2")}
    job.status_when(
        lambda status: guests <= {w["name"] for w in status["workers"] if w["micro_steps_total"] > 2}
    )
    cluster.run("scancel", extra.id)
    extra.ends("CANCELLED")
    job.status_when(lambda status: names(status) == {"node0-worker-0", "node1-worker-0"})
    job.goes_on()
    job.dsctl("stop").exits(0)
    batch.ends("COMPLETED")
    assert guests <= {name for step in job.steps for name in step["workers"]} and "lost" not in batch.log
    check_against_an_unbroken_run(job, make_job)


def test_a_node_that_cannot_start_its_worker_fails_the_job(make_job, sbatch):
    job = make_job(paper.config())
    command = ["--", "sh", "-c", '[ "$SLURM_NODEID" = 0 ] && exec "$0"', PROGRAMS / "dsworker"]
    batch = sbatch(job, TRAIN, job.dir, job.config, *QUIETLY, *command).ends("FAILED")
    assert "giving up: worker 0 exited with status 1, before training began" in batch.log
