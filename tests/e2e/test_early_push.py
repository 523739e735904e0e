"""A push that begins during the backward pass, and scripts that write a gradient after it has left."""

import contextlib
import json
import os
import socket
import struct
from pathlib import Path

import dsparam
import pytest
import torch
from habits import BATCH, Plain, data, distance, mse
from rig import wait_until
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, STEPS, ODD_STEP = 512, 5, 2
LAYER_BYTES = 4 * WIDTH * WIDTH  # This is one chunk.


def bytes_sent():
    """By this process, over TCP."""
    total = 0
    for fd in Path("/proc/self/fd").iterdir():
        if fd.is_socket():
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(int(fd.name))) as one:
                info = one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)
                total += struct.unpack_from("Q", info, 120)[0]  # This is tcpi_bytes_acked.
    return total


class Net(nn.Module):
    """A backward pass calls `pause` when it has done with `late` and `head`. Only `before` uses `spare`."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.first, self.middle = nn.Linear(4, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.late = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
        self.head, self.spare = nn.Linear(WIDTH, 2), nn.Linear(WIDTH, 1)

    def forward(self, x, before, pause):
        x = before(self.first(x)).tanh()
        x.register_hook(lambda _: pause())
        return self.head(self.late(self.middle(x).tanh()))


class Script:
    """Its methods that take a batch are the ways to learn from one."""

    def __init__(self, engine, model):
        self.engine, self.model, self.is_plain = engine, model, isinstance(engine, Plain)
        self.number = self.samples = self.bytes_before = 0
        self.last_layer_done, self.has_waited = None, False
        if model.head.weight.is_cuda:
            model.late[1].register_full_backward_pre_hook(self.mark_stream)

    def mark_stream(self, *_):
        self.last_layer_done = torch.cuda.current_stream().record_event()

    def sent(self):
        return bytes_sent() - self.bytes_before

    def wait_for_push(self):
        """The first step only shows what a pass does, and only a step's last micro-batch is pushed."""
        if not self.is_plain and self.number > 0 and self.samples == BATCH:
            is_first, self.has_waited = not self.has_waited, True
            wait_until(lambda: self.sent() >= 2 * LAYER_BYTES, "the last layers to leave")
            if is_first and self.last_layer_done:
                assert self.last_layer_done.query(), "they have left before the GPU had made them"
            # The emulator refuses a release that meets a later write, even one that will be retracted.
            self.engine._member._early_push._helper.submit(lambda: None).result()

    def loss(self, batch, before=lambda x: x, waits=True, then=lambda: None):
        def pause():
            if waits:
                self.wait_for_push()
            then()

        return mse(lambda x: self.model(x, before, pause), batch)

    def train(self, learn):
        """Returns the bytes that each step has sent."""
        totals, optimizer = [], self.model.optimizer
        for step in self.engine.steps(data()):
            self.number, self.samples, self.bytes_before = step.number, 0, bytes_sent()
            self.has_waited = False
            for batch in step:
                self.samples += len(batch[0])
                if not self.is_plain:  # The head's request for the push comes before this reply.
                    self.engine._worker.request(cmd="ping")
                learn(self, batch)
            optimizer.step()
            optimizer.zero_grad()
            totals.append(self.sent())
            if self.is_plain and len(totals) == STEPS:
                break
        return totals

    # These do the same in every step.

    def usual(self, batch):
        self.engine.backward(self.loss(batch))

    def tied_under_checkpointing(self, batch):
        """`middle` has its hook fire twice."""
        self.engine.backward(self.loss(batch, lambda x: checkpoint(self.model.middle, x, use_reentrant=True)))

    def two_losses(self, batch):
        self.engine.backward(self.loss(batch, waits=False) / 2)
        self.usual(batch)

    # These are unusual in one step, once its last layers have left.

    def hook_fires_again(self, batch):
        self.engine.backward(self.loss(batch, lambda x: checkpoint(self.model.late, x, use_reentrant=True)))

    def unused_is_used(self, batch):
        self.engine.backward(self.loss(batch, lambda x: x + self.model.spare(x)))

    def second_backward(self, batch, **options):
        self.usual(batch)
        self.engine.backward(self.loss(batch), **options)

    def create_graph(self, batch):
        self.second_backward(batch, create_graph=True)

    def more_weight(self, batch):
        if self.is_plain:
            return self.usual(batch)
        for rows in torch.arange(len(batch[0])).chunk(2):
            self.engine.backward(self.loss([part[rows] for part in batch]), samples=len(rows))

    def exception(self, batch):
        if not self.is_plain:
            with pytest.raises(ZeroDivisionError):
                self.engine.backward(3 * self.loss(batch, then=lambda: 1 / 0))
        self.usual(batch)

    def mask_through_data(self, batch):
        self.engine.backward(self.loss(batch, then=lambda: self.model.late[2].weight.grad.data[::2].zero_()))

    def ever_more_losses(self, batch):
        """No step is like an earlier one."""
        for count in range(self.number + 1):
            self.engine.backward(self.loss(batch, waits=count == self.number - 1 and self.number <= 3) / 4)


