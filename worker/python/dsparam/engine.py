"""The API that a training loop calls: initialize() and Engine. docs/python.md is the manual.

Engine checks the user's arguments and sequences the calls. Steps, Leases and Stream run the kinds of loop,
Member talks to the job, and MicroBatch records how far the current micro-batch has got. With the update on
the daemons, Tensors binds the model to the library's buffers, and Guard refuses changes that the job would
lose. With it on the workers, OwnTensors and OwnUpdate take their places. Pitfalls has warnings for both.
"""

import atexit
import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from . import _declaration, _exit, _optimizer, _rng, _settings
from ._binding import unwrap
from ._connection import Connection as Connection
from ._connection import exit_if_ended
from ._feeds import LeasedFeed, StreamFeed
from ._leases import Leases, Passes, by_groups
from ._library import DsparamError, OptionalPath, whole
from ._loader import Collate, Prefetcher, fetch
from ._losses import Losses
from ._member import Member, MemberState, Record, is_out_of_memory
from ._micro_batch import BatchState, read_number
from ._order import Order
from ._order_feed import Loaded, OrderFeed
from ._steps import Step, Steps
from ._stream import Stream
from ._user_state import Stateful
from ._worker import log
from ._world import Caps, World

T = TypeVar("T")


def _leading_dimension(value: Any) -> int | None:
    if isinstance(value, Tensor):
        return len(value) if value.dim() > 0 else None
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return next((size for item in items if (size := _leading_dimension(item)) is not None), None)


def _lengths_of(dataset: Any, lengths: Any) -> Any:
    if lengths is not None and len(lengths) != len(dataset):
        raise ValueError(f"there are {len(lengths)} lengths for {len(dataset)} samples")
    return len(dataset) if lengths is None else lengths


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def initialize(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    lr_scheduler: Any = None,
    *,
    update: str | None = None,
    batch_size: int | None = None,
    batch_tokens: int | None = None,
    epochs: int | None = None,
    max_steps: int | None = None,
    whole_micro_batches: bool | None = None,
    job_dir: OptionalPath = None,
    server: str | None = None,
    key_file: OptionalPath = None,
    name: str | None = None,
    max_tokens: int | None = None,
    micro_batch: int | None = None,
    padded: bool = True,
    stream: bool = False,
    offer: Mapping[str, Any] | Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    connect_timeout_s: float | None = None,
    connection: Connection | None = None,
    invitation: str | None = None,
) -> "Engine":
    """Connects to a job, and makes the model one of its workers.

    With `update="daemons"`, the default, `optimizer` gives the daemons its type and groups, and
    `lr_scheduler` its rates; neither is ever stepped. With "workers", the script steps any of them itself,
    and each may be a list.

    `batch_size`, `batch_tokens`, `epochs`, `max_steps` and `whole_micro_batches` stand in for keys that the
    config lacks. `offer` fills its other "auto" and absent keys, and may be a function of the config.
    `max_tokens` and `micro_batch` cap this worker's micro-batches, whose cost is count x longest length if
    `padded`. The worker joins at its first batch; with `stream`, at once.
    """
    schedulers = _as_list(lr_scheduler)
    optimizers = _as_list(optimizer) or [one.optimizer for one in schedulers if hasattr(one, "optimizer")]
    world = World.current
    given = world.caps if world else Caps()  # dsrun's options are for this worker, and the script's for all.
    caps = {
        "max_tokens": whole("max_tokens", given.tokens or max_tokens),
        "micro_batch": whole("micro_batch", given.samples or micro_batch),
        "padded": padded,
    }
    worker = (connection or Connection(job_dir, server, key_file, name, connect_timeout_s, invitation)).worker
    try:
        with exit_if_ended():
            offered = dict((offer(worker.config) if callable(offer) else offer) or {})
            defaults = _settings.make_defaults(
                batch_size, batch_tokens, whole_micro_batches, epochs=epochs, max_steps=max_steps
            )
            on_workers = _declaration.updates_on_workers(update, worker.config)
            declare = _declaration.for_workers if on_workers else _declaration.for_daemons
            member = declare(worker, unwrap(model), optimizers, schedulers, caps, offered, defaults)
    except ValueError:
        if not connection:  # The traceback would keep it open, with its number and perhaps the main role.
            worker.call_unchecked("abandon", b"its arguments were refused")
        raise
    if worker.reproducible:
        _rng.make_deterministic(member.tensors.device)
    engine = Engine(model, member, [worker.config, offered, defaults], stream and not member.update)
    engine.optimizer = optimizer if member.update else engine.optimizer
    if world:
        world.adopt(engine)
    return engine


