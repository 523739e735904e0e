"""What the adapters for frameworks have in common: where the update goes, and how an Order is declared."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import _connection, _settings, engine
from ._batches import tensors_in
from ._library import DsparamError
from ._order import Order
from ._world import Phase, World

ENDLESS = 2**31 - 1
# The daemons would have to know the samples or make the update for these.
_DAEMONS_KEYS = (
    "optimizer",
    "scheduler",
    "curriculum_learning",
    "dsparam.train_batch_tokens",
    "dsparam.batch_schedule",
    "dsparam.ema_decay",
    "dsparam.group_by_length",
)


def updates_on_workers(config: Mapping[str, Any]) -> bool:
    """Under the launcher they do, unless the config is written for the daemons."""
    keys = [key for key in _DAEMONS_KEYS if _settings.get(key, config)]
    given = str(_settings.get("dsparam.update", config) or "").lower()
    if given == "workers" and keys:
        raise DsparamError(
            f"the config's {keys[0]} needs the update on the daemons; take it or dsparam.update out"
        )
    return given == "workers" if given else _connection.launched is not None and not keys


def refuse_local_steps(connection: _connection.Connection) -> None:
    """For a loop that is driven by the job's records, of which there would be one for each round."""
    if connection.worker.local_steps:
        keys = [key for key in _DAEMONS_KEYS if _settings.get(key, connection.config)]
        raise DsparamError(
            "with dsparam.local_steps, a trainer must step its own optimizer; "
            + (f"take {keys[0]} out of the config" if keys else 'set dsparam.update to "workers"')
        )


def initialize(
    world: World,
    model: nn.Module,
    optimizers: list[Any],
    schedulers: list[Any],
    *,
    update: str,
    order: Order | None,
    keeps_batches: bool,
    max_steps: int | None,
    offer: dict[str, Any],
) -> engine.Engine:
    """With `keeps_batches`, a lease is one of the script's batches, since the loss may couple its samples."""
    world.require_no_engine()
    if world.size > 1 and any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        raise DsparamError("SyncBatchNorm needs ranks in lockstep. Use BatchNorm, which sees one batch")
    ours = {"boundary": "samples"} | ({"shuffle": False, "drop_last": False} if order else {})
    return engine.initialize(
        model,
        optimizers,
        [one for one in schedulers if one is not None],
        update=update,
        max_steps=max_steps or ENDLESS,
        whole_micro_batches=bool(order and keeps_batches and order.step_size % order.lease_size == 0),
        offer=offer | {"dsparam": offer.get("dsparam", {}) | ours},
        connection=world.connection,
    )


def guard_gathered(world: World, gathered: Any, name: str, is_the_scripts: bool = True) -> Any:
    """What a micro-batch gathers is its own. That does for a metric, but would change a loss. If the value
    has no gradient, nothing shows which it is for."""
    is_before_backward = (
        world.engine and world.phase is Phase.IN_MICRO_BATCH and not world.engine.has_gradient
    )
    if (
        world.size > 1
        and is_the_scripts
        and is_before_backward
        and not any(t.requires_grad for t in tensors_in(gathered))
    ):
        world.warn_once(
            f"{name}() sees only this worker's batch, since workers are not in lockstep. If the loss depends "
            "on it, as on a count of all ranks' tokens, the training differs from DDP's"
        )

    def refuse(_: Tensor) -> None:
        raise DsparamError(
            f"the loss depends on {name}(), but workers are not in lockstep, so it would see one batch and "
            "not every rank's. Compute it from this batch alone, and raise the batch size"
        )

    def guard(t: Tensor) -> Tensor:
        if t.requires_grad:
            (t := t.view_as(t)).register_hook(refuse)  # type: ignore[no-untyped-call]
        return t

    is_due = world.size > 1 and world.phase is not Phase.ENDED and torch.is_grad_enabled()
    return torch.utils._pytree.tree_map_only(Tensor, guard, gathered) if is_due else gathered
