"""Tokenizes data into JSON Lines for dsworker. Run `python -m dsparam.prepare --help`."""

from ._command import main

__all__ = ["main"]
