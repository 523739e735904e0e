"""The command line, and the way from its inputs to its outputs."""

import argparse
import codecs
import contextlib
import json
import os
import shlex
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .. import _tokenizer_files
from . import _files, _job, _records, _tokenizer
from ._log import NAME, InputError, counted, say
from ._samples import Encoder, Sample, pack

_PACKAGES = ("datasets", "tokenizers", "transformers", "jinja2")
_USUAL_BLOCK = 1024

_DESCRIPTION = """\
Tokenizes text, tables and chats into JSON Lines for dsworker. The tokenizer is saved in
FILE.tokenizer, where dsworker finds it for the job's export.

A record has "text"; or "prompt" and "completion", of which the completion is learnt; or
"messages", of which the assistant's are learnt; or "input_ids". Empty records are skipped."""

_EXAMPLES = """\
examples:
  Fine-tune a GPT-2 on a column of a table, and generate from it:
    python -m dsparam.prepare reviews.csv --field review --tokenizer distilbert/distilgpt2 \\
        --output reviews.jsonl --write-config tune.json
    dsrun --config tune.json --job-dir job
    python -c 'from transformers import pipeline; print(pipeline("text-generation", "job/model")("I"))'

  Chats, for a tokenizer that has no chat template:
    python -m dsparam.prepare chats.jsonl --tokenizer distilbert/distilgpt2 --chat-template plain \\
        --output train.jsonl

  Many files, in full blocks, for a byte-level model:
    python -m dsparam.prepare 'corpus/**/*.parquet' --tokenizer bytes --pack 256 --output train.jsonl"""


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        f"python -m {NAME}",
        "%(prog)s INPUT... --tokenizer NAME --output FILE [OPTION]...",
        _DESCRIPTION,
        _EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="a file, folder or glob of CSV, TSV, JSON, JSON Lines or text, perhaps gzipped; Parquet; Arrow; "
        "or nanoGPT's .bin",
    )
    add("--tokenizer", required=True, metavar="NAME", help="a folder, a model on the Hub, or 'bytes'")
    add("--output", required=True, metavar="FILE", type=Path, help="the file to write, named *.jsonl")
    add("--field", metavar="NAME", help="the column that has the text, or the chat")
    add("--prompt-field", metavar="NAME", help="a column to put before it, and leave out of the loss")
    add("--chat-template", metavar="FILE", help="a Jinja template in place of the tokenizer's, or 'plain'")
    add("--pack", metavar="N", type=int, help="join the samples into blocks of N tokens (for .bin: 1024)")
    add(
        "--write-config",
        metavar="FILE",
        type=Path,
        help="fetch that GPT-2 too, and write a config to tune it",
    )
    add("--format", choices=_records.READERS, help="the inputs' format, if their names do not give it")
    add("--encoding", metavar="NAME", default="utf-8-sig", help="that of the inputs' text (default: UTF-8)")
    add("--separator", metavar="LINE", help="the line between samples of text (default: each line is one)")
    add("--literal-quotes", action="store_true", help="quotes in CSV or TSV are text, and enclose nothing")
    args = parser.parse_intermixed_args(argv)

    if args.pack is not None and args.pack < 2:
        parser.error("--pack takes a number of tokens from 2 up")
    if args.prompt_field and not args.field:
        parser.error("--prompt-field needs --field, for what follows the prompt")
    if args.output.suffix.lower() == ".gz":
        parser.error("--output is not compressed, so name it *.jsonl; dsworker also reads it after gzip")
    if args.write_config and args.tokenizer == _tokenizer.BYTES:
        parser.error("--write-config is for a pretrained GPT-2, which --tokenizer must name")
    if args.write_config and args.write_config.resolve() == args.output.resolve():
        parser.error("--write-config and --output name the same file")
    try:
        codecs.lookup(args.encoding)
    except LookupError as error:
        parser.error(f"--encoding: {error}")
    return args


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[Path]:
    """Gives a hidden name to write to, which becomes `path` if all goes well."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield draft
        if draft.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        draft.replace(path)
    finally:
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink(missing_ok=True)


@dataclass
class _Tally:
    records: int = 0
    skipped: int = 0
    first_skipped: str = ""
    targets: int = 0
    lengths: Counter[int] = field(default_factory=Counter)  # Of the samples that were written.


def _encode(files: list[Path], layout: _records.Layout, encoder: Encoder, tally: _Tally) -> Iterator[Sample]:
    for path in files:
        for place, record in _records.read(path, layout):
            try:
                sample = encoder.encode(record)
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            tally.records += 1
            if sample.ids:
                yield sample
            else:
                tally.skipped += 1
                tally.first_skipped = tally.first_skipped or place


def _write(path: Path, samples: Iterable[Sample], tally: _Tally) -> None:
    with path.open("w") as file:
        for sample in samples:
            labels = {"labels": sample.labels} if sample.labels != sample.ids else {}
            print(json.dumps({"input_ids": sample.ids} | labels, separators=(",", ":")), file=file)
            tally.lengths[len(sample.ids)] += 1
            tally.targets += sample.targets
        file.flush()
        os.fsync(file.fileno())
    if not tally.targets:
        raise InputError(f"there is nothing to learn in the inputs' {counted(tally.records, 'record')}")


def _pack(samples: Iterable[Sample], length: int, tokenizer: Any, has_ids: bool) -> Iterator[Sample]:
    """Where the tokenizer has no token to end a sample, a line break keeps the samples apart."""
    end = tokenizer.encode("\n", add_special_tokens=False) if tokenizer.eos_token_id is None else []
    if end and not has_ids:
        samples = (s if s.ids[-len(end) :] == end else Sample(s.ids + end, s.labels + end) for s in samples)
    return (block for block in pack(samples, length) if block.targets)


def _save_tokenizer(tokenizer: Any, output: Path) -> None:
    with _draft(output.with_name(output.name + _files.TOKENIZER_SUFFIX)) as folder:
        folder.mkdir()
        for name, content in _tokenizer_files.collect(tokenizer).items():
            (folder / name).write_bytes(content)


def _report(args: argparse.Namespace, encoder: Encoder, tally: _Tally, files: int, vocabulary: int) -> None:
    say(f"read {' and '.join(sorted(encoder.kinds))} from {counted(files, 'file')}")
    if tally.skipped:
        skipped = counted(tally.skipped, "record")
        say(f"warning: skipped {skipped} with nothing to learn, of which the first is {tally.first_skipped}")
    tokens = sum(length * count for length, count in tally.lengths.items())
    say(
        f"wrote {counted(tally.lengths.total(), 'sample')} to {args.output}: {counted(tokens, 'token')} with "
        f"{counted(tally.targets, 'target')}; the longest sample has {max(tally.lengths):,} tokens, and the "
        f"vocabulary {vocabulary:,}"
    )


def _run(args: argparse.Namespace) -> None:
    outputs = [args.output, *([args.write_config] if args.write_config else [])]
    if folders := [path for path in outputs if path.is_dir()]:
        raise InputError(f"{folders[0]} is a folder; name a file to write")
    files = _files.find(args.inputs, outputs)
    layout = _records.Layout(
        Encoder.columns(args.field), args.format, args.encoding, args.separator, args.literal_quotes
    )
    tokenizer = _tokenizer.load(args.tokenizer, args.chat_template)
    model = _job.fetch_model(args.tokenizer) if args.write_config else None

    encoder, tally = Encoder(tokenizer, args.field, args.prompt_field), _Tally()
    samples = _encode(files, layout, encoder, tally)
    has_ids = any(_records.format_of(path, layout) == "bin" for path in files)
    if args.pack or has_ids:
        samples = _pack(samples, args.pack or _USUAL_BLOCK, tokenizer, has_ids)
    with _draft(args.output) as draft:
        _write(draft, samples, tally)
        _save_tokenizer(tokenizer, args.output)

    _report(args, encoder, tally, len(files), len(tokenizer))
    if model:
        config = _job.make_config(model, args.output, tally.lengths, args.write_config)
        with _draft(args.write_config) as draft:
            draft.write_text(json.dumps(config, indent=2) + "\n")
        say(f"wrote {args.write_config}; to fine-tune {args.tokenizer}, run:")
        print(shlex.join(["dsrun", "--config", str(args.write_config), "--job-dir", "job"]))


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 2 for a bad command line or file, and otherwise 1."""
    args = _parse(argv)
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        say(f"error: this needs {', '.join(missing)}; run: pip install 'dsparam[prepare]'")
        return 1
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would miss PyTorch.
    try:
        _run(args)
    except (InputError, OSError) as error:
        say(f"error: {error}")
        return 2 if isinstance(error, InputError) else 1
    return 0
