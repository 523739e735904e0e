"""Real daemons and workers, started, watched and ended for one test."""

import contextlib
import importlib
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("DSPARAM_BUILD", ROOT / "build/test"))
PREFIX = BUILD / "installed"
PROGRAMS = Path(os.environ.get("DSPARAM_PROGRAMS", PREFIX / "bin"))
FORTUNES = Path("/usr/share/games/fortunes")
FAULTS = int(os.environ.get("DSPARAM_FAULTS", 20))
PATIENCE_S = float(os.environ.get("DSPARAM_PATIENCE_S", 120))
RIG_SETTINGS = {"DSPARAM_BUILD", "DSPARAM_PROGRAMS", "DSPARAM_FAULTS", "DSPARAM_PATIENCE_S"}


def lacking(what):
    """Skips on a user's machine. CI must have everything."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"this needs {what}")


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return result


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    return False


class Process(subprocess.Popen):
    """Its output goes to files, so that it can never block on a pipe."""

    def __init__(self, argv, stem, env=None, **options):
        self.stem = stem
        with open(f"{stem}.out", "wb") as out, open(f"{stem}.log", "wb") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": log} | options
            super().__init__([str(word) for word in argv], env=os.environ | (env or {}), **options)

    @property
    def out(self):
        return Path(f"{self.stem}.out").read_text()

    @property
    def log(self):
        return Path(f"{self.stem}.log").read_text()

    def says(self, text):
        wait_until(lambda: text in self.log or self.poll() is not None, repr(text))
        assert text in self.log

    def exits(self, status=0):
        assert self.wait(PATIENCE_S) == status, self.log
        return self

    def fails(self, status, *texts):
        """Checks that it gives exactly one error, which has all of `texts` in it."""
        errors = [line for line in self.exits(status).log.splitlines() if ": error: " in line]
        assert len(errors) == 1 and all(text in errors[0] for text in texts), self.log
        return self


# A new interpreter would take seconds to import these.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "emulated_torch.preload",
        "dsparam.engine",
        "torch._dynamo",
        "transformers.trainer",
        "transformers.models.llama.modeling_llama",
        "lightning.pytorch",
        "frozen_heap",
    ]
)


def logged(stem, function, args, env):
    for fd, suffix in ((1, "out"), (2, "log")):
        os.dup2(os.open(f"{stem}.{suffix}", os.O_WRONLY), fd)
    os.environ.update(env)
    if env.get("DSPARAM_EMULATED_TORCH"):
        importlib.import_module("emulated_torch").install()
    function(*args)


class Fork(Process):
    """A function of a test module, in a process of its own."""

    def __init__(self, stem, function, args, env):
        self.stem, self.child = stem, FORKS.Process(target=logged, args=(stem, function, args, env))
        for suffix in ("out", "log"):
            Path(f"{stem}.{suffix}").touch()
        self.child.start()
        self.args, self.pid, self.returncode = function.__name__, self.child.pid, None

    def wait(self, timeout=None):
        self.child.join(timeout)
        self.returncode = self.child.exitcode
        return self.returncode

    def poll(self):
        return self.wait(0)


class Job:
    """All of its processes get `env`."""

    def __init__(self, home, config, env=None):
        home.mkdir(parents=True)
        self.home, self.dir, self.config = home, home / "job", home / "config.json"
        self.config.write_text(config if isinstance(config, str) else json.dumps(config, indent=1))
        self.processes, self.env = [], env or {}

    def start(self, program, *args, under=(), env=None, **options):
        stem = self.home / f"{len(self.processes)}-{Path(program).name}"
        self.processes.append(
            Process([*under, PROGRAMS / program, *args], stem, self.env | (env or {}), **options)
        )
        return self.processes[-1]

    def fork(self, function, *args, env=None):
        stem = self.home / f"{len(self.processes)}-{function.__name__}"
        self.processes.append(Fork(stem, function, args, self.env | (env or {})))
        return self.processes[-1]

    def daemon(self, *args, **options):
        return self.start(
            "dsparamd", "--job-dir", self.dir, "--config", self.config, "--device=cpu", *args, **options
        )

    def worker(self, *args, **options):
        return self.start("dsworker", "--job-dir", self.dir, "--device=cpu", "--threads=1", *args, **options)

    def dsrun(self, *args, **options):
        return self.start(
            "dsrun", "--job-dir", self.dir, "--config", self.config, "--device=cpu", *args, **options
        )

    def dsctl(self, *args):
        return self.start("dsctl", "--job-dir", self.dir, *args)

    def invite(self, name, *args):
        return self.dsctl("invite", name, *args).exits(0).out.strip()

    def guest(self, invitation, *args, **options):
        env = {"DSPARAM_INVITATION": invitation}
        return self.start("dsworker", "--device=cpu", "--threads=1", *args, env=env, **options)

    def listening(self, *args, **options):
        """Starts the daemon, and returns it once it is ready."""
        daemon = self.daemon(*args, **options)
        daemon.says("listening on")
        return daemon

    def shard(self, index, *args, **options):
        return self.start(
            "dsparamd", "--job-dir", self.dir, f"--shard={index}", "--device=cpu", *args, **options
        )

    def sharded(self, count, *args):
        """Starts the head, with `args`, and the other shards. Returns them all."""
        return [self.listening(f"--shards={count}", *args)] + [self.shard(i) for i in range(1, count)]

    def kill(self, pid, number=signal.SIGKILL):
        """For a descendant of one of the job's processes."""
        ancestor = pid
        while ancestor not in [process.pid for process in self.processes]:
            ancestor = int(Path(f"/proc/{ancestor}/stat").read_text().rsplit(")", 1)[1].split()[1])
        os.kill(pid, number)

    def train(self, *workers, daemon=(), **options):
        """Runs the job to its end, with a worker for each list of arguments."""
        started = [self.daemon("--workers", len(workers), *daemon, **options)]
        started += [self.worker("--name", f"w{i}", *args) for i, args in enumerate(workers)]
        wait_until(lambda: any(p.poll() is not None for p in started), "the job's end")
        for process in sorted(started, key=lambda p: p.returncode is None):
            process.exits(0)
        return self

    def control(self):
        client = socket.socket(socket.AF_UNIX)
        client.settimeout(PATIENCE_S)
        directory = os.open(self.dir, os.O_PATH)  # The whole path may be too long for a socket's address.
        try:
            client.connect(f"/proc/self/fd/{directory}/control.sock")
        finally:
            os.close(directory)
        return client

    def ask(self, *requests):
        """Sends the requests to the control socket in one write, and returns their replies."""
        with self.control() as client, client.makefile() as replies:
            client.sendall("".join(json.dumps(request) + "\n" for request in requests).encode())
            return [json.loads(replies.readline()) for _ in requests]

    def status(self):
        return self.ask({"cmd": "status"})[0]

    def status_when(self, condition):
        return wait_until(lambda: status if condition(status := self.status()) else None, "a status")

    def goes_on(self):
        step = self.status_when(lambda status: status["state"] == "running")["step"]
        self.status_when(lambda status: status["step"] > step + 1)

    @property
    def endpoint(self):
        return (self.dir / "endpoint").read_text().strip()

    @property
    def steps(self):
        return [json.loads(line) for line in (self.dir / "steps.jsonl").read_text().splitlines()]

    @property
    def steps_so_far(self):
        """Without a line that a running head is just writing."""
        return [json.loads(line) for line in (self.dir / "steps.jsonl").read_text().split("\n")[:-1]]

    @property
    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in self.dir.glob("checkpoints/step-*") if not path.suffix)

    @property
    def scores(self):
        return [json.loads(line) for line in (self.dir / "eval.jsonl").read_text().splitlines()]

    @property
    def sample_ids(self):
        return [step["sample_ids"] for step in self.steps]

    @property
    def weights(self):
        return load_file(self.dir / "model/model.safetensors")

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        for process in self.processes:
            print(f"--- {process.stem.name}\n{process.log[-4000:]}")
            assert not any(sign in process.log for sign in ("Sanitizer", "runtime error:", "internal error"))


def fortunes():
    """Debian's fortunes, as bytes, in a fixed order."""
    files = sorted(path for path in FORTUNES.glob("*") if path.is_file() and not path.suffix)
    if len(files) < 40:
        lacking("Debian's package fortunes")
    records = (record for path in files for record in path.read_bytes().split(b"\n%\n"))
    return [record.rstrip(b"\n") for record in records if record.strip(b"% \t\n")]
