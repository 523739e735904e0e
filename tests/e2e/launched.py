"""Runs the scripts in scripts/ under the launcher, through troubles that they know nothing of, and
plainly."""

import collections
import json
import multiprocessing
import os
import re
import runpy
import signal
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from dsparam import _launcher
from dsparam._world import World
from habits import distance
from rig import wait_until

SCRIPTS = Path(__file__).parent / "scripts"
FIGURES = (
    "loss",
    "grad_norm",
    "learning_rate",
    "epoch",
    "num_tokens",
    "num_input_tokens_seen",
    "total_flos",
    "eval_hits",
)

# The steps in which the first main worker dies, a late one is awaited, and the second main worker dies.
KILL, JOIN, KILL_AGAIN = 2, 6, 9


def _begin(home, env):
    """Notes each file that the script writes. A logger writes its own again as it goes."""
    os.chdir(home)
    os.environ.update(env)
    multiprocessing.set_start_method("fork", force=True)

    def note(path):
        name = os.path.relpath(path) if isinstance(path, str | os.PathLike) else ".."
        if not name.startswith(("..", "job/")) and not name.endswith((".csv", ".yaml", "dsparam.json")):
            os.write(notes, f"{name}\n".encode())

    def noting(function, place):
        return lambda *args, **options: note(args[place]) or function(*args, **options)

    notes = os.open(home / "writes", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    sys.addaudithook(lambda event, args: event == "open" and "w" in (args[1] or "") and note(args[0]))
    torch.serialization._open_zipfile_writer = noting(torch.serialization._open_zipfile_writer, 0)
    safetensors.torch.serialize_file = noting(safetensors.torch.serialize_file, 1)


def _has_newcomer(world):
    """With local steps there is no handover, so it is at once a worker."""
    status = world.connection.status()
    return any("waiting for the training state" in one["detail"] for one in status["joining"]) or any(
        one["name"] == "late" for one in status["workers"]
    )


def _add_troubles(dies_in=None, dies_last_in=None, awaits_in=None, pauses_in=None, stalls_evaluations=False):
    stock, pause = World.micro_batches, Path("job/paused")

    def micro_batches(world, step):
        for batch in stock(world, step):
            yield batch
            if step.number == dies_in:
                break
        if step.number == dies_last_in:
            wait_until(lambda: world.connection.status()["waiting_for"] == ["victim"], "the others' pushes")
        if step.number in (dies_in, dies_last_in):
            os.kill(os.getpid(), signal.SIGKILL)
        if step.number == awaits_in:
            wait_until(lambda: _has_newcomer(world), "the late worker")
        if step.number == pauses_in:
            pause.touch()
            wait_until(lambda: not pause.exists(), "the end of the pause")

    World.micro_batches = micro_batches
    if stalls_evaluations:
        _stall_evaluations()


def _stall_evaluations():
    """This worker claims a batch, and keeps it until another has done them all."""
    from dsparam.hf._evaluation import _Predictions

    stock = _Predictions._load_claimed

    def load_claimed(predictions):
        for claimed in stock(predictions):
            numbers = range(len(predictions._indices))
            wait_until(lambda: all(predictions._store.get(str(n)) for n in numbers), "the others")  # noqa: B023
            yield claimed

    _Predictions._load_claimed = load_claimed


def _work(home, name, words, env, troubles):
    job_dir = {} if "DSPARAM_INVITATION" in env else {"DSPARAM_JOB_DIR": str(home / "job")}
    _begin(home, env | job_dir | {"DSPARAM_WORKER_NAME": name})
    _add_troubles(**troubles)
    sys.argv = ["dsparam", *words]
    _launcher.main()


def _refer(home, words, env):
    _begin(home, env)
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")


class Run:
    """A script, with options for a job of `workers`. `script` is a name in scripts/, or a path."""

    def __init__(self, job, script, options=None, workers=2, device="cpu"):
        self.job, self.options, self.workers, self.device = job, options or {}, workers, device
        self.script = str(SCRIPTS / f"with_{script}.py" if isinstance(script, str) else script)
        self.env = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}

    def listen(self):
        self.head = self.job.listening(f"--workers={self.workers}", f"--device={self.device}")
        return self

    def start(self, name, env=None, **troubles):
        words = [self.script, json.dumps(self.options)]
        return self.job.fork(_work, self.job.home, name, words, self.env | (env or {}), troubles)

    def start_guest(self, invitation):
        """It runs in a directory of its own."""
        (home := self.job.home / "guest").mkdir(exist_ok=True)
        words = [self.script, json.dumps(self.options)]
        return self.job.fork(_work, home, "w", words, self.env | {"DSPARAM_INVITATION": invitation}, {})

    def start_without_launcher(self):
        words = [self.script, json.dumps(self.options)]
        return self.job.fork(_refer, self.job.home, words, self.env | {"DSPARAM_JOB_DIR": str(self.job.dir)})

    def read_output(self, worker, name):
        """Returns its lines, whether or not it has been the main worker."""
        path = self.job.dir / f"worker-logs/{name}.log"
        return (worker.out + (path.read_text() if path.exists() else "")).splitlines()

    def start_main(self, name, **troubles):
        worker = self.start(name, **troubles)
        wait_until(lambda: (self.job.dir / "worker-store/seed").exists() or worker.poll(), "the main worker")
        return worker

    def end(self, *workers):
        wait_until(
            lambda: any(one.poll() for one in workers) or all(one.poll() == 0 for one in workers), "the end"
        )
        for process in [*sorted(workers, key=lambda one: not one.returncode), self.head]:
            process.exits(0)
        return self

    def calmly(self, **env):
        """The last worker gets `env`."""
        self.listen()
        return self.end(
            *(self.start(f"w{i}", env if i == self.workers - 1 else {}) for i in range(self.workers))
        )

    def with_a_death_and_a_joiner(self):
        main = self.listen().start_main("main", awaits_in=JOIN)
        self.start("victim", dies_in=KILL).exits(-signal.SIGKILL)
        self.job.status_when(lambda status: status["step"] > JOIN or main.poll())
        return self.end(main, self.start("late"))

    def with_two_main_workers_killed(self):
        """The script is ended by a worker that has joined late."""
        first = self.listen().start_main("first", dies_in=KILL)
        second = self.start("second", awaits_in=JOIN, dies_in=KILL_AGAIN)
        first.exits(-signal.SIGKILL)
        self.job.status_when(lambda status: status["step"] > JOIN or second.poll())
        late = self.start("late")
        second.exits(-signal.SIGKILL)
        return self.end(late)

    def is_refused(self, *words):
        workers = [self.listen().start_main("main"), *(self.start(f"w{i}") for i in range(1, self.workers))]
        failed = wait_until(
            lambda: next((one for one in workers if one.poll() is not None), None), "a refusal"
        )
        assert failed.returncode > 0 and all(word in failed.log.splitlines()[-1] for word in words), (
            failed.log
        )
        assert self.job.status()["step"] <= 1

    def refer(self, scaled="per_device_train_batch_size", **changes):
        """Returns the result of one plain process, in which that option is as many times larger as there are
        workers."""
        (home := self.job.home / "plain").mkdir(exist_ok=True)
        defaults = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
        options = self.options | {scaled: (defaults | self.options)[scaled] * self.workers} | changes
        self.job.fork(_refer, home, [self.script, json.dumps(options)], self.env).exits(0)
        return torch.load(home / "result.pt", map_location="cpu")

    @property
    def result(self):
        return torch.load(self.job.home / "result.pt", map_location="cpu")

    def check(self, want=None, tolerance=1e-4, figures=FIGURES):
        """Returns the distance. The logs must agree too, and no file may have been written more often."""
        got, want = self.result, want or self.refer()
        assert got["last"].keys() == want["last"].keys()
        apart = distance(got["last"], want["last"], want["first"])
        assert apart < tolerance
        assert [one["step"] for one in got["logs"]] == [one["step"] for one in want["logs"]]
        for ours, theirs in zip(got["logs"], want["logs"], strict=True):
            keys = [key for key in theirs if key in (*figures, "eval_loss", "train_loss")]
            assert {key: ours.get(key) for key in keys} == pytest.approx(
                {key: theirs[key] for key in keys}, rel=tolerance
            )
        writes, plain = (
            collections.Counter((home / "writes").read_text().split())
            for home in (self.job.home, self.job.home / "plain")
        )
        assert writes["result.pt"] == 1 and not writes - plain
        assert "drifted" not in self.head.log
        warnings = {
            line
            for process in self.job.processes
            for line in process.log.splitlines()
            if "dsparam: warning" in line
        }
        assert [
            line
            for line in warnings
            if not re.search("on_train_begin again|out of memory|scheduler takes one", line)
        ] == []
        return apart
