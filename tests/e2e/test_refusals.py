"""Bad input gets one clear message, and a running job is unharmed."""

import json
import shutil
import socket
import struct

import paper
import pytest
import wire
from scripted import MISMATCH, Failure, Worker

TINY_GPT2 = {"type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2, "n_positions": 16, "vocab_size": 256}


@pytest.fixture
def running(make_job):
    """A job in mid-run. Afterwards it must still be going, and end where an undisturbed one would."""
    job = make_job(paper.endless())
    job.head, worker = job.listening(), job.worker()
    job.goes_on()
    yield job
    job.goes_on()
    job.dsctl("stop").exits(0)
    job.head.exits(0)
    worker.exits(0)
    paper.check(job)


def warns_once(job, text):
    job.head.says(text)
    assert job.head.log.count("warning") == 1


@pytest.mark.parametrize(
    "text, message",
    [
        (
            '{\n  "optimizer": {"type": "SGD"},\n  "dsparam": {"max_step": 3}\n}',
            ("config.json:3:", '"max_steps"'),
        ),
        (
            '{\n  "optimizer": {"type": "SGD"},\n  "train_batch_size": 2.5\n}',
            ("config.json:3:", "train_batch_size", "2.5"),
        ),
        ('{\n  "dsparam": {"seed": 1,\n    "seed": 2}\n}', ("config.json:3:", "seed")),
        ('{\n  "dsparam": {"seed": [1}\n}', ("config.json:2:",)),
    ],
)
def test_a_bad_config_names_its_place_and_touches_nothing(make_job, text, message):
    job = make_job(text)
    assert job.daemon().fails(2, *message).log.count("\n") == 1
    assert job.dsrun().fails(2, *message).log.count("\n") == 1
    assert not job.dir.exists()


@pytest.mark.parametrize(
    "config, message",
    [
        (paper.config(train_batch_size="auto"), ("config.json:", "train_batch_size", "auto")),
        (paper.config(optimizer=None), ("optimizer",)),
        (paper.config(model={"paramters": 5}), ("config.json:", "dsparam.model.paramters", '"parameters"')),
        (paper.config(dsparam={"max_tokens": 100}), ("sample ", "has length 128", "100")),
        (paper.config(model={"samples": 5}, dsparam={"drop_last": True}), ("nothing would be trained",)),
    ],
    ids=["auto", "no-optimizer", "model-key", "oversize", "all-dropped"],
)
def test_a_fault_that_shows_only_with_a_worker_leaves_the_directory_fit_for_another_try(
    make_job, config, message
):
    job = make_job(config)
    job.dsrun("--workers=2").fails(2, *message)
    job.config.write_text(json.dumps(paper.config()))
    job.dsrun("--workers=2").exits(0)
    paper.check(job)


def test_a_bad_data_line_names_its_file_and_line_and_the_job_goes_on(make_job, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text('{"text": "one"}\n{"text": "two"}\n')
    job = make_job(
        paper.config(
            dsparam={"model": TINY_GPT2, "data": {"train": "../data.jsonl"}, "max_steps": paper.FOREVER}
        )
    )
    job.listening()
    job.worker()
    job.goes_on()

    data.write_text('{"text": "one"}\n\n{"text": "two"\n')
    job.worker().fails(2, "data.jsonl:3")
    make_job(job.config.read_text()).dsrun("--workers=3").fails(2, "data.jsonl:3")
    data.write_text('{"text": "one"}\n{"text": "TWO"}\n')
    job.worker().fails(1, "the worker's data is not the job's: the samples differ in content")
    job.goes_on()


def test_a_wrong_key(running):
    key = running.home / "other.key"
    key.write_text("not the key of this job\n")
    running.start("dsworker", "--server", running.endpoint, "--key-file", key).fails(
        1, "wrong job key", running.endpoint
    )
    warns_once(running, "wrong job key")
    running.start("dsctl", "--server", running.endpoint, "--key-file", key, "stop").fails(1, "wrong job key")


@pytest.mark.parametrize(
    "tensors, samples, message",
    [
        (
            {"weight": 999},
            100_000,
            r"tensor 0 is 'weight' \[1000\] in the job and 'weight' \[999\] in the worker",
        ),
        (
            {"weight": 1000, "bias": 1},
            100_000,
            r"tensor 1 is missing in the job and 'bias' \[1\] in the worker",
        ),
        ({"weight": 1000}, 5, "it has 5 samples, not 100000"),
        ({"weight": 1000}, 100_000, "the samples differ in length"),
    ],
)
def test_another_model_or_data_set(running, tensors, samples, message):
    with Worker(running).declare(tensors) as worker, pytest.raises(Failure, match=message) as caught:
        worker.join([7] * samples)
    assert caught.value.code == MISMATCH
    warns_once(running, "is not the job's")


def test_ucx_settings_that_would_break_the_daemon(running):
    worker = running.worker(env={"UCX_TCP_TX_SEG_SIZE": "1m", "DSPARAM_DATA_PATH": "messages"})
    worker.fails(1, "TCP_TX_SEG_SIZE=1m", "TCP_TX_SEG_SIZE=256k")
    warns_once(running, "UCX needs them equal")


@pytest.mark.parametrize(
    "has_key, junk, message",
    [
        (False, b"GET / HTTP/1.1\r\n\r\n", "this is not the dsparam protocol"),
        (False, struct.pack("<I", 1025), "over the limit of 1024"),
        (False, wire.sized(b"\xff" * 20), "malformed"),
        (False, wire.frame("join"), "its first frame is no Hello"),
        (False, wire.hello(), "it does not speak TLS"),
        (False, wire.hello(1), "protocol version 3 and its client version 1; upgrade dsparam for the client"),
        (True, wire.hello(4), "protocol version 3 and its client version 4; upgrade dsparam for the daemon"),
        (True, wire.hello() + struct.pack("<I", 2**24 + 1), "over the limit of 16777216"),
        (True, wire.hello() + wire.frame("report"), "out of turn"),
    ],
    ids=[
        "http",
        "large",
        "malformed",
        "early",
        "cleartext",
        "older",
        "newer",
        "large-with-key",
        "out-of-turn",
    ],
)
def test_junk_on_the_endpoint(running, has_key, junk, message):
    with wire.connect(running.endpoint) as client, client.makefile("rb") as replies:
        if has_key:
            assert message in wire.Peer(client, wire.key_of_job(running)).answer(junk, "close")
        else:
            client.sendall(junk)
            assert message.encode() in replies.read()
    warns_once(running, message)


def test_a_daemon_from_before_tls_is_named_as_the_one_to_upgrade(make_job):
    """It takes TLS's first bytes for the size of a frame, and says that this is too large."""
    job = make_job({})
    (key := job.home / "job.key").write_text("the key of an older job")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        worker = job.start("dsworker", f"--server=127.0.0.1:{listener.getsockname()[1]}", "--key-file", key)
        with listener.accept()[0] as client:
            client.recv(4096)
            client.sendall(
                wire.frame("close", wire.message((1, 6), (2, b"a frame is over the limit of 1024")))
            )
            worker.fails(1, "the daemon speaks protocol version 2 or older", "upgrade dsparam for the daemon")


def test_junk_on_the_control_socket_gets_one_reply_for_each_line(running):
    rows = [
        (b"status", "not JSON"),
        (b"\xff\x00\x1b[2J", "not JSON"),
        (b"[" * 5000, "not JSON"),
        (b"[1]", 'an object with a "cmd"'),
        (b'{"cmd": 5}', 'an object with a "cmd"'),
        (b'{"cmd": "\\u001b[2J"}', "unknown command '\\x1b[2J'"),
        (b"x" * 300_000, "at most 65536 bytes"),
    ]
    with running.control() as client, client.makefile() as replies:
        client.sendall(b"".join(line + b"\r\n" for line, _ in rows) + b'\n{"cmd": "status"}')
        client.shutdown(socket.SHUT_WR)
        *errors, status = map(json.loads, replies)
    assert all(message in reply["error"] for (_, message), reply in zip(rows, errors, strict=True))
    assert status["state"] == "running"


def test_a_second_daemon_on_the_directory_the_port_or_the_socket(running, make_job):
    assert running.daemon().fails(1, "another dsparamd", str(running.dir)).log.count("\n") == 1
    running.dsrun().fails(1, "another dsparamd")
    other = make_job(paper.config())
    other.daemon("--listen", running.endpoint).fails(1, running.endpoint, "in use")
    other.daemon("--control", running.dir / "control.sock").fails(1, "control.sock", "in use")
    assert len(running.status()["workers"]) == 1


def test_results_without_a_checkpoint_are_not_overwritten(make_job):
    job = make_job(paper.config()).train([])
    shutil.rmtree(job.dir / "checkpoints")
    before = {path: path.read_bytes() for path in job.dir.rglob("*") if path.is_file()}
    job.dsrun().fails(2, "steps.jsonl", "earlier job")
    assert before == {path: path.read_bytes() for path in job.dir.rglob("*") if path.is_file()}


def test_cuda_without_a_gpu_fails_with_the_reason_and_auto_says_what_it_took(make_job):
    job, env = make_job(paper.config()), {"CUDA_VISIBLE_DEVICES": ""}
    reason = job.daemon("--device=cuda", env=env).fails(1, "--device cuda: ").log.split("--device cuda: ")[1]
    assert any(word in reason for word in ("driver", "GPU", "nvcc"))
    assert f", not a GPU: {reason}" in job.listening("--device=auto", env=env).log


@pytest.mark.parametrize("program", ["dsparamd", "dsworker", "dsctl", "dsrun"])
def test_every_program_has_help_and_a_version_and_refuses_a_bad_command_line(make_job, program):
    job = make_job({})
    assert job.start(program, "--help").exits(0).out.startswith(f"Usage: {program} ")
    assert job.start(program, "--version").exits(0).out.startswith(f"{program} 0.")
    job.start(program, "--bogus").fails(2, "--bogus")
    job.start(program, "--job-dir").fails(2, "needs a value")
    job.start(program).fails(2, "--job-dir")
