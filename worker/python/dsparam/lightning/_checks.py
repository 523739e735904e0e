"""What a Trainer may ask for that a job cannot do. Each is refused by name."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler

from . import _private
from ._package import MisconfigurationException, fabric, is_overridden, pl

_PRECISIONS = ("32-true", "bf16-mixed", "bf16-true", "16-mixed", "16-true")
_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step", "on_before_zero_grad")
_UPDATE_HOOKS = ("optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping")
_ON_WORKERS = "set dsparam.update to workers"
_ONE_DATA_SET = "the job trains on all of one data set; pass a Subset, or set max_steps"
_REFUSED_CALLBACKS = {
    "GradientAccumulationScheduler": "a step keeps its size; or use dsparam.batch_schedule",
    "BatchSizeFinder": "run it without dsparam",
    "LearningRateFinder": "run it without dsparam",
}
_WORKERS_CALLBACKS = {
    "StochasticWeightAveraging": f"use dsparam.ema_decay, or {_ON_WORKERS}",
    "WeightAveraging": f"use dsparam.ema_decay, or {_ON_WORKERS}",
    "BaseFinetuning": f"the daemons' trained tensors are fixed; {_ON_WORKERS}",
    "ModelPruning": "only the daemon changes parameters",
}


def refuse(what: str, why: str) -> MisconfigurationException:
    return MisconfigurationException(f"DsparamStrategy does not support {what}: {why}")


def _refuse_found(*cases: tuple[Any, str, str]) -> None:
    for found, what, why in cases:
        if found:
            raise refuse(what, why)


def _refuse_callbacks(listeners: Iterable[pl.Callback], advice: Mapping[str, str]) -> None:
    for callback in listeners:
        for name, why in advice.items():
            if isinstance(callback, getattr(pl.callbacks, name, ())):
                raise refuse(type(callback).__name__, why)


def check_trainer(trainer: Any) -> None:
    module, has_parameter = trainer.lightning_module, pl.utilities.signature_utils.is_param_in_hook_signature
    _refuse_found(
        (trainer.overfit_batches, "overfit_batches", _ONE_DATA_SET),
        (trainer.reload_dataloaders_every_n_epochs, "reload_dataloaders_every_n_epochs", _ONE_DATA_SET),
        (trainer.num_nodes > 1, "num_nodes", "start workers with dsrun --nodes"),
        (_private.syncs_batch_norms(trainer), "sync_batchnorm", "workers are not in lockstep"),
        (trainer.precision not in _PRECISIONS, f"precision={trainer.precision}", f"use one of {_PRECISIONS}"),
        (
            has_parameter(module.training_step, "dataloader_iter", explicit=True),
            "training_step(dataloader_iter)",
            "take one batch",
        ),
        (is_overridden("backward", module), f"{type(module).__name__}.backward", "the job weighs each loss"),
    )
    _refuse_callbacks(trainer.callbacks, _REFUSED_CALLBACKS)


def check_for_daemons(trainer: Any) -> None:
    module, interval = trainer.lightning_module, trainer.val_check_interval
    why = f"only the daemon has the step's gradient, and it makes the update; {_ON_WORKERS}"
    _refuse_found(
        (trainer.fast_dev_run, "fast_dev_run", _ONE_DATA_SET),
        (repr(trainer.limit_train_batches) != "1.0", "limit_train_batches", _ONE_DATA_SET),
        (trainer.ckpt_path, "ckpt_path in fit()", "to resume, start the job on its directory again"),
        (trainer.gradient_clip_algorithm == "value", "gradient_clip_algorithm='value'", "clip by norm"),
        (
            (isinstance(interval, float) and interval != 1)
            or (isinstance(interval, int) and interval % trainer.accumulate_grad_batches),
            f"val_check_interval={interval}",
            "give a whole number of batches that is a multiple of accumulate_grad_batches",
        ),
        (not module.automatic_optimization, "manual optimization", why),
        *(
            (is_overridden(hook, module), f"{type(module).__name__}.{hook}", why)
            for hook in _UPDATE_HOOKS + _GRADIENT_HOOKS
        ),
    )
    _refuse_callbacks(trainer.callbacks, _WORKERS_CALLBACKS)
    for callback in trainer.callbacks:
        _refuse_found(
            *(
                (is_overridden(hook, callback), f"{type(callback).__name__}.{hook}", why)
                for hook in _GRADIENT_HOOKS
            )
        )


def is_leased(loader: Any) -> bool:
    """Distinguishes map-style data from a stream, and refuses what is neither."""
    is_several = isinstance(loader, pl.utilities.CombinedLoader | Mapping | Sequence)
    if is_several or not isinstance(loader, Iterable):
        raise refuse(f"a {type(loader).__name__} as training data", "pass one DataLoader or one stream")
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    if loader.batch_size is None or type(loader.batch_sampler) is not BatchSampler:
        raise refuse(
            "map-style data with a batch_sampler, or without a batch_size",
            "the job makes the batches; for a token budget, give the strategy lengths and max_tokens",
        )
    sampler: Any = loader.sampler
    if (
        type(sampler) not in (SequentialSampler, RandomSampler)
        or getattr(sampler, "replacement", False)
        or len(sampler) != fabric.utilities.data.sized_len(loader.dataset)
    ):
        raise refuse(f"this {type(sampler).__name__}", "an epoch has every sample once; use shuffle=")
    return True
