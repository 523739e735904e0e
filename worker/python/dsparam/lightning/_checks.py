"""What a Trainer may ask for that a job cannot do. Each is refused by name."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler

from ._package import MisconfigurationException, fabric, is_overridden, pl

_PRECISIONS = ("32-true", "bf16-mixed", "bf16-true", "16-mixed", "16-true")
_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step", "on_before_zero_grad")
_UPDATE_HOOKS = ("backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping")
_REFUSED_CALLBACKS = {
    "GradientAccumulationScheduler": "use dsparam.batch_schedule",
    "StochasticWeightAveraging": "use dsparam.ema_decay",
    "WeightAveraging": "use dsparam.ema_decay",
    "BaseFinetuning": "a job's trained tensors are fixed",
    "ModelPruning": "only the daemon changes parameters",
    "BatchSizeFinder": "run it without this strategy",
    "LearningRateFinder": "run it without this strategy",
}


def refuse(what: str, why: str) -> MisconfigurationException:
    return MisconfigurationException(f"DsparamStrategy does not support {what}: {why}")


def check_trainer(trainer: Any) -> None:
    part = "the job trains on all of one data set; pass a Subset, or set max_steps"
    interval = trainer.val_check_interval
    for found, what, why in (
        (trainer.fast_dev_run, "fast_dev_run", part),
        (trainer.overfit_batches, "overfit_batches", part),
        (repr(trainer.limit_train_batches) != "1.0", "limit_train_batches", part),
        (trainer.reload_dataloaders_every_n_epochs, "reload_dataloaders_every_n_epochs", part),
        (trainer.ckpt_path, "ckpt_path in fit()", "to resume, start the job on its directory again"),
        (trainer.num_nodes > 1, "num_nodes", "start workers with dsrun --nodes"),
        (trainer._accelerator_connector._layer_sync, "sync_batchnorm", "workers are not in lockstep"),
        (trainer.gradient_clip_algorithm == "value", "gradient_clip_algorithm='value'", "clip by norm"),
        (trainer.precision not in _PRECISIONS, f"precision={trainer.precision}", f"use one of {_PRECISIONS}"),
        (
            (isinstance(interval, float) and interval != 1)
            or (isinstance(interval, int) and interval % trainer.accumulate_grad_batches),
            f"val_check_interval={interval}",
            "give a whole number of batches that is a multiple of accumulate_grad_batches",
        ),
    ):
        if found:
            raise refuse(what, why)


def check_hooks(module: pl.LightningModule, listeners: Iterable[pl.Callback]) -> None:
    why = "only the daemon has the step's gradient, and it makes the update"
    if not module.automatic_optimization:
        raise refuse("manual optimization", why)
    has_parameter = pl.utilities.signature_utils.is_param_in_hook_signature
    if has_parameter(module.training_step, "dataloader_iter", explicit=True):
        raise refuse("training_step(dataloader_iter)", "take one batch")
    for hook in (*_UPDATE_HOOKS, *_GRADIENT_HOOKS):
        if is_overridden(hook, module):
            raise refuse(f"{type(module).__name__}.{hook}", why)
    for callback in listeners:
        for name, advice in _REFUSED_CALLBACKS.items():
            if isinstance(callback, getattr(pl.callbacks, name, ())):
                raise refuse(type(callback).__name__, advice)
        for hook in _GRADIENT_HOOKS:
            if is_overridden(hook, callback):
                raise refuse(f"{type(callback).__name__}.{hook}", why)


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
