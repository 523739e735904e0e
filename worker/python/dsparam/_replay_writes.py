"""Keeps a script that is replaying past steps from saving its untrained model over what the job has written.

A script for one process has no reason to ask whether it is the main one. Nor does a replay have anything new
to write, so its saves are dropped, and so is what it writes to files that exist.
"""

import builtins
import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ._patching import patched


@contextlib.contextmanager
def dropped() -> Iterator[None]:
    stock_open, stock_save = builtins.open, torch.save

    def open_unless_written(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        is_written = (
            not {"w", "a"}.isdisjoint(mode) and isinstance(file, str | os.PathLike) and os.path.isfile(file)
        )
        return stock_open(os.devnull if is_written else file, mode, *args, **options)

    def save_unless_to_path(value: Any, f: Any, *args: Any, **options: Any) -> None:
        if not isinstance(f, str | os.PathLike):
            stock_save(value, f, *args, **options)

    with contextlib.ExitStack() as stack:
        stack.enter_context(patched(builtins, open=open_unless_written))
        stack.enter_context(patched(io, open=open_unless_written))
        stack.enter_context(patched(torch, save=save_unless_to_path))
        if safetensors := sys.modules.get("safetensors.torch"):
            stack.enter_context(patched(safetensors, serialize_file=lambda *_, **__: None))
        yield
