"""Decides what resume_from_checkpoint means for a job whose update is on the workers.

A new job begins at that checkpoint. A job that has taken steps has a newer state of its own, and a worker
that joins it may load any checkpoint on the way, since that only shortens its replay.
"""

import json
import os
from pathlib import Path
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from .._library import DsparamError
from .._worker import log
from .._world import World

_SHARDED = "dsparam-split-by-shard"  # Only the job knows each worker's place in such a stream.


def _step_of(checkpoint: Path) -> int | None:
    """The state is written last, so a checkpoint without it is not complete."""
    try:
        return int(json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"])
    except (OSError, ValueError):
        return None


def mark_as_sharded(trainer: Any) -> None:
    (Path(trainer.args.output_dir) / f"checkpoint-{trainer.state.global_step}" / _SHARDED).touch()


def choose(world: World, output_dir: str, given: Any) -> tuple[str | None, int]:
    """Returns the checkpoint to load, and the trainer's step at which the job began."""
    last = get_last_checkpoint(output_dir) if given is True and os.path.isdir(output_dir) else None  # type: ignore[no-untyped-call]
    path = Path(last or given).absolute() if last or (given and given is not True) else None
    taken = world.connection.status()["step"]
    if not taken and given and (not path or _step_of(path) is None):
        raise DsparamError(f"resume_from_checkpoint finds no complete checkpoint in {path or output_dir}")
    if not taken and path and (path / _SHARDED).exists():
        raise DsparamError(
            f"{path} is of a stream that was split by shard; resume it with its job's --job-dir"
        )
    first_path, first = world.store.agree("trainer", (path, (path and _step_of(path)) or 0))
    if not taken and first_path and world.connection.worker.is_guest:
        if not path or _step_of(path) != first:
            raise DsparamError(
                f"the job begins at {first_path.name}; give resume_from_checkpoint this guest's copy of that"
            )
        first_path = path
    if not taken:
        return str(first_path) if first_path else None, first

    candidates = [one for one in (first_path, *(path.parent.glob("checkpoint-*") if path else ())) if one]
    usable = {
        step: one
        for one in candidates
        if (step := _step_of(one)) is not None and first <= step <= first + taken
    }
    if first and not usable:
        raise DsparamError(
            f"the job began at {first_path}, which is gone; give resume_from_checkpoint a later one"
        )
    if path and path != first_path and (_step_of(path) or 0) < max(usable, default=0):
        log.warning(
            "dsparam: warning: the job goes on from its own step %d, and not from %s. To go back to that, "
            "leave out --job-dir",
            first + taken,
            path,
        )
    return str(usable[max(usable)]) if usable else None, first
