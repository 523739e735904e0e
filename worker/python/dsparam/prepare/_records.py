"""Reads a file's records, whatever its format. Tables are read by `datasets`.

JSON is read by Python's own module, because `datasets` guesses types there: it would make a date of the text
"2024-01-02".
"""

import csv
import glob
import gzip
import itertools
import json
import sys
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from ._files import GZIP_MAGIC, extension_of, head_of
from ._log import InputError, counted, say

Records = Iterator[tuple[str, dict[str, Any]]]  # Each has its place, for messages.

_FORMAT_OF_EXTENSION = {".tsv": "csv", ".jsonl": "json", ".ndjson": "json"}
_MOST_TITLE_LINES = 10
_LLM_C_MAGIC = (20240520).to_bytes(4, "little")
_LLM_C_HEADER_BYTES = 1024
_IDS_AT_A_TIME = 1 << 16


@dataclass(frozen=True)
class Layout:
    columns: Collection[str]  # A table's header has at least one of these.
    format: str | None
    encoding: str
    separator: str | None
    literal_quotes: bool


def column_name(name: str) -> str:
    """Spreadsheets' users write "Text " for "text"."""
    return name.strip().casefold()


def _is_gzip(path: Path) -> bool:
    return head_of(path).startswith(GZIP_MAGIC)


def _open(path: Path, layout: Layout) -> TextIO:
    if _is_gzip(path):
        return gzip.open(path, "rt", encoding=layout.encoding)
    return path.open(encoding=layout.encoding)


def _lines(path: Path, layout: Layout) -> Iterator[tuple[str, str]]:
    with _open(path, layout) as file:
        for number, line in enumerate(file, 1):
            if "\0" in line:
                raise InputError(
                    f"{path}:{number}: a NUL byte; the file is binary, or needs --encoding utf-16"
                )
            # Files that were joined with cat have byte-order marks in the middle.
            yield f"{path}:{number}", line.lstrip("\ufeff").removesuffix("\n")


def _first_line(path: Path, layout: Layout) -> str:
    return next((line for _, line in _lines(path, layout) if line.strip()), "")


def _read_text(path: Path, layout: Layout) -> Records:
    lines = _lines(path, layout)
    if layout.separator is None:
        yield from ((place, {"text": line}) for place, line in lines if line.strip())
        return
    separator = layout.separator.rstrip()
    for is_separator, group in itertools.groupby(lines, lambda item: item[1].rstrip() == separator):
        places, texts = zip(*group, strict=True)
        if not is_separator and (text := "\n".join(texts).rstrip("\n")).strip():
            yield places[0], {"text": text}


def _json_values(path: Path, layout: Layout) -> Iterator[tuple[str, Any]]:
    place = str(path)
    try:
        if _first_line(path, layout).lstrip().startswith("["):
            with _open(path, layout) as file:
                items = json.load(file)
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(items, 1))
            return
        for place, line in _lines(path, layout):
            if line.strip():
                yield place, json.loads(line)
    except json.JSONDecodeError as error:
        place = f"{path}:{error.lineno}" if place == str(path) else place
        raise InputError(
            f"{place}: bad JSON at column {error.colno}: {error.msg}; a file is one array of objects, or has "
            "one whole object on each line"
        ) from None


def _read_json(path: Path, layout: Layout) -> Records:
    for place, value in _json_values(path, layout):
        if not isinstance(value, dict | str):
            raise InputError(f"{place}: expected an object, not {json.dumps(value)[:40]}")
        yield place, value if isinstance(value, dict) else {"text": value}


def _rows(kind: str, path: Path, **options: Any) -> Iterator[dict[str, Any]]:
    import datasets  # type: ignore[import-untyped, unused-ignore]

    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # It would log each error that it raises.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Reading a local file needs no network.
    with tempfile.TemporaryDirectory() as scratch:
        # A name would be taken for a glob, and its extension for a compression.
        link = Path(scratch, f"data.{kind}{'.gz' if _is_gzip(path) else ''}")
        link.symlink_to(path.resolve())
        files = glob.escape(str(link))
        yield from datasets.load_dataset(
            kind, data_files=files, split="train", streaming=True, cache_dir=scratch, **options
        )


def _read_columnar(kind: str) -> Callable[[Path, Layout], Records]:
    return lambda path, _: ((f"{path}, row {n}", row) for n, row in enumerate(_rows(kind, path), 1))


class _Header(NamedTuple):
    lines_above: int
    delimiter: str
    names: list[str]
    is_wanted: bool  # One of the names is of a column that could be read.


def _headers(path: Path, layout: Layout) -> Iterator[_Header]:
    """Reads each of the first lines as a header, since a title or comments may stand above the real one."""
    csv.field_size_limit(sys.maxsize)
    delimiters = "\t,;|" if extension_of(path) == ".tsv" else ",;\t|"
    for index, (_, line) in enumerate(itertools.islice(_lines(path, layout), _MOST_TITLE_LINES + 1)):
        if line.strip():
            splits = [(mark, next(csv.reader([line], delimiter=mark))) for mark in delimiters]
            delimiter, names = max(splits, key=lambda split: len(split[1]))
            is_wanted = any(column_name(name.strip(' "')) in layout.columns for name in names)
            yield _Header(index, delimiter, names, is_wanted)


