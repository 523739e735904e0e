"""Reads the source of a script's loop, for variables that count its iterations.

Under DDP all ranks run as many of them. Here a fast worker runs more, so such a count is no longer the same
everywhere, or a multiple of the steps. That is refused where it decides when to stop or to update.
"""

import ast
import functools
import linecache
import re
from collections.abc import Iterator
from typing import NamedTuple

from .._library import DsparamError
from .._worker import log

_ADVICE = "Use `with accelerator.accumulate(model):`, and count steps under `if accelerator.sync_gradients:`"


class Line(NamedTuple):
    path: str
    number: int


def _asks_for_sync(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and "sync" in ast.unparse(node.test)


def _find_increments(statements: list[ast.stmt]) -> Iterator[str]:
    """Leaves out what runs only in a step's last iteration."""
    for node in statements:
        if isinstance(node, ast.If) and _asks_for_sync(node):
            if isinstance(node.body[-1], ast.Continue):
                return
        elif (
            isinstance(node, ast.AugAssign)
            and isinstance(node.op, ast.Add)
            and ast.unparse(node.value) == "1"
        ):
            yield ast.unparse(node.target)
        elif isinstance(node, ast.With | ast.Try | ast.If):
            yield from _find_increments(node.body)


def _find_indices(loop: ast.For | ast.While) -> list[str]:
    is_enumerated = (
        isinstance(loop, ast.For)
        and "enumerate(" in ast.unparse(loop.iter)
        and isinstance(loop.target, ast.Tuple)
    )
    return [ast.unparse(loop.target.elts[0])] if is_enumerated else []  # type: ignore[union-attr]


def _find_reads(scope: ast.AST, name: str) -> list[ast.expr]:
    named = (node for node in ast.walk(scope) if isinstance(node, ast.Name | ast.Attribute))
    return [node for node in named if isinstance(node.ctx, ast.Load) and ast.unparse(node) == name]


def _steers(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.attr in ("step", "backward")
    return isinstance(node, ast.Break | ast.Return)


def _find_decision(scope: ast.AST, name: str) -> int | None:
    for node in ast.walk(scope):
        is_decision = isinstance(node, ast.If | ast.While) and _find_reads(node.test, name)
        if is_decision and any(map(_steers, ast.walk(node))):
            return node.lineno  # type: ignore[attr-defined, no-any-return]
    return None


@functools.cache
def _list_loops(path: str) -> list[ast.For | ast.While]:
    """Inner ones come first."""
    nodes = ast.walk(ast.parse("".join(linecache.getlines(path))))
    return [node for node in nodes if isinstance(node, ast.For | ast.While)][::-1]


def _find_header(line: Line) -> ast.For | None:
    loops = (one for one in _list_loops(line.path) if isinstance(one, ast.For))
    return next((one for one in loops if one.lineno <= line.number <= (one.iter.end_lineno or 0)), None)


def is_looping(line: Line) -> bool:
    """Whether that is the first line of a `for`, or has no source to say otherwise."""
    return _find_header(line) is not None or not linecache.getlines(line.path)


def _find_loop(fetching: list[Line], training: list[Line]) -> tuple[str, ast.For | ast.While] | None:
    """It has the backward pass in it. If several have, it is the one that takes the batch, or the
    innermost."""
    around = [
        (path, loop)
        for path, number in training
        for loop in _list_loops(path)
        if loop.lineno <= number <= (loop.end_lineno or 0)
    ]
    headers = [_find_header(line) for line in fetching]
    return next((pair for pair in around if pair[1] in headers), around[0] if around else None)


def check(fetching: list[Line], training: list[Line]) -> None:
    """These are the script's lines at its first batch and at its first backward pass, innermost first."""
    if not (found := _find_loop(fetching, training)):
        return
    path, loop = found
    if isinstance(loop, ast.For) and re.search(r"range\(|islice\(", ast.unparse(loop.iter)):
        raise DsparamError(
            f"{path}:{loop.lineno}: the loop takes a fixed number of batches, but workers run unequal "
            f"numbers of them. {_ADVICE}"
        )
    for name in [*_find_indices(loop), *_find_increments(loop.body)]:
        text = f"`{name}` counts this worker's batches, and workers run unequal numbers of them"
        if number := _find_decision(loop, name):
            raise DsparamError(
                f"{path}:{number}: {text}, so it cannot decide when to update or stop. {_ADVICE}"
            )
        if reads := _find_reads(loop, name):
            log.warning("dsparam: warning: %s:%d: %s. %s", path, reads[0].lineno, text, _ADVICE)
