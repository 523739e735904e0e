"""How much of its GPU a PyTorch worker takes, by the emulator's accounts."""

import json

import dsparam
import emulator
import pytest
import torch
import torch_gpus
from dsparam._tensors import Tensors
from torch import nn

pytestmark = pytest.mark.pytorch_on_gpu

MIB = 1 << 20
TENSOR, TENSORS = 4 * MIB, 16
MODEL = TENSOR * TENSORS
LIBRARYS_OWN = 24 * MIB  # Whatever the model's size.


def make_job_on_a_machine(make_job, tmp_path, **settings):
    """Its daemon is on the CPU, so the worker has the GPU to itself."""
    if torch_gpus.has_real_gpu():
        pytest.skip("forked processes have the real GPU")
    (machine := tmp_path / "machine").mkdir()
    job = make_job({}, env={"DSPARAM_EMULATED_MACHINE": str(machine), **settings})
    job.daemon("--data-path=messages")
    return job, machine


def make_model():
    """It has tied weights and gradients left over, and its optimizer has a state from the start."""
    values = [torch.full((TENSOR // 4,), i + 1.0, device="cuda") for i in range(TENSORS)]
    model = nn.ParameterList(values)
    model.append(model[0])
    model[1].sum().backward()
    return model, torch.optim.Adagrad(model.parameters())


def assert_intact(model, optimizer):
    assert [(p.min().item(), p.max().item()) for p in model.parameters()] == [
        (i + 1, i + 1) for i in range(TENSORS)
    ]
    assert model[0] is model[TENSORS]
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))


def measure(job_dir, machine):
    model, optimizer = make_model()
    (machine / "peak-0").write_text("")
    dsparam.initialize(model, optimizer, job_dir=job_dir)
    figures = emulator.peak_bytes(machine)[0], emulator.used_bytes(machine)[0], torch.cuda.memory_reserved()
    assert_intact(model, optimizer)
    assert all(p.is_cuda for p in model.parameters())
    print(json.dumps(figures))


def test_the_gpu_never_has_the_parameters_twice(make_job, tmp_path, record_property):
    job, machine = make_job_on_a_machine(make_job, tmp_path)
    peak, steady, in_torchs_cache = json.loads(job.fork(measure, job.dir, machine).exits(0).out)
    record_property("peak_mib", peak / MIB)
    assert 2 * MODEL <= steady <= 2 * MODEL + LIBRARYS_OWN
    assert peak <= steady + TENSOR and in_torchs_cache <= 2 * MIB


def interrupt_binding(job_dir):
    model, optimizer = make_model()
    stock = Tensors._bind

    def bind(tensors, index, *args):
        if index == TENSORS // 2:
            raise KeyboardInterrupt
        return stock(tensors, index, *args)

    Tensors._bind = bind
    with pytest.raises(KeyboardInterrupt):
        dsparam.initialize(model, optimizer, job_dir=job_dir)
    assert_intact(model, optimizer)
    assert all(p.is_cuda and optimizer.state[p]["sum"].is_cuda for p in model.parameters())


def test_a_failure_halfway_leaves_the_model_on_its_gpu(make_job, tmp_path):
    job, _ = make_job_on_a_machine(make_job, tmp_path)
    job.fork(interrupt_binding, job.dir).exits(0)


def overfill(job_dir):
    model = nn.ParameterList([torch.ones(MODEL // 4)]).cuda()
    with pytest.raises(dsparam.DsparamError, match="out of memory"):
        dsparam.initialize(model, job_dir=job_dir)
    assert model[0].eq(1).all()
    print(model[0].device.type)


def test_a_model_that_fits_only_once_is_refused_and_keeps_its_values(make_job, tmp_path):
    job, _ = make_job_on_a_machine(make_job, tmp_path, DSPARAM_EMULATED_MIB="120")
    worker = job.fork(overfill, job.dir).exits(0)
    assert (worker.out == "cpu\n") == ("some parameters are left on the CPU" in worker.log)
