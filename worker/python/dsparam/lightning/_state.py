"""A Trainer's part of the training state: all that its loop, its schedulers and its callbacks have
counted."""

from typing import Any

from .._variables import Variables
from ._package import pl
from ._step_logs import StepLogs

_OF_THIS_WORKER = (pl.callbacks.ProgressBar, pl.callbacks.Timer)


def _is_count(name: str, value: Any) -> bool:
    return type(value) in (int, float) and not name.startswith("_")


def _is_no_clock(name: str, _value: Any) -> bool:
    return "time" not in name.split("_")


class TrainerState:
    def __init__(self, trainer: Any, logs: StepLogs) -> None:
        self._trainer, self._logs, module = trainer, logs, trainer.lightning_module
        self.schedulers = self._list_schedulers()  # The engine looks for them here.
        self.missed_logs: dict[str, float] | None = None  # A load leaves the epoch's sums so far here.
        self._variables = {"module": Variables(vars(module), module, _is_count)}
        for callback in trainer.callbacks:
            if not isinstance(callback, _OF_THIS_WORKER):
                name = callback.state_key + "+" * sum(
                    key.rstrip("+") == callback.state_key for key in self._variables
                )
                self._variables[name] = Variables(vars(callback), module, _is_no_clock)

    def _list_schedulers(self) -> list[Any]:
        """A callback may replace them."""
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def state_dict(self) -> dict[str, Any]:
        return {
            "loop": self._trainer.fit_loop.state_dict(),
            "schedulers": [scheduler.state_dict() for scheduler in self._list_schedulers()],
            "metrics": dict(self._trainer.callback_metrics),
            "epoch_sums": self._logs.epoch_sums,
            "should_stop": self._trainer.should_stop,
            "variables": {name: one.state_dict() for name, one in self._variables.items()},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        trainer.fit_loop.load_state_dict(saved["loop"])
        trainer.fit_loop.restarting = False  # The loop is just where the other worker's was.
        for scheduler, state in zip(self._list_schedulers(), saved["schedulers"], strict=True):
            scheduler.load_state_dict(state)
        trainer.callback_metrics.update(saved["metrics"])
        self.missed_logs, trainer.should_stop = saved["epoch_sums"], saved["should_stop"]
        for name in self._variables.keys() & saved["variables"].keys():
            self._variables[name].load_state_dict(saved["variables"][name])
