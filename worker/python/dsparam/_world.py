"""What a framework would call its world: how many workers the job began with, and which is the main one.

Each worker computes as if it were alone, so a framework's collectives do nothing. The adapters ask the World
for what they would have given: ranks, barriers and broadcasts. It needs no torch, so that the launcher can
make it before the script has set up its environment.
"""

import contextlib
import functools
import math
import operator
import os
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, TypeVar

from ._barrier import AFTER_TRAINING, Barriers
from ._connection import Connection
from ._guest_store import GuestStore
from ._library import DsparamError, JobEnded, whole
from ._store import Store
from ._worker import log

if TYPE_CHECKING:
    from ._steps import Step
    from .engine import Engine

T = TypeVar("T")


@dataclass
class Caps:
    """This worker's limits on a micro-batch. Only running out of memory changes them."""

    samples: int | None = None
    tokens: int | None = None


class _OtherLocalRank(int):
    """Scripts use a local rank both to choose a device and to find the main process. A worker sees one GPU,
    so this is 0 as a number. In comparisons it is 1."""

    __hash__ = int.__hash__

    def __bool__(self) -> bool:
        return True


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(
        _OtherLocalRank,
        f"__{_name}__",
        functools.partialmethod(lambda _, f, b: f(1, b), getattr(operator, _name)),
    )


class Phase(Enum):
    SETTING_UP = auto()
    REPLAYING = auto()  # The script goes through steps that the job has taken without this worker.
    IN_STEP = auto()  # It runs what every worker runs once for each step.
    IN_MICRO_BATCH = auto()
    ENDED = auto()


