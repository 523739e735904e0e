"""TrainingArguments in the daemons' terms: how long the job is, and the offer to its config."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers import TrainingArguments


def sampling(args: TrainingArguments) -> str:
    return (
        "group_by_length"
        if getattr(args, "group_by_length", False)
        else str(getattr(args, "train_sampling_strategy", "random"))
    )


def _number(value: Any) -> int | None:
    """A config may spell a number as a string."""
    return None if value is None or str(value).lower() == "auto" else int(float(value))


def _is_default(args: TrainingArguments, name: str) -> bool:
    """An argument at its default may never have been given, so the config may override it."""
    return bool(getattr(args, name) == args.__dataclass_fields__[name].default)


def optimizer_of(args: TrainingArguments, config: Mapping[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """As under DeepSpeed, the config may name the optimizer, and has the options that no argument has."""
    section = config.get("optimizer") or {}
    kind, params = str(section.get("type")).lower(), section.get("params") or {}
    if args.optim_args or not (_is_default(args, "optim") or args.optim == kind):
        return None

    def switch(key: str, default: bool) -> bool:
        return {"true": True, "false": False}.get(str(params.get(key)).lower(), default)

    def numbers(*keys: str) -> dict[str, float]:
        given = {key: float(params[key]) for key in keys if str(params.get(key, "auto")).lower() != "auto"}
        return given | {"lr": args.learning_rate}

    if kind == "sgd":
        return torch.optim.SGD, numbers("momentum", "dampening") | {"nesterov": switch("nesterov", False)}
    if kind == "adagrad":
        return torch.optim.Adagrad, numbers("eps", "lr_decay", "initial_accumulator_value")
    if kind == "adam":
        options = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        return torch.optim.Adam, numbers() | options | {"decoupled_weight_decay": switch("adam_w_mode", True)}
    return None


def _steps_under_budget(lengths: Any, budget: int) -> int:
    """Cuts an epoch as the head does, though in another order, which is the same on every worker."""
    ends = np.cumsum(np.random.RandomState(0).permutation(lengths), dtype=np.int64)
    steps = taken = 0
    while taken < len(ends):
        limit = budget + (ends[taken - 1] if taken else 0)
        steps, taken = steps + 1, max(taken + 1, int(np.searchsorted(ends, limit, side="right")))
    return steps


class Plan:
    """The size of a step and the number of steps. `lengths` is None for a stream. With `by_samples`, the
    config's max_tokens counts samples, and is no cap of this worker's."""

    def __init__(
        self,
        args: TrainingArguments,
        config: Mapping[str, Any],
        workers: int,
        lengths: Any,
        cap: int | None,
        by_samples: bool = False,
    ) -> None:
        self._args, self._config, self._ours = args, config, config.get("dsparam") or {}
        self._lengths, self.workers = lengths, workers
        self.has_scheduler = bool(config.get("scheduler"))
        micro_batches = args.gradient_accumulation_steps * workers
        self.max_tokens = cap or (None if by_samples else _number(self._ours.get("max_tokens")))
        size = config.get("train_batch_size") or (config.get("batch") or {}).get("train_batch_size")
        self._samples = _number(size) or args.per_device_train_batch_size * micro_batches
        self._tokens = _number(self._ours.get("train_batch_tokens"))
        if self._tokens is None and self._ours.get("train_batch_tokens") is not None:
            if not self.max_tokens:
                raise ValueError('dsparam.train_batch_tokens is "auto", which needs max_tokens_per_batch')
            self._tokens = self.max_tokens * micro_batches
        self._boundary = self._ours.get("boundary") or ("tokens" if self._tokens else "samples")
        self._quota = self._tokens if self._boundary == "tokens" else self._samples
        self.counts_tokens = bool(self.max_tokens or self._tokens)

        # An argument that is at its default yields to the config's `dsparam` section.
        epochs = _number(self._ours.get("epochs")) if _is_default(args, "num_train_epochs") else None
        self._epochs = epochs or args.num_train_epochs
        self._drop_last = args.dataloader_drop_last or str(self._ours.get("drop_last")).lower() == "true"

        # `limit` is the step at which the job is known to end; `steps` may be an estimate.
        self.limit = args.max_steps if args.max_steps > 0 else _number(self._ours.get("max_steps"))
        self._has_fixed_quota = self._boundary != "micro_steps" and not self._ours.get("batch_schedule")
        self._by_epochs = self._ours.get("epochs") is not None or not self.limit
        if not self._has_fixed_quota and not self.limit:
            raise ValueError("with dsparam.batch_schedule or a micro_steps boundary, give max_steps")
        self.steps_per_epoch = (self.limit or 1) if lengths is None else self._count_epoch()
        self.steps = self.limit or 0
        if self._by_epochs and lengths is not None:
            self.steps = min(math.ceil(self._epochs * self.steps_per_epoch), self.limit or 2**63)
            if self._epochs % 1:  # The daemon counts whole epochs only.
                self.limit = self.steps

    def _count_epoch(self) -> int:
        drop_last = self._drop_last
        if self._boundary == "tokens" and self._tokens:
            return max(1, _steps_under_budget(self._lengths, self._tokens) - drop_last)
        return max(1, (math.floor if drop_last else math.ceil)(len(self._lengths) / self._samples))

    def check_quota(self, quota: int) -> None:
        """Only the first worker's offer counts. A worker that planned other steps would have another
        schedule, so it is refused."""
        if self._has_fixed_quota and quota != self._quota:
            key = "dsparam.train_batch_tokens" if self._boundary == "tokens" else "train_batch_size"
            raise ValueError(
                f"the job's steps are of {quota} {self._boundary}, and this worker's arguments make them "
                f"{self._quota}: for workers that differ, set {key} in the config"
            )

    def offer(self) -> dict[str, Any]:
        """The daemon takes these for "auto" and absent keys, and fails on a key that says otherwise."""
        args = self._args
        ours: dict[str, Any] = {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "max_steps": self.limit,
            "train_batch_tokens": self._tokens,
        }
        if self._lengths is not None:
            ours |= {
                "epochs": math.ceil(self._epochs) if self._by_epochs else None,
                "shuffle": sampling(args) != "sequential",
                "group_by_length": sampling(args) == "group_by_length",
                "drop_last": self._drop_last,
            }
        unchosen = {
            "seed": args.data_seed is None,
            "shuffle": sampling(args) == "random",
            "group_by_length": sampling(args) == "random",
        }
        for key, yields in unchosen.items():
            if yields and str(self._ours.get(key, "auto")).lower() != "auto":
                ours.pop(key, None)
        if str(self._ours.get("max_tokens")).lower() == "auto":
            ours["max_tokens"] = self.max_tokens
        offer = {
            "gradient_clipping": max(args.max_grad_norm or 0, 0),
            "fp16": {"enabled": args.fp16},
            "bf16": {"enabled": args.bf16},
            "dsparam": ours,
        }
        batch = {
            "train_batch_size": self._samples,
            "train_micro_batch_size_per_gpu": args.per_device_train_batch_size,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
        }
        offer |= {"batch": batch} if self._config.get("batch") else batch
        if self.has_scheduler:
            offer["scheduler"] = {"params": self._schedule()}
        return offer

    def _schedule(self) -> dict[str, Any]:
        args, scheduler = self._args, self._config["scheduler"]
        kind, params = str(scheduler.get("type")), scheduler.get("params") or {}
        rates = {"warmup_max_lr": args.learning_rate}
        if str(params.get("warmup_min_lr")).lower() == "auto":
            rates["warmup_min_lr"] = 0
        warmup = {"warmup_num_steps": args.get_warmup_steps(self.steps)}
        total = {"total_num_steps": self.steps}
        offers: dict[str, dict[str, Any]] = {
            "WarmupLR": rates | warmup,
            "WarmupDecayLR": rates | warmup | total,
            "WarmupCosineLR": warmup | total,
        }
        # "linear" is the default, so it cannot be told from no choice.
        shapes = {"WarmupLR": "constant_with_warmup", "WarmupCosineLR": "cosine"}
        if args.lr_scheduler_type not in ("linear", shapes.get(kind)) or args.lr_scheduler_kwargs:
            raise ValueError(
                f"lr_scheduler_type or lr_scheduler_kwargs conflicts with the config's scheduler, {kind}"
            )
        if args.get_warmup_steps(self.steps) and kind not in offers:
            raise ValueError(f"warmup_steps conflicts with the config's scheduler, {kind}, which has none")
        return offers.get(kind, {})
