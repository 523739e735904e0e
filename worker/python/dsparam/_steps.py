"""The loop of two levels: once for each global step on the outside, and for each micro-batch on the inside.

The worker is a follower, so the library tells it of every step's beginning and end. The outer loop's body
runs from the one to a report on the other, and the job waits for that report.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, Protocol

from torch.optim import Optimizer

from . import _library as lib
from ._library import DsparamError, JobEnded, Kind, Restart
from ._member import Member, MemberState, Record
from ._worker import Batch, log


class Feed(Protocol):
    """Where a step's micro-batches come from."""

    def await_step(self) -> None:
        """Waits until the member has news, or has left."""

    def micro_batches(self) -> Iterator[Any]:
        """Yields this worker's share, and ends when the member has news or has left."""

    def close(self) -> None: ...


class StepState(Enum):
    PAST = auto()  # The job has taken it without this worker, whose script only has to count it.
    BEGUN = auto()
    RUNNING = auto()  # The script is in the inner loop.
    ENDED = auto()


class Step:
    """One global step. Iterate over it for this worker's micro-batches, of which there may be none.
    Afterwards `loss`, `weight`, `samples`, `metrics` and `skipped` are those of the whole step or, with local
    steps, of this worker's part in it."""

    def __init__(self, steps: "Steps | None", number: int, epoch: int) -> None:
        self.number, self.epoch = number, epoch
        self._steps, self._state = steps, StepState.BEGUN if steps else StepState.PAST
        self._record: Record = {}

    @staticmethod
    def past(number: int) -> "Step":
        return Step(None, number, 0)

    @property
    def is_past(self) -> bool:
        """Only adapters get such steps. One that the job has ended without this worker counts too."""
        return self._state is StepState.PAST or (self._state is StepState.ENDED and not self._record)

    def __iter__(self) -> Iterator[Any]:
        if not self._steps or self._state is not StepState.BEGUN:
            raise DsparamError("a step's micro-batches can be iterated only once")
        self._state = StepState.RUNNING
        self._record = yield from self._steps.run_inner_loop()
        self._state = StepState.ENDED

    def _get(self, key: str, default: Any) -> Any:
        if self._state is not StepState.ENDED:
            raise DsparamError(f"step.{key} is known only once the inner loop has run to its end")
        return default if self._record.get(key) is None else self._record[key]

    @property
    def loss(self) -> float:
        return float(self._get("loss", "nan"))

    @property
    def has_loss(self) -> bool:
        """A local step in which this worker had no samples has the loss of the last."""
        return self.weight > 0 or self._get("loss", None) is not None

    @property
    def weight(self) -> float:
        return float(self._get("weight", 0))

    @property
    def samples(self) -> int:
        return int(self._get("samples", 0))

    @property
    def metrics(self) -> dict[str, float]:
        return {name: float("nan" if sum is None else sum) for name, sum in self._get("metrics", {}).items()}

    @property
    def skipped(self) -> bool:
        """Its gradient was not finite, it had no targets, or the job has gone on or ended without this
        worker."""
        return bool(self._get("skipped", True))


