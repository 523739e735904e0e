"""Under the launcher, every Trainer gets the job's strategy in place of the script's."""

import functools
from typing import Any

from .._worker import log
from .._world import World
from ._checks import refuse
from ._package import pl
from ._strategy import DsparamStrategy, follow_role


def _check_strategy(strategy: Any) -> None:
    """DDP means only that there are several workers."""
    if isinstance(strategy, str):
        is_plain = strategy in ("auto", "single_device") or strategy.startswith("ddp")
    else:
        is_plain = type(strategy) in (pl.strategies.DDPStrategy, pl.strategies.SingleDeviceStrategy)
    if not is_plain:
        name = strategy if isinstance(strategy, str) else type(strategy).__name__
        raise refuse(f"strategy={name}", 'every worker holds the whole model; use "auto" or "ddp"')


def install(world: World) -> None:
    stock = pl.Trainer.__init__

    @functools.wraps(stock)
    def init(trainer: pl.Trainer, **options: Any) -> None:
        if not isinstance(strategy := options.get("strategy", "auto"), DsparamStrategy):
            _check_strategy(strategy)
            devices = options.get("devices")
            count = (
                len(devices)
                if isinstance(devices, list | tuple)
                else devices
                if isinstance(devices, int)
                else 1
            )
            if (count := count * options.get("num_nodes", 1)) > 1 and count != world.size:
                log.warning(
                    "dsparam: warning: the script asks for %d devices, but its batch is that of dsrun's %d "
                    "workers",
                    count,
                    world.size,
                )
            options |= {"strategy": DsparamStrategy(), "devices": 1, "num_nodes": 1}
            options["strategy"].is_the_scripts = False
        stock(trainer, **options)
        follow_role(world)

    pl.Trainer.__init__ = init  # type: ignore[method-assign, assignment]
    pl.Trainer.num_devices = property(lambda _: world.apparent_size)  # type: ignore[method-assign, assignment]
    world.on_role.append(functools.partial(follow_role, world))
    follow_role(world)
