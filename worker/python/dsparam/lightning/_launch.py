"""Under the launcher, every Trainer gets the job's strategy in place of the script's."""

import functools
import sys
from typing import Any

from .. import lightning
from .._world import World

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _replace_strategy(world: World, options: dict[str, Any]) -> None:
    """DDP means only that there are several workers."""
    from ._checks import refuse
    from ._package import pl
    from ._strategy import DsparamStrategy

    if isinstance(strategy := options.get("strategy", "auto"), DsparamStrategy):
        return
    name = strategy if isinstance(strategy, str) else type(strategy).__name__
    is_plain = type(strategy) in (pl.strategies.DDPStrategy, pl.strategies.SingleDeviceStrategy)
    if not (is_plain or name in ("auto", "single_device") or name.startswith("ddp")):
        raise refuse(f"strategy={name}", 'every worker holds the whole model; use "auto" or "ddp"')

    devices = options.get("devices")
    count = len(devices) if isinstance(devices, list | tuple) else devices if isinstance(devices, int) else 1
    if (count := count * options.get("num_nodes", 1)) > 1 and count != world.size:
        world.warn_once(
            f"the script asks for {count} devices, but its batch is that of dsrun's {world.size} workers"
        )
    options |= {"strategy": DsparamStrategy(), "devices": 1, "num_nodes": 1}
    options["strategy"].is_the_scripts = False


@functools.cache
def _install_in(world: World, package: str) -> None:
    pl = sys.modules[package]
    stock = pl.Trainer.__init__

    def follow_role() -> None:
        pl.utilities.rank_zero_only.rank = world.rank

    @functools.wraps(stock)
    def init(trainer: Any, **options: Any) -> None:
        lightning.package = package
        _replace_strategy(world, options)
        stock(trainer, **options)
        follow_role()

    pl.Trainer.__init__ = init
    pl.Trainer.num_devices = property(lambda _: world.apparent_size)
    world.on_role.append(follow_role)
    follow_role()


def install(world: World) -> None:
    for package in _PACKAGES:
        if hasattr(sys.modules.get(package), "Trainer"):
            _install_in(world, package)
