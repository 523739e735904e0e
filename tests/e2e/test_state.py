"""What a model has besides trained tensors: buffers, frozen tensors, and workers' own state."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pytest
from scripted import MISMATCH, RESTORED, Failure, Worker, constant, run_together, sgd, together


def normed(job, name="", mean=(0, 0, 0), **fields):
    worker = Worker(job, name).declare({"p": 1})
    worker.set_state("mean", np.float32(mean), buffer="F32")
    worker.set_state("seen", np.int64(2**60), buffer="I64")
    return worker.join([1] * 99, **fields)


def test_buffers_reach_the_checkpoint_a_late_joiner_and_the_export_and_integers_stay_integers(make_job):
    def compute(worker, step, samples):
        worker.set_state("mean", np.float32([step, worker.standing.index, 0]), buffer="F32")
        worker.set_state("seen", np.int64(2**60 + step), buffer="I64")
        return constant(worker, step, samples)

    job = make_job(sgd(None, 3))  # A micro-step of each worker, so that both have a share in every step.
    daemon = job.daemon("--workers=2")
    with normed(job) as first, normed(job, mean=(9, 9, 9)) as second:
        assert second.get_state("mean", np.float32).tolist() == [0, 0, 0]
        run_together([first, second], compute)
        assert second.get_state("mean", np.float32).tolist() == [3, 0, 0]
    daemon.exits(0)
    assert job.weights["mean"].tolist() == [3, 0, 0]
    assert job.weights["seen"].dtype == np.int64 and job.weights["seen"] == 2**60 + 3

    job.daemon("--set=dsparam.max_steps=9")
    with normed(job) as founder:
        assert founder.get_state("seen", np.int64) == 2**60 + 3
        while (batch := founder.next())[0] < 6:
            founder.report(*compute(founder, *batch))
        with normed(job) as late:
            assert late.get_state("mean", np.float32).tolist() == [5, 0, 0]


@pytest.mark.parametrize(
    "join, message",
    [
        (lambda job: normed(job, mean=(0, 0)), "no buffer 'mean' of that type and shape"),
        (lambda job: Worker(job).declare({"p": 1}).join([1] * 99), "the worker has no buffer 'mean'"),
        (lambda job: Worker(job).declare({"p": 1}, frozen=7).join([1] * 99), "the frozen tensors differ"),
    ],
)
def test_a_worker_with_other_buffers_or_frozen_tensors_is_refused(make_job, join, message):
    job = make_job(sgd(1))
    job.daemon()
    with normed(job) as founder:
        with pytest.raises(Failure, match=message) as caught:
            join(job)
        assert caught.value.code == MISMATCH
        assert founder.run(constant).params["p"] == -1


def test_bad_state_is_refused_by_name_and_changes_nothing(make_job):
    job = make_job(sgd(1))
    job.daemon()
    with Worker(job).declare({"p": 1}) as worker:
        for name, buffer, message in [
            ("a@b", None, "without an @"),
            ("dsparam.file.a/b", None, "cannot have a file named"),
            ("dsparam.file.config.json", None, "cannot have a file named"),
            ("p", "F32", "name of a tensor"),
            ("b", "F64", "shape needs 8"),
            ("b", "REAL", "type of safetensors"),
        ]:
            with pytest.raises(Failure, match=message):
                worker.set_state(name, np.float32(1), buffer=buffer)
        worker.join([1])
        with pytest.raises(Failure, match="that it had on joining"):
            worker.set_state("late", np.float32(1), buffer="F32")
        assert worker.run(constant).params["p"] == -1


def test_a_blob_larger_than_a_frame_survives_a_restart(make_job):
    job, blob = make_job(sgd(1)), np.arange(5_000_000, dtype=np.uint32)
    daemon = job.daemon()
    with Worker(job).declare({"p": 1}).join([1] * 9) as worker:
        worker.next()
        worker.set_state("table", blob)
        assert worker.next_after_reporting() is None
    daemon.exits(0)
    job.daemon("--set=dsparam.max_steps=2")
    with Worker(job).declare({"p": 1}).join([1] * 9) as worker:
        assert np.array_equal(worker.get_state("table", np.uint32), blob)


def peak_bytes(process):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())[1])


def test_the_head_keeps_one_copy_of_a_blob_through_a_checkpoint_and_several_joins(make_job):
    job, blob = make_job(sgd(1, steps=9)), np.arange(24 << 20, dtype=np.uint32)
    # AddressSanitizer would keep freed memory resident.
    daemon = job.listening(env={"ASAN_OPTIONS": "intercept_tls_get_addr=0:quarantine_size_mb=1"})
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(Worker(job)).declare({"p": 1}).join([1] * 99)
        first.next()
        first.set_state("table", blob)
        assert first.next_after_reporting()[0] == 2
        # Receiving the blob may have left a peak above one copy, which would hide a second.
        Path(f"/proc/{daemon.pid}/clear_refs").write_text("5")
        with_one_copy = peak_bytes(daemon)

        assert job.dsctl("checkpoint").exits(0).out == "Step 1 is saved.\n"
        after_checkpoint = peak_bytes(daemon) - with_one_copy
        joiners = [stack.enter_context(Worker(job)).declare({"p": 1}) for _ in range(3)]
        together([(joiner.join, [1] * 99) for joiner in joiners])
        after_joins = peak_bytes(daemon) - with_one_copy
        print(f"The peak rose by {after_checkpoint >> 20} MiB, then by {after_joins >> 20} MiB in all.")
        assert after_checkpoint < blob.nbytes / 2 and after_joins < blob.nbytes / 2
        assert all(np.array_equal(joiner.get_state("table", np.uint32), blob) for joiner in joiners)


def test_a_stream_with_its_own_state_is_rewound_and_loses_nothing(make_job):
    """Item i adds 1 to parameter i, so the model shows how often each was trained on."""
    job = make_job(sgd(None, None, checkpoint_every=3))
    head, shard = job.sharded(2)
    read = []

    def train(stop_at, fault):
        with Worker(job, "reader").declare({"p": 9}) as worker:
            worker.set_state("position", np.int64(0), own=True)
            item = worker.join(stream=True).get_state("position", np.int64)[0]
            while item < stop_at:
                read.append(item)
                worker.claim(1)
                worker.set_state("position", np.int64(item + 1), own=True)
                fault(item)
                try:
                    worker.next()
                except Failure as failure:
                    if failure.code != RESTORED:
                        raise
                    item = worker.get_state("position", np.int64)[0]
                    continue
                worker.gradient["p"][item] += 1
                worker.report(1)
                item += 1
            if stop_at < 9:  # It dies with an item that it has only read.
                worker.claim(1)
                worker.set_state("position", np.int64(item + 1), own=True)
                worker.next()
            else:
                worker.end_stream()
                assert worker.next() is None

    def lose_shard(item):
        if item == 5 and shard.poll() is None:
            job.status_when(lambda status: (status["step"], status["checkpoint"]) == (5, 3))
            shard.kill()
            shard.wait()
            head.says("resuming after step 3")
            job.shard(1)

    train(2, lambda _: None)
    train(9, lose_shard)
    assert read == [0, 1, 2, 3, 4, 5, 3, 4, 5, 6, 7, 8]
    assert "cannot be rewound" not in head.exits(0).log and "went with it" not in head.log
    assert job.weights["p"].tolist() == [-1] * 9
