"""The trainers. Each checks what the script asks for, and runs the loop for its job's place of the update."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import transformers
from torch import Tensor
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from .. import _adapters, _export, accelerate
from .._library import whole
from .._world import World
from ..engine import Connection, Engine
from . import _arguments, _checks, _evaluation, _private, _resume
from ._daemons_loop import DaemonsLoop
from ._data import IGNORED_LABEL, shifts_labels
from ._workers_loop import WorkersLoop


class Trainer(_private.Hooks):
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
        self.max_tokens_per_batch = whole("max_tokens_per_batch", max_tokens_per_batch) or None
        self._connection = connection
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        with World.current.alone() if World.current else contextlib.nullcontext():
            super().create_accelerator_and_postprocess()

    def count_targets(self, inputs: Mapping[str, Any]) -> int | None:
        """The number of terms that this micro-batch's loss is the mean of, or None for one a sample."""
        if isinstance(labels := inputs.get("shift_labels"), Tensor):
            return int((labels != IGNORED_LABEL).sum())
        if not isinstance(labels := inputs.get("labels"), Tensor):
            return None
        as_stock = (
            _private.counts_first_labels(self) and self.model_accepts_loss_kwargs and not self.label_smoother
        )
        if shifts_labels(self.model, smoothed=self.label_smoother is not None) and not as_stock:
            labels = labels[..., 1:]
        return int((labels != IGNORED_LABEL).sum())

    # Training.

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Works for the job until it ends. A job resumes from its own directory, whether asked to or not."""
        _checks.check_trainer(self, trial)
        connection = self._connection or Connection()
        for key, value in _arguments.get_deepspeed_config(self.args).items():
            connection.config.setdefault(key, value)
        self._on_workers = _adapters.updates_on_workers(connection.config)
        self._connection = connection
        if not self._on_workers:
            _checks.check_for_daemons(self)
            self._resume = resume_from_checkpoint or self.args.resume_from_checkpoint
            return super().train(ignore_keys_for_eval=ignore_keys_for_eval)

        _checks.check_for_workers(self, resumes=bool(resume_from_checkpoint))
        world = World.current or World(connection)
        world.require_no_engine()
        world.caps.tokens = world.caps.tokens or self.max_tokens_per_batch
        accelerate.install(world)
        _arguments.install(world)
        checkpoint, self._first_step = _resume.choose(
            world, str(self.args.output_dir), resume_from_checkpoint
        )
        return super().train(checkpoint, ignore_keys_for_eval=ignore_keys_for_eval)

    def run_loop(self, stock: Callable[[], Any], ignore_keys: list[str] | None) -> Any:
        assert self._connection and self.model is not None
        _export.attach_tokenizer(self.model, self.processing_class)
        if not self._on_workers:
            loop = self.dsparam_loop = DaemonsLoop(self, self._connection, self._resume, ignore_keys)
            return loop.run()
        assert World.current
        is_weighted = type(self).count_targets is not Trainer.count_targets
        self.dsparam_loop = WorkersLoop(self, World.current, self._first_step, is_weighted)
        return self.dsparam_loop.run(stock)

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> EvalLoopOutput:
        world, stock = World.current, super().evaluation_loop
        is_main_only = self.is_in_train and isinstance(self.dsparam_loop, DaemonsLoop)
        if not world or world.size == 1 or is_main_only:
            with world.hold() if world else contextlib.nullcontext():
                return stock(dataloader, *args, **options)
        prefix = options.get("metric_key_prefix", "eval")
        output: EvalLoopOutput = _evaluation.share(
            self, world, dataloader, lambda one: stock(one, *args, **options), prefix
        )
        return output

    # Only the main worker writes files.

    def is_world_process_zero(self) -> bool:
        """Whether this is the main worker. Without the launcher, every worker is until train()."""
        if not World.current:
            return self.engine is None or self.engine.is_main
        return (
            World.current.refresh_role()
            if isinstance(self.dsparam_loop, DaemonsLoop)
            else World.current.is_main
        )

    def is_local_process_zero(self) -> bool:
        return self.is_world_process_zero()

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with World.current.main_first("model") if World.current else contextlib.nullcontext():
            if self.is_world_process_zero():
                super().save_model(*args, **kwargs)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """As `Trainer`, with the stock evaluation by generating."""
