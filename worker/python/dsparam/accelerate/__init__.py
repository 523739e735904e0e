"""The adapter for Accelerate. The launcher installs it, and docs/scripts.md is the manual."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import accelerate
from accelerate import Accelerator, PartialState

from .._patching import mix_in
from .._world import World


def _on_main(world: World) -> Callable[..., Any]:
    def on_main(_state: PartialState, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            return function(*args, **options) if world.is_main else None

        return call

    return on_main


@functools.cache
def install(world: World) -> None:
    """A trainer's own Accelerator stays the stock one, but for who is the main process."""
    from .._adapters import guard_gathered
    from ._accelerator import JobAccelerator, skip_first_batches, watch_lengths

    def broadcast_object_list(objects: list[Any], from_process: int = 0) -> list[Any]:
        objects[:] = world.broadcast(objects, "objects")
        return objects

    def guarded(stock: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(stock)
        def call(*args: Any, **options: Any) -> Any:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            is_the_scripts = not caller.startswith(("accelerate.", "transformers.", "trl."))
            return guard_gathered(world, stock(*args, **options), name, is_the_scripts)

        return call

    for name in ("gather", "reduce"):
        setattr(Accelerator, name, guarded(getattr(Accelerator, name), f"accelerator.{name}"))
        setattr(accelerate.utils, name, guarded(getattr(accelerate.utils, name), name))
    for name in ("is_main_process", "is_local_main_process", "is_last_process"):
        setattr(PartialState, name, property(lambda _: world.is_main))
    PartialState.on_main_process = PartialState.on_local_main_process = PartialState.on_last_process = (
        _on_main(world)
    )
    PartialState.wait_for_everyone = lambda _: world.barrier()
    PartialState.main_process_first = PartialState.local_main_process_first = lambda _: world.main_first(
        "barrier"
    )
    accelerate.skip_first_batches = accelerate.data_loader.skip_first_batches = skip_first_batches
    accelerate.utils.broadcast_object_list = accelerate.utils.operations.broadcast_object_list = (
        broadcast_object_list
    )
    watch_lengths()
    mix_in(Accelerator, lambda _: None if world.is_alone else JobAccelerator)
