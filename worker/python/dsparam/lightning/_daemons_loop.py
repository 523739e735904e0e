"""The fit loop of a worker whose update is on the daemons.

Lightning's fit loop reads a batch ahead, and counts its own batches to find steps and epochs. Here only the
job knows those, and only the main worker follows them. So the strategy brings a fit loop of its own.
"""

import contextlib
import math
import signal
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import RandomSampler

from .. import _adapters
from .._leases import Passes
from .._member import Record
from .._rng import reseed
from .._world import World
from ..engine import Connection, Engine, initialize
from . import _private
from ._checks import is_leased, refuse
from ._package import MisconfigurationException, is_overridden, pl

if TYPE_CHECKING:
    from ._strategy import DsparamStrategy

_DEFAULT_EPOCHS = 1000  # Lightning uses this if it is given no limit.
_ENDLESS = 2**31 - 1
_MICRO_BATCH, _ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


def _is_given(value: object) -> bool:
    return value not in (None, "auto")


def _batch_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {**config, **(config.get("batch") or {}), **(config.get("dsparam") or {})}


class _MutedLogger(pl.loggers.logger.DummyLogger):
    """Replaces a logger on every worker but the main one, so that only that one opens a run."""

    def __init__(self, logger: pl.loggers.Logger) -> None:
        super().__init__()
        self._directory = logger.save_dir

    @property
    def save_dir(self) -> str | None:
        return self._directory


