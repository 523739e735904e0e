"""Python runs this at its start if this directory is on PYTHONPATH. It puts PyTorch on the emulated GPUs
whenever that is imported, so a program which never imports it pays nothing."""

import importlib.util
import os
import sys

import emulated_torch


class TorchFinder:
    def find_spec(self, name, _path, _target=None):
        if name != "torch" or self.is_finding:
            return None
        self.is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_finding = False
        if spec:
            stock = spec.loader.exec_module

            def exec_module(module):
                emulated_torch.load_runtime(os.environ["DSPARAM_EMULATED_TORCH"])
                stock(module)
                emulated_torch.install()

            spec.loader.exec_module = exec_module
        return spec

    is_finding = False


if os.environ.get("DSPARAM_EMULATED_TORCH"):
    sys.meta_path.insert(0, TorchFinder())
