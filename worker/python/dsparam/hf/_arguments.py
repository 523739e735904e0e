"""Makes TrainingArguments answer for the job's world, and takes a DeepSpeed config off them."""

import functools
import json
import os
from collections.abc import Mapping
from typing import Any

from transformers.training_args import TrainingArguments

from .._library import DsparamError
from .._world import World

_STASH = "dsparam_deepspeed"


@functools.cache
def install(world: World) -> None:
    stock_init: Any = TrainingArguments.__post_init__

    def post_init(args: Any) -> None:
        if args.fsdp:
            raise DsparamError(
                "dsparam cannot honour fsdp, since every worker holds the whole model: leave it out"
            )
        if args.deepspeed:  # transformers would ask for DeepSpeed itself.
            setattr(args, _STASH, _read_config(args.deepspeed))
        args.deepspeed = args.ddp_backend = None
        stock_init(args)

    for name, value in {
        "__post_init__": post_init,
        "world_size": property(lambda _: world.apparent_size),
        "process_index": property(lambda _: world.rank),
        "local_process_index": property(lambda _: world.local_rank),
        "local_rank": property(lambda _: world.local_rank, lambda *_: None),
        "main_process_first": lambda *_, **__: world.main_first("barrier"),
    }.items():
        setattr(TrainingArguments, name, value)


def _read_config(given: Any) -> Any:
    if isinstance(given, Mapping):
        return given
    if str(given).startswith("{"):
        return json.loads(given)
    with open(os.fspath(given), "rb") as file:
        return json.load(file)


def get_deepspeed_config(args: TrainingArguments) -> dict[str, Any]:
    return dict(getattr(args, _STASH, {}))


def fill(config: Mapping[str, Any], ours: Mapping[str, Any], path: str = "") -> dict[str, Any]:
    """Adds the arguments' values to a DeepSpeed config. As in transformers, they must agree with its own."""
    filled = dict(config)
    for key, value in ours.items():
        theirs = config.get(key)
        if isinstance(theirs, Mapping) and isinstance(value, Mapping):
            filled[key] = fill(theirs, value, f"{path}{key}.")
        elif theirs in (None, "auto"):
            filled[key] = value
        elif value is not None and theirs != value:
            raise DsparamError(
                f"{path}{key} is {theirs} in the DeepSpeed config, and {value} by TrainingArguments; make "
                "them "
                'agree, or write "auto" in the config'
            )
    return filled


def check_optimizer(args: TrainingArguments) -> None:
    options = {"lr": args.learning_rate, "eps": args.adam_epsilon, "weight_decay": args.weight_decay}
    options["betas"] = [args.adam_beta1, args.adam_beta2]  # type: ignore[assignment]
    fill(get_deepspeed_config(args), {"optimizer": {"params": options}})
