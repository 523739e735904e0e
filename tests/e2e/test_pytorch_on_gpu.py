"""What only CUDA does to a PyTorch worker: streams, cuDNN, fused kernels and a memory that runs out."""

import dsparam
import pytest
import torch
from habits import BATCH, EPOCHS, MICRO, STEPS, Plain, data, distance, mlp, mse, state_of, train, usual
from torch import nn

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def on_a_side_stream(start):
    """The stream is still busy when the script comes back from backward()."""
    engine, model, optimizers = usual(start)
    side = torch.cuda.Stream()

    def learn(batch):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            engine.backward(mse(model, batch))

    return train(engine, model, optimizers, learn=learn, between=lambda _: torch.cuda.synchronize())


class Recurrent(nn.Module):
    def __init__(self, flattens):
        torch.manual_seed(0)
        super().__init__()
        self.lstm, self.head, self.flattens = nn.LSTM(4, 6, batch_first=True), nn.Linear(6, 2), flattens

    def forward(self, x):
        if self.flattens:
            self.lstm.flatten_parameters()
        return self.head(self.lstm(x)[0][:, -1])


def lstm(start):
    return train(*usual(start, model=Recurrent(flattens=False)), dataset=data(3, 4))


def lstm_that_flattens_its_weights(start):
    return train(*usual(start, model=Recurrent(flattens=True)), dataset=data(3, 4))


def fused_adamw(start):
    return train(*usual(start, lambda parameters: torch.optim.AdamW(parameters, 0.02, fused=True)))


def compiled_by_inductor(start):
    engine, model, optimizers = usual(start)
    fast = torch.compile(model)
    return train(engine, model, optimizers, learn=lambda batch: engine.backward(mse(fast, batch)))


def out_of_memory(start):
    engine, model, optimizers = usual(start, model=mlp())
    if isinstance(engine, Plain):
        return train(engine, model, optimizers)
    torch.cuda.set_per_process_memory_fraction(3e8 / torch.cuda.mem_get_info()[1])

    def learn(batch):
        with engine.survive_out_of_memory():
            torch.empty(len(batch[0]), 200_000_000, dtype=torch.uint8)
            engine.backward(mse(model, batch))

    return train(engine, model, optimizers, learn=learn)


def run(home, script, update, name):
    torch.set_default_device("cuda")
    torch.backends.cudnn.allow_tf32 = False
    engines = []

    def start(*args):
        options = {"update": update, "batch_size": BATCH, "epochs": EPOCHS, "micro_batch": MICRO}
        engines.append(dsparam.initialize(*args, job_dir=home / "job", **options) if update else Plain(*args))
        return engines[0]

    result = state_of(script(start))
    torch.save(result if update else (result, engines[0].first), home / name)


@pytest.mark.parametrize("update", ["workers", "daemons"])
@pytest.mark.parametrize(
    "script",
    [
        on_a_side_stream,
        lstm,
        lstm_that_flattens_its_weights,
        fused_adamw,
        compiled_by_inductor,
        out_of_memory,
    ],
)
def test_a_script_for_cuda_does_what_it_does_in_one_process(make_job, device, script, update):
    job = make_job({"gradient_clipping": 0, "dsparam": {"shuffle": False}})
    head = job.listening("--workers=2", f"--device={device}")
    workers = [job.fork(run, job.home, script, update, name) for name in "ab"]
    for process in [job.fork(run, job.home, script, None, "plain"), *workers, head]:
        process.exits(0)
    assert len(job.steps) == STEPS and head.log.count("moves from GPU to GPU") >= 2
    want, first = torch.load(job.home / "plain", map_location="cpu")
    for name in "ab":
        assert distance(torch.load(job.home / name, map_location="cpu"), want, first) < 1e-4