class Steps:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._feed: Feed | None = None
        self._step: Step | None = None  # It outlives a loop that the script has left in its body.
        self._was_exhausted = self._was_terminated = False
        self._has_ended_epoch = False  # The script has run a loop to its end in this pass of epochs().
        # Whether it has stepped the idle optimizer in this body, and whether it did in earlier ones.
        self._has_stepped = False
        self._steps_optimizer: bool | None = None
        self._round_end: Batch | None = None  # The end of this step, if it has been reported inside its body.
        if member.local_update:
            member.local_update.on_updated = self._end_round
        if (optimizer := member.groups.optimizer) and not member.update:
            self._hook = optimizer.register_step_pre_hook(self._on_idle_optimizer_step)

    @property
    def is_in_body(self) -> bool:
        return self._step is not None

    @property
    def has_jobs_parameters(self) -> bool:
        """Inside a round of local steps, the model has only this worker's."""
        member = self._member
        if not member.worker.local_steps or not self._step or member.done:
            return True
        if member.local_update:
            return self._round_end is not None and not member.news
        return bool(member.news and member.news.ends_round)

    # The outer loop.

    def iterate(self, feed: Feed) -> Iterator[Step]:
        member, self._feed = self._member, feed
        if self._was_exhausted and member.state is MemberState.FINISHED:
            raise DsparamError(
                "engine.steps() runs to the job's end, and has done so. For several passes over the data, "
                "give epochs= to dsparam.initialize(), and loop over engine.epochs()"
            )
        with contextlib.closing(feed), self._draining_on_sigterm():
            while True:
                if self._step and self._step._state is not StepState.BEGUN:
                    self._end_step()
                if not self._step:
                    yield from self._catch_up()
                if not self._step and not self._begin_step():
                    break
                assert self._step
                yield self._step
                if self._step and self._step._state is StepState.BEGUN and not member.done:
                    raise DsparamError("every worker must run every step's inner loop: `for batch in step:`")
                if member.done:
                    self._step = None
        self._was_exhausted, self._has_ended_epoch = member.done, True
        if member.update and member.done and not member.update.has_state:
            raise JobEnded
        if member.update:
            member.update.end_loop()

    def end_epoch(self, epoch: int) -> None:
        """Comes after each pass of epochs(). The script may have left its loop in the epoch's last step."""
        has_ended, self._has_ended_epoch = self._has_ended_epoch, False
        if self._step and self._step._state is not StepState.BEGUN:
            self._end_step()
        if not has_ended and (self._step or self._begin_step()) and not self._member.done:
            raise DsparamError(
                f"the script has left epoch {epoch} early, and a job cannot skip the rest of one. To end "
                "the training, leave the loop over engine.epochs() too, or call engine.stop()"
            )

    def _lacks_end_of_epoch(self) -> bool:
        """Whether the worker has loaded a state from before the script's code between two epochs. An empty
        pass then runs that code on it."""
        member, epoch = self._member, self._member.worker.standing().epoch
        saved = member.update.epoch.number if member.update and member.in_epoch_loop else None
        if saved is None or saved >= epoch:
            return False
        log.warning(
            "dsparam: warning: the job was saved before the script's code at the end of epoch %d had run. So "
            "that it runs now, engine.epochs() gives epoch %d twice, first with no steps",
            saved,
            epoch,
        )
        return True

    def _await_news(self) -> Batch | None:
        assert self._feed
        self._member.follow_rollback()
        if self._member.update:
            self._member.update.await_step()
        self._feed.await_step()
        return self._member.news

    def _check_script_can_begin(self, step: int) -> None:
        count = self._member.script_steps
        if count is not None and step <= count:
            raise Restart(f"the job is at step {step - 1}, and the script cannot go back from {count}")

    def _catch_up(self) -> Iterator[Step]:
        """A framework's loop counts its own steps. So it goes through those that it has missed, and only then
        gets the training state, which replaces whatever it has done meanwhile."""
        member = self._member
        if (update := member.local_update) and update.step is None and not member.done:
            count = member.script_steps or 0
            step = max(count, update.snapshot.step)
            if member.script_steps is not None:
                yield from map(Step.past, range(count, step))
                member.count_script_steps(step)
            update.go_on_from(step)
        while member.script_steps is not None and (news := self._await_news()):
            taken = news.step if news.kind == Kind.LOAD else news.step - 1
            self._check_script_can_begin(taken + 1)
            yield from map(Step.past, range(member.script_steps, taken))
            member.count_script_steps(news.step)
            if news.kind != Kind.LOAD:
                return
            member.take_news()
            member.hand_over(news)

    def _begin_step(self) -> bool:
        member = self._member
        if not (news := self._await_news()) or self._lacks_end_of_epoch():
            return False
        member.take_news()
        self._step = Step(self, news.step - 1, member.worker.standing().epoch)
        if member.update:
            member.update.begin_step(news)
        member.seed_step()
        return True

    def _end_step(self) -> None:
        member, step, self._step = self._member, self._step, None
        assert step
        if step._state is StepState.RUNNING and not member.done:
            raise DsparamError(
                "the inner loop was left early, and the job needs all of this worker's micro-batches"
            )
        if not (member.update or member.done or step.skipped):
            self._check_stepped(step)
        self._end_round()
        reported, self._round_end = self._round_end, None
        if member.update and (news := reported or member.news) and news.record:
            member.run_callbacks(news.record)
        if reported and member.local_update:
            member.local_update.end_step(reported)
            if member.worker.standing().step == reported.step:  # It is neither repeated nor rolled back.
                member.local_update.take_snapshot()
        elif news := member.take_news():
            member.report_on_news(member.update.end_step(news) if member.update else lib.Result())

    def _end_round(self) -> None:
        """With local steps, exchanges the parameters if the step ends a round. That is done as soon as the
        script's optimizers have stepped, so that the rest of the body evaluates and saves the job's model."""
        member = self._member
        if member.local_update and member.news and member.news.ends_round:
            member.local_update.tensors.store_parameters()
            ended = self._round_end = member.news
            member.take_news()
            member.report_on_news(lib.Result())
            member.wait_for_batch()
            if member.news and member.news.kind == Kind.STEP_BEGIN and member.news.step <= ended.step:
                self._check_script_can_begin(member.news.step)

    # The inner loop.

    def run_inner_loop(self) -> Any:
        """Yields the micro-batches, and returns the step's record."""
        member, update = self._member, self._member.update
        assert self._feed
        member.check_stray_gradient()
        if update:
            update.begin_inner_loop()
            member.pitfalls.note_parameters(update.tensors.parameters)
        self._has_stepped = has_share = False
        for batch in self._feed.micro_batches():
            has_share = True
            yield batch
        news: Batch | None = member.news
        member.pitfalls.count_idle_step(member.has_main_role and not has_share)
        if update:
            member.pitfalls.after_inner_loop()
            update.end_inner_loop(news)
        elif not member.done:
            member.groups.collect()
        member.seed_step()
        return news.record if news else {}

    def _on_idle_optimizer_step(self, _optimizer: Optimizer, *_: Any) -> None:
        """The daemons have made the update by the time that the script believes it does."""
        has_ended = self._step and self._step._state is StepState.ENDED and not self._member.done
        self._has_stepped |= bool(has_ended)
        if has_ended and (change := self._member.groups.find_change()):
            raise DsparamError(
                f"{change} was set after the inner loop, when the daemons had already made the step's "
                'update. Set it before the inner loop, or pass update="workers" to dsparam.initialize()'
            )

    def _check_stepped(self, step: Step) -> None:
        """A script that is stopping may well have left the last body early."""
        is_unlike_others = self._steps_optimizer not in (None, self._has_stepped)
        if is_unlike_others and self._member.state is MemberState.JOINED:
            raise DsparamError(
                f"optimizer.step() is called in some steps and not in others, as step {step.number} shows, "
                'but the daemons make an update in every one. Pass update="workers" to dsparam.initialize()'
            )
        self._steps_optimizer = self._has_stepped

    # Leaving.

    @contextlib.contextmanager
    def _draining_on_sigterm(self) -> Iterator[None]:
        """Workers that make the update have the only copies of it. So SIGTERM ends one only once the step is
        over, and another worker or a checkpoint has its state."""
        member, pid = self._member, os.getpid()
        is_ours = threading.current_thread() is threading.main_thread()
        if not (member.update and is_ours and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL):
            yield
            return

        def die() -> None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)

        def on_sigterm(*_: object) -> None:
            self._was_terminated = True
            if os.getpid() != pid or member.done:
                die()
            member.worker.call_unchecked("drain")

        signal.signal(signal.SIGTERM, on_sigterm)
        try:
            yield
        finally:
            if (
                threading.current_thread() is threading.main_thread()
                and signal.getsignal(signal.SIGTERM) is on_sigterm
            ):
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if self._was_terminated and member.done:
                die()

    def _leave_round(self) -> None:
        """Workers differ inside a round, so what ends one's loop there need not end another's."""
        assert self._step
        if not self._member.worker.standing().main:
            self._member.leave("its loop has ended inside a round of local steps")
            return
        log.warning(
            "dsparam: warning: the script has ended in step %d, inside a round of local steps, so the job's "
            "model is that of the last whole round. If its length is known, set dsparam.max_steps",
            self._step.number + 1,
        )

    def finish(self) -> None:
        """A script that has left the loop has ended its training, so the job stops there."""
        member = self._member
        if not member.source:
            member.leave("it has had no loop")
        if member.worker.is_guest:
            member.leave("its loop has ended, and a guest cannot stop the job")
        self._end_round()
        if not self.has_jobs_parameters:
            self._leave_round()
        step = self._step if self._step and self._step._state is StepState.ENDED else None
        if step and not step.skipped and member.update and member.update.lacks_update:
            log.warning(
                "dsparam: warning: the script has left step %d without stepping an optimizer, and the job "
                "counts that step as done",
                step.number,
            )
        while not member.done:
            member.publish()
            member.request(cmd="stop")
            if member.state is not MemberState.STOPPING:  # The head is lost, and will not get the request.
                member.leave("its loop has ended")
            elif self._step and self._step._state is StepState.ENDED:
                self._end_step()
            elif member.micro_batch.batch:
                member.micro_batch.stop()
                member.report()
            elif (news := member.take_news()) and news.kind == Kind.STEP_END:
                if news.record and not member.worker.local_steps:
                    member.leave("its loop ended before the job's last step")
                member.report_on_news(lib.Result())
            self._step = None
            member.enter_epoch(None)
            if member.streams and not member.has_claim:
                member.claim(ends=True)
            member.wait_for_batch()
