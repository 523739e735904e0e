"""What only CUDA does to a PyTorch worker: streams, cuDNN, fused kernels and a memory that runs out."""

import contextlib
import copy
import json
import shutil
import sys

import dsparam
import pytest
import test_early_push
import torch
import torch_gpus
from dsparam._binding import Binding
from habits import (
    BATCH,
    EPOCHS,
    MICRO,
    STEPS,
    Plain,
    channels_last,
    data,
    distance,
    mlp,
    mse,
    sparse_adam,
    state_of,
    train,
    usual,
)
from rig import BUILD, PREFIX
from safetensors.torch import load_file
from torch import nn

pytestmark = pytest.mark.pytorch_on_gpu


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


def evaluates_around_a_hold(start):
    """Nothing waits for the forward passes, which read the parameters."""
    engine, model, optimizers = usual(start)

    @torch.no_grad()
    def evaluate(_):
        model(torch.ones(4))
        with contextlib.nullcontext() if isinstance(engine, Plain) else engine.hold():
            model(torch.ones(4))

    return train(engine, model, optimizers, after=evaluate)


def tied_and_partly_in_fp64(start):
    model = nn.Sequential(mlp(), nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
    model[3].weight = model[1].weight
    model.scale = nn.Parameter(torch.ones(2, dtype=torch.float64))
    model.register_forward_hook(lambda module, _, output: output * module.scale.float())
    train(*usual(start, lambda parameters: torch.optim.Adagrad(parameters, 0.1), model))
    assert model[3].weight is model[1].weight
    return model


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
    assert all(t.is_cuda for t in result.values())
    torch.save(result if update else (result, engines[0].first), home / name)


CONFIG = {"gradient_clipping": 0, "dsparam": {"shuffle": False}}


def check(job, script, update, env=None):
    """Two workers, which get `env`, must end as one plain process does. Returns the head and the workers."""
    head = job.listening("--workers=2", "--device=cuda")
    workers = [job.fork(run, job.home, script, update, name, env=env) for name in "ab"]
    for process in [job.fork(run, job.home, script, None, "plain"), *workers, head]:
        process.exits(0)
    assert len(job.steps) == STEPS
    want, first = torch.load(job.home / "plain", map_location="cpu")
    for name in "ab":
        assert distance(torch.load(job.home / name, map_location="cpu"), want, first) < 1e-4
    return head, workers


def warnings_of(worker):
    return [line for line in worker.log.splitlines() if "dsparam: warning" in line]


@pytest.mark.sample(
    "on_a_side_stream-daemons",
    "evaluates_around_a_hold-daemons",
    "tied_and_partly_in_fp64-daemons",
    "lstm_that_flattens_its_weights-workers",
    "lstm_that_flattens_its_weights-daemons",
    "out_of_memory-daemons",
)
@pytest.mark.parametrize("update", ["workers", "daemons"])
@pytest.mark.parametrize(
    "script",
    [
        on_a_side_stream,
        evaluates_around_a_hold,
        tied_and_partly_in_fp64,
        lstm,
        lstm_that_flattens_its_weights,
        fused_adamw,
        compiled_by_inductor,
        out_of_memory,
    ],
)
def test_a_script_for_cuda_does_what_it_does_in_one_process(make_job, script, update):
    job = make_job(CONFIG)
    if job.env and script is compiled_by_inductor:
        pytest.skip("Inductor needs a real GPU")
    head, workers = check(job, script, update)
    assert head.log.count("moves from GPU to GPU") >= 2 and not any(map(warnings_of, workers))


LOCAL = {
    "local_steps": 3,
    "outer_optimizer": {"lr": 1, "momentum": 0},
}  # A lone worker's change is kept whole.


@pytest.mark.sample("lstm_that_flattens_its_weights-workers", "on_a_side_stream-daemons")
@pytest.mark.parametrize("update", ["workers", "daemons"])
@pytest.mark.parametrize("script", [on_a_side_stream, lstm_that_flattens_its_weights, fused_adamw])
def test_local_steps_of_a_lone_worker_are_those_of_one_process(make_job, script, update):
    job = make_job(CONFIG | {"dsparam": CONFIG["dsparam"] | LOCAL})
    processes = [job.fork(run, job.home, script, *args) for args in ((None, "plain"), (update, "a"))]
    for process in [*processes, job.daemon("--device=cuda")]:
        process.exits(0)
    want, first = torch.load(job.home / "plain", map_location="cpu")
    assert len(job.steps) < job.steps[-1]["step"] == STEPS
    assert distance(torch.load(job.home / "a", map_location="cpu"), want, first) < 1e-4


def run_waiting_for_one_stream(*args):
    Binding.synchronize = lambda _: torch.cuda.current_stream().synchronize()
    run(*args)


def test_the_emulator_ends_a_worker_that_does_not_wait_for_every_stream(make_job):
    job = make_job(CONFIG)
    if torch_gpus.has_real_gpu():
        pytest.skip("forked processes have the real GPU")
    job.daemon("--device=cuda")
    worker = job.fork(run_waiting_for_one_stream, job.home, on_a_side_stream, "daemons", "a")
    assert "dsp_worker_report() was called while aten.add_.Tensor was pending" in worker.exits(70).log


def push_early(home, update, waits):
    if not waits:
        torch.cuda.Event.synchronize = lambda _: None
    test_early_push.run(home, "usual", update, True, "cuda")


@pytest.mark.sample("daemons")
@pytest.mark.parametrize("update", ["workers", "daemons"])
def test_a_gradient_leaves_early_only_when_the_gpu_has_done_with_it(make_job, update):
    job = make_job(CONFIG)
    job.daemon("--data-path=messages")
    assert (
        json.loads(job.fork(push_early, job.home, update, True).exits(0).out) == [4] * test_early_push.STEPS
    )
    if not torch_gpus.has_real_gpu():
        job = make_job(CONFIG)
        job.daemon("--data-path=messages")
        assert (
            "dsp_worker_push_early() was called"
            in job.fork(push_early, job.home, update, False).exits(70).log
        )


def test_a_new_interpreter_gets_its_gpus_by_the_environment_alone(make_job):
    job = make_job({}, env=torch_gpus.environment(2, CUDA_VISIBLE_DEVICES="1,0"))
    script = "import torch; print(torch.cuda.device_count(), torch.arange(3, device='cuda') * 2)"
    assert job.start(sys.executable, "-c", script).exits(0).out == "2 tensor([0, 2, 4], device='cuda:0')\n"


# Without a CUDA module that works.


@pytest.mark.sample("missing-channels_last-daemons", "broken-lstm-workers")
@pytest.mark.parametrize(
    "fault, script, update",
    [
        ("missing", channels_last, "daemons"),
        ("missing", sparse_adam, "workers"),
        ("missing", out_of_memory, "daemons"),
        ("broken", lstm, "workers"),
        ("broken", on_a_side_stream, "daemons"),
    ],
)
def test_a_model_on_a_gpu_trains_through_the_host_and_is_told_why(make_job, fault, script, update):
    job = make_job(CONFIG)
    library = shutil.copy(PREFIX / "lib/libdsparam.so", job.home)
    if fault == "broken":
        (job.home / "libdsparam-cuda.so").touch()
    head, workers = check(job, script, update, {"DSPARAM_LIBRARY": library, "DSPARAM_CUDA_MODULE": ""})
    why = {"missing": "built without its CUDA module", "broken": f"cannot be loaded ({job.home}/"}[fault]
    for [warning] in map(warnings_of, workers):
        assert "through host memory" in warning and why in warning and "nvcc on the PATH" in warning
    assert "GPU to GPU" not in head.log


def test_the_modules_own_reason_is_passed_on(make_job):
    """The real module finds no driver that it can use, while PyTorch has its emulated GPU."""
    if torch_gpus.has_real_gpu():
        pytest.skip("the real module has a driver")
    env = {"DSPARAM_CUDA_MODULE": str(BUILD / "cuda/libdsparam-cuda.so")}
    for [warning] in map(warnings_of, check(make_job(CONFIG), fused_adamw, "daemons", env)[1]):
        assert "the NVIDIA driver supports CUDA 11.0" in warning and warning.endswith("update the driver")


# Precision.


def run_in_16_bits(home, update, dtype, casts_model):
    """Powers of two are exact in any type, and so is the result."""
    model = nn.Linear(1, 1, bias=False, device="cuda", dtype=dtype if casts_model else None)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    options = {"update": update, "batch_size": 2, "micro_batch": 1, "max_steps": 4}
    engine = dsparam.initialize(model, optimizer, job_dir=home / "job", **options)
    for step in engine.steps(torch.ones(8, 1)):
        for batch in step:
            output = engine(batch.to(model.weight))
            assert output.dtype == dtype
            engine.backward(output.sum())
        optimizer.step()
        optimizer.zero_grad()
    engine.finish()
    print(model.weight.item())


@pytest.mark.sample("fp16-False-daemons", "bf16-True-workers")
@pytest.mark.parametrize("update", ["workers", "daemons"])
@pytest.mark.parametrize("kind, casts_model", [("bf16", False), ("bf16", True), ("fp16", False)])
def test_the_configs_precision_is_used_and_an_overflow_skipped(make_job, kind, casts_model, update):
    job = make_job(CONFIG | {kind: {"enabled": True}})
    head, dtype = job.daemon("--device=cuda"), {"bf16": torch.bfloat16, "fp16": torch.float16}[kind]
    worker = job.fork(run_in_16_bits, job.home, update, dtype, casts_model).exits(0)
    head.exits(0)
    exported = load_file(job.dir / "model/model.safetensors")
    skipped = 2 * (kind == "fp16")  # 65,536 is over fp16's range.
    assert sum(step["skipped"] for step in job.steps) == skipped
    assert float(worker.out) == exported["weight"].item() == -0.5 * (len(job.steps) - skipped)


@pytest.mark.sample("fp16-False-daemons", "fp16-False-workers", "bf16-True-workers")
@pytest.mark.parametrize("update", ["workers", "daemons"])
@pytest.mark.parametrize("kind, casts_model", [("bf16", False), ("bf16", True), ("fp16", False)])
def test_under_local_steps_a_worker_skips_its_own_overflows(make_job, kind, casts_model, update):
    job = make_job(CONFIG | {kind: {"enabled": True}, "dsparam": LOCAL})
    head, dtype = job.daemon("--device=cuda"), {"bf16": torch.bfloat16, "fp16": torch.float16}[kind]
    worker = job.fork(run_in_16_bits, job.home, update, dtype, casts_model).exits(0)
    head.exits(0)
    exported = load_file(job.dir / "model/model.safetensors")
    assert float(worker.out) == exported["weight"].item() == (-1 if kind == "fp16" else -2)
    assert not any(step["skipped"] for step in job.steps)


# Buffers.


def count_downloads(home, layers):
    """Prints how many the first micro-batch takes."""
    model = nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(layers))).cuda()
    twin, stock, counts = copy.deepcopy(model), torch.Tensor.cpu, []
    optimizer = torch.optim.SGD(model.parameters(), 0)
    engine = dsparam.initialize(model, optimizer, job_dir=home / "job", batch_size=4, max_steps=2)
    torch.Tensor.cpu = lambda t: counts.append(counts.pop() + t.is_cuda) or stock(t)
    counts.append(0)
    for batch in engine.loader(torch.arange(16.0).view(8, 2).square()):
        counts.append(0)
        twin(batch.cuda())
        engine.backward(engine(batch.cuda()).sum())
        engine.step()
    engine.finish()
    torch.save(twin.state_dict(), home / "twin")
    print(counts[1])


def test_small_buffers_come_down_in_one_copy(make_job):
    counts = []
    for layers in (1, 5):
        job = make_job(CONFIG)
        head = job.daemon("--device=cuda")
        counts.append(int(job.fork(count_downloads, job.home, layers).exits(0).out))
        head.exits(0)
        want = torch.load(job.home / "twin", map_location="cpu")
        assert {k: v.tolist() for k, v in job.weights.items()} == {k: v.tolist() for k, v in want.items()}
    assert counts[0] == counts[1] > 0
