"""What PyTorch does on a GPU, and has no kernel for on the CPU."""

import os

import torch

from .kernels import register, run_on_cpu

aten = torch.ops.aten


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _flatten_weights(weights, *_):
    """As for cuDNN, an RNN's weights are moved into one new buffer."""
    flat = torch.cat([weight.detach().flatten() for weight in weights])
    for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
        weight.set_(part.view_as(weight))
    return flat


def _softmax(op):
    return lambda x, dim, half_to_float: run_on_cpu(op, x.float() if half_to_float else x, dim, False)


def _softmax_backward(op):
    return lambda slope, output, dim, dtype: run_on_cpu(op, slope, output, dim, slope.dtype).to(dtype)


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    backends = torch.backends
    backends.cudnn.enabled = False
    backends.cudnn.is_acceptable = lambda tensor: tensor.is_cuda  # Only flatten_parameters() asks this.
    backends.cuda.enable_flash_sdp(False)
    backends.cuda.enable_mem_efficient_sdp(False)
    backends.cuda.enable_cudnn_sdp(False)
    torch.cuda._sleep = lambda cycles: None  # Here all work is pending until it is waited for.
    torch._cudnn_rnn_flatten_weight = _flatten_weights

    register("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")
    for name in ("_softmax", "_log_softmax"):
        register(name, _softmax(getattr(aten, name).default))
        name += "_backward_data"
        register(name, _softmax_backward(getattr(aten, name).default))
