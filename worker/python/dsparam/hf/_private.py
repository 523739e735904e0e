"""Every private name of transformers and TRL that the adapter uses. The other modules call these instead."""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor

from .._patching import patched, require_names

require_names(
    "transformers",
    transformers.__version__,
    "4.57",
    "5.27",
    {
        transformers.Trainer: "_inner_training_loop _maybe_log_save_evaluate _save_checkpoint "
        "_load_best_model _save_optimizer_and_scheduler _save_rng_state _load_rng_state _finish_current_push "
        "_prepare_inputs _get_collator_with_removed_columns _get_train_sampler"
    },
)

SAMPLER_METHOD = "_get_train_sampler"
DROPS_LAST = "_drop_last"  # An argument of the loader that the trainer gets from Accelerate.


class Loop:
    """What an adapter's loop can do at the points where the stock trainer has no hook."""

    def note_running_loss(self, total: Tensor) -> None:
        """It is the stock loop's sum of the losses since the last log."""

    def after_saving(self) -> None:
        """Comes after each step's and each epoch's logs, evaluation and checkpoint, if it has any."""

    def saving(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def save_optimizer(self, stock: Callable[[], None]) -> None:
        stock()

    def end_training(self) -> None:
        """The model is about to be replaced with the best one."""


class Hooks(transformers.Trainer):
    dsparam_loop = Loop()

    def run_loop(self, stock: Callable[[], Any], ignore_keys: list[str] | None) -> Any:
        raise NotImplementedError

    def _inner_training_loop(self, *args: Any, **options: Any) -> Any:
        stock = functools.partial(super()._inner_training_loop, *args, **options)
        return self.run_loop(stock, options.get("ignore_keys_for_eval"))

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, *args: Any, **options: Any) -> None:
        self.dsparam_loop.note_running_loss(tr_loss)
        super()._maybe_log_save_evaluate(tr_loss, *args, **options)
        self.dsparam_loop.after_saving()

    def _save_checkpoint(self, *args: Any, **options: Any) -> None:
        with self.dsparam_loop.saving():
            super()._save_checkpoint(*args, **options)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.dsparam_loop.save_optimizer(functools.partial(super()._save_optimizer_and_scheduler, output_dir))

    def _save_rng_state(self, output_dir: str) -> None:
        if self.is_world_process_zero():
            super()._save_rng_state(output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Workers would all get the same dropout from it."""

    def _load_best_model(self) -> None:
        self.dsparam_loop.end_training()
        super()._load_best_model()


def get_collator(trainer: Any) -> Any:
    return trainer._get_collator_with_removed_columns(trainer.data_collator, "training")


def prepare_inputs_once(trainer: Any, inputs: Any) -> tuple[Any, contextlib.AbstractContextManager[None]]:
    """Returns them, and a block in which the trainer takes them as they are."""
    prepare = trainer._prepare_inputs
    prepared = prepare(inputs)
    return prepared, patched(trainer, _prepare_inputs=lambda one: one if one is prepared else prepare(one))


def evaluate_and_save(trainer: Any, zero: Tensor, ignore_keys: list[str] | None, now: float) -> None:
    trainer._maybe_log_save_evaluate(
        zero, None, trainer.model_wrapped, None, trainer.state.epoch, ignore_keys, now
    )


def load_best_model(trainer: Any) -> None:
    trainer._load_best_model()


def finish_push(trainer: Any) -> None:
    trainer._finish_current_push()


def add_memory_metrics(trainer: Any, metrics: dict[str, float]) -> None:
    trainer._memory_tracker.stop_and_update_metrics(metrics)


def get_trl_metrics(trainer: Any, mode: str) -> dict[str, list[float]]:
    """TRL's trainers append to these lists for each batch, and log their means. Other trainers have none."""
    lists = getattr(trainer, "_metrics", getattr(trainer, "_stored_metrics", None))
    has_mode = isinstance(lists, dict) and (mode in lists or isinstance(lists, collections.defaultdict))
    return lists[mode] if lists is not None and has_mode and isinstance(lists[mode], dict) else {}


def get_trl_tokens(trainer: Any) -> int | None:
    return getattr(trainer, "_total_train_tokens", None)


def set_trl_tokens(trainer: Any, count: int) -> None:
    trainer._total_train_tokens = count
    get_trl_metrics(trainer, "train")["num_tokens"] = [count]


def enable_checkpointing_if_left_to_loop(trainer: Any) -> None:
    """transformers 4 does it in the loop, and 5 before it."""
    args = trainer.args
    if transformers.__version__.startswith("4.") and args.gradient_checkpointing:
        trainer.model.gradient_checkpointing_enable(
            gradient_checkpointing_kwargs=args.gradient_checkpointing_kwargs
        )


def counts_first_labels(trainer: Any) -> bool:
    """Older versions divide a causal model's loss by all its labels, though each row's first is no target."""
    return not hasattr(trainer, "_loss_shifts_labels")


def is_count(name: str) -> bool:
    """Whether a number of the trainer's is one that its loop keeps, and not a setting."""
    return name.startswith("_")


def counts_samples(stream: Any) -> bool:
    """Whether a stream of the `datasets` library has had skip() or take(). Its shards would each skip or take
    a part of that count, and so give other samples."""
    stages = [getattr(stream, "_ex_iterable", None)]
    for stage in stages:
        if stage is None or type(stage).__name__.startswith(("Skip", "Take")):
            return True
        inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
        stages += [one for one in inner if one is not None]
    return False
