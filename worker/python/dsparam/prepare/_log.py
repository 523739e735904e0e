"""What the user is told."""

import sys

NAME = "dsparam.prepare"


class InputError(Exception):
    """The command line or a file is at fault."""


def say(text: str) -> None:
    print(f"{NAME}: {text}", file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
