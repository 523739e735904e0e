"""Drives a Hugging Face trainer's callbacks from the job's step records, on the main worker.

The stock loop fires its events, logs, evaluates and saves as it counts its own steps. Here only the job knows
when a step or an epoch has ended. The counters are registered as user state, so that another worker can take
over the main role, or a resumed job go on, with the same numbers.
"""

import math
import time
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import TrainerState
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput, speed_metrics

from .._member import Record
from .._worker import log
from ..engine import Engine
from . import _private
from ._main_only import MainOnlyCheck
from ._plan import Plan
from ._training_step import TrainingStep


@dataclass
class _Progress:
    """The stock loop keeps these in local variables. The next main worker needs them too."""

    open_epoch: int | None = None
    steps_in_epoch: int = 0
    loss_sum: float = 0  # This and loss_steps count from the last log.
    loss_steps: int = 0
    total_loss_sum: float = 0
    total_loss_steps: int = 0
    grad_norm: float | None = None
    lr: float = 0
    samples: int = 0
    seconds: float = 0


@dataclass
class _LogHistory:
    """The history is long and seldom changes. As user state of its own, it is sent only when it does."""

    trainer_state: TrainerState

    def state_dict(self) -> list[dict[str, float]]:
        return self.trainer_state.log_history

    def load_state_dict(self, history: list[dict[str, float]]) -> None:
        self.trainer_state.log_history = history