def _find_header(path: Path, layout: Layout) -> _Header | None:
    """Returns None for an empty file."""
    if not _first_line(path, layout):
        return None
    first = next(_headers(path, layout), _Header(0, ",", [], False))
    header = next((header for header in _headers(path, layout) if header.is_wanted), None)
    # A title has fewer columns than the table. Otherwise it is a row that happens to hold the word.
    if not header or (header != first and sum(map(bool, first.names)) >= max(len(header.names), 2)):
        columns = ", ".join(repr(name[:30]) for name in first.names[:12])
        raise InputError(
            f"{path}: its first line has the columns {columns}; name the text's with --field, or give "
            "--format text if the file has no header"
        )
    if header != first:
        say(f"warning: {path}: passed over {counted(header.lines_above, 'line')} above the header")
    return header


def _read_csv(path: Path, layout: Layout) -> Records:
    """With the header read as a row, pandas refuses a longer row instead of taking its first cell for an
    index. Its Python engine refuses stray quotes, which the faster one drops."""
    from datasets import Features, Value
    from pandas.errors import ParserError  # type: ignore[import-untyped, unused-ignore]

    if not (header := _find_header(path, layout)):
        return
    delimiter, names = header.delimiter, [name.strip(' "') for name in header.names]
    for wanted in layout.columns:
        if list(map(column_name, names)).count(wanted) > 1:
            raise InputError(f"{path}: several columns are named {wanted!r}")
    keys = [str(index) for index in range(len(names))]
    rows = _rows(
        "csv",
        path,
        sep=delimiter,
        skiprows=header.lines_above,
        skipinitialspace=len(names) > 1 and all(name.startswith(" ") for name in header.names[1:]),
        header=None,
        names=keys,
        features=Features({key: Value("string") for key in keys}),
        na_filter=False,
        engine="python",
        encoding=layout.encoding,
        quoting=csv.QUOTE_NONE if layout.literal_quotes else csv.QUOTE_MINIMAL,
    )
    try:
        for number, row in enumerate(rows, 1):
            cells = [row[key] and row[key].replace("\r\n", "\n") for key in keys]
            if number > 1 and cells != names:  # Files that were joined with cat repeat their header.
                yield f"{path}, row {number}", dict(zip(names, cells, strict=True))
    except ParserError as error:
        raise InputError(
            f"{path}: {error}; a cell that has a {delimiter!r} or a line break in it must be in quotes, with "
            "its own quotes doubled; if quotes are plain text in this file, give --literal-quotes"
        ) from None


def _read_ids(path: Path, _: Layout) -> Records:
    """nanoGPT's files are bare 16-bit ids, and llm.c's have a header before them."""
    if _is_gzip(path) and path.suffix == ".gz":
        raise InputError(f"{path} is compressed; unpack it with gunzip")
    start = _LLM_C_HEADER_BYTES if head_of(path).startswith(_LLM_C_MAGIC) else 0
    if (size := path.stat().st_size - start) % 2:
        raise InputError(f"{path} has an odd number of bytes, so it is not nanoGPT's 16-bit ids")
    firsts = np.fromfile(path, "<u2", _IDS_AT_A_TIME, offset=start)
    if (
        len(firsts) >= 16 and firsts[1::2].max() < 4 <= firsts.max()
    ):  # They are the upper halves of wider ids.
        raise InputError(
            f"{path} has ids of more than 16 bits, unlike nanoGPT's files; write them as JSON Lines, with "
            '"input_ids" on each line'
        )
    if (path.parent / "meta.pkl").exists():
        say(f"warning: {path} has a meta.pkl beside it, which is not read; --tokenizer must match it")
    for at in range(0, size, 2 * _IDS_AT_A_TIME):
        ids = np.fromfile(path, "<u2", _IDS_AT_A_TIME, offset=start + at)
        yield str(path), {"input_ids": ids.tolist()}


READERS: dict[str, Callable[[Path, Layout], Records]] = {
    "text": _read_text,
    "json": _read_json,
    "csv": _read_csv,
    "parquet": _read_columnar("parquet"),
    "arrow": _read_columnar("arrow"),
    "bin": _read_ids,
}


def format_of(path: Path, layout: Layout) -> str:
    extension = extension_of(path)
    named = layout.format or _FORMAT_OF_EXTENSION.get(extension, extension[1:])
    return named if named in READERS else "text"


def _check_is_text(path: Path, layout: Layout) -> None:
    """A name such as data.txt says little, and the lines of JSON or of a table would pass for text."""
    if _first_line(path, layout).replace(" ", "").startswith(('{"', '[{"')):
        raise InputError(f"{path} looks like JSON; give --format json, or --format text for its raw lines")
    firsts = itertools.islice(_headers(path, layout), 1)
    if any(first.is_wanted and len(first.names) > 1 and " " not in "".join(first.names) for first in firsts):
        raise InputError(f"{path} looks like a table; give --format csv, or --format text for its raw lines")


def read(path: Path, layout: Layout) -> Records:
    kind = format_of(path, layout)
    try:
        if head_of(path).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer; fetch the file with git lfs pull")
        if kind == "text" and not layout.format:
            _check_is_text(path, layout)
        yield from READERS[kind](path, layout)
    except UnicodeError:
        raise InputError(
            f"{path} is not {layout.encoding.removesuffix('-sig')} text; name its encoding, as in --encoding "
            "cp1252 or --encoding utf-16, or unpack it if it is compressed with anything but gzip"
        ) from None
    except (OSError, EOFError, ValueError, zlib.error, csv.Error) as error:
        raise InputError(f"{path} cannot be read as {kind}: {error}") from None
