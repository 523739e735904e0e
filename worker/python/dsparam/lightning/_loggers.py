"""Keeps a Trainer's loggers and progress bar going when the main worker changes."""

import csv
from pathlib import Path
from typing import Any

from .._world import World
from . import _private
from ._package import pl


def _continue_csv(logger: Any) -> None:
    """Opening the experiment deletes the rows that are there."""
    path = Path(logger.log_dir) / "metrics.csv"
    if rows := path.exists() and path.read_text():
        logger.experiment.metrics_keys = next(csv.reader(rows.splitlines()))
        path.write_text(rows)


def prepare(world: World, trainer: Any) -> None:
    """A logger numbers its directory after those that it finds, which would differ for a worker that is
    late."""

    def continue_files() -> None:
        for logger in trainer.loggers:
            if isinstance(logger, pl.loggers.CSVLogger):
                _continue_csv(logger)

    def show_bar() -> None:
        if (bar := trainer.progress_bar_callback) and world.engine and not world.engine.done:
            bar.enable()
            bar.on_train_start(trainer, trainer.lightning_module)
            bar.on_train_epoch_start(trainer, trainer.lightning_module)

    for number, logger in enumerate(trainer.loggers):
        if isinstance(logger, pl.loggers.CSVLogger | pl.loggers.TensorBoardLogger):
            _private.set_logger_version(logger, world.store.agree(f"logger-{number}", logger.version))
    if world.is_main and world.connection.status()["step"]:
        continue_files()
    world.on_promotion += [continue_files, show_bar]
