"""`dsctl top`, in a real terminal, and how it and other clients learn of a job's end."""

import contextlib
import json
import os
import re
import resource
import select
import shlex
import shutil
import signal
import socket
import subprocess
import threading
import time

import paper
import pytest
import wire
from rig import PATIENCE_S, PROGRAMS, lacking, wait_until
from scripted import Worker, sgd


class Terminal:
    """A tmux of its own, whose shell runs `dsctl top` and then says how that left the terminal."""

    def __init__(self, job, *args, locale="C.UTF-8"):
        if not shutil.which("tmux"):
            lacking("tmux")
        self.home = job.home
        top = shlex.join(["env", f"LC_ALL={locale}", str(PROGRAMS / "dsctl"), *map(str, args), "top"])
        script = (
            f'trap : INT; echo before; a=$(stty -g); {top}; echo "exit $?"; [ $a = $(stty -g) ] && echo same'
        )
        server = job.start(shutil.which("tmux"), "-uD", "-S", "tmux.sock", "-f", "/dev/null", cwd=self.home)
        wait_until(lambda: self.answers() or server.poll() is not None, "tmux")
        self.tmux("new-session", "-d", "-x", 80, "-y", 24, "sh", "-c", script + "; cat")

    def tmux(self, *args):
        argv = ["tmux", "-uN", "-S", "tmux.sock", *map(str, args)]
        return subprocess.check_output(argv, cwd=self.home, text=True, timeout=PATIENCE_S)

    def answers(self):
        """The socket's file is there before tmux listens on it."""
        with contextlib.suppress(subprocess.CalledProcessError):
            return self.tmux("show-options", "-s")

    def shows(self, pattern):
        def look():
            time.sleep(0.05)  # Each look is a process.
            self.screen = self.tmux("capture-pane", "-p")
            return re.search(pattern, self.screen, re.MULTILINE)

        try:
            return wait_until(look, pattern)
        finally:
            print(self.screen)

    def quits_on(self, key):
        self.tmux("send-keys", key)
        self.shows(r"\Abefore\nexit 0\nsame\n")
        assert self.tmux("display", "-p", "#{alternate_on} #{cursor_flag} #{wrap_flag}") == "0 1 1\n"


def test_two_workers_from_another_host_through_a_restart_and_the_end(make_job):
    job = make_job(paper.endless())
    daemon = job.listening("--workers=2")
    endpoint = job.endpoint
    terminal = Terminal(job, "--server", endpoint, "--key-file", job.dir / "job.key")
    terminal.shows("waiting +0 of 2 workers")
    job.worker("--name=模型\x1b[2J", "--max-tokens=256")
    slow = job.worker("--name=slow", "--max-tokens=128")
    terminal.shows(r"^模型\\x1b\[2J .* \d+% +\S+ +256 +[\d.]+%")
    terminal.shows(r"\A running [\s\S]*^step .* of 16 samples[\s\S]*┤.*[⠁-⣿]")
    slow.send_signal(signal.SIGSTOP)
    terminal.shows(r"waits for slow$[\s\S]*^slow .* 128 .* straggler$")
    slow.send_signal(signal.SIGCONT)

    for columns, rows, last in [(3, 2, "job"), (130, 40, "q quits"), (40, 10, "q quits")]:
        terminal.tmux("resize-window", "-x", columns, "-y", rows)
        terminal.shows(rf"\A(.*\n){{{rows - 1}}}{last}\n\Z")
    terminal.tmux("resize-window", "-x", 80, "-y", 24)

    step = int(job.dsctl("checkpoint").exits(0).out.split()[1])
    job.dsctl("pause").exits(0)
    terminal.shows(r"\A paused")
    daemon.kill()
    terminal.shows(r"\A no answer [\s\S]*^slow")
    job.listening("--listen", endpoint)
    terminal.shows(rf"\A paused [\s\S]* step {step} of [\s\S]*┤.*[⠁-⣿]")
    job.dsctl("stop").exits(0)
    terminal.shows(r"\A finished")
    terminal.quits_on("q")


