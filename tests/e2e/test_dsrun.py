"""dsrun shows progress, leaves no process behind, and exits with the job's status."""

import contextlib
import fcntl
import os
import pty
import re
import signal
import struct
import termios
from pathlib import Path

import paper
import pytest
from hosts import hosts
from rig import PROGRAMS, is_running, lacking, wait_until
from scripted import Worker, constant, sgd


def pids(job):
    wait_until((job.dir / "endpoint").exists, "the daemon")
    status = job.status_when(lambda status: status["step"] > 0)
    return [status["pid"], *(worker["pid"] for worker in status["workers"])]


def finish(job):
    """Runs a few steps past the last checkpoint."""
    steps = job.checkpoints[-1] + 3
    job.dsrun("--set", f"dsparam.max_steps={steps}").exits(0)
    assert len(job.steps) == steps
    paper.check(job)


def test_without_a_terminal_progress_comes_as_plain_lines(make_job):
    job = make_job(paper.endless())
    run = job.dsrun("--max-tokens=1024,256")
    run.says(" left\n")
    assert sorted(worker["max_tokens"] for worker in job.status()["workers"]) == [256, 1024]
    job.dsctl("stop").exits(0)
    assert re.search(r"dsrun: step \d+/\d+  loss \d+\.\d+  \S+ tokens/s  \S+ left\n", run.exits(0).log)
    assert not re.search("[\r\x1b]", run.log) and run.out == ""