def run(home, habit, update, always, device):
    def learn(script, batch):
        is_due = always or (script.number == ODD_STEP and script.samples == BATCH)
        if is_due:
            getattr(script, habit)(batch)
        else:
            script.engine.backward(script.loss(batch, waits=script.number < ODD_STEP))

    def train(start):
        model = Net()
        model.optimizer = torch.optim.SGD(model.parameters(), 0.01)
        script = Script(start(model, model.optimizer), model)
        return script.engine, script.train(learn), model.state_dict()

    torch.set_default_device(device)
    plain, _, want = train(Plain)
    options = {"update": update, "batch_size": BATCH, "max_steps": STEPS, "job_dir": home / "job"}
    engine, totals, got = train(
        lambda *args: dsparam.initialize(*args, micro_batch=BATCH // 2 if always else BATCH, **options)
    )
    engine.finish()
    assert distance(got, want, plain.first) < 1e-4
    print(json.dumps([round(total / LAYER_BYTES) for total in totals]))


def layers_sent(make_job, habit, update, always, device="cpu"):
    """Trains as plain PyTorch does, and returns how many of the four large layers each step has pushed."""
    job = make_job({"gradient_clipping": 0, "dsparam": {"shuffle": False}})
    job.listening("--data-path=messages")
    return json.loads(job.fork(run, job.home, habit, update, always, device).exits(0).out)


@pytest.mark.sample
@pytest.mark.parametrize(
    ("habit", "update"),
    [
        ("usual", "daemons"),
        ("usual", "workers"),
        ("tied_under_checkpointing", "daemons"),
        ("two_losses", "workers"),
    ],
)
def test_the_last_layers_leave_during_the_backward_pass_and_only_once(make_job, habit, update, device):
    assert layers_sent(make_job, habit, update, always=True, device=device) == [4] * STEPS


@pytest.mark.sample("cuda-hook_fires_again-workers")
@pytest.mark.parametrize(
    ("habit", "update"),
    [
        ("hook_fires_again", "daemons"),
        ("hook_fires_again", "workers"),
        ("unused_is_used", "workers"),
        ("second_backward", "daemons"),
        ("create_graph", "workers"),
        ("more_weight", "daemons"),
        ("exception", "workers"),
        ("mask_through_data", "daemons"),
    ],
)
def test_a_gradient_that_is_written_after_it_has_left_is_pushed_again(make_job, habit, update, device):
    sent = layers_sent(make_job, habit, update, always=False, device=device)
    assert sent.pop(ODD_STEP) >= 6 and sent == [4] * (STEPS - 1)


def test_a_worker_whose_guesses_keep_being_wrong_stops_making_them(make_job):
    first, *wrong, last = layers_sent(make_job, "ever_more_losses", "workers", always=True)
    assert first == last == 4 and min(wrong) >= 6
