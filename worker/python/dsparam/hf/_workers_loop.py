"""With the update on the workers, the stock loop runs on every one of them, as it does under DDP.

Only its data and its backward passes are replaced. For each step it gets placeholders, as many as it would
have got batches. Its training_step on the first runs all of this worker's micro-batches, and leaves the whole
step's gradient. Clipping, the optimizer, callbacks, logs and checkpoints are then the trainer's own.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_callback import ExportableState

from .. import _adapters
from .._batches import Batches, Divided
from .._library import DsparamError
from .._order import Order, Start, count_groups
from .._order_feed import Loaded
from .._patching import patched
from .._per_batch import PerBatchChanges
from .._steps import Step
from .._world import World
from ..accelerate import _private as accelerate
from . import _arguments, _checks, _padding, _private, _resume
from ._data import LengthReader, StreamSplit, balances_experts, can_shard, shifts_labels
from ._state import TrainerStates, is_stock
from ._training_step import TrainingStep

_FLOS, _TOKENS = "flos", "input_tokens"
_ASKS_FOR_RANK = {
    "is_world_process_zero",
    "is_local_process_zero",
    "should_save",
    "process_index",
    "local_rank",
}


def _is_token_mean(trainer: Any) -> bool:
    """Whether the loss is known to be a sum over tokens, divided by their number. Any samples may then share
    a micro-batch."""
    modules = {getattr(trainer, name).__module__ for name in ("compute_loss", "training_step")}
    return (
        modules <= {"transformers.trainer", "trl.trainer.sft_trainer"}
        and shifts_labels(trainer.model, smoothed=False)
        and trainer.model_accepts_loss_kwargs
        and not balances_experts(trainer.model)
        and not (trainer.compute_loss_func or trainer.label_smoother)
        and type(getattr(trainer.model, "get_base_model", lambda: trainer.model)()).__module__.startswith(
            "transformers."
        )
    )


class WorkersLoop(_private.Loop):
    """`first` is the trainer's step at which the job began."""

    def __init__(self, trainer: Any, world: World, first: int, is_weighted: bool) -> None:
        self._trainer, self._world, self._first, self._is_weighted = trainer, world, first, is_weighted
        self._stock_step, self._stock_flos = trainer.training_step, trainer.floating_point_ops
        self._stock_event = trainer.callback_handler.call_event
        self._divides: bool | None = True if _is_token_mean(trainer) else None
        self._order: Order | None = None
        self._steps: Iterator[Step] | None = None
        self._step: Step | None = None
        self._has_run = False  # This worker's share of that step.
        self._has_ended_epoch = False
        self._epoch: object = None  # The stock loop's iterator stands for it.

    def run(self, stock: Callable[[], Any]) -> Any:
        trainer, world = self._trainer, self._world
        self._is_fp16 = accelerate.take_scaler(trainer.accelerator)
        world.on_role.append(self._follow_role)
        world.on_promotion.append(self._begin_as_main)
        ours = {
            "get_train_dataloader": self._get_loader,
            "get_batch_samples": self._get_placeholders,
            "training_step": self._training_step,
            "floating_point_ops": lambda _: 0,
        }
        try:
            with patched(trainer, **ours), patched(trainer.callback_handler, call_event=self._call_event):
                return stock()
        finally:
            world.on_promotion.remove(self._begin_as_main)

    # Data.

    def _get_loader(self) -> Divided:
        trainer = self._trainer
        with self._world.alone():
            self._loader = type(trainer).get_train_dataloader(trainer)
        _checks.check_loader(trainer, self._loader)
        self._batches = Batches(self._loader.base_dataloader)
        self._splits_batches = bool(trainer.args.accelerator_config.split_batches)
        self._groups = count_groups(self._batches, 1 if self._splits_batches else self._world.size)
        return Divided(self._loader, self._groups)

    def _make_order(self, may_regroup: bool) -> Order:
        accumulation = self._trainer.args.gradient_accumulation_steps
        epoch, steps = divmod(self._first, -(-self._groups // accumulation)) if self._groups else (0, 0)
        order = Order(
            self._world,
            self._batches,
            Start.now(self._batches.loader, epoch, steps * accumulation),
            accumulation=accumulation,
            set_epoch=self._loader.set_epoch,
            splits_batches=self._splits_batches,
            limit=self._groups,
            measure=_padding.find_measure(self._batches.loader.dataset) if may_regroup else None,
        )
        for _ in range(self._trainer.state.global_step - (self._first if self._groups else 0)):
            order.advance()
        return order

    def _make_split(self, index: int) -> StreamSplit:
        trainer, world, loader = self._trainer, self._world, self._batches.loader
        return StreamSplit(
            loader.dataset,
            loader.collate_fn,
            LengthReader(trainer.model, trainer.args.length_column_name),
            number=index,
            count=world.size,
            max_samples=min(world.caps.samples or loader.batch_size, loader.batch_size),
            max_tokens=world.caps.tokens or float("inf"),
            loader_options=self._batches.options,
        )

    # Joining.

    def _offer(self, step_size: int) -> dict[str, Any]:
        args, config = self._trainer.args, _arguments.get_deepspeed_config(self._trainer.args)
        ours = {"train_batch_size": step_size, "fp16": {"enabled": self._is_fp16}}
        theirs = {
            "train_micro_batch_size_per_gpu": args.per_device_train_batch_size,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "gradient_clipping": args.max_grad_norm,
            "bf16": {"enabled": args.bf16},
        }
        return {
            key: value for key, value in _arguments.fill(config, ours | theirs).items() if key not in theirs
        }

    def _join(self) -> Iterator[Step]:
        trainer, world, args = self._trainer, self._world, self._trainer.args
        is_sharded = can_shard(self._batches.loader.dataset, world.size) and not (
            self._first or self._splits_batches or world.connection.worker.local_steps
        )
        may_regroup = bool(self._divides) and _padding.is_harmless(self._batches)
        self._order = None if is_sharded else self._make_order(may_regroup)
        per_rank = args.per_device_train_batch_size * args.gradient_accumulation_steps
        engine = trainer.engine = _adapters.initialize(
            world,
            trainer.model,
            [accelerate.unwrap_optimizer(trainer.optimizer)],
            [trainer.lr_scheduler],
            update="workers",
            order=self._order,
            keeps_batches=not (may_regroup or self._is_weighted),
            max_steps=trainer.state.max_steps - self._first,
            offer=self._offer(self._order.step_size if self._order else per_rank * world.size),
        )
        if world.connection.worker.local_steps and args.include_num_input_tokens_seen != "no":
            world.warn_once(
                "with dsparam.local_steps, num_input_tokens_seen counts only this worker's tokens"
            )
        self._training = TrainingStep(trainer, engine, self._stock_step)
        self._states = TrainerStates(trainer)
        self._changes = PerBatchChanges(
            world, trainer.model, {"the trainer's self": trainer, "the model's self": trainer.model}
        )
        engine.register_state("trainer", self._states)
        count = trainer.state.global_step - self._first
        if self._order:
            return world.steps(engine, self._order, count)
        split = self._make_split(engine.worker_index)
        return world.steps(engine, split, count, joining=split.comparing(engine))

    # A step.

    def _advance(self, epoch: object) -> bool:
        """Returns False at the end of the stock loop's epoch."""
        is_new, self._epoch = epoch is not self._epoch, epoch
        if not self._steps:
            self._steps = self._join()
        elif self._order and self._groups and is_new and not self._order.ends_epoch:
            raise DsparamError("a callback has set should_epoch_stop, and a job's epochs cannot be cut short")
        elif self._order and self._order.ends_epoch and not is_new:
            return False
        return not self._order or self._order.advance()

    def _get_placeholders(self, epoch: object, count: int, _device: Any) -> tuple[list[Any], None]:
        trainer = self._trainer
        if not self._advance(epoch):
            return [], None
        assert self._steps
        self._step, self._has_run = next(self._steps, None), False
        if not self._step:  # An operator or another worker has stopped the job.
            trainer.state.global_step = self._first + trainer.engine.global_steps
            trainer.control.should_training_stop = True
            return [], None
        nothing = torch.empty(0, dtype=torch.int64)
        return [
            {getattr(trainer.model, "main_input_name", "input_ids"): nothing, "attention_mask": nothing}
        ] * count, None

    def _count_inputs(self, inputs: Any) -> dict[str, Any]:
        trainer = self._trainer
        metrics, kind = {_FLOS: self._stock_flos(inputs)}, trainer.args.include_num_input_tokens_seen
        if (
            kind != "no"
            and (ids := inputs.get(getattr(trainer.model, "main_input_name", "input_ids"))) is not None
        ):
            pad = getattr(trainer.processing_class, "pad_token_id", None)
            mask = inputs.get("attention_mask", None if pad is None else ids != pad)
            metrics[_TOKENS] = mask.sum() if kind == "non_padding" and mask is not None else ids.numel()
        return metrics

    def _train_on(self, loaded: Loaded) -> None:
        trainer, counts = self._trainer, self._count_inputs(loaded.batch)
        if self._is_weighted:
            self._training.run_weighted(loaded.batch, samples=loaded.samples)
        else:  # The stock loop adds up a step's losses, so each is that much less than its mean.
            scale = loaded.scale * trainer.args.gradient_accumulation_steps
            self._divides = self._training.run_as_stock(
                loaded.batch, loaded.samples, loaded.weight, scale, self._divides
            )
        trainer.engine.add_metrics(counts)

    def _training_step(self, _model: nn.Module, *_: Any, **_options: Any) -> Tensor:
        trainer, step, zero = self._trainer, self._step, torch.zeros((), device=self._trainer.args.device)
        has_run, self._has_run = self._has_run, True
        if has_run or not step or step.is_past:
            return zero
        for item in self._changes.watch(self._world.micro_batches(step)):
            if not self._order:
                batch, lengths = item
                self._train_on(Loaded(batch, samples=len(lengths), weight=len(lengths), scale=1, position=0))
                continue
            with trainer.engine.survive_out_of_memory():
                self._train_on(item)
        if step.is_past:
            return zero
        accelerate.note_overflow(trainer.optimizer, self._is_fp16 and step.skipped)
        self._training.absorb(step.metrics)
        trainer.current_flos += step.metrics.get(_FLOS, 0)
        trainer.state.num_input_tokens_seen += int(step.metrics.get(_TOKENS, 0))
        return zero + step.loss if step.has_loss else zero

    # Callbacks.

    def _call_event(self, event: str, args: Any, state: Any, control: Any, **options: Any) -> Any:
        self._has_ended_epoch = event == "on_epoch_end" or (
            self._has_ended_epoch and event != "on_epoch_begin"
        )
        if event == "on_train_end":
            self.end_training()
        if self._step and self._step.is_past and event not in ("on_epoch_begin", "on_train_end"):
            return control
        return self._stock_event(event, args, state, control, **options)

    def _follow_role(self) -> None:
        self._trainer.state.is_world_process_zero = self._trainer.state.is_local_process_zero = (
            self._world.is_main
        )

    def _begin_as_main(self) -> None:
        """Progress bars, trackers and their like have done nothing so far, so they begin now."""
        trainer, handler = self._trainer, self._trainer.callback_handler

        def asks_for_rank(callback: Any) -> bool:
            code = getattr(callback.on_train_begin, "__code__", None)
            return (
                is_stock(callback) and not isinstance(callback, ExportableState)
            ) or not _ASKS_FOR_RANK.isdisjoint(code.co_names if code else ())

        if not self._steps or trainer.engine.done:
            return
        callbacks = list(filter(asks_for_rank, handler.callbacks))
        own = [type(one).__name__ for one in callbacks if not is_stock(one)]
        if own:
            self._world.warn_once(
                f"the main worker has changed, so {' and '.join(own)} gets on_train_begin again"
            )
        with self._states.kept() if own else contextlib.nullcontext(), patched(handler, callbacks=callbacks):
            self._stock_event("on_train_begin", trainer.args, trainer.state, trainer.control)

    # What the stock loop has no hook for.

    def note_running_loss(self, total: Tensor) -> None:
        self._states.running_loss = total

    def after_saving(self) -> None:
        """The job's last state is from before the stock loop adds up its totals."""
        if self._has_ended_epoch and self._trainer.control.should_training_stop:
            self.end_training()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        with self._world.hold(), self._world.main_first("checkpoint"):
            yield
            if self._world.is_main and not self._order:
                _resume.mark_as_sharded(self._trainer)
        if self._world.is_main and not self._trainer.args.save_only_model and not self._trainer.engine.done:
            self._trainer.engine.checkpoint()

    def end_training(self) -> None:
        if self._trainer.engine:
            self._world.end_training()
        self._step = None
