"""With the update on the daemons, the stock loop is replaced. Losses, evaluation and saving stay the stock
ones, and the main worker alone runs the callbacks."""

import math
import os
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import IterableDataset
from transformers import set_seed
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from .. import _adapters
from .._loader import Collate
from .._rng import derive_seed
from .._world import World
from ..engine import Connection, Engine, initialize
from . import _arguments, _plan, _private
from ._callbacks import CallbackDriver
from ._data import LengthReader, StreamSplit
from ._training_step import TrainingStep

_ANY_COUNT = 2**32 - 1


def _follows_metric(scheduler: object) -> bool:
    return isinstance(scheduler, ReduceLROnPlateau) or type(scheduler).__name__ == "GreedyLR"


class DaemonsLoop(_private.Loop):
    def __init__(
        self, trainer: Any, connection: Connection, resume: Any, ignore_keys: list[str] | None
    ) -> None:
        self._trainer, self._connection, self._resume, self._ignore_keys = (
            trainer,
            connection,
            resume,
            ignore_keys,
        )
        self._streams = isinstance(trainer.train_dataset, IterableDataset)

    # Before the loop.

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
            "group_by_length": _plan.sampling(self._trainer.args) == "group_by_length",
            "include_num_input_tokens_seen": self._trainer.args.include_num_input_tokens_seen != "no",
        }
        for name, needed in needs.items():
            if needed and not reader.can_measure(dataset[0]):
                raise ValueError(
                    f"{name} needs samples with input_ids or {self._trainer.args.length_column_name}"
                )

    def _initialize(self, connection: Connection, plan: _plan.Plan) -> Engine:
        if self._trainer.model is None:
            raise ValueError("training needs a model")
        _arguments.check_optimizer(self._trainer.args)
        if self._trainer.optimizer_cls_and_kwargs is None:
            self._trainer.optimizer_cls_and_kwargs = _plan.optimizer_of(self._trainer.args, connection.config)
        self._trainer.create_optimizer()
        if not plan.has_scheduler:
            self._trainer.create_scheduler(plan.steps)
        handler = self._trainer.callback_handler
        handler.model, handler.optimizer, handler.lr_scheduler = (
            self._trainer.model,
            self._trainer.optimizer,
            self._trainer.lr_scheduler,
        )
        # Stock evaluation steps such a scheduler, and the engine notices.
        reactive = _follows_metric(self._trainer.lr_scheduler)
        engine = initialize(
            self._trainer.model,
            self._trainer.optimizer,
            None if reactive else self._trainer.lr_scheduler,
            max_tokens=plan.max_tokens,
            micro_batch=_ANY_COUNT if plan.max_tokens else self._trainer.args.per_device_train_batch_size,
            offer=_arguments.fill(_arguments.get_deepspeed_config(self._trainer.args), plan.offer()),
            connection=connection,
        )
        if reactive and self._trainer.lr_scheduler:
            engine.register_state("trainer.lr_scheduler", self._trainer.lr_scheduler)
        return engine

    # The loop.

    def run(self) -> TrainOutput:
        _adapters.refuse_local_steps(self._connection)
        args = self._trainer.args
        dataset: Any = self._trainer.train_dataset
        _private.enable_checkpointing_if_left_to_loop(self._trainer)
        # The wrapper adds autocast and compile.
        model = self._trainer.model_wrapped = self._trainer.accelerator.prepare_model(self._trainer.model)
        reader = LengthReader(model, args.length_column_name)
        lengths = None if self._streams else reader.lengths(dataset)
        collate = _private.get_collator(self._trainer)

        connection = self._connection
        status = connection.status()
        self._check_resume(status["step"])
        # A reproducible job needs max_tokens whatever its data, so there it does not imply lengths.
        by_samples = (
            connection.worker.reproducible and lengths is not None and not reader.can_measure(dataset[0])
        )
        cap = (World.current and World.current.caps.tokens) or self._trainer.max_tokens_per_batch
        plan = _plan.Plan(args, connection.config, status["workers_planned"], lengths, cap, by_samples)
        if lengths is not None:
            self._check_lengths(reader, dataset, plan)
        with self._initialize(connection, plan) as engine:
            self._trainer.engine = engine
            if World.current:
                World.current.train_without_steps()
            self._training = TrainingStep(self._trainer, engine, self._trainer.training_step)
            driver = self._driver = CallbackDriver(
                self._trainer, engine, plan, self._training, self._ignore_keys
            )
            # The seed includes the step, so that a replacement does not repeat its predecessor's dropout.
            set_seed(derive_seed(args.seed, engine.worker_index, status["step"]))
            if lengths is None:
                self._run_stream(engine, plan, collate, reader)
            else:
                self._run_leases(engine, plan, collate, lengths, connection)
            engine.finish()
        if self._trainer.neftune_noise_alpha is not None:
            self._trainer.neftune_hook_handle.remove()
        output = driver.finish()
        _private.add_memory_metrics(self._trainer, output.metrics)
        if World.current:
            World.current.end_training()
        self._trainer.is_in_train = False
        return output

    def _loader_options(self) -> dict[str, Any]:
        args = self._trainer.args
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
            batches = engine.loader(
                self._trainer.train_dataset, lengths, collate_fn=collate, **self._loader_options()
            )
            if count == 0:  # It has just joined.
                self._driver.start()
            for inputs in batches:
                if not checked:  # Before a first lease, the status may lack even this worker's own offer.
                    plan.check_quota(connection.status()["quota_planned"])
                    checked = True
                with engine.survive_out_of_memory():
                    self._training.run_weighted(inputs)
                engine.step()
            if not engine.done:
                self._driver.end_epoch()

    def _run_stream(self, engine: Engine, plan: _plan.Plan, collate: Collate, reader: LengthReader) -> None:
        split = StreamSplit(
            self._trainer.train_dataset,
            collate,
            reader,
            number=engine.worker_index,
            count=plan.workers,
            max_samples=math.inf if plan.max_tokens else self._trainer.args.per_device_train_batch_size,
            max_tokens=plan.max_tokens or math.inf,
            loader_options=self._loader_options(),
        )
        with split.comparing(engine):
            engine.register_state("trainer.share", split)  # Checkpoints have it under this name.
        self._driver.start()
        for inputs, lengths in engine.stream(split):
            self._training.run_weighted(inputs, samples=len(lengths), tokens=sum(lengths))
            engine.step()

    def save_optimizer(self, stock: Callable[[], None]) -> None:
        """The job's checkpoint has it, and the scheduler."""
        self._driver.note_save()
