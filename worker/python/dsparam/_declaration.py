"""Declares a model to its job, for one place of the update or the other, and makes the Member for that."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from . import _optimizer, _settings
from ._leftovers import DefaultClipping
from ._local_tensors import LocalTensors
from ._local_update import LocalUpdate
from ._member import Member
from ._own_tensors import OwnTensors
from ._own_update import OwnUpdate
from ._param_groups import ParamGroups
from ._tensors import Tensors
from ._worker import Worker


def updates_on_workers(update: str | None, config: Mapping[str, Any]) -> bool:
    if update not in (None, "daemons", "workers"):
        raise ValueError(f'update is "daemons" or "workers", not {update!r}')
    configured = str(_settings.get("dsparam.update", config) or update or "daemons").lower()
    if update and configured != update:
        raise ValueError(
            f'the script has update="{update}", and the config has "{configured}"; make them agree'
        )
    return configured == "workers"


def for_daemons(
    worker: Worker,
    model: nn.Module,
    optimizers: list[Optimizer],
    schedulers: list[Any],
    caps: dict[str, Any],
    offer: dict[str, Any],
    defaults: dict[str, Any],
) -> Member:
    if len(optimizers) > 1 or len(schedulers) > 1:
        raise ValueError(
            'the daemons run one optimizer and one scheduler; for several, pass update="workers"'
        )
    optimizer = optimizers[0] if optimizers else None
    kind, groups = _optimizer.describe(optimizer, bool(schedulers)) if optimizer else ("", [])
    schedule = _optimizer.Schedule(schedulers[0], optimizer) if optimizer and schedulers else None
    if schedule and worker.config.get("scheduler"):
        raise ValueError('there is an lr_scheduler, and a "scheduler" in the config: keep one')
    if schedule and worker.is_guest:
        raise ValueError(
            "a guest may only train, so it cannot give the daemons its lr_scheduler's rates: put the "
            'schedule in the job\'s config, or pass update="workers"'
        )
    if optimizer:
        offer["optimizer"] = {"type": kind, "params": groups[0]}
    tensors = Tensors(model, optimizer)
    tensors.declare(worker, groups, offer, defaults)
    member = Member(
        worker, tensors, ParamGroups(optimizer, schedule, bool(worker.config.get("scheduler"))), caps
    )
    member.add_callback(DefaultClipping(worker.config, offer))
    return member


def for_workers(
    worker: Worker,
    model: nn.Module,
    optimizers: list[Optimizer],
    schedulers: list[Any],
    caps: dict[str, Any],
    offer: dict[str, Any],
    defaults: dict[str, Any],
) -> Member:
    update = (
        LocalUpdate(worker, LocalTensors(model), optimizers, schedulers)
        if worker.local_steps
        else OwnUpdate(worker, OwnTensors(model), optimizers, schedulers)
    )
    update.tensors.declare(worker, offer, defaults)
    return Member(worker, update.tensors, ParamGroups(None, None, False), caps, update)