class World:
    current: "World | None" = None  # A process has one at most.

    def __init__(self, connection: Connection) -> None:
        self.connection, status = connection, connection.status()
        self.size: int = status["workers_planned"]
        self.store = (
            GuestStore(connection.worker)
            if connection.worker.is_guest
            else Store(connection.job_dir and connection.job_dir / "worker-store")
        )
        self.seed = self.store.agree("seed", secrets.randbits(32))  # It is this job's alone.
        self.run_store = self.store / "run"
        self.caps = Caps(*(_cap_from(f"DSPARAM_{name}") for name in ("MICRO_BATCH", "MAX_TOKENS")))
        self._cap_name = f"cap-{os.environ.get('DSPARAM_WORKER_NAME')}"
        self.caps.samples = int(self.run_store.get(self._cap_name) or 0) or self.caps.samples
        self.engine: Engine | None = None
        self.phase = Phase.SETTING_UP
        self.is_alone = False  # The script is to see a world of one.
        self.on_role: list[Callable[[], None]] = []  # These run when `is_main` may have changed.
        self.on_promotion: list[Callable[[], None]] = []
        self.on_barrier: list[Callable[[], None]] = []
        self.on_exit: list[Callable[[], None]] = []  # The launcher runs these if the script succeeds.
        self.on_error: list[Callable[[BaseException], BaseException]] = []  # And these if it fails.
        self._has_role: bool = connection.worker.standing().main
        self._index: int = connection.worker.standing().index
        self._warnings: set[str] = set()
        self._has_begun = False
        self._barriers = Barriers(self.run_store, self.refresh_role, self.hold)
        self._barrier_depth = 0
        self._has_role &= not self._barriers.has_main_finished
        self._steps: Iterator[Step] | None = None
        self._count = 0  # The steps that the script has begun.
        self._replay = contextlib.ExitStack()
        if not self._has_role and status["workers"]:
            self._barriers.skip_set_up()
        World.current = self

    def remember_cap(self, samples: int) -> None:
        """For the next process of this worker's name."""
        self.run_store.set(self._cap_name, str(samples).encode())

    def warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            log.warning("dsparam: warning: %s", text)

    @property
    def is_uneven(self) -> bool:
        """Whether a step is likely to take other micro-batches than the script's own."""
        return bool(self.size > 1 or self.caps.samples or self.caps.tokens)

    # Ranks.

    def refresh_role(self) -> bool:
        """The role changes only here, so that it holds from one of the script's lines to the next."""
        had_role = self._has_role
        self._has_role = self.engine.is_main if self.engine else self._is_main_before_training()
        if self._has_role != had_role:
            self._notify(self.on_role)
        if self._has_role and not had_role:
            self._notify(self.on_promotion)
        return self._has_role

    def _is_main_before_training(self) -> bool:
        """A script that does not train may end on the main worker before it has begun on another."""
        return bool(self.connection.worker.standing().main) and not self._barriers.has_main_finished

    @staticmethod
    def _notify(listeners: list[Callable[[], None]]) -> None:
        for listener in listeners:
            listener()

    @property
    def is_main(self) -> bool:
        return self._has_role and self.phase is not Phase.REPLAYING

    @property
    def rank(self) -> int:
        return 0 if self.is_main or self.is_alone else max(self._index, 1)

    @property
    def local_rank(self) -> int:
        return _OtherLocalRank(0) if self.rank else 0

    @property
    def apparent_size(self) -> int:
        """A script sets its rates and schedules by the job's size. Once it trains, it uses the size to divide
        what it has gathered, which is of one worker."""
        return 1 if self._has_begun or self.is_alone else self.size

    def begin_training(self) -> None:
        self._has_begun = True

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        """Around a loop that may come before training, and in which the size must be 1 too."""
        self._has_begun = True
        try:
            yield
        finally:
            self._has_begun = self.engine is not None

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Inside, data that would split itself by rank stays whole."""
        was_alone, self.is_alone = self.is_alone, True
        try:
            yield
        finally:
            self.is_alone = was_alone

    def move(self, phase: Phase) -> None:
        from ._replay_writes import dropped

        was_main, was_replaying, self.phase = self.is_main, self.phase is Phase.REPLAYING, phase
        if phase is not Phase.REPLAYING:
            self._replay.close()
        if self.is_main != was_main:
            self._notify(self.on_role)
        if phase is Phase.REPLAYING and not was_replaying:
            self._replay.enter_context(dropped())

    # Barriers.

    def hold(self) -> contextlib.AbstractContextManager[None]:
        """Inside, this worker may take as long as it likes, unless it is a guest."""
        is_due = (
            self.engine and self.phase is Phase.IN_STEP and not (self.engine.done or self.engine.is_guest)
        )
        if self.engine and is_due and not self.engine.has_jobs_parameters:
            self.warn_once(
                f"the script evaluates or saves after step {self._count}, inside a round of local steps, "
                "where the model is this worker's own and not the job's. To avoid that, make its intervals "
                f"multiples of dsparam.local_steps, which is {self.connection.worker.local_steps}"
            )
        return self.engine.hold() if self.engine and is_due else contextlib.nullcontext()

    @property
    def _is_in_common_code(self) -> bool:
        """Whether all workers pass this point, and at about this time."""
        return (
            self.phase not in (Phase.REPLAYING, Phase.IN_MICRO_BATCH)
            and not self._barrier_depth
            and (not self.engine or self.engine.has_jobs_parameters)
        )

    @contextlib.contextmanager
    def main_first(self, kind: str) -> Iterator[None]:
        """Points of each kind are counted apart, so a kind that only the main worker passes does no harm."""
        self._notify(self.on_barrier)
        with self._barriers.main_first(kind) if self._is_in_common_code else contextlib.nullcontext():
            self._barrier_depth += 1
            try:
                yield
            finally:
                self._barrier_depth -= 1

    def barrier(self) -> None:
        with self.main_first("barrier"):
            pass

    def broadcast(self, value: T, kind: str) -> T:
        return self._barriers.broadcast(f"broadcast-{kind}", value) if self._is_in_common_code else value

    def place(self, kind: str) -> Store:
        """Returns a part of the store that is the same for all workers at this point of the script."""
        return self._barriers.place(kind) if self._is_in_common_code else Store(None)

    # Steps.

    def adopt(self, engine: "Engine") -> None:
        self.engine = engine
        engine.on_step(lambda _: self.refresh_role())

    def require_no_engine(self) -> None:
        if self.engine:
            raise DsparamError(
                "the script begins a second training, and a job has one. Run each in a dsrun of its own, "
                "with the second loading what the first has saved"
            )

    def steps(
        self,
        engine: "Engine",
        data: Any,
        first: int = 0,
        joining: contextlib.AbstractContextManager[None] | None = None,
    ) -> Iterator["Step"]:
        """Yields every step from `first` on, to the job's end. Those that the job has taken without this
        worker are `is_past`."""
        self.begin_training()
        self._count, self._steps = first, self._follow(engine, data, joining or contextlib.nullcontext())
        return self._steps

    def _follow(
        self, engine: "Engine", data: Any, joining: contextlib.AbstractContextManager[None]
    ) -> Iterator["Step"]:
        """It joins once it has caught up, or has ceased to gain. With local steps it stays a round behind,
        since the state that it will get may be that old."""
        from ._steps import Step

        gap, lag = math.inf, self.connection.worker.local_steps
        while 0 < (behind := self.connection.status()["step"] - lag - self._count) < gap:
            self.move(Phase.REPLAYING)
            for _ in range(behind):
                self._count += 1
                yield Step.past(self._count - 1)
            gap = behind
        self.move(Phase.SETTING_UP)
        # The main worker would lose its role to one that overtook it.
        with self.main_first("joining"), joining:
            steps = engine.steps_from(self._count, data)
        self._barriers.leave()
        for step in steps:
            self._count = step.number + 1
            self._barriers.enter(step.number)
            self.move(Phase.REPLAYING if step.is_past else Phase.IN_STEP)
            if not step.is_past:
                self.refresh_role()
            yield step
            if not step.is_past:
                self._barriers.leave()
        if not engine.finished or self._count < engine.global_steps:
            raise JobEnded

    def train_without_steps(self) -> None:
        """For a loop in which the main worker alone follows the steps. It has no barriers."""
        self.begin_training()
        self._barriers.leave()
        self.move(Phase.IN_MICRO_BATCH)

    def micro_batches(self, step: "Step") -> Iterator[Any]:
        self.move(Phase.IN_MICRO_BATCH)
        yield from step
        assert self.engine
        if self.engine.done and not self.engine.finished:
            raise JobEnded
        self.move(Phase.REPLAYING if step.is_past else Phase.IN_STEP)
        self.refresh_role()

    def end_training(self) -> None:
        """Ends the job, if it goes on. A worker that lacks its last step does not get to the script's end."""
        assert self.engine
        if self.phase is Phase.ENDED:
            return
        if self._steps and not self.engine.done and self._count == self.connection.status()["max_steps"]:
            next(self._steps, None)  # The job ends by itself. If it had done so before, this loads its state.
        if self.phase is Phase.REPLAYING and not self.engine.finished:
            self.engine.close()
        self._barriers.leave()
        self.engine.finish()
        if self.engine.is_guest:  # The rest may read what the main worker has saved.
            log.info("dsparam: training has ended, and a guest does not run the rest of the script")
        if self.engine.is_guest or not self.engine.finished:
            raise JobEnded
        self._barriers.enter(AFTER_TRAINING)
        self.move(Phase.ENDED)
        self.refresh_role()

    def end_script(self) -> None:
        self._notify(self.on_exit)
        if not self.engine:
            self._barriers.enter(AFTER_TRAINING)
            self._barriers.leave()
            self.connection.worker.call_unchecked("abandon", b"its script has ended without training")


def _cap_from(variable: str) -> int | None:
    return whole(variable, int(os.environ.get(variable, 0))) or None
