"""The strategy, which replaces Lightning's fit loop with the job's."""

import os
from typing import Any

import torch

from .._library import whole
from ..engine import Engine
from ._checks import check_hooks, check_trainer, refuse
from ._loop import JobLoop
from ._package import pl


class DsparamStrategy(pl.strategies.SingleDeviceStrategy):
    """Makes `Trainer.fit` one worker of a job.

    `lengths` has each sample's length, for map-style data, and `max_tokens` caps this worker's micro-batches.
    `logging_batch_size_per_gpu` is the size of a micro-batch in the logged throughput, and nowhere else; by
    default, samples are counted. `options`, such as `job_dir`, find the job as in `dsparam.initialize`.
    """

    strategy_name = "dsparam"

    def __init__(
        self,
        *,
        lengths: Any = None,
        max_tokens: int | None = None,
        logging_batch_size_per_gpu: int | str = "auto",
        **options: Any,
    ) -> None:
        super().__init__()
        self.lengths, self.max_tokens, self.options = lengths, max_tokens, options
        size: Any = logging_batch_size_per_gpu
        self.logging_batch_size = 0 if size == "auto" else whole("logging_batch_size_per_gpu", size)
        self.engine: Engine | None = None  # It is set before on_fit_start.
        self.parallel_devices: list[torch.device] = []  # The Trainer fills in these two.
        self.num_nodes = 1

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else super().root_device

    @property
    def is_global_zero(self) -> bool:
        return self.engine is None or self.engine.is_main

    def setup_environment(self) -> None:
        assert self.lightning_module
        trainer = self.lightning_module.trainer
        if len(self.parallel_devices) > 1:
            raise refuse(f"devices={len(self.parallel_devices)}", "dsrun starts a worker for each device")
        super().setup_environment()
        if trainer.state.fn == pl.trainer.states.TrainerFn.FITTING:
            if isinstance(trainer.fit_loop, JobLoop):
                raise refuse("a second fit()", "a Trainer is one worker of one job")
            trainer.fit_loop = JobLoop(trainer.fit_loop, self)

    def setup(self, trainer: pl.Trainer) -> None:
        if trainer.state.fn != pl.trainer.states.TrainerFn.FITTING:
            return super().setup(trainer)
        assert isinstance(trainer.fit_loop, JobLoop)
        check_trainer(trainer)
        check_hooks(trainer.lightning_module, trainer.callbacks)  # type: ignore[attr-defined]
        trainer.fit_loop.find_job()
        super().setup(trainer)
        if len(self.optimizers) > 1:
            raise refuse("several optimizers", "use one, with parameter groups")
        trainer.fit_loop.declare()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: "str | os.PathLike[str]", storage_options: Any = None
    ) -> None:
        # The daemon has the real ones. With these, a stock Trainer would resume from zero moments in silence.
        kept = {k: v for k, v in checkpoint.items() if k not in ("optimizer_states", "lr_schedulers")}
        super().save_checkpoint(kept, os.fspath(filepath), storage_options)

    def teardown(self) -> None:
        if self.engine:
            self.engine.close()
        super().teardown()
