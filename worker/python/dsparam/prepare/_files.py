"""Finds the files that the inputs name. Folders and globs mean what they do to dsworker."""

import codecs
import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ._log import InputError, say

TOKENIZER_SUFFIX = ".tokenizer"
GZIP_MAGIC = b"\x1f\x8b"

_DOCUMENTATION = re.compile(r"(readme|licen[sc]e|copying)(\..*)?", re.I)
_DATA = re.compile(r".*\.(txt|jsonl|ndjson|json|csv|tsv|parquet|arrow|bin|gz|bz2|xz|zst|lz4|zip)", re.I)
_TRAIN = re.compile(r"(.*[-_.])?train(ing)?\d*([-_.].*)?", re.I)
_HELD_OUT = re.compile(r"(.*[-_.])?(val|valid|validation|dev|eval|test|testing)\d*([-_.].*)?", re.I)


def extension_of(path: Path) -> str:
    """Looks past a ".gz". A mere number is no extension."""
    found = re.search(r"\.[a-z][a-z0-9~]*$", path.name.lower().removesuffix(".gz"))
    return found[0] if found else ""


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def _is_binary(path: Path) -> bool:
    """gzip and UTF-16 have NUL bytes too, but hold text."""
    head = head_of(path)
    return b"\0" in head and not head.startswith((GZIP_MAGIC, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def _walk(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif path.suffix != TOKENIZER_SUFFIX and path.resolve() not in above:
        for name in sorted(os.listdir(path), key=os.fsencode):
            if not name.startswith("."):
                yield from _walk(path / name, above | {path.resolve()})


def _match(pattern: str) -> Iterator[Path]:
    found = map(Path, glob.glob(pattern, recursive=True))
    for path in sorted(found, key=lambda path: [os.fsencode(part) for part in path.parts]):
        if path.parent.suffix != TOKENIZER_SUFFIX:
            yield from _walk(path)


def _check_folder(folder: Path, files: list[Path]) -> None:
    kinds = {re.sub(r"\.(jsonl|ndjson)", ".txt", extension_of(path)): path for path in reversed(files)}
    if len(kinds) > 1:
        first, second, *_ = sorted(kinds.values(), key=lambda path: not _DATA.fullmatch(path.name))
        raise InputError(
            f"{folder} has files of several types, such as {first.name} and {second.name}; choose with a "
            f"glob, such as '{folder}/**/*{first.suffix or second.suffix}'"
        )
    tops = sorted({path.relative_to(folder).parts[0] for path in files})
    train = [top for top in tops if _TRAIN.fullmatch(top)]
    held_out = [top for top in tops if _HELD_OUT.fullmatch(top) and top not in train]
    if train and held_out:
        raise InputError(
            f"{folder} has both {train[0]} and {held_out[0]}, which look like training and held-out data; "
            f"prepare each by itself, or take all with the glob '{folder}/*'"
        )


def _expand(name: str, outputs: set[Path]) -> list[Path]:
    is_folder = os.path.isdir(name)
    files: list[Path] = []
    omitted = defaultdict(list)
    for path in _walk(Path(name)) if is_folder else _match(name):
        if not path.is_file():
            raise InputError(f"{path} is a link to nothing, or not a regular file")
        if path.resolve() in outputs:
            omitted["this command's output"].append(path)
        elif _DOCUMENTATION.fullmatch(path.name):
            omitted["documentation"].append(path)
        elif not _DATA.fullmatch(path.name) and _is_binary(path):
            omitted["binary"].append(path)
        else:
            files.append(path)
    for why, (first, *more) in omitted.items():
        say(f"passed over {first}{f' and {len(more)} more' if more else ''}, as {why}")
    if not files:
        raise InputError(f"{name} {'has' if is_folder else 'matches'} no files of data")
    return files


def _identity(path: Path) -> tuple[int, int]:
    about = path.stat()
    return about.st_dev, about.st_ino


def find(inputs: Sequence[str], outputs: Sequence[Path]) -> list[Path]:
    """A file that is named twice is read twice, but a folder or a glob adds none that is listed already."""
    written = {path.resolve() for path in outputs}
    files: list[Path] = []
    listed = set()
    for name in inputs:
        path, first = Path(name), len(files)
        if path.is_dir() or (not path.exists() and re.search(r"[*?[]", name)):
            for found in _expand(name, written):
                if _identity(found) not in listed:
                    listed.add(_identity(found))
                    files.append(found)
            if path.is_dir():
                _check_folder(path, files[first:])
        elif not path.is_file():
            raise InputError(f"{name} {'is not a regular file' if path.exists() else 'does not exist'}")
        elif path.resolve() in written:
            raise InputError(f"{name} is an input, and would be overwritten; name another output")
        else:
            listed.add(_identity(path))
            files.append(path)
    return files