@dataclass
class _SharedProgress:
    """User state for the next main worker, and for a resumed job. Checkpoints have these field names."""

    holders: dict[str, Any] = field(default_factory=dict)  # These are callbacks and schedulers.
    epochs: int = 0  # This many epochs have had their end hooks run by a main worker.
    step: int = 0  # The last of them ended at this step.

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"holders": {key: holder.state_dict() for key, holder in self.holders.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epochs, self.step = state["epochs"], state["step"]
        for key, value in state["holders"].items():
            if value and key in self.holders:
                self.holders[key].load_state_dict(value)


class DaemonsLoop(_private.FitLoop):
    """Every worker runs micro-batches and their hooks. All that follows a global step is the main worker's,
    and is done in `_on_step`: the next commit waits for that, and a successor gets the record again."""

    engine: Engine

    def __init__(self, stock: Any, strategy: "DsparamStrategy", connection: Connection) -> None:
        super().__init__(stock)
        self._connection = connection
        self._strategy, self._shared = strategy, _SharedProgress()
        self._loggers = self.trainer.loggers
        self._muted_loggers: list[pl.loggers.Logger] = [_MutedLogger(logger) for logger in self._loggers]
        self.trainer.loggers = self._muted_loggers
        self._rank: int | None = None  # Lightning was last given this rank.
        self._has_new_metrics = False
        self._epoch: int | None = None  # This epoch's start hooks have run, and its end hooks have not.
        self._batch_index = 0
        self._stream_ended = False
        self._validated_step = -1
        self._batch_end_args: tuple[Any, Any, int] | None = None  # on_train_batch_end is due.

    # Setting up.

    def find_job(self) -> None:
        """Comes before configure_optimizers, which may ask how long the job is."""
        self._status = self._connection.status()
        self._job_running = self._status["state"] in ("running", "paused")  # Another's offer applies.
        theirs = self._connection.config.get("dsparam") or {}
        steps, epochs = (
            int(float(theirs[key])) if _is_given(theirs.get(key)) else -1 for key in ("max_steps", "epochs")
        )
        if (self.max_steps, self.max_epochs) == (-1, _DEFAULT_EPOCHS) and (steps, epochs) != (-1, -1):
            self.max_epochs = -1
        self._trainer_limits = {"max_steps": self.max_steps, "epochs": self.max_epochs}
        if self.max_steps == -1:
            self.epoch_loop.max_steps = steps
        if self.max_epochs == -1:
            self.max_epochs = epochs

    def setup_data(self) -> None:
        """Only estimated_stepping_batches calls this."""
        self._load()
        if self.max_batches == math.inf and self.max_steps == -1:
            raise refuse("estimated_stepping_batches here", "an epoch's steps are not known; set max_steps")

    def _load(self) -> None:
        """Unlike Lightning's setup_data, it reads no batch."""
        if self.has_data:
            return
        self._loader: Any = self.make_loader()
        self._leased = is_leased(self._loader)
        self._check_budget()
        self.keep_loader(self._loader)
        self._offered = self._offer(self._connection.config)
        if self._leased and (size := self._step_size()):
            steps = (math.floor if self._loader.drop_last else math.ceil)(len(self._loader.dataset) / size)
            self.max_batches = steps * self.trainer.accumulate_grad_batches
        interval = self.trainer.val_check_interval
        self.trainer.val_check_batch = interval if isinstance(interval, int) else math.inf

    def _check_budget(self) -> None:
        strategy = self._strategy
        if not self._leased and (strategy.lengths is not None or strategy.max_tokens):
            raise refuse("lengths or max_tokens with a stream", "a stream makes its own batches")
        if strategy.max_tokens and strategy.lengths is None:
            raise refuse("max_tokens without lengths", "give the strategy both")
        keys = _batch_keys(self._connection.config)
        counts_tokens = keys.get("train_batch_tokens") and keys.get("boundary") in (None, "auto", "tokens")
        if self._leased and counts_tokens and strategy.lengths is None:
            raise refuse("dsparam.train_batch_tokens without lengths", "give the strategy each sample's")

    def declare(self) -> None:
        trainer, strategy, module = self.trainer, self._strategy, self.trainer.lightning_module
        self._load()
        if trainer.lr_scheduler_configs and self._connection.config.get("scheduler"):
            raise refuse('a scheduler from configure_optimizers and a "scheduler" in the config', "keep one")

        # A schedule that depends on the step alone is worked out by every worker. The main one steps others.
        configs = trainer.lr_scheduler_configs
        self._steps_schedulers = is_overridden("lr_scheduler_step", module) or [
            (config.interval, config.frequency, config.reduce_on_plateau) for config in configs
        ] != [("step", 1, False)]
        optimizer = trainer.optimizers[0] if trainer.optimizers else None
        if not isinstance(optimizer, torch.optim.Optimizer) or not optimizer.param_groups:
            optimizer = None  # It is Lightning's placeholder, so the config names the optimizer.
        self._optimizer = optimizer
        _adapters.refuse_local_steps(self._connection)

        # The engine confirms a stream's claim when any of the model's modules is called. Calling
        # this one brings the parameters up to date before training_step, which may use them in any way.
        self._forward_trigger = module.dsparam_gate = torch.nn.Identity()
        try:
            self.engine = strategy.engine = initialize(
                module,
                optimizer,
                None if self._steps_schedulers else configs[0].scheduler,
                max_tokens=strategy.max_tokens,
                micro_batch=self._loader.batch_size if self._leased else None,
                offer=self._offered,
                connection=self._connection,
            )
        finally:
            del module.dsparam_gate

        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if not isinstance(callback, pl.callbacks.Timer):  # A successor's clock has been running already.
                self._shared.holders[callback.state_key] = callback
        if self._steps_schedulers:
            self._shared.holders |= {f"scheduler {i}": config.scheduler for i, config in enumerate(configs)}
        self.engine.register_state("lightning", self._shared)
        self.engine.on_step(self._on_step)
        self._set_rank(self.engine.is_main)
        if trainer.progress_bar_callback and not self.engine.is_main:
            trainer.progress_bar_callback.disable()

    @property
    def _runs_main_hooks(self) -> bool:
        """A worker that rejoins may have lost the main role or gained it."""
        return self.engine._member.has_main_role

    def _set_rank(self, is_main: bool) -> None:
        """Gives the main worker Lightning's rank 0, and with it the loggers."""
        if self._rank != int(not is_main):
            self._rank = pl.utilities.rank_zero_only.rank = int(not is_main)  # type: ignore[attr-defined]
            self.trainer.loggers = self._loggers if is_main else self._muted_loggers

    def _offer(self, config: dict[str, Any]) -> dict[str, Any]:
        """Offers the Trainer's explicit arguments, so that a conflict fails. Its defaults only fill gaps."""
        trainer, theirs = self.trainer, config.get("dsparam") or {}
        ours = self._offer_limits(theirs)
        offer = self._offer_step_size(config) | {
            "dsparam": ours,
            "fp16": {"enabled": trainer.precision.startswith("16")},
            "bfloat16" if "bfloat16" in config else "bf16": {"enabled": trainer.precision.startswith("bf16")},
        }
        clips = (config.get("gradient_clipping"), (config.get("fp16") or {}).get("clip"))
        if trainer.gradient_clip_val is not None or not any(map(_is_given, clips)):
            offer["gradient_clipping"] = trainer.gradient_clip_val or 0
        if self._leased:
            shuffles = isinstance(self._loader.sampler, RandomSampler)
            if shuffles or not _is_given(theirs.get("shuffle")):
                ours["shuffle"] = shuffles
            if self._loader.drop_last or theirs.get("drop_last") == "auto":
                ours["drop_last"] = self._loader.drop_last
        return offer

    def _offer_limits(self, theirs: dict[str, Any]) -> dict[str, Any]:
        ours: dict[str, Any] = {key: limit for key, limit in self._trainer_limits.items() if limit != -1}
        if not self._leased and not _is_given(theirs.get("epochs")):
            ours.pop("epochs", None)  # Streams count their own passes.
        for key, limit in ours.items():
            if self._job_running and self._status[key] != limit:
                raise MisconfigurationException(
                    f"dsparam.{key} is {self._status[key]} in this job, and the Trainer has {limit}"
                )
        if theirs.get("max_steps") == "auto" or (self._leased and self.max_steps == self.max_epochs == -1):
            ours.setdefault("max_steps", _ENDLESS)
        if theirs.get("epochs") == "auto":
            ours.setdefault("epochs", _ENDLESS if self._leased else 1)
        return ours

    def _offer_step_size(self, config: dict[str, Any]) -> dict[str, Any]:
        """A batch_size is only this worker's cap, so it never conflicts."""
        accumulation, keys = self.trainer.accumulate_grad_batches, _batch_keys(config)
        sized = _is_given(keys.get("train_batch_size")) or _is_given(keys.get("train_batch_tokens"))
        ours = {_MICRO_BATCH: getattr(self._loader, "batch_size", None), _ACCUMULATION: accumulation}
        offer = {
            key: value
            for key, value in ours.items()
            if value and (keys.get(key) == "auto" or (keys.get(key) is None and not sized))
        }
        if accumulation > 1:
            offer[_ACCUMULATION] = accumulation
        if keys.get("train_batch_size") == "auto" and (size := self._by_deepspeeds_rule(keys | offer)):
            offer["train_batch_size"] = size
        return offer

    def _by_deepspeeds_rule(self, keys: dict[str, Any]) -> int | None:
        if not _is_given(keys.get(_MICRO_BATCH)):
            return None
        workers: int = self._status["workers_planned"]
        return int(float(keys[_MICRO_BATCH]) * float(keys.get(_ACCUMULATION) or 1)) * workers

    def _step_size(self) -> int | None:
        """The samples in a step of leased data, if that is a fixed number."""
        keys = _batch_keys(self._connection.config) | self._offered
        varies = keys.get("train_batch_tokens") or keys.get("batch_schedule")
        if varies or keys.get("boundary") == "micro_steps":
            return None
        if self._job_running:
            return int(self._status["quota_planned"])
        total: Any = keys.get("train_batch_size")
        return int(float(total)) if _is_given(total) else self._by_deepspeeds_rule(keys)

    # Every worker's part.

    def run(self) -> None:
        engine = self.engine
        if World.current:
            World.current.train_without_steps()
        self._leave_on_sigterm()
        # A resumed job may have an epoch's end to deal with before its next step.
        with contextlib.nullcontext() if engine.is_guest else engine.hold():
            self._join()
            self._set_rank(self._runs_main_hooks)
            self._set_counters(engine.global_steps, engine.epoch if self._leased else self._shared.epochs)
            # A script's one seed would give all workers the same random draws, and a resumed job too.
            reseed((torch.initial_seed() + engine.seed + engine.global_steps) % 2**63)
            self.start_validation_clock()
            self.reset()
            self.on_run_start()
            if self._leased:
                self._enter_epoch(engine.epoch)
        if self._leased:
            self._run_leases()
        else:
            for batch in engine.stream(Passes(self._passes)):
                self._forward_trigger(batch)
                self._train_on(batch)
        engine.finish()
        if self._epoch is not None:  # A stream's last pass lasts until the job's end; a limit cuts one short.
            self._end_epoch(self._epoch, complete=self._stream_ended and not self._leased)
        if World.current:
            World.current.end_training()
        self.on_run_end()

    def _leave_on_sigterm(self) -> None:
        """Lightning only notes the signal, which a worker that waits for the job would never look at. It puts
        back the former handler when fit() ends."""
        if threading.current_thread() is not threading.main_thread():
            return
        lightnings = signal.getsignal(signal.SIGTERM)

        def leave(*args: Any) -> None:
            if callable(lightnings):
                lightnings(*args)
            raise pl.utilities.exceptions.SIGTERMException

        signal.signal(signal.SIGTERM, leave)

    def _join(self) -> None:
        if self._leased:
            lengths = self._strategy.lengths
            self.engine.batches(len(self._loader.dataset) if lengths is None else lengths)
            return
        # Processes that load ahead have copies of the data set, so its own position would never move.
        dataset = None if getattr(self._loader, "num_workers", 0) else getattr(self._loader, "dataset", None)
        holders: list[Any] = [one for one in (self._loader, dataset) if hasattr(one, "load_state_dict")]
        if holders:
            self.engine.register_state("stream", holders[0], per_worker=True)
        else:
            self._forward_trigger(None)

    def _run_leases(self) -> None:
        engine, loader = self.engine, self._loader
        names = ("collate_fn", "num_workers", "pin_memory", "worker_init_fn", "multiprocessing_context")
        options = {name: getattr(loader, name) for name in (*names, "timeout", "prefetch_factor")}
        for epoch in engine.epochs():
            self._enter_epoch(epoch)
            for batch in engine.loader(loader.dataset, self._strategy.lengths, **options):
                self._enter_epoch(engine.epoch)  # The job may have rolled back.
                self._train_on(batch)
            if self._epoch is not None:
                self._end_epoch(self._epoch, complete=engine.epoch > self._epoch)

    def _passes(self) -> Iterator[Any]:
        epoch = self._shared.epochs
        while True:
            self._enter_epoch(epoch)
            self._stream_ended, empty = False, True
            for batch in self._loader:
                empty = False
                yield batch
            self._stream_ended = True
            if empty or 0 <= (self.max_epochs or 0) <= epoch + 1:
                return
            self._end_epoch(epoch, complete=True)
            if self.engine.done:
                return
            epoch += 1

    def _set_counters(self, step: int, epoch: int | None = None) -> None:
        """Sets the counters behind trainer.global_step, trainer.current_epoch and the loggers' x axis."""
        steps = self.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
        steps.ready = steps.completed = step
        self.set_logged_step(step)
        if epoch is not None:
            self.epoch_progress.reset()
            self.epoch_progress.increment_by(epoch)

    def _hook(self, name: str, *args: Any) -> Any:
        """Leaves out the callbacks that save and stop, which follow global steps."""
        _private.call_callbacks(self.trainer, name, *args, monitoring_callbacks=False)
        return _private.call_module(self.trainer, name, *args)

    def _enter_epoch(self, epoch: int) -> None:
        if self._leased and self._runs_main_hooks and self._shared.epochs < epoch:
            self._end_epoch(epoch - 1, complete=True)
        if epoch != self._epoch and not self.engine.done and not self._stopping:
            self._epoch, self._batch_index = epoch, 0
            self._set_counters(self.engine.global_steps, epoch)
            _private.call_all(self.trainer, "on_train_epoch_start")

    def _train_on(self, batch: Any) -> None:
        trainer, engine, index = self.trainer, self.engine, self._batch_index
        if engine.done:
            return
        self._set_rank(self._runs_main_hooks)
        self._set_counters(engine.global_steps)
        self._batch_index += 1
        if batch is not None:  # As in Lightning, a collate_fn may drop a batch.
            batch = _private.transfer(trainer, batch)
            self.logs.on_batch_start(batch)
            if _private.call_all(trainer, "on_train_batch_start", batch, index) == -1:
                raise refuse("-1 from on_train_batch_start", "one worker cannot end the job's epoch")
            with engine.survive_out_of_memory() if self._leased else contextlib.nullcontext():
                self._batch_end_args = (self._forward_backward(batch, index), batch, index)
        engine.step()
        self._set_counters(engine.global_steps)
        self._end_batch()
        self._stop_if_asked()

    def _forward_backward(self, batch: Any, index: int) -> dict[str, Any]:
        arguments = self.make_arguments(batch, index).values()
        result = _private.call_strategy(self.trainer, "training_step", *arguments)
        if result is None:
            return {}
        outputs = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if not isinstance(loss := outputs.get("loss"), torch.Tensor):
            raise MisconfigurationException('training_step must return a loss, a dict with a "loss", or None')
        samples = outputs.get("samples")
        if samples is None and not self._leased:
            samples = pl.utilities.data.extract_batch_size(batch)
        self._hook("on_before_backward", loss)
        self.engine.backward(loss, outputs.get("weight"), samples, outputs.get("tokens"))
        return outputs | {"loss": loss.detach()}

    def _end_batch(self) -> None:
        """As in Lightning, this comes after the update, if the batch led to one, and before validation."""
        if self._batch_end_args:
            arguments, self._batch_end_args, self._has_new_metrics = self._batch_end_args, None, True
            self._hook("on_train_batch_end", *arguments)
            self.logs.on_batch_end()

    def _end_epoch(self, epoch: int, complete: bool) -> None:
        trainer, logs, shared = self.trainer, self.logs, self._shared
        is_main = self._runs_main_hooks and self.engine.is_main and shared.epochs <= epoch
        self._set_rank(self._runs_main_hooks)
        with self.engine.hold() if is_main else contextlib.nullcontext():
            step = self.engine.global_steps
            self._set_counters(step, epoch)
            self.set_logged_step(max(step - 1, 0))  # Lightning logs a step under its index.
            if is_main:
                self._set_batch_progress(step, last=complete)
                if complete:
                    self._step_schedulers("epoch", plateau=False)
                self._validate_if_due()
            logs.epoch_end_reached()
            self.epoch_progress.increment_processed()
            self._hook("on_train_epoch_end")
            if is_main:
                _private.call_callbacks(trainer, "on_train_epoch_end", monitoring_callbacks=True)
            logs.on_epoch_end()
            if is_main and complete:
                self._step_schedulers("epoch", plateau=True)
                shared.epochs, shared.step = epoch + 1, step
            logs.update_train_epoch_metrics()
            self._set_counters(step, epoch + 1)
            if self._epoch == epoch:
                self._epoch = None
            self._stop_if_asked()

    @property
    def _stopping(self) -> bool:
        return self.trainer.should_stop and self.can_stop_early

    def _stop_if_asked(self) -> None:
        if self._stopping and not self.engine.done:
            self.engine.stop()

    # The main worker's part.

    def _on_step(self, record: Record) -> None:
        trainer, step = self.trainer, record["step"]
        self._set_rank(True)
        self._set_counters(step, record["epoch"] if self._leased else None)
        self._end_batch()
        last = record.get("ends_epoch", False)
        self._set_batch_progress(step, last)
        self.set_logged_step(step - 1)
        self._log(record)
        if not record["skipped"]:
            self._step_schedulers("step", plateau=False)
        outputs = {"loss": trainer.callback_metrics["dsparam/loss"]}
        _private.call_callbacks(
            trainer, "on_train_batch_end", outputs, None, self.batch_idx, monitoring_callbacks=True
        )
        self._validate_if_due()
        self._step_schedulers("step", plateau=True)
        self._set_counters(step)
        if last:
            self._end_epoch(record["epoch"], complete=True)
        self._stop_if_asked()

    def _set_batch_progress(self, step: int, last: bool) -> None:
        """Lightning's intervals count batches. They get those of one process that made the same steps."""
        progress, each = self.epoch_loop.batch_progress, self.trainer.accumulate_grad_batches
        progress.total.ready, progress.current.ready = step * each, (step - self._shared.step) * each
        progress.is_last_batch = last

    def _log(self, record: Record) -> None:
        trainer, logs = self.trainer, self.logs
        samples = self._strategy.logging_batch_size * record["micro_steps"] or record["samples"]
        values = {key: record[key] for key in ("loss", "grad_norm", "lr", "samples")}
        values["samples_per_second"] = samples / record["seconds"] if record["seconds"] else None
        metrics = {
            f"dsparam/{key}": torch.tensor(math.nan if value is None else float(value))
            for key, value in values.items()
        }
        trainer.callback_metrics.update(metrics)
        if logs.should_update_logs:
            own = logs.metrics["log"] if self._has_new_metrics and self.has_begun_logging else {}
            logs.log_metrics(own | metrics)
            self._has_new_metrics = False

    def _step_schedulers(self, interval: str, plateau: bool) -> None:
        if self._steps_schedulers and self._optimizer:
            self.epoch_loop.update_lr_schedulers(interval, plateau)

    def _validate_if_due(self) -> None:
        if self._validated_step != self.trainer.global_step and self.is_validation_due:
            self._validated_step = self.trainer.global_step
            with self.engine.hold(), self.validating():
                self.epoch_loop.val_loop.run()
