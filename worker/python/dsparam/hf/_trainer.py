"""The trainers. Only the training loop is replaced: losses, evaluation and saving are the stock ones."""

import math
import os
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import IterableDataset
from transformers import TrainerCallback, set_seed
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from .._declaration import require_daemons
from .._library import whole
from .._loader import Collate
from .._rng import derive_seed
from .._sharding import FirstData
from .._worker import log
from ..engine import Connection, Engine, initialize
from . import _plan
from ._callbacks import CallbackDriver
from ._data import IGNORED_LABEL, LengthReader, StreamSplit, shifts_labels

_ANY_COUNT = 2**32 - 1
_UNCALLED_METHODS = {
    "training_step": "override compute_loss",
    "get_batch_samples": "override count_targets",
    "get_train_dataloader": "the job chooses the samples",
    "_get_train_sampler": "the job chooses the samples",
}
_UNFIRED_EVENTS = {
    "on_pre_optimizer_step": "only the daemon has a step's gradient",
    "on_substep_end": "callbacks count global steps",
}


def _refuse_overrides(thing: object, base: type, reasons: Mapping[str, str]) -> None:
    for name, why in reasons.items():
        if getattr(type(thing), name, None) not in (None, getattr(base, name, None)):
            raise ValueError(f"dsparam would never call {type(thing).__name__}.{name}: {why}")


def _follows_metric(scheduler: object) -> bool:
    return isinstance(scheduler, ReduceLROnPlateau) or type(scheduler).__name__ == "GreedyLR"