class CallbackDriver:
    def __init__(
        self,
        trainer: transformers.Trainer,
        engine: Engine,
        plan: Plan,
        training: TrainingStep,
        ignore_keys: list[str] | None,
    ) -> None:
        self._trainer, self._engine, self._plan, self._ignore_keys = trainer, engine, plan, ignore_keys
        self._progress, self._training = _Progress(), training
        self._saved = False
        self._workers = plan.workers
        check = MainOnlyCheck(trainer, lambda: self._workers > 1 and not engine.done)
        trainer.callback_handler.call_event = check  # type: ignore[method-assign]
        self._flos_per_token = trainer.floating_point_ops({"input_ids": torch.empty(1)})
        callbacks = trainer.callback_handler.callbacks
        self._stateful: list[Any] = [c for c in callbacks if isinstance(c, ExportableState)]

        state = trainer.state = TrainerState(
            max_steps=plan.steps,
            num_train_epochs=math.ceil(plan.steps / plan.steps_per_epoch),
            train_batch_size=trainer.args.train_batch_size,
            stateful_callbacks=[*self._stateful, trainer.control],  # type: ignore[list-item]
        )
        state.compute_steps(trainer.args, plan.steps)  # type: ignore[no-untyped-call]
        state.is_local_process_zero = state.is_world_process_zero = False
        engine.register_state("trainer", self)
        engine.register_state("trainer.log_history", _LogHistory(state))
        engine.on_step(self._on_step)

    # The rest of TrainerState is not saved, since it follows from the arguments, which a resume may change.
    _SAVED_FIELDS = (
        "epoch",
        "global_step",
        "num_input_tokens_seen",
        "total_flos",
        "best_metric",
        "best_global_step",
        "best_model_checkpoint",
    )

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": {key: getattr(self._trainer.state, key) for key in self._SAVED_FIELDS},
            "progress": vars(self._progress),
            "callbacks": [(type(c).__name__, c.state()["attributes"]) for c in self._stateful],
            "trl_tokens": _private.get_trl_tokens(self._trainer),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self._trainer.state).update(saved["state"])
        self._trainer.control.should_training_stop = False  # The step that set it may be rolled back.
        vars(self._progress).update(saved["progress"])
        if saved.get("trl_tokens"):
            _private.set_trl_tokens(self._trainer, saved["trl_tokens"])
        for callback, (kind, attributes) in zip(self._stateful, saved["callbacks"], strict=False):
            if type(callback).__name__ == kind:
                vars(callback).update(attributes)

    # Events.

    def _fire(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(
            trainer.args, trainer.state, trainer.control
        )

    def _begin_training(self) -> None:
        """Fires on_train_begin when this worker first acts as the main one, which may be in mid-job."""
        state = self._trainer.state
        if not state.is_world_process_zero:
            state.is_local_process_zero = state.is_world_process_zero = True
            self._fire("on_train_begin")

    def start(self) -> None:
        """Call this once the worker has joined."""
        if not self._engine.is_main:
            return
        with self._engine.hold():  # A tracker may be slow to start.
            self._begin_training()
            if self._trainer.args.eval_on_start:
                self._trainer.evaluate(ignore_keys=self._ignore_keys)
        if self._progress.open_epoch != self._engine.epoch:  # It resumes from an epoch's last step.
            self.end_epoch()

    def _on_step(self, record: Record) -> None:
        self._workers = max(self._workers, len(record["workers"]))
        self._begin_training()
        if self._progress.open_epoch != record["epoch"]:
            if self._progress.open_epoch is not None:  # A predecessor was lost before it could end that one.
                self._trainer.state.global_step = record["step"]
                self.end_epoch()
            self._progress.open_epoch, self._progress.steps_in_epoch = record["epoch"], 0
            self._fire("on_epoch_begin")
        self._fire("on_step_begin")
        self._fire("on_optimizer_step")
        self._count(record)
        self._fire("on_step_end")
        self._apply_control()

    def _count(self, record: Record) -> None:
        state, progress, plan = self._trainer.state, self._progress, self._plan
        self._training.absorb(record.get("metrics", {}))
        progress.steps_in_epoch += 1
        progress.samples += record["samples"]
        progress.seconds += record["seconds"]
        progress.grad_norm, progress.lr = record["grad_norm"], record["lr"]
        if record["loss"] is not None or not self._trainer.args.logging_nan_inf_filter:
            loss = math.nan if record["loss"] is None else record["loss"]
            progress.loss_sum += loss
            progress.loss_steps += 1
            progress.total_loss_sum += loss
            progress.total_loss_steps += 1
        state.global_step = record["step"]
        fraction = 1.0 if record.get("ends_epoch") else min(1, progress.steps_in_epoch / plan.steps_per_epoch)
        state.epoch = record["epoch"] + fraction
        state.total_flos += self._flos_per_token * record["tokens"]
        if self._trainer.args.include_num_input_tokens_seen != "no":
            state.num_input_tokens_seen += record["tokens"]
        # The stock flow stops at max_steps, and an estimate must not cut the last epoch short.
        state.max_steps = plan.limit or max(plan.steps, state.global_step + 1)

    def end_epoch(self) -> None:
        began = self._trainer.state.is_world_process_zero
        if not (began and self._engine.is_main) or self._progress.open_epoch is None:
            return
        self._progress.open_epoch = None
        self._fire("on_epoch_end")
        self._apply_control()

    def _apply_control(self) -> None:
        """Does what the callbacks have asked for."""
        trainer, engine = self._trainer, self._engine
        if trainer.control.should_log:
            self._log()
        if trainer.control.should_evaluate or trainer.control.should_save:
            self._evaluate_and_save()
        if trainer.control.should_training_stop:
            if trainer.state.global_step != self._plan.limit and not engine.done:
                engine.stop()
        elif trainer.control.should_epoch_stop:
            raise ValueError("a callback has set should_epoch_stop, and a job's epochs cannot be cut short")

    def _evaluate_and_save(self) -> None:
        trainer, self._saved = self._trainer, False
        with self._engine.hold():
            _private.evaluate_and_save(trainer, torch.zeros(()), self._ignore_keys, time.time())
            if self._saved:  # The checkpoint comes last, so that it has the callbacks' changes from on_save.
                self._engine.checkpoint()

    def note_save(self) -> None:
        self._saved = True

    def _log(self) -> None:
        progress = self._progress
        self._trainer.control.should_log = False
        if progress.loss_steps > 0:
            logs = {"loss": progress.loss_sum / progress.loss_steps, "learning_rate": progress.lr}
            progress.loss_sum = progress.loss_steps = 0
            self._trainer.log(
                logs if progress.grad_norm is None else logs | {"grad_norm": progress.grad_norm}
            )

    def finish(self) -> TrainOutput:
        """Call this once the worker has left the job."""
        trainer, progress, state = self._trainer, self._progress, self._trainer.state
        state.global_step = self._engine.global_steps
        if self._engine.is_main:
            self._begin_training()
            self._end_last_step()
            self.end_epoch()
        loss = progress.total_loss_sum / max(progress.total_loss_steps, 1)
        began = time.time() - progress.seconds  # As if the job had never been interrupted.
        metrics = speed_metrics("train", began, progress.samples, state.global_step)  # type: ignore[no-untyped-call]
        metrics |= {"total_flos": state.total_flos, "train_loss": loss}
        if self._engine.is_main:
            trainer.log(metrics)
            if trainer.args.load_best_model_at_end and state.best_model_checkpoint:
                _private.load_best_model(trainer)
                log.warning("dsparam: only the main worker has the best model; the job's export has the last")
            self._fire("on_train_end")
            _private.finish_push(trainer)
        return TrainOutput(state.global_step, loss, metrics)

    def _end_last_step(self) -> None:
        """The stock flow evaluates and saves the last step. Only the job's end may show which that was."""
        trainer, state, control = self._trainer, self._trainer.state, self._trainer.control
        if control.should_training_stop or state.global_step == 0:
            return
        args, step = trainer.args, state.global_step
        state.max_steps = step
        control.should_evaluate = (
            args.eval_strategy == "steps" and step % state.eval_steps != 0 and args.eval_delay <= step
        )
        control.should_save = args.save_strategy == "steps" and step % (state.save_steps or math.inf) != 0
        self._apply_control()
