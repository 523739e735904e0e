"""Reads the source of a script's loop, for variables that count its iterations.

Under DDP all ranks run as many of them. Here a fast worker runs more, so such a count is no longer the same
everywhere, or a multiple of the steps. That is refused where it decides when to stop or to update.
"""

import ast
import linecache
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


def _find_indices(loop: ast.For) -> list[str]:
    is_enumerated = "enumerate(" in ast.unparse(loop.iter) and isinstance(loop.target, ast.Tuple)
    return [ast.unparse(loop.target.elts[0])] if is_enumerated else []  # type: ignore[attr-defined]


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


def _find_loop(lines: list[Line]) -> tuple[str, ast.For] | None:
    for path, number in lines:
        for node in ast.walk(ast.parse("".join(linecache.getlines(path)))):
            if isinstance(node, ast.For) and node.lineno <= number <= (node.iter.end_lineno or 0):
                return path, node
    return None


def check(lines: list[Line]) -> None:
    """`lines` are those of the script that were running when it asked for its first batch, innermost
    first."""
    if not (found := _find_loop(lines)):
        return
    path, loop = found
    for name in [*_find_indices(loop), *_find_increments(loop.body)]:
        text = f"`{name}` counts this worker's batches, and workers run unequal numbers of them"
        if number := _find_decision(loop, name):
            raise DsparamError(
                f"{path}:{number}: {text}, so it cannot decide when to update or stop. {_ADVICE}"
            )
        if reads := _find_reads(loop, name):
            log.warning("dsparam: warning: %s:%d: %s. %s", path, reads[0].lineno, text, _ADVICE)
