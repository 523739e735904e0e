"""A model's membership of a job, from joining it to leaving it.

The library delivers everything through dsp_worker_next(): micro-batches, step records for the main worker,
the ends of epochs, rollbacks and the job's end. Member applies each of them to the model, the optimizer and
the user state, so that the engine and its two kinds of loop see only micro-batches. It runs on the caller's
thread. Others read its fields, and only its methods write them.
"""

import contextlib
import ctypes as c
import json
import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

from torch import Tensor
from torch.cuda import OutOfMemoryError

from . import _library as lib
from . import _rng
from ._binding import Binding
from ._connection import exit_if_ended
from ._early_push import EarlyPush
from ._guard import Guard
from ._leftovers import Leftovers
from ._library import DsparamError, Kind, Status, array
from ._local_update import LocalUpdate
from ._micro_batch import MicroBatch
from ._own_update import OwnUpdate
from ._param_groups import ParamGroups
from ._pitfalls import Pitfalls
from ._tensors import Tensors
from ._user_state import UserState
from ._worker import Batch, Worker, log

Record = dict[str, Any]

# torch has a type for the failures of its own allocator on a GPU. The CPU's allocator, the driver, cuBLAS and
# cuDNN have only their words.
_LACK_OF_MEMORY = re.compile(
    r"can't allocate memory|CUDA (driver )?error: out of memory|Error \[CUDA\]: out of memory|"
    r"CU(BLAS|DNN)_STATUS_ALLOC_FAILED"
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, OutOfMemoryError | MemoryError) or bool(_LACK_OF_MEMORY.search(str(error)))


class MemberState(Enum):
    DECLARED = auto()  # The model is declared, and the worker has not said what data it has.
    JOINED = auto()
    STOPPING = auto()  # The head has accepted this worker's request to stop the job.
    FINISHED = auto()  # The job has ended, and the model has its final parameters.
    LEFT = auto()  # The worker has left a job that goes on without it.


_S = MemberState
_MOVES = {
    _S.DECLARED: {_S.JOINED, _S.STOPPING, _S.FINISHED, _S.LEFT},
    _S.JOINED: {_S.STOPPING, _S.FINISHED, _S.LEFT},
    _S.STOPPING: {_S.STOPPING, _S.FINISHED, _S.LEFT},
    _S.FINISHED: set(),
    _S.LEFT: set(),
}


class Source(Enum):
    """Where a worker's samples come from. It is fixed on joining, and outlasts the job."""

    LEASES = auto()
    STREAM = auto()


