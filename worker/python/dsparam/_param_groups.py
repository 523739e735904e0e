"""Carries the values in optimizer.param_groups between the script and the job.

The job keeps each value until it is set again. What a script sets in its loop goes with the micro-batch's
report, and holds for that step. What the main worker sets between steps goes in a request.

A worker may have had no share in some steps, so a write counts even if it stores the value that this worker
had already. To see such a write, every number in a group is replaced with an equal object that only we have.
"""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ._library import DsparamError
from ._optimizer import UNSUPPORTED, Schedule, options_of, plain, plain_options_of

Key = tuple[int, str]  # A group's index, and an option's name.
Options = list[dict[str, Any]]

_FIXED = (*UNSUPPORTED, "decoupled_weight_decay")
_BETAS = {"beta1": 0, "beta2": 1}


def _by_key(options: Options) -> dict[Key, Any]:
    return {(index, name): value for index, group in enumerate(options) for name, value in group.items()}


class ParamGroups:
    def __init__(
        self, optimizer: Optimizer | None, schedule: Schedule | None, config_schedules: bool
    ) -> None:
        self.optimizer, self.schedule, self._config_schedules = optimizer, schedule, config_schedules
        self._count = len(optimizer.param_groups) if optimizer else 0
        self._initial = _by_key([plain_options_of(group) for group in self._groups])
        self._fixed = [list(map(group.get, _FIXED)) for group in self._groups]
        self._known: dict[Key, tuple[Any, Any]] = {}  # The object that we left there, and its value.
        self._unsent: dict[Key, Any] = {}
        self._defaults: dict[Key, Any] = {}
        self._reported: dict[Key, tuple[int, Any]] = {}  # The last step for which it was set, and the value.
        self._overridden = False  # A `set` request has replaced the schedule's rates.
        for key, value in self._initial.items():
            self._store(key, value)

    @property
    def _groups(self) -> Options:
        """Any that the script has added are not the job's."""
        return self.optimizer.param_groups[: self._count] if self.optimizer else []

    def _by_group(self, values: dict[Key, Any]) -> Options:
        options: Options = [{} for _ in range(self._count)]
        for (index, name), value in values.items():
            options[index][name] = value
        return options

    def _store(self, key: Key, value: Any) -> None:
        assert self.optimizer
        group, name = self.optimizer.param_groups[key[0]], key[1]
        held = group["betas"][_BETAS[name]] if name in _BETAS else group[name]
        if isinstance(held, Tensor):
            held.data.fill_(value)
        else:
            held = value if isinstance(value, bool) else value + 0.0  # The sum is a new object.
        if name in _BETAS:
            group["betas"] = type(group["betas"])(
                held if i == _BETAS[name] else beta for i, beta in enumerate(group["betas"])
            )
        else:
            group[name] = held
        self._known[key] = held, plain(held)

    # What the script sets.

    def _read_writes(self, changes_only: bool = False) -> dict[Key, Any]:
        writes = {}
        was_stepped = self.schedule and self.schedule.was_stepped()
        for index, group in enumerate(self._groups):
            self._check_fixed(index, group)
            for name, held in options_of(group).items():
                ours, known = self._known[index, name]
                if held is ours and (isinstance(held, float | bool) or plain(held) == known):
                    continue
                value = bool(held) if name == "nesterov" else plain(held)
                if not math.isfinite(value):
                    raise ValueError(f"{name} of the optimizer's group {index} is set to {value}")
                if self.schedule and name in self.schedule.keys:
                    if value != known and not was_stepped:
                        raise DsparamError(
                            f"{name} of the optimizer's group {index} is set by the script, and by the "
                            'lr_scheduler too; keep one, call engine.set_lr(), or pass update="workers"'
                        )
                    value = known
                elif value != known or not (changes_only or (name == "lr" and self._config_schedules)):
                    writes[index, name] = value
                self._store((index, name), value)
        return writes

    def _check_fixed(self, index: int, group: dict[str, Any]) -> None:
        if (now := list(map(group.get, _FIXED))) != self._fixed[index]:
            name = next(n for n, a, b in zip(_FIXED, now, self._fixed[index], strict=True) if a != b)
            raise DsparamError(
                f"{name} of the optimizer's group {index} has changed, which the daemons cannot follow; "
                'pass update="workers" to dsparam.initialize()'
            )

    def find_change(self) -> str | None:
        """Names a value that the script has changed since it was last read, unless a scheduler sets it."""
        for index, group in enumerate(self._groups):
            for name, held in options_of(group).items():
                if plain(held) != self._known[index, name][1] and not (
                    self.schedule and name in self.schedule.keys
                ):
                    return f"{name} of the optimizer's group {index}"
        return None

    def collect(self) -> None:
        """Notes the script's writes, to be sent."""
        self._unsent |= self._read_writes()

    def ignore_writes(self) -> None:
        """Comes after code in which the main worker's writes speak for all."""
        self._read_writes()

    def take_writes_as_defaults(self) -> None:
        """Comes after a script's setting up, which a late worker runs too. Its values must not undo the
        job's."""
        self._defaults |= self._read_writes(changes_only=True)

    def take_for_request(self) -> tuple[list[float] | None, Options | None]:
        """Returns every group's rate if the script has set any, and the other options that it has set."""
        self.collect()
        writes, self._unsent = self._unsent, {}
        self._reported = {key: value for key, value in self._reported.items() if key not in writes}
        others = {key: value for key, value in writes.items() if key[1] != "lr"}
        rates = [self._known[index, "lr"][1] for index in range(self._count)]
        return rates if len(others) < len(writes) else None, self._by_group(others) if others else None

    def take_for_report(self, step: int, update: int) -> tuple[list[float] | None, Options | None]:
        """Returns the schedule's rates if there is one, and the options that it or the script has set."""
        self.collect()
        self._reported |= {key: (step, value) for key, value in self._unsent.items()}
        self._unsent = {}
        # Each report repeats the step's writes, which the script may not make again after a rollback.
        writes = {key: value for key, (at, value) in self._reported.items() if at == step}
        for key, value in writes.items():
            if value != self._known[key][1]:
                self._store(key, value)
        rates = None
        if self.schedule:
            scheduled = self.schedule.at(update)
            rates = [group.pop("lr") for group in scheduled]
            writes |= _by_key(scheduled)
        return rates, self._by_group(writes) if writes else None

    # What the job sets.

    def forget_rates(self) -> None:
        """Comes before the script replaces them in another way."""
        self.collect()
        self._unsent = {key: value for key, value in self._unsent.items() if key[1] != "lr"}
        self._reported = {key: value for key, value in self._reported.items() if key[1] != "lr"}

    def load(self, status: dict[str, Any]) -> None:
        if not self.optimizer:
            return
        self.collect()
        self._overridden = bool(status["rates"])
        jobs = _by_key([{"lr": rate} for rate in status["rates"] or ()])
        jobs |= _by_key(status["group_options"] or [])
        self._unsent = {key: value for key, value in self._defaults.items() if key not in jobs} | self._unsent
        self._defaults = {}
        for key, value in self._initial.items():
            self._store(key, self._unsent.get(key, jobs.get(key, value)))

    def follow_schedule(self, update: int) -> None:
        if self.schedule:
            self.collect()
            for key, value in _by_key(self.schedule.at(update)).items():
                if not (self._overridden and key[1] == "lr"):
                    self._store(key, value)

    def changed_elsewhere(self, rate: float) -> bool:
        """Whether a step's `rate` shows a change that came from neither a schedule nor this worker."""
        if not self.optimizer or self.schedule or self._config_schedules:
            return False
        return not math.isclose(rate, self._known[0, "lr"][1])