class Engine:
    """Made by `initialize`. One thread at a time may use it. Attributes that it lacks are the model's."""

    def __init__(
        self, model: nn.Module, member: Member, configs: list[Mapping[str, Any]], stream: bool
    ) -> None:
        self.module = model
        self.optimizer: Any = member.groups.optimizer
        self.device: torch.device = member.tensors.device
        self.config: dict[str, Any] = member.worker.config
        self.micro_steps = 0
        self._member, self._worker, self._current = member, member.worker, member.micro_batch
        self._configs, self._dtype = configs, _settings.precision(*configs)
        self._leases, self._stream = Leases(member), Stream(member, model)
        self._steps = Steps(member)
        self._stream_feed: StreamFeed | None = None
        self._order_feed: OrderFeed | None = None
        if member.update:
            self._stream.remove_hooks()
        self._last_rows: int | None = None  # `engine(...)` notes its input's leading dimension here.
        self._losses = Losses()
        self._at_boundary = False
        _exit.watch()
        atexit.register(self._on_exit, os.getpid())
        if stream:
            self._stream.join()
            self._stream.claim()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "module":
            raise AttributeError(name)
        return getattr(self.module, name)

    # Progress.

    @property
    def done(self) -> bool:
        """The job has ended, or this worker has left it. `backward` and `step` then do nothing."""
        return self._member.done

    @property
    def finished(self) -> bool:
        """The job has ended, and the model has its final parameters."""
        return self._member.state is MemberState.FINISHED

    @property
    def global_steps(self) -> int:
        return int(self._worker.standing().step)

    @property
    def epoch(self) -> int:
        return int(self._worker.standing().epoch)

    @property
    def is_main(self) -> bool:
        """Whether this is the one worker that should evaluate and write. Another takes over if it is lost."""
        return bool(self._worker.standing().main) and self.done == self.finished

    @property
    def is_guest(self) -> bool:
        """Whether this worker has joined by an invitation. It can then train, and do nothing else."""
        return self._worker.is_guest

    @property
    def worker_index(self) -> int:
        """The lowest number that was free, so a replacement gets that of the worker that it replaces."""
        return int(self._worker.standing().index)

    @property
    def seed(self) -> int:
        """For this worker's dropout and augmentation: from `dsparam.seed` and `worker_index`."""
        return _rng.derive_seed(self._worker.seed, self.worker_index)

    @property
    def indices(self) -> list[int]:
        """The sample indices of the current leased micro-batch."""
        return list(self._leases.part.indices)

    @property
    def max_length(self) -> int | None:
        """With a curriculum, the length to cut this micro-batch's samples to."""
        return self._current.batch.max_length if self._current.batch else None

    @property
    def has_gradient(self) -> bool:
        """Whether the present micro-batch has had a backward pass."""
        return self._current.has_gradient

    @property
    def has_jobs_parameters(self) -> bool:
        """In the body of `steps`: false inside a round of local steps, where each has its own model."""
        member = self._member
        if (
            self._worker.local_steps
            and member.source
            and not (member.follows or member.in_callback or self.done)
        ):
            raise DsparamError(
                "with dsparam.local_steps, a loop over micro-batches has the job's parameters only in "
                "on_step and at its end; loop over engine.steps() to ask in each step"
            )
        return self._steps.has_jobs_parameters

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the last `step` ended a global step."""
        return self._at_boundary

    def get_lr(self) -> list[float]:
        """Each group's rate. If the config decides it, only the last step's, and only on the main worker."""
        if update := self._member.update:
            return [rate for optimizer in update.optimizers for rate in _optimizer.rates_of(optimizer)]
        if self.optimizer and not self.config.get("scheduler"):
            return _optimizer.rates_of(self.optimizer)
        return [self._member.last_rate]

    # Data.

    def steps(self, data: Any, lengths: Any = None, **options: Any) -> Iterator[Step]:
        """Yields every global step, to the job's end or, inside `epochs`, the epoch's. Iterate over each for
        this worker's micro-batches.

        `data` is a data set, which is leased, and `lengths` and `options` are then as for `loader`. Any other
        iterable is this worker's stream.
        """
        member = self._member
        if member.source and not member.follows:
            raise DsparamError(
                "engine.steps() must be what joins the job. Do not call it after another loop, with "
                "stream=True, or after running the model with gradients; and leave its loader's state for it "
                "to register"
            )
        self._stream.remove_hooks()
        if (
            hasattr(data, "__getitem__")
            and hasattr(data, "__len__")
            and not isinstance(data, IterableDataset)
        ):
            return self._steps.iterate(self._feed_leases(data, lengths, **options))
        if lengths is not None or options:
            raise ValueError(f"{min(options, default='lengths')} is for a data set, and this is a stream")
        return self._steps.iterate(self._feed_stream(data))

    def steps_from(self, count: int, data: Any) -> Iterator[Step]:
        """For the adapters. It is `steps` for a loop that has been through `count` of them, and must go
        through every later one. `data` may be an Order."""
        self._member.count_script_steps(count)
        if not isinstance(data, Order):
            steps = self.steps(data)
            _rng.reseed(_rng.derive_seed(torch.initial_seed(), self.seed, count))  # They were seeded alike.
            return steps
        self._stream.remove_hooks()
        self._order_feed = OrderFeed(self._member, self._leases, self.step, data, self.seed + count)
        self._order_feed.join()
        return self._steps.iterate(self._order_feed)

    def preview(self, step: Step) -> Loaded | None:
        """For the adapters. Returns what is likely to be this worker's first micro-batch of an Order's
        step."""
        return self._order_feed.preview(step.number) if self._order_feed else None

    def _feed_leases(
        self,
        dataset: Any,
        lengths: Any,
        collate_fn: Collate | None = None,
        groups: Sequence[Any] | None = None,
        fingerprint: int = 0,
        num_workers: int = 0,
        **options: Any,
    ) -> LeasedFeed:
        self._join_leases(_lengths_of(dataset, lengths), groups, fingerprint, follows=True)
        ahead = self._prefetch(dataset, collate_fn, num_workers, options) if num_workers else None
        return LeasedFeed(self._member, self._leases, self.step, dataset, collate_fn, groups, ahead)

    def _feed_stream(self, loader: Iterable[Any]) -> StreamFeed:
        member = self._member
        if member.in_epoch_loop:
            raise DsparamError(
                "a stream's epochs are not the job's: call engine.steps() once, and give epochs="
            )
        if self._stream_feed and self._stream_feed.loader is loader:
            return self._stream_feed
        if member.source:
            raise ValueError("this is not the data that the worker joined with; chain the streams into one")
        if hasattr(loader, "load_state_dict") and not member.user_state.has_per_worker:
            member.user_state.add("dsparam.stream", cast(Stateful, loader), per_worker=True, joined=False)
        self._stream_feed = StreamFeed(member, self.step, self._note_rows, loader, self._count_passes())
        self._stream_feed.join()
        return self._stream_feed

    def _note_rows(self, inputs: Any) -> None:
        self._last_rows = _leading_dimension(inputs)

    def _count_passes(self) -> float:
        """Returns how often a stream is to be read."""
        endless = _settings.get("dsparam.max_steps", *self._configs)
        return float(_settings.get("dsparam.epochs", *self._configs) or (math.inf if endless else 1))

    def _join_leases(
        self, lengths: Any, groups: Sequence[Any] | None, fingerprint: int, follows: bool
    ) -> None:
        if groups is not None and _settings.is_on("dsparam.whole_micro_batches", *self._configs):
            raise ValueError(
                "`groups` would split the micro-batches that dsparam.whole_micro_batches keeps whole"
            )
        if self._member.follows and not follows:
            raise DsparamError(
                "this worker has joined with engine.steps(), and can have no other kind of loop"
            )
        self._leases.join(lengths, groups, fingerprint, follows=follows)
        self._stream.remove_hooks()

    def _prefetch(
        self, dataset: Any, collate_fn: Collate | None, count: int, options: dict[str, Any]
    ) -> Prefetcher:
        return Prefetcher(dataset, collate_fn, count, self.seed + self.global_steps, **options)

    def batches(
        self, lengths: Any, groups: Sequence[Any] | None = None, fingerprint: int = 0
    ) -> Iterator[list[int]]:
        """Yields the sample indices of each micro-batch, to the job's end or, inside `epochs`, the epoch's.

        `lengths` has each sample's length, or is their number. Samples of different `groups` never share a
        micro-batch. `fingerprint` is any 64-bit hash of the data, which all workers must then have.
        """
        self._join_leases(lengths, groups, fingerprint, follows=False)
        return Passes(lambda: self._leases.iterate(by_groups(groups), self.step))

    def loader(
        self,
        dataset: Any,
        lengths: Any = None,
        *,
        collate_fn: Collate | None = None,
        groups: Sequence[Any] | None = None,
        fingerprint: int = 0,
        num_workers: int = 0,
        **options: Any,
    ) -> Iterator[Any]:
        """As `batches`, but yields the samples, collated. `options` are a DataLoader's, such as
        `pin_memory`."""
        batches = self.batches(_lengths_of(dataset, lengths), groups, fingerprint)

        def load() -> Iterator[Any]:
            if num_workers == 0:
                return (fetch(dataset, self._leases.part, collate_fn) for _ in batches)
            ahead = self._prefetch(dataset, collate_fn, num_workers, options)
            return self._leases.load_ahead(batches, groups, ahead)

        return Passes(load)

    def epochs(self) -> Iterator[int]:
        """Yields the job's epochs, from the one that it is in. No step of the next is committed until the
        main worker has gone on to it. With a stream, these are only this worker's passes."""
        stream_epochs = self._count_passes()
        with self._member.epoch_loop():
            for passes in itertools.count():
                self._member.defer_to_main()
                if self.done or (self._member.streams and passes >= stream_epochs):
                    return
                epoch, micro_steps = self.epoch, self.micro_steps
                self._member.enter_epoch(epoch)
                if self._member.update:
                    self._member.update.epoch.number = epoch
                yield passes if self._member.streams else epoch
                if self._member.follows:
                    self._steps.end_epoch(epoch)
                if self.micro_steps == micro_steps and (self._member.streams or not self._member.source):
                    return

    def stream(self, loader: Iterable[T]) -> Iterator[T]:
        """Yields a registered loader's batches, and then, outside `epochs`, waits for the job's end. Unlike a
        plain loop, it starts over from the loader's restored position whenever the job rolls back."""
        return self._stream.iterate(loader, to_the_end=not self._member.in_epoch_loop)

    # A micro-batch.

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """The precision that the config enables. Calling the engine applies it."""
        return torch.autocast(self.device.type, self._dtype) if self._dtype else contextlib.nullcontext()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._note_rows((args, kwargs))
        with self.autocast():
            return self.module(*args, **kwargs)

    forward = __call__

    def backward(
        self,
        loss: Tensor,
        weight: float | Tensor | None = None,
        samples: int | None = None,
        tokens: int | Tensor | None = None,
        metrics: Any = None,
        **options: Any,
    ) -> Tensor:
        """Adds the gradient of `loss`, which is a mean over `weight` terms, such as target tokens. `weight`
        defaults to `samples`. Only a stream need give `samples` and `tokens`. `metrics` maps names to
        numbers, which are summed over the step. `options` are those of Tensor.backward()."""
        member, current = self._member, self._current
        if not current.started and not self.done:
            if member.follows:
                raise DsparamError(
                    "engine.backward() comes inside a step's inner loop. A step has one gradient, so an "
                    "optimizer cannot ask for another through a closure, as LBFGS does"
                )
            if member.source and not member.streams:
                raise DsparamError("backward() comes between taking a micro-batch and step()")
            self._stream.start_after_forward()
        if self.done or not (batch := current.batch) or current.state is BatchState.STALE:
            return loss

        cap = member.caps["micro_batch"] or self._worker.micro_batch
        share = self._losses.read(
            current.state,
            weight,
            samples,
            tokens,
            default_samples=len(self._leases.part.indices) or self._last_rows or cap or 1,
            rows=self._last_rows,
            keeps_graph=bool(options.get("retain_graph") or options.get("create_graph")),
        )
        with contextlib.nullcontext() if member.streams else self.survive_out_of_memory():
            loss_sum: Tensor | float = 0.0
            if share.weight > 0:  # The mean of nothing is NaN.
                total = None if self._leases.parts else current.weight + share.terms
                member.backward(loss.float() * (share.weight * batch.loss_scale), total, **options)
                loss_sum = read_number(loss) * share.weight
            current.on_backward(share.samples, share.tokens, share.terms, loss_sum)
            current.add_metrics(metrics or {})
        return loss

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Adds to the present micro-batch's `metrics`, as `backward` does."""
        self._current.add_metrics(metrics)

    def step(self) -> None:
        """Ends a micro-batch. At the end of a global step, it waits for the new parameters."""
        member, current, before = self._member, self._current, self._count_steps()
        if member.update and not current.started and not self.done:
            raise DsparamError(
                "with update=\"workers\", the script calls its optimizer's step(), not the engine's"
            )
        if not current.has_gradient and not self.done and member.tensors.gradients.find_stray(thorough=True):
            raise DsparamError("a gradient has come from loss.backward(); call engine.backward(loss)")
        member.check_stray_gradient()
        if member.follows and current.has_gradient:
            member.tensors.gradients.unbind()
        counts = current.started and current.state is not BatchState.STALE
        current.stop()
        self._last_rows = None
        if not counts or self.done:
            return
        self.micro_steps += 1
        if current.batch and not self._leases.parts:
            member.report()
        if not member.follows:
            (self._stream.claim if member.streams else member.wait_for_batch)()
        self._at_boundary = not member.follows and self._count_steps() != before

    def _count_steps(self) -> int:
        """As `global_steps`, but it asks the library only between micro-batches."""
        return self._current.batch.step - 1 if self._current.batch else self.global_steps

    @contextlib.contextmanager
    def survive_out_of_memory(self) -> Iterator[None]:
        """Around a forward pass and its `backward`. If memory runs out, the block is left, this worker's
        uncommitted work goes back to the job, and its caps are halved. A stream's work is lost."""
        drops = self._member.drops
        try:
            yield
            return
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or not (self._current.batch or self._member.drops != drops):
                raise
            if self._order_feed and not self._order_feed.shrink():
                raise
        self._leases.parts.clear()
        if self._current.batch:
            self._member.report_out_of_memory(has_shrunk=self._order_feed is not None)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    # Callbacks and requests.

    def on_step(self, callback: Callable[[Record], T]) -> Callable[[Record], T]:
        """On the main worker, `callback` gets every committed step's line of steps.jsonl. The model has that
        step's parameters, and the next is not committed until it returns. With the update on the workers, it
        runs on all of them."""
        if self._worker.local_steps and not self._member.update:
            log.warning(
                "dsparam: warning: with dsparam.local_steps, on_step is called once for each round, and not "
                "for each step; its record has their number as local_steps"
            )
        self._member.add_callback(callback)
        return callback

    def register_state(self, name: str, holder: Stateful, per_worker: bool | None = None) -> None:
        """Has the job keep `holder`'s state_dict(), and restore it on joining, resuming and rolling back.

        The main worker's is kept, as of each step. With `per_worker`, the default for an iterable, it is a
        stream's position: each worker's is kept as of its last committed batch, and the worker joins now.
        """
        if per_worker is None:
            per_worker = isinstance(holder, Iterable) and not isinstance(holder, nn.Module)
            per_worker &= not (self._member.update and isinstance(holder, Mapping))
        member = self._member
        if member.update and not per_worker:
            member.update.register(name, holder)
            return
        member.try_call(member.user_state.add, name, holder, per_worker, joined=member.source is not None)
        if per_worker and not member.update:
            self._stream.join()

    def set_lr(self, lr: float | Sequence[float]) -> None:
        """Replaces any schedule from the next commit on, with one rate or one for each parameter group."""
        if self._member.update:
            raise DsparamError(
                'with update="workers" the script decides the rate: set it in optimizer.param_groups'
            )
        self._member.set_rates([float(rate) for rate in lr] if isinstance(lr, Sequence) else float(lr))

    def checkpoint(self) -> None:
        """Returns once the last committed step is on disk. With the update on the workers it returns at once,
        and the step is saved when the outer loop's body has ended."""
        self._member.publish()
        self._member.request(cmd="checkpoint")

    def stop(self) -> None:
        """Ends the job at its last committed step, and returns once the model is exported. Inside `steps`, it
        is the loop that ends then."""
        self._member.publish()
        self._member.request(cmd="stop")
        if self._member.state is MemberState.STOPPING and not (
            self._member.in_callback or self._steps.is_in_body
        ):
            self.finish()

    def hold(self) -> contextlib.AbstractContextManager[None]:
        """Inside, no step is committed, and this worker may take as long as it likes."""
        return self._member.hold()

    def drain(self) -> None:
        """Leaves the job once this worker's work is committed; `done` then says so. Safe in a signal
        handler."""
        self._worker.call_unchecked("drain")

    # Leaving the job.

    def finish(self) -> None:
        """Ends this worker's stream, if it has one, and waits for the job's end and the final parameters."""
        member = self._member
        if member.follows and self.finished and self.is_main:
            member.pitfalls.after_the_job()
        if member.follows or member.update:
            self._steps.finish()
        self._stream.join()
        if member.streams and self._current.has_gradient:
            self.step()
        if member.guard:  # It trains no more, so the script may have merged or moved the model by now.
            member.guard.release()
        if not member.streams:
            member.enter_epoch(None)
            member.wait_for_batch()
            member.resend_requests(math.inf)
            # Leases from before the stop are reported unrun, so that the wait can reach the job's end.
            while member.state is MemberState.STOPPING and self._current.batch:
                member.report()
                member.wait_for_batch()
            member.leave("its loop ended before the job did; engine.stop() would end the job")
        while not self.done:
            self._stream.end()
        self.close()

    def close(self) -> None:
        """Leaves the job at once. Others redo this worker's uncommitted samples."""
        self._member.leave("its engine was closed")
        self._stream.remove_hooks()
        atexit.unregister(self._on_exit)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _on_exit(self, pid: int) -> None:
        """A DeepSpeed script never calls finish(), and without one its last step would be lost."""
        if os.getpid() == pid and (self._member.streams or self._member.follows) and not _exit.has_failed():
            self.finish()