@pytest.mark.parametrize("columns", [40, 100])
def test_a_terminal_gets_a_bar_that_fits(make_job, columns):
    job = make_job(paper.endless())
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    run = job.dsrun(stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    while shown.count(b"\r\x1b[K") < 4:
        shown += os.read(screen, 4096)
    job.dsctl("stop").exits(0)
    with contextlib.suppress(OSError):  # Reading fails once the other end is closed.
        while True:
            shown += os.read(screen, 4096)
    os.close(screen)
    run.exits(0)

    bars = [part for part in shown.decode().split("\r\x1b[K") if "%" in part and "\n" not in part]
    assert bars and all(len(bar) < columns for bar in bars)
    if columns == 100:
        assert any(
            re.fullmatch(r"\[ +\] +0%  step \S+  loss \S+  \S+ tokens/s  \S+ left", bar) for bar in bars
        )
    assert shown.endswith(b"\n")


@pytest.mark.parametrize("number, status", [(signal.SIGINT, 75), (signal.SIGTERM, 75), (signal.SIGKILL, -9)])
def test_a_signal_ends_every_process_and_the_run_can_be_taken_up_again(make_job, number, status):
    job = make_job(paper.endless())
    run = job.dsrun("--workers=2")
    started = pids(job)
    run.send_signal(number)
    run.exits(status)
    wait_until(lambda: not any(map(is_running, started)), "the processes to end")
    finish(job)


def test_the_job_outlives_a_worker_but_not_its_last(make_job):
    job = make_job(paper.endless())
    run = job.dsrun("--workers=2", "--restarts=0")
    daemon, first, second = pids(job)
    run.says(" left\n")  # By now it knows that training has begun.
    os.kill(first, signal.SIGKILL)
    run.says("the other 1 go on")
    job.goes_on()
    os.kill(second, signal.SIGKILL)
    assert "none is left" in run.exits(1).log and not is_running(daemon)
    finish(job)


def test_the_control_socket_can_be_elsewhere(make_job):
    job = make_job(paper.endless())
    elsewhere = job.home / "elsewhere.sock"
    run = job.dsrun("--control", elsewhere)
    run.says(" left\n")
    assert elsewhere.is_socket() and not (job.dir / "control.sock").exists()
    job.dsctl("stop").exits(0)
    run.exits(0)


def test_default_threads_keep_to_a_cgroup_s_quota(make_job):
    """Files in a mount namespace stand in for the cgroups' own. tests/data/test_cpus.c has the layouts."""
    if os.geteuid() != 0 or len(os.sched_getaffinity(0)) < 2:
        lacking("root and two CPUs")
    if " - cgroup" not in Path("/proc/self/mountinfo").read_text():
        lacking("a mounted cgroup file system")
    script = """for group in $(findmnt -nrt cgroup,cgroup2 -o TARGET); do
            mount -t tmpfs none "$group" && cd "$group" || exit
            echo "$0 100000" >cpu.max; echo "$0" >cpu.cfs_quota_us; echo 100000 >cpu.cfs_period_us
        done
        exec env -u OMP_NUM_THREADS "$@" """
    command = ["--", "sh", "-c", 'echo $OMP_NUM_THREADS; exec "$0" --device=cpu', PROGRAMS / "dsworker"]
    for quota_us, threads in (("50000", "1"), ("150000", "2")):
        under = ["unshare", "--mount", "sh", "-c", script, quota_us]
        run = make_job(paper.config()).dsrun(*command, under=under).exits(0)
        assert [run.out.strip(), *re.findall(r"(\d+) threads?\)", run.log)] == [threads] * 3


def test_gpus_with_fewer_cpus_than_workers_get_a_warning(make_job):
    job = make_job(paper.config())
    slurm = {"SLURM_JOB_ID": "1", "SLURM_GPUS_ON_NODE": "2", "CUDA_VISIBLE_DEVICES": "8,9"}
    one_cpu = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    log = job.dsrun("--device=auto", under=one_cpu, env=slurm).exits(0).log
    assert "2 workers with GPUs share 1 CPU, which will slow them; give sbatch --cpus-per-gpu" in log


def test_a_container_s_second_run_is_not_taken_for_its_first(make_job):
    """Their heads have the same pid."""
    job = make_job(paper.config())
    with hosts(1) as (host,):
        for steps in (5, 10):
            job.dsrun(f"--set=dsparam.max_steps={steps}", under=host.apart).exits(0)
            assert len(job.steps) == steps


def test_a_command_gets_the_job_and_its_strays_are_ended(make_job):
    job = make_job(paper.config())
    script = 'sleep 1000 & echo $! "$DSPARAM_JOB_DIR" "${LOCAL_RANK-unset}"; "$0"'
    run = job.dsrun("--workers=2", "--", "sh", "-c", script, PROGRAMS / "dsworker").exits(0)
    lines = [line.split() for line in run.out.splitlines()]
    assert [line[1:] for line in lines] == [[str(job.dir), "unset"]] * 2
    wait_until(lambda: not any(is_running(line[0]) for line in lines), "the strays to end")
    paper.check(job)


@pytest.mark.parametrize(
    "command, status, message",
    [
        (["no-such-program"], 2, "cannot run no-such-program"),
        (["true"], 1, "before training began"),
        (["sh", "-c", '"$0"; exit 3', PROGRAMS / "dsworker"], 1, "exported the model"),
    ],
)
def test_a_command_that_fails_fails_the_run(make_job, command, status, message):
    assert message in make_job(paper.config()).dsrun("--", *command).exits(status).log


def test_an_evicted_worker_does_not_keep_a_finished_run_waiting(make_job):
    job = make_job(paper.endless(worker_timeout_s=1))
    run = job.dsrun("--workers=2")
    frozen = pids(job)[1]
    run.says(" left\n")  # By now it has seen both workers in the job.
    os.kill(frozen, signal.SIGSTOP)
    run.says("lost worker")
    job.goes_on()
    job.dsctl("stop").exits(0)
    run.exits(0)
    assert not is_running(frozen)


def test_a_worker_that_exits_while_the_ended_head_is_slow_to_answer_has_not_failed(make_job):
    job = make_job(sgd(1))
    run = job.dsrun("--", "sh", "-c", 'echo $$; until [ -e "$0" ]; do sleep 0.02; done', job.home / "exit")
    command = int(wait_until(lambda: run.out, "the command"))
    with Worker(job).declare({"p": 1}).join([1] * 9) as worker:
        head = job.status()["pid"]
        # dsrun sleeps through the job. The head stays until this worker takes the final parameters.
        run.send_signal(signal.SIGSTOP)
        worker.report(*constant(worker, *worker.next()))
        wait_until((job.dir / "status.json").exists, "the job's end")
        job.kill(head, signal.SIGSTOP)
        try:
            (job.home / "exit").touch()
            wait_until(lambda: not is_running(command), "the command's exit")
            run.send_signal(signal.SIGCONT)
            wait_until(lambda: not Path(f"/proc/{command}").exists(), "dsrun to reap it")
            # dsrun has made up its mind once it shows the last step, or says that it gives up.
            wait_until(lambda: re.search("dsrun: (step 1|giving up)", run.log), "dsrun's verdict")
            assert "giving up" not in run.log
        finally:
            job.kill(head, signal.SIGCONT)
        assert worker.next() is None
    run.exits(0)


def test_losing_the_only_worker_that_holds_the_samples_ends_the_run(make_job):
    job = make_job(paper.endless())
    run = job.dsrun("--max-tokens=256,64", "--restarts=0")
    run.says(" left\n")
    os.kill(next(w["pid"] for w in job.status()["workers"] if w["max_tokens"] == 256), signal.SIGKILL)
    assert "giving up: no worker that is left takes a sample of length 128" in run.exits(1).log
    finish(job)


def test_closed_standard_descriptors_do_no_harm(make_job):
    job = make_job(paper.config())
    job.dsrun(under=["sh", "-c", '"$@" <&- >&- 2>&-', "sh"]).exits(0)
    paper.check(job)
