"""Every private name of Lightning that the adapter uses. The other modules call these instead."""

import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from .._patching import patched, require_names
from ._package import pl

_call, _loops = pl.trainer.call, pl.loops
require_names(
    "Lightning",
    pl.__version__,  # type: ignore[attr-defined]
    "2.5",
    "2.6",
    {
        _call: "_call_callback_hooks _call_lightning_module_hook _call_strategy_hook",
        _loops: "_FitLoop _TrainingEpochLoop _AutomaticOptimization",
        getattr(_loops, "_FitLoop", None): "_can_stop_early _should_accumulate",
        getattr(_loops, "_TrainingEpochLoop", None): "_build_kwargs _should_check_val_fx",
        getattr(
            _loops, "_AutomaticOptimization", None
        ): "_optimizer_step _on_before_zero_grad _optimizer_zero_grad",
        pl.LightningModule: "_on_before_batch_transfer",
    },
)

call_callbacks = _call._call_callback_hooks
call_module = _call._call_lightning_module_hook
call_strategy = _call._call_strategy_hook


def call_all(trainer: Any, hook: str, *args: Any) -> Any:
    call_callbacks(trainer, hook, *args)
    return call_module(trainer, hook, *args)


def syncs_batch_norms(trainer: Any) -> bool:
    return bool(trainer._accelerator_connector._layer_sync)


def set_logger_version(logger: Any, version: Any) -> None:
    logger._version = version


def transfer(trainer: Any, batch: Any) -> Any:
    batch = trainer.lightning_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    return call_strategy(trainer, "batch_to_device", batch)


def as_training_step(module: Any) -> contextlib.AbstractContextManager[None]:
    """Inside, module.log() works as it does there."""
    return patched(module, _current_fx_name="training_step")


class FitLoop(pl.loops.fit_loop._FitLoop):
    """It takes over the stock loop, which has the Trainer's limits and data by then."""

    def __init__(self, stock: Any) -> None:
        vars(self).update(vars(stock))

    # Data.

    @property
    def has_data(self) -> bool:
        return self._combined_loader is not None

    def make_loader(self) -> Any:
        return self._data_source.dataloader()

    def keep_loader(self, loader: Any) -> None:
        self._combined_loader = pl.utilities.CombinedLoader(loader)

    def set_up_data_with(self, loader: Any, fetcher: Any) -> None:
        """Lightning works its intervals out from the loader, and takes its batches from the fetcher."""
        with patched(self._data_source, dataloader=lambda: loader):
            super().setup_data()
        self._data_fetcher = fetcher

    def make_arguments(self, batch: Any, index: int) -> "OrderedDict[str, Any]":
        return self.epoch_loop._build_kwargs(OrderedDict(), batch, index)

    # The update.

    @property
    def is_accumulating(self) -> bool:
        return self._should_accumulate()

    @property
    def skips_backward(self) -> bool:
        return self.epoch_loop.automatic_optimization._skip_backward

    def zero_grad(self, optimizer: Any, index: int) -> None:
        self.epoch_loop.automatic_optimization._on_before_zero_grad(optimizer)
        self.epoch_loop.automatic_optimization._optimizer_zero_grad(index, optimizer)

    def step_optimizer(self, index: int, closure: Callable[[], Any]) -> None:
        self.epoch_loop.automatic_optimization._optimizer_step(index, closure)

    # Counters and logs.

    @property
    def can_stop_early(self) -> bool:
        return self._can_stop_early

    def set_logged_step(self, step: int) -> None:
        self.epoch_loop._batches_that_stepped = step

    @property
    def logs(self) -> Any:
        return self.trainer._logger_connector

    @property
    def has_begun_logging(self) -> bool:
        return self.logs._first_loop_iter is not None

    def forget_training_logs(self) -> None:
        self.epoch_loop._results.reset(metrics=False)

    # Validation.

    def start_validation_clock(self) -> None:
        self.trainer._last_val_time = time.monotonic()  # type: ignore[attr-defined]

    @property
    def is_validation_due(self) -> bool:
        return self.epoch_loop._should_check_val_fx(None)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        in_epoch, self.trainer.validating = self.logs._first_loop_iter, True
        yield
        self.trainer.training, self.logs._first_loop_iter = True, in_epoch
