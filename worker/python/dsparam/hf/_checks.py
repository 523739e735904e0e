"""What a trainer may ask for that a job cannot do. Each is refused by name, before the first step."""

from collections.abc import Mapping
from typing import Any

import transformers
from torch.utils.data import IterableDataset
from transformers import TrainerCallback

from .._worker import log
from . import _private
from ._plan import sampling

_SPLITS = "every worker holds the whole model"
_ONE_DEVICE = "a worker is one process on one device; start them with dsrun"
_NO_DDP = ("find_unused_parameters", "bucket_cap_mb", "broadcast_buffers", "static_graph", "backend")
_OWN_SAMPLER = (
    "the job deals out the batches of the stock loader. Trainers that sample for themselves, as TRL's GRPO, "
    "RLOO and KTO do, need torchrun, or a loop over engine.steps()"
)
_UNCALLED_METHODS = {
    _private.SAMPLER_METHOD: _OWN_SAMPLER,
    "get_batch_samples": "no worker has all of a step's batches; to weigh them, override count_targets",
}
_UNFIRED_EVENTS = {
    "on_pre_optimizer_step": "only the daemon has a step's gradient; set dsparam.update to workers",
    "on_substep_end": "callbacks count global steps; set dsparam.update to workers",
}


def _refuse_overrides(thing: object, base: type, reasons: Mapping[str, str]) -> None:
    for name, why in reasons.items():
        if getattr(type(thing), name, None) not in (None, getattr(base, name, None)):
            raise ValueError(f"dsparam would never call {type(thing).__name__}.{name}: {why}")


def _refuse_arguments(refusals: Mapping[str, tuple[Any, str]]) -> None:
    for name, (refused, why) in refusals.items():
        if refused:
            raise ValueError(f"dsparam cannot honour this {name} of TrainingArguments: {why}")


def check_trainer(trainer: Any, trial: Any) -> None:
    args = trainer.args
    if trial is not None:
        raise ValueError("dsparam cannot run a hyperparameter_search trial: each needs a job of its own")
    if trainer.engine:
        raise ValueError("train() has run already, and a trainer works for one job")
    _refuse_overrides(trainer, transformers.Trainer, _UNCALLED_METHODS)
    if trainer.train_dataset is None:
        raise ValueError("training needs a train_dataset")
    _refuse_arguments(
        {
            "deepspeed": (
                args.deepspeed,
                "run the script with `dsrun SCRIPT.py`, or give dsrun that file as --config",
            ),
            "fsdp": (args.fsdp, _SPLITS),
            "parallelism_config": (getattr(args, "parallelism_config", None), _SPLITS),
            "world_size": (trainer.accelerator.num_processes > 1, _ONE_DEVICE),
            "n_gpu": (args.n_gpu > 1, _ONE_DEVICE),
            "save_on_each_node": (args.save_on_each_node, "only the main worker saves"),
            "enable_jit_checkpoint": (
                getattr(args, "enable_jit_checkpoint", False),
                "the daemon saves on SIGTERM by itself",
            ),
            "train_sampling_strategy": (
                sampling(args) not in ("random", "sequential", "group_by_length"),
                "it must be random, sequential or group_by_length",
            ),
        }
    )


def check_for_workers(trainer: Any, resumes: bool) -> None:
    args = trainer.args
    _refuse_arguments(
        {
            "ignore_data_skip": (resumes and args.ignore_data_skip, "a job resumes at its place in the data"),
            "optim": (
                "lomo" in args.optim or "layerwise" in args.optim,
                "it updates the model inside each backward pass",
            ),
        }
    )


def check_loader(trainer: Any, loader: Any) -> None:
    """A subclass may make it, as long as it is like the stock one."""
    base = getattr(loader, "base_dataloader", None)
    sampler = getattr(getattr(base, "batch_sampler", None), "sampler", None)
    is_stock = type(sampler).__module__.startswith(("torch.", "accelerate.", "transformers."))
    if not is_stock or base.batch_sampler.batch_size != trainer.args.train_batch_size:  # type: ignore[union-attr]
        raise ValueError(
            f"dsparam cannot use what {type(trainer).__name__}.get_train_dataloader returns: {_OWN_SAMPLER}"
        )


def check_for_daemons(trainer: Any) -> None:
    args, streams = trainer.args, isinstance(trainer.train_dataset, IterableDataset)
    _refuse_overrides(trainer, transformers.Trainer, {"get_train_dataloader": _OWN_SAMPLER})
    needs_indices = "it needs a data set with indices"
    _refuse_arguments(
        {
            "ignore_data_skip": (args.ignore_data_skip, "a job resumes at its place in the data"),
            "dataloader_in_order": (
                not getattr(args, "dataloader_in_order", True),
                "a place in the data needs an order",
            ),
            "accelerator_config.split_batches": (
                args.accelerator_config.split_batches,
                "set the config's train_batch_size",
            ),
            "include_num_input_tokens_seen": (
                args.include_num_input_tokens_seen == "all",
                'the job does not count padding; use "non_padding"',
            ),
            "train_sampling_strategy": (streams and sampling(args) == "group_by_length", needs_indices),
            "auto_find_batch_size": (streams and args.auto_find_batch_size, needs_indices),
            "dataloader_drop_last": (streams and args.dataloader_drop_last, needs_indices),
            "max_steps": (streams and args.max_steps <= 0, "an iterable data set needs a positive one"),
        }
    )
    for name in _NO_DDP:
        if getattr(args, f"ddp_{name}", None) is not None:
            log.warning("dsparam: ddp_%s has no effect, since no model is wrapped in DDP", name)
    for callback in trainer.callback_handler.callbacks:
        _refuse_overrides(callback, TrainerCallback, _UNFIRED_EVENTS)