class Member:
    """`update` is None unless the update is on the workers. There is then no guard, and `groups` are
    empty."""

    def __init__(
        self,
        worker: Worker,
        tensors: Binding,
        groups: ParamGroups,
        caps: dict[str, Any],
        update: OwnUpdate | None = None,
    ) -> None:
        self.worker, self.tensors, self.groups, self.caps = worker, tensors, groups, caps
        self.update = update
        self.local_update = update if isinstance(update, LocalUpdate) else None
        self.user_state, self.micro_batch = UserState(worker), MicroBatch()
        self.pitfalls = Pitfalls(tensors.model, tensors.trained)
        self.guard = (
            Guard(tensors, groups.optimizer, self.user_state.addresses, self.pitfalls)
            if isinstance(tensors, Tensors)
            else None
        )
        self._leftovers = Leftovers(tensors.trained.values(), warns_of_clipping=not update)
        self._early_push = EarlyPush(worker)
        self.state = _S.DECLARED
        self.source: Source | None = None
        self.follows = False  # It runs engine.steps().
        self.news: Batch | None = None  # A step's beginning or end, which that has yet to take.
        # The steps that a script has been through, if it must go through all. A load is then news too.
        self.script_steps: int | None = None
        # An adapter's, for a script that uses p.grad straight after its backward pass.
        self.on_gradient_use: Callable[[], object] | None = None
        self.has_claim = False  # Its stream has claimed a place, or has ended.
        self.restores = 0  # This counts the times that the worker has rejoined and reloaded its user state.
        self.drops = 0  # This counts the times that it has dropped its sum.
        self.in_epoch_loop = self.in_callback = False
        self.last_rate = 0.0
        self.has_main_role = False  # It is the main worker, and has loaded its predecessor's user state.
        self._callbacks: list[Callable[[Record], object]] = []
        self._loader_restarts = False
        self._holds = 0
        self._epoch_limit: int | None = None
        self._loaded: int | None = None  # The step of the parameters or, with local steps, their generation.
        self._recorded_step = 0
        self._unanswered: list[tuple[int, Record]] = []
        self._summed_step: int | None = None  # The sum has a gradient of this step.
        self._sum_is_spoilt = self._stages_gradients = False

    # Joining and leaving.

    def _move(self, state: MemberState) -> None:
        assert state in _MOVES[self.state], f"a worker cannot go from {self.state.name} to {state.name}"
        assert state is not _S.JOINED or self.source
        self.state = state

    @property
    def done(self) -> bool:
        return self.state in (_S.FINISHED, _S.LEFT)

    @property
    def streams(self) -> bool:
        return self.source is Source.STREAM

    def join(self, source: Source, in_loop: bool = False, follows: bool = False, **data: Any) -> None:
        """With `in_loop`, the script has begun its first micro-batch."""
        if self.update and not follows:
            raise DsparamError(
                'with update="workers" the loop is `for step in engine.steps(data): for batch in step:`, '
                "since every worker must run the update once for each step"
            )
        if not in_loop and not self.in_epoch_loop:
            self.groups.take_writes_as_defaults()
        self.pitfalls.before_joining()
        self.tensors.write_initial_values()
        if self.local_update:
            self.user_state.add(
                "dsparam.snapshot", self.local_update.snapshot, per_worker=False, joined=False
            )
        fields = lib.Data(**self.caps, **data, stream=source is Source.STREAM, follows=follows)
        with exit_if_ended():
            self.worker.call_blocking("join", c.byref(fields))
        self.source, self.follows = source, follows
        if self.state is _S.DECLARED:  # A stop that came before the join still applies.
            self._move(_S.JOINED)
        self._restore()
        if self.guard:
            self.guard.start(self.worker.standing().step)
        if self.update:
            self.update.start(has_leases=source is Source.LEASES)

    def _restore(self) -> None:
        self._loaded = None
        self.has_main_role = self.worker.standing().main
        self.tensors.load_buffers()
        self.user_state.load(per_worker=True)
        self.user_state.load(per_worker=False)
        self._load_groups()

    def _end(self, why: DsparamError) -> None:
        if self.done:  # A signal handler may have closed the engine during the call that failed.
            return
        self._move(_S.FINISHED if why.code == Status.DONE else _S.LEFT)
        self.micro_batch.clear()
        if self.state is _S.FINISHED:
            self.tensors.load_parameters()
            self.tensors.load_buffers()
            if not self.has_main_role:
                self.user_state.load(per_worker=False)
            self.pitfalls.note_parameters(dict(self.tensors.model.named_parameters()))
        else:
            log.warning("dsparam: leaving the job: %s", why)
        self.tensors.gradients.release()
        self.news = None
        if self.guard:
            self.guard.release()
        if self.update:
            self.update.release()
        self._leftovers.release()

    def leave(self, why: str) -> None:
        if not self.done:
            self.worker.call_unchecked("abandon", why.encode())
            self._end(DsparamError(why, Status.RELEASED))

    def try_call(self, call: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Makes a call that reaches the library. If the job has ended, has rolled back or has lost its head,
        this handles that and returns None."""
        if self.done:
            return None
        try:
            return call(*args, **options)
        except DsparamError as error:
            if error.code in (Status.DONE, Status.RELEASED):
                self._end(error)
            elif error.code == Status.RESTORED:
                self.restores += 1
                self.has_claim &= not self.user_state.has_per_worker
                self._restore()
                self.follow_rollback()
                if self.user_state.has_per_worker and not self._loader_restarts:
                    log.warning(
                        "dsparam: the stream's loader has been rewound. Unless its running iterator follows, "
                        "batches are lost: iterate with engine.stream(loader)"
                    )
            elif error.code == Status.UNANSWERED:
                log.warning(
                    "dsparam: the head was lost before it answered, and will be asked again: %s", error
                )
            else:
                raise
            return None

    def follow_rollback(self) -> None:
        """With local steps, takes a script's own loop back to where the job has gone, if it is between two
        steps. A framework's loop cannot go back."""
        update = self.local_update
        is_between = (
            update and update.step is not None and not update.is_in_step and self.script_steps is None
        )
        if (
            update
            and is_between
            and not (self.done or self.news)
            and self.worker.standing().step < (update.step or 0)
        ):
            update.go_on_from(update.snapshot.step)

    def expect_rewinds(self) -> None:
        """Notes that the caller restarts its loader after a rollback, and so needs no warning of one."""
        self._loader_restarts = True

    # Micro-batches.

    def _version_at(self, step: int) -> int:
        return int(self.worker.standing().generation) if self.worker.local_steps else step

    def _load_parameters(self, step: int) -> None:
        version = self._version_at(step)
        if is_new := version != self._loaded:
            self._loaded = version
            self.tensors.load_parameters()
            if step == 0:
                self.pitfalls.after_loading_step_0()
        if self.guard and (is_new or not self.guard.is_marked):
            self.guard.mark(step)

    def _check_model(self) -> None:
        if self.state is _S.JOINED and self.guard and self.guard.is_marked:  # After a stop, none is trained.
            self.guard.check(self.worker.standing().step)

    def _step_seed(self) -> int | None:
        """A reproducible job seeds the code between steps too, since a validation may decide the rate."""
        worker = self.worker
        return _rng.derive_seed(worker.seed, worker.standing().step) if worker.reproducible else None

    def seed_step(self) -> None:
        _rng.reseed(self._step_seed())

    def wait_for_batch(self) -> None:
        """Returns without one at the end of an epoch, a round or the job, after a stream has been rewound,
        and with `news`."""
        if self._epoch_limit is not None and not self.in_epoch_loop:
            self.enter_epoch(None)
        while not self.done and not self.micro_batch.batch and not self.news:
            is_ready = self.worker.call_unchecked("is_ready")
            if not is_ready:  # The library may be about to write the parameters.
                self._check_model()
            self.tensors.synchronize()
            batch: Batch | None = self.try_call(self.worker.next, is_ready)
            if not batch:
                if self.streams and self.user_state.has_per_worker:
                    return
                continue
            is_work = batch.kind in (Kind.LEASED, Kind.CLAIMED)
            self._load_parameters(batch.step - 1 if is_work else self.worker.standing().step)
            if batch.kind in (Kind.EPOCH_END, Kind.RECORD):
                self.seed_step()
            if batch.kind in (Kind.EPOCH_END, Kind.RECORD, Kind.STEP_BEGIN):
                self._take_main_role_if_elected()
            if batch.kind in (Kind.EPOCH_END, Kind.ROUND_END):
                return
            if batch.kind == Kind.RECORD:
                self._on_record(batch.record)
            elif batch.kind in (Kind.STEP_BEGIN, Kind.STEP_END) or (
                batch.kind == Kind.LOAD and self.script_steps not in (None, batch.step)
            ):
                self.news = batch
            elif batch.kind in (Kind.SAVE, Kind.LOAD):
                self.hand_over(batch)
            else:
                self.has_claim = False
                if self.update:
                    self.update.tensors.follow_layout(batch.layout)
                self.micro_batch.assign(batch)
                self.tensors.gradients.clear_used()
                self.groups.follow_schedule(batch.update)
            if self._unanswered:
                self.resend_requests(self.worker.standing().step)

    def hand_over(self, batch: Batch) -> None:
        assert self.update
        self.report_on_news(self.try_call(self.update.hand_over, batch))
        if (batch.kind, batch.step) == (Kind.LOAD, 0):
            self.pitfalls.after_loading_step_0()

    def count_script_steps(self, count: int) -> None:
        self.script_steps = count

    def ignore_later_changes(self) -> None:
        """The script has done with its model, and may since have merged it, or changed it on one worker."""
        if self.update:
            self.update.tensors.is_final = True

    def take_news(self) -> Batch | None:
        news, self.news = self.news, None
        return news

    def report_on_news(self, result: Any) -> None:
        if not self.done:
            self.tensors.synchronize()
            self.try_call(self.worker.call, "report", c.byref(result))

    def claim(self, ends: bool) -> None:
        """Says that a follower's stream has a batch in hand, or has no more."""
        self.try_call(self.worker.call, *(("end_stream", None) if ends else ("guess",)))
        self.has_claim = True

    def check_stray_gradient(self) -> None:
        """PyTorch would add it to the step's. A loop over micro-batches may count on its being dropped."""
        if name := self.tensors.gradients.find_stray():
            text = (
                "%s has a gradient from a backward() that is not the engine's, which the step would lose. "
                "Call engine.backward(loss) for each micro-batch; or zero_grad(), if it is not for training"
            )
            if self.follows:
                raise DsparamError(text % name)
            self.pitfalls.warn_once(text, name)

    def backward(self, loss: Tensor, weight: float | None, **options: Any) -> None:
        """Adds the loss's gradient to the sum. If the pass raises, none of its gradient will be committed.
        `weight` is what the report would say after this pass, or None if the lease has more parts."""
        gradients, batch = self.tensors.gradients, self.micro_batch.batch
        assert batch
        summed = gradients.entries if self.micro_batch.has_gradient else ()
        self._leftovers.check_cleared(
            (one.name, one.parameter) for one in summed if gradients.used[one.number]
        )
        self.check_stray_gradient()
        self.pitfalls.before_backward()
        if self.guard:
            self.guard.before_backward()
        if self.update:
            self.update.tensors.note_uncleared()
        # With create_graph, torch would not add in place.
        staged = self._stages_gradients or bool(options.get("create_graph"))
        listener = self._early_push.begin_pass(gradients.entries, None if staged else weight)
        try:
            gradients.backward(loss, staged, listener, **options)
        except BaseException as error:
            self._early_push.retract()
            if gradients.is_spoilt and self._summed_step != batch.step:
                gradients.clear_sum()
            elif gradients.is_spoilt:
                self._on_spoilt_sum(error)
            raise
        self._summed_step = batch.step
        if self.guard:
            self.guard.after_backward()
        if self.update:
            self.update.tensors.check_frozen()
        if self.follows:
            gradients.place_stand_ins(self.on_gradient_use)

    def _on_spoilt_sum(self, error: BaseException) -> None:
        """The failed pass is mixed with earlier ones, so all must go. A lease waits for its report, so that
        the head blames its samples if the error ends the script. They may come back and fail again, so later
        passes are kept apart from the sum until they have succeeded, unless memory is what is lacking."""
        self._sum_is_spoilt = True
        self._stages_gradients |= not is_out_of_memory(error)
        if self.streams:
            self._drop_sum("drop_sum")

    def _drop_sum(self, verb: str) -> None:
        self.tensors.gradients.unbind()
        self.tensors.synchronize()
        self._early_push.end_micro_batch()
        self.try_call(self.worker.call, verb)
        self._sum_is_spoilt, self._summed_step = False, None
        self.drops += 1
        (self.micro_batch.clear if self.streams else self.micro_batch.drop)()

    def report(self) -> None:
        """A GPU idles from the first wait for it until the next forward pass, so the waits come last."""
        current = self.micro_batch
        assert current.batch
        if self._sum_is_spoilt:
            self._check_model()
            self._drop_sum("drop_sum")
            return
        self.tensors.gradients.count_zeros_as_used(self._leftovers.keeps_zeros and not self.update)
        result = lib.Result(
            weight=current.weight,
            used=c.addressof(self.tensors.gradients.used),
            samples=current.samples,
            tokens=current.tokens,
        )
        rates, options = self.groups.take_for_report(current.batch.step, current.batch.update)
        if rates:
            result.rates = array(lib.real, rates)
        if options:
            result.group_options = json.dumps(options).encode()
        # The step cannot be committed before the worker's last report in it, so one check will do.
        if self.guard and not self.worker.holds_lease_of(current.batch.step):
            self._check_model()
        self.try_call(self.user_state.save, per_worker=True)
        result.loss_sum, metrics = current.read_sums()
        if metrics:
            result.metrics = array(
                lib.Metric, [lib.Metric(name.encode(), sum) for name, sum in metrics.items()]
            )
            result.metric_count = len(metrics)
        self.tensors.synchronize()
        self.try_call(self.tensors.send_buffers)
        self._early_push.end_micro_batch()
        self.try_call(self.worker.call, "report", c.byref(result))
        current.clear()

    def report_out_of_memory(self, has_shrunk: bool) -> None:
        """`has_shrunk` says that the worker will cut its leases smaller, so the job need not."""
        self._drop_sum("drop_sum" if has_shrunk else "out_of_memory")

    # Epoch limits and holds, which keep the job from committing.

    def enter_epoch(self, epoch: int | None) -> None:
        """Takes no lease past this epoch. None lifts the limit."""
        self._epoch_limit = epoch
        self.worker.call_unchecked("enter_epoch", lib.u64(2**64 - 1 if epoch is None else epoch))

    @contextlib.contextmanager
    def epoch_loop(self) -> Iterator[None]:
        """Afterwards the epoch limit stays until the next batch is asked for. If an exception has ended the
        loop, other workers must not pass the end of an epoch that this one has not dealt with."""
        self.in_epoch_loop = True
        try:
            yield
        finally:
            self.in_epoch_loop = False

    def _take_hold(self) -> None:
        """If the head does not answer, the library's parameters are of no one step, and are not loaded."""
        if self._loaded is None:  # The library is about to write the parameters for the first time.
            self._check_model()
        self.tensors.synchronize()
        self.worker.call_blocking("hold", c.c_bool(True))
        step = self.worker.standing().step
        if self.source and not self.micro_batch.batch and self._version_at(step) != self._loaded:
            self._load_parameters(step)

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        self._holds += 1
        try:
            self.try_call(self._take_hold)
            if self.source:
                self.groups.collect()
            with _rng.fork(self._step_seed(), self.tensors.device):
                yield
            self.defer_to_main()
        finally:
            self._holds -= 1
            if self._holds == 0:
                self.try_call(self.worker.call, "hold", c.c_bool(False))

    # Requests to the head.

    def request(self, **request: Any) -> None:
        """If the head is lost before it replies, the request is resent when the job is back at this step."""
        step, status = self.worker.standing().step, self.try_call(self.worker.request, **request)
        if not status:
            self._unanswered.append((step, request))
        elif request["cmd"] == "stop" and not self.done:
            self._move(_S.STOPPING)
        elif request["cmd"] == "set":
            self.groups.load(status)

    def resend_requests(self, step: float) -> None:
        due = [request for at, request in self._unanswered if at <= step]
        self._unanswered = [(at, request) for at, request in self._unanswered if at > step]
        for request in due:
            self.request(**request)

    def set_rates(self, rates: float | list[float]) -> None:
        self.groups.forget_rates()
        self.request(cmd="set", key="optimizer.params.lr", value=rates)

    def _load_groups(self) -> None:
        if self.groups.optimizer and (status := self.try_call(self.worker.request, cmd="status")):
            self.groups.load(status)

    # The main role.

    def add_callback(self, callback: Callable[[Record], object]) -> None:
        self._callbacks.append(callback)

    def _take_main_role_if_elected(self) -> None:
        if not self.has_main_role and self.worker.standing().main:
            self.has_main_role = True
            self.user_state.load(per_worker=False)
            self._load_groups()

    def _on_record(self, record: Record) -> None:
        if self.update:  # Steps has run the callbacks, on every worker.
            self.publish()
            return
        # A scheduler that the user steps goes on from the job's values after a rollback, and from an
        # operator's rate, as it would after a resume.
        if record["step"] <= self._recorded_step or self.groups.changed_elsewhere(record["lr"]):
            self._load_groups()
        self._recorded_step = record["step"]
        self.last_rate = record["lr"]
        self.run_callbacks(record)
        self.publish()

    def run_callbacks(self, record: Record) -> None:
        self.in_callback = True
        try:
            for callback in self._callbacks:
                callback(record)
        finally:
            self.in_callback = False

    def publish(self) -> None:
        """On the main worker, sends the job any change to the shared user state or the optimizer's groups."""
        if self.has_main_role and not self.done:
            self.try_call(self.user_state.save, per_worker=False)
            rates, options = self.groups.take_for_request()
            if options:
                self.request(cmd="set", key="optimizer.groups", value=options)
            if rates:
                self.set_rates(rates)

    def defer_to_main(self) -> None:
        """Ends a hold or the code between epochs. Other workers may run that too, but one that joined late
        may then set other values, as its scheduler has counted fewer epochs."""
        if self.has_main_role:
            self.publish()
        elif not self.source:
            self.groups.take_writes_as_defaults()
        elif not self.done:
            self.groups.ignore_writes()