class Relay:
    """Stands between dsctl and a job's head, and delays whatever has `word` in it until `gate` is set."""

    def __init__(self, job, route, word):
        self.word, self.gate = word, threading.Event()
        self.delayed, self.statuses = threading.Event(), 0
        if route == "--control":
            self.listener, self.connect = socket.socket(socket.AF_UNIX), job.control
            directory = os.open(job.home, os.O_PATH)  # The whole path may be too long for a socket's address.
            self.listener.bind(f"/proc/self/fd/{directory}/relay.sock")
            os.close(directory)
            self.listener.listen()
            self.accepted = lambda client: client
            self.args = [route, job.home / "relay.sock"]
        else:
            endpoint, key = job.endpoint, wire.key_of_job(job)
            self.listener = socket.create_server(("127.0.0.1", 0))
            self.connect = lambda: wire.Peer(wire.connect(endpoint), key)
            self.accepted = lambda client: wire.Peer(client, key, is_client=False)
            address = f"127.0.0.1:{self.listener.getsockname()[1]}"
            self.args = [route, address, "--key-file", job.dir / "job.key"]
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):  # It ends when the listener is shut.
            while True:
                threading.Thread(target=self.serve, args=self.listener.accept()[:1], daemon=True).start()

    def serve(self, connected):
        with contextlib.suppress(OSError), self.accepted(connected) as client, self.connect() as head:
            while data := (source := select.select([client, head], [], [])[0][0]).recv(1 << 16):
                if self.word in data:
                    self.delayed.set()
                    self.gate.wait()
                (head if source is client else client).sendall(data)
                self.statuses += data.count(b'"state"')

    def close(self):
        self.gate.set()
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()


@pytest.mark.parametrize("route", ["--server", "--control"])
def test_once_it_has_shown_a_job_it_shows_the_end_however_late_its_wait_arrives(make_job, route):
    job = make_job(paper.endless())
    daemon = job.listening("--workers=2")
    with contextlib.closing(Relay(job, route, b'"wait"')) as relay:
        terminal = Terminal(job, *relay.args)
        wait_until(lambda: relay.delayed.is_set() and relay.statuses >= 3, "three polls")
        if "0 of 2 workers" not in terminal.tmux("capture-pane", "-p"):
            relay.gate.set()  # Only a top that has yet to show the job gets its wait through in time.
        terminal.shows("waiting +0 of 2 workers")
        job.dsctl("stop").exits(0)
        daemon.exits(0)
        relay.gate.set()
        assert terminal.shows(r"\A (finished|no answer)")[1] == "finished"
        terminal.quits_on("q")


@pytest.mark.parametrize("route", ["--server", "--control"])
def test_dsctl_wait_learns_of_an_end_that_comes_just_after_the_first_answer(make_job, route):
    job = make_job(paper.endless())
    daemon = job.listening()
    with contextlib.closing(Relay(job, route, b'"state"')) as relay:
        waiting = job.start("dsctl", *relay.args, "wait", "--json")
        assert relay.delayed.wait(PATIENCE_S)
        job.dsctl("stop").exits(0)
        daemon.exits(0)
        relay.gate.set()
        assert json.loads(waiting.exits(0).out)["state"] == "finished"


@pytest.mark.heavy
def test_200_workers_scroll_under_the_straggler(make_job):
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    job = make_job(sgd(200, steps=2))
    job.listening("--workers=200", "--threads=1")
    terminal = Terminal(job, "--job-dir", job.dir, locale="C")
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(Worker(job, f"gpu-{i}")).declare({"p": 1}).join([1] * 400, micro_batch=1)
            for i in range(200)
        ]
        for worker in workers[:150] + workers[151:]:
            worker.next()
            worker.report(1)
        terminal.shows(r"199 of 200 samples[\s\S]*^WORKER.*\ngpu-150 .* straggler\ngpu-0 ")
        terminal.shows(r"^gpu-9 .*\nq quits.* workers 1-10 of 200\n\Z")
        assert terminal.screen.isascii()
        terminal.tmux("send-keys", "Down", "NPage")
        terminal.shows(r"straggler\ngpu-11 ")
        terminal.tmux("send-keys", "-N", 30, "NPage")
        terminal.shows(r"^gpu-199 .*\n.* workers 191-200 of 200")
        terminal.quits_on("C-c")