class Trainer(transformers.Trainer):
    """Takes the stock arguments. `max_tokens_per_batch` caps this worker's micro-batches at count x longest
    length, instead of `per_device_train_batch_size`. `connection` names a job other than the environment's.
    """

    engine: Engine | None = None  # train() sets it.

    def __init__(
        self,
        *args: Any,
        max_tokens_per_batch: int | None = None,
        connection: Connection | None = None,
        **kwargs: Any,
    ) -> None:
        if int(transformers.__version__.split(".")[0]) < 5:
            raise ValueError(
                f"dsparam.hf needs transformers 5.27 or later, and this is {transformers.__version__}"
            )
        self.max_tokens_per_batch = whole("max_tokens_per_batch", max_tokens_per_batch) or None
        self._connection = connection
        super().__init__(*args, **kwargs)

    def count_targets(self, inputs: Mapping[str, Any]) -> int | None:
        """The number of terms that this micro-batch's loss is the mean of, or None for one a sample."""
        if isinstance(labels := inputs.get("shift_labels"), Tensor):
            return int((labels != IGNORED_LABEL).sum())
        if not isinstance(labels := inputs.get("labels"), Tensor):
            return None
        if shifts_labels(self.model, smoothed=self.label_smoother is not None):
            labels = labels[..., 1:]
        return int((labels != IGNORED_LABEL).sum())

    # Before the loop.

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Works for the job until it ends. A job resumes from its own directory, whether asked to or not."""
        if trial is not None:
            raise ValueError("dsparam cannot run a hyperparameter_search trial: each needs a job of its own")
        if self.engine:
            raise ValueError("train() has run already, and a trainer works for one job")
        if self.train_dataset is None:
            raise ValueError("training needs a train_dataset")
        _plan.check(self.args, self._streams)
        _refuse_overrides(self, transformers.Trainer, _UNCALLED_METHODS)
        for callback in self.callback_handler.callbacks:
            _refuse_overrides(callback, TrainerCallback, _UNFIRED_EVENTS)
        self._resume = resume_from_checkpoint or self.args.resume_from_checkpoint
        return super().train(ignore_keys_for_eval=ignore_keys_for_eval)

    @property
    def _streams(self) -> bool:
        return isinstance(self.train_dataset, IterableDataset)

    def _check_resume(self, step: int) -> None:
        if self._resume and step == 0:
            raise ValueError(
                "resume_from_checkpoint is set, but the job has no checkpoint: start it on the earlier run's "
                "--job-dir, which has the optimizer's state"
            )
        if isinstance(self._resume, str | os.PathLike):
            path = os.path.abspath(self._resume)
            if not os.path.isdir(path) or get_last_checkpoint(os.path.dirname(path)) not in (None, path):  # type: ignore[no-untyped-call]
                raise ValueError(f"resume_from_checkpoint is {path}, but a job resumes from its latest only")

    def _check_lengths(self, reader: LengthReader, dataset: Any, plan: _plan.Plan) -> None:
        needs = {
            "max_tokens_per_batch, or a token budget in the config,": plan.counts_tokens,
            "group_by_length": _plan.sampling(self.args) == "group_by_length",
            "include_num_input_tokens_seen": self.args.include_num_input_tokens_seen != "no",
        }
        for name, needed in needs.items():
            if needed and not reader.can_measure(dataset[0]):
                raise ValueError(f"{name} needs samples with input_ids or {self.args.length_column_name}")

    def _initialize(self, connection: Connection, plan: _plan.Plan) -> Engine:
        if self.model is None:
            raise ValueError("training needs a model")
        if self.optimizer_cls_and_kwargs is None:
            self.optimizer_cls_and_kwargs = _plan.optimizer_of(self.args, connection.config)
        self.create_optimizer()
        if not plan.has_scheduler:
            self.create_scheduler(plan.steps)
        handler = self.callback_handler
        handler.model, handler.optimizer, handler.lr_scheduler = self.model, self.optimizer, self.lr_scheduler
        reactive = _follows_metric(self.lr_scheduler)  # Stock evaluation steps it, and the engine notices.
        engine = initialize(
            self.model,
            self.optimizer,
            None if reactive else self.lr_scheduler,
            max_tokens=plan.max_tokens,
            micro_batch=_ANY_COUNT if plan.max_tokens else self.args.per_device_train_batch_size,
            offer=plan.offer(),
            connection=connection,
        )
        if reactive and self.lr_scheduler:
            engine.register_state("trainer.lr_scheduler", self.lr_scheduler)
        return engine

    # The loop.

    def _inner_training_loop(
        self, *_: Any, ignore_keys_for_eval: list[str] | None = None, **_options: Any
    ) -> TrainOutput:
        args = self.args
        dataset: Any = self.train_dataset
        # The wrapper adds autocast and compile.
        model = self.model_wrapped = self.accelerator.prepare_model(self.model)
        reader = LengthReader(model, args.length_column_name)
        lengths = None if self._streams else reader.lengths(dataset)
        collate = self._get_collator_with_removed_columns(self.data_collator, "training")

        connection = self._connection or Connection()
        require_daemons(connection.config, "dsparam.hf.Trainer")
        status = connection.status()
        self._check_resume(status["step"])
        # A reproducible job needs max_tokens whatever its data, so there it does not imply lengths.
        by_samples = (
            connection.worker.reproducible and lengths is not None and not reader.can_measure(dataset[0])
        )
        plan = _plan.Plan(
            args, connection.config, status["workers_planned"], lengths, self.max_tokens_per_batch, by_samples
        )
        if lengths is not None:
            self._check_lengths(reader, dataset, plan)
        with self._initialize(connection, plan) as engine:
            self.engine = engine
            driver = self._driver = CallbackDriver(self, engine, plan, ignore_keys_for_eval)
            # The seed includes the step, so that a replacement does not repeat its predecessor's dropout.
            set_seed(derive_seed(args.seed, engine.worker_index, status["step"]))
            if lengths is None:
                self._run_stream(engine, plan, collate, reader)
            else:
                self._run_leases(engine, plan, collate, lengths, connection)
            engine.finish()
        if self.neftune_noise_alpha is not None:
            self.neftune_hook_handle.remove()
        output = driver.finish()
        self._memory_tracker.stop_and_update_metrics(output.metrics)  # type: ignore[no-untyped-call]
        self.is_in_train = False
        return output

    def _loader_options(self) -> dict[str, Any]:
        args = self.args
        if args.dataloader_num_workers == 0:
            return {}
        return {
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory and args.device.type == "cuda",
            "prefetch_factor": args.dataloader_prefetch_factor,
            "persistent_workers": args.dataloader_persistent_workers,
            "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
        }

    def _run_leases(
        self, engine: Engine, plan: _plan.Plan, collate: Collate, lengths: Any, connection: Connection
    ) -> None:
        checked = False
        for count, _ in enumerate(engine.epochs()):
            batches = engine.loader(self.train_dataset, lengths, collate_fn=collate, **self._loader_options())
            if count == 0:  # It has just joined.
                self._driver.start()
            for inputs in batches:
                if not checked:  # Before a first lease, the status may lack even this worker's own offer.
                    plan.check_quota(connection.status()["quota_planned"])
                    checked = True
                with engine.survive_out_of_memory():
                    self._backward(engine, inputs)
                engine.step()
            if not engine.done:
                self._driver.end_epoch()

    def _run_stream(self, engine: Engine, plan: _plan.Plan, collate: Collate, reader: LengthReader) -> None:
        if engine.worker_index >= plan.workers:
            raise ValueError(
                f"the iterable data set is shared among {plan.workers} workers, who are all here"
            )
        split = StreamSplit(
            self.train_dataset,
            collate,
            reader,
            number=engine.worker_index,
            count=plan.workers,
            max_samples=math.inf if plan.max_tokens else self.args.per_device_train_batch_size,
            max_tokens=plan.max_tokens or math.inf,
            loader_options=self._loader_options(),
        )
        first = FirstData(engine._worker, split.peek() if plan.workers > 1 else None)
        engine.register_state("trainer.share", split)  # Checkpoints have it under this name.
        if first.is_as_first_workers() is False and engine.global_steps == 0:
            log.warning(
                "dsparam: warning: the iterable data set begins with other samples here than on the first "
                "worker. Each worker takes every Nth sample, so unless they differ only by augmentation, "
                "some are repeated and others never seen. Give all workers the same order, not split by rank"
            )
        self._driver.start()
        for inputs, lengths in engine.stream(split):
            self._backward(engine, inputs, samples=len(lengths), tokens=sum(lengths))
            engine.step()

    def _backward(self, engine: Engine, inputs: Any, **size: int) -> None:
        model: nn.Module = self.model_wrapped
        model.train()
        inputs = self._prepare_inputs(inputs)
        targets = self.count_targets(inputs)
        # The engine wants the mean over this micro-batch, so a loss that takes a divisor gets its targets.
        divides = targets is not None and (self.model_accepts_loss_kwargs or self.compute_loss_func)
        divisor = torch.tensor(targets, device=self.args.device) if divides else None
        with self.compute_loss_context_manager():
            loss: Any = self.compute_loss(model, inputs, num_items_in_batch=divisor)
        engine.backward(loss, weight=targets, **size)
        if (every := self.args.torch_empty_cache_steps) and engine.global_steps % every == 0:
            torch.cuda.empty_cache()

    # Only the main worker writes files.

    def is_world_process_zero(self) -> bool:
        """Whether this is the main worker. Before train(), every worker is."""
        return self.engine is None or self.engine.is_main

    def is_local_process_zero(self) -> bool:
        return self.is_world_process_zero()

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            super().save_model(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Saves neither, since the job's checkpoint has them."""
        self._driver.note_save()


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """As `Trainer`, with the stock evaluation by generating."""
