"""`python -m dsparam SCRIPT.py` runs an unchanged script as a worker. docs/scripts.md is the manual.

It finds the job, has each framework's adapter installed when the script imports that framework, and runs the
script. What no adapter would make right is refused here.
"""

import importlib
import os
import random
import runpy
import sys
import sysconfig
import traceback
from typing import Any

import numpy as np

from . import _connection
from ._connection import Connection
from ._library import DsparamError, Restart, Status
from ._output import Output, take_failure_pipe
from ._patching import when_imported
from ._world import World

_USAGE = "Usage: python -m dsparam SCRIPT.py [ARGUMENT]...\n       python -m dsparam -m MODULE [ARGUMENT]..."
_ADAPTERS = {
    "accelerate": "dsparam.accelerate",
    "transformers.training_args": "dsparam.hf._arguments",
    "transformers.trainer": "dsparam.hf._launch",
    "lightning.pytorch": "dsparam.lightning._launch",
    "pytorch_lightning": "dsparam.lightning._launch",
}
_TORCHRUNS = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_OWN_LOOP = (
    "dsrun runs scripts unchanged if they train with transformers' Trainer, Accelerate or Lightning. A loop "
    "of your own needs a few lines of dsparam.initialize(): see docs/guides/own-loop.md"
)


def _prepare_torch(world: World, seed: int) -> None:
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def refuse_group(*_: Any, **_options: Any) -> None:
        raise DsparamError(f"init_process_group(), as for DDP or FSDP, needs ranks in lockstep. {_OWN_LOOP}")

    def refuse_step(optimizer: Any, *_: Any) -> None:
        if not world.engine:
            raise DsparamError(
                f"{type(optimizer).__name__}.step() would train this worker alone. {_OWN_LOOP}. With "
                "Accelerate, prepare the loader and the optimizer, and call accelerator.backward(loss)"
            )

    torch.manual_seed(seed)
    torch.distributed.init_process_group = torch.distributed.distributed_c10d.init_process_group = (
        refuse_group
    )
    register_optimizer_step_pre_hook(refuse_step)


def _warn_of_ranks(world: World) -> None:
    """A default would make every worker rank 0 of 1. The frameworks' own reads are meant to find that."""
    stock = type(os.environ).__getitem__
    libraries = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib")} | {"<frozen"})

    def get(environment: Any, name: str) -> Any:
        if name in _TORCHRUNS:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
                frame = frame.f_back
            path = frame.f_code.co_filename
            if not path.startswith(libraries) and "-packages/" not in path:
                world.warn_once(
                    f"{path}:{frame.f_lineno} reads {name}, which is not set, since a job has no fixed "
                    "ranks. Ask the framework instead, as with is_main_process or world_size"
                )
        return stock(environment, name)

    type(os.environ).__getitem__ = get  # type: ignore[method-assign]


def _prepare(world: World) -> None:
    """A script without a seed gets one, so that all workers build the same model and split the data alike."""
    seed = world.seed
    if world.size > 1:
        _warn_of_ranks(world)
    random.seed(seed)
    np.random.seed(seed)
    when_imported("torch", lambda: _prepare_torch(world, seed))
    for package, adapter in _ADAPTERS.items():
        when_imported(package, lambda adapter=adapter: importlib.import_module(adapter).install(world))  # type: ignore[misc]


def _run(world: World, words: list[str]) -> None:
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[0] = words, os.path.dirname(os.path.realpath(words[0]))
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as request:
        if request.code not in (None, 0):
            raise
    world.end_script()


def _describe(error: Exception) -> str:
    """The traceback begins in the script, as it would under `python`. The job's refusal of the whole
    worker has nothing to do with a line of it."""
    if isinstance(error, DsparamError) and error.code in (Status.KEY, Status.MISMATCH):
        return f"dsparam: error: {error}\n"
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
        entry = entry.tb_next
    text = "".join(traceback.format_exception(type(error), error, entry))
    if isinstance(error, KeyError) and error.args in [(name,) for name in _TORCHRUNS]:
        text += f"dsparam: a job has no fixed ranks, so torchrun's variables are not set. {_OWN_LOOP}\n"
    return text


def _fail(world: World, output: Output, error: BaseException) -> int:
    """Returns the exit status. A refusal's is 2, since running the script again would not help."""
    for handler in world.on_error:
        error = handler(error)
    why = (
        "".join(traceback.format_exception_only(error)).strip()
        if isinstance(error, Exception)
        else "its script has exited"
    )
    world.connection.worker.call_unchecked("abandon", why[:200].encode(errors="replace"))
    if world.engine:
        world.engine.close()
    if isinstance(error, Exception):
        when = (
            f"dsparam: the script has failed after step {world.engine.global_steps}:\n"
            if world.engine
            else ""
        )
        output.report_failure(when + _describe(error))
        return 2 if isinstance(error, DsparamError) and error.code in (Status.INPUT, Status.MISMATCH) else 1
    if isinstance(error, Restart):
        output.report_failure(f"dsparam: {error.why}\n")
        return os.EX_TEMPFAIL
    if not isinstance(error, SystemExit):
        raise error
    is_status = isinstance(error.code, int | None)
    if error.code:
        output.report_failure(output.read_unseen() if is_status else f"{error.code}\n")
    return int(error.code or 0) if is_status else 1


def main() -> None:
    words = sys.argv[1:]
    if not words or (words[0].startswith("-") and (words[0] != "-m" or len(words) < 2)):
        print(_USAGE, file=sys.stderr)
        sys.exit(2)
    failures = take_failure_pipe()
    try:
        world = World(Connection())
    except DsparamError as error:
        print(f"dsparam: error: {error}", file=sys.stderr)
        sys.exit(2 if error.code == Status.INPUT else 1)
    _connection.launched = world.connection
    output = Output(world, os.environ.get("DSPARAM_WORKER_NAME", f"worker-{os.getpid()}"), failures)
    _prepare(world)
    try:
        _run(world, words)
    except BaseException as error:
        sys.exit(_fail(world, output, error))
