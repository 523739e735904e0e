"""python -m dsparam.prepare, on files as people have them."""

import gzip
import json
import os
import subprocess
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiny
from dsparam.prepare import _command
from tiny import END, as_lines, read_samples, run_prepare

pytestmark = pytest.mark.heavy

# Whatever guesses types would change these.
CELLS = ["007", "NA", "null", "1.50", "2024-01-02", ' a, "b";\tc\nd ', "señor"]
RECORDS = [{"id": 1, "text": text} for text in [*CELLS, None, ""]]
CHAT = [
    {"role": role, "content": content}
    for role, content in [
        ("user", "the fox"),
        ("assistant", "sleeps"),
        ("user", "the owl"),
        ("assistant", "no"),
    ]
]


def table(delimiter, header="id,text", end="\n"):
    rows = [f'1{delimiter}"{text.replace(chr(34), 2 * chr(34))}"' for text in CELLS]
    return end.join([header.replace(",", delimiter), *rows, f"2{delimiter}", "3", ""])


def parquet():
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), sink)
    return sink.getvalue().to_pybytes()


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def prepare(tmp_path):
    def run(files, *options, tokenizer="bytes", inputs=None, status=0):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        assert (
            run_prepare(*(inputs or files), "--tokenizer", tokenizer, "--output=o.jsonl", *options) == status
        )
        return None if status else read_samples(tmp_path / "o.jsonl")

    return run


@pytest.fixture
def tokenizer(tmp_path):
    made = tiny.make_tokenizer(chat_template=tiny.CHAT_TEMPLATE)
    made.save_pretrained(tmp_path / "tokenizer")
    return made


def texts_of(samples):
    return [bytes(sample["input_ids"]).decode() for sample in samples]


def learnt(tokenizer, sample):
    assert all(label in (-100, token) for token, label in zip(*sample.values(), strict=True))
    return tokenizer.decode([label for label in sample["labels"] if label != -100])


FORMS = {
    "a[1].csv": (table(","), []),
    "excel.csv": ("\ufeff" + table(";", "ID,Text ", "\r\n"), []),
    "windows.csv": (table(",", "id,review").encode("cp1252"), ["--encoding=cp1252", "--field=review"]),
    "titled.csv": ("A title\n\n,\n" + table(","), []),
    "spaced.csv": (table(", "), []),
    "a.tsv.gz": (gzip.compress(table("\t").encode()), []),
    "a.parquet": (parquet(), []),
    "a.json": (json.dumps(RECORDS, indent=1), []),
    "a.jsonl.gz": (gzip.compress(as_lines(RECORDS).encode()), []),
}


@pytest.mark.parametrize("name", FORMS)
def test_text_stays_text_in_every_format(prepare, capsys, name):
    content, options = FORMS[name]
    assert texts_of(prepare({name: content}, *options)) == CELLS
    out, log = capsys.readouterr()
    assert not out and "skipped 2 records" in log and "wrote 7 samples" in log


def test_folders_and_globs_give_their_data_once_and_in_order(prepare, tmp_path):
    files = {"d/b.txt": "b\n%\nb\n2\n", "d/a/c.txt": "cc", "d/README": "r", "d/.x": "x", "d/b.dat": b"\0\2"}
    prepare(files, inputs=["d"])
    (tmp_path / "d/b.u8").symlink_to("b.txt")
    for inputs, texts in {
        "d": ["cc", "b", "b\n2"],
        "d/**/*.txt": ["cc", "b", "b\n2"],
        "d/?/*": ["cc"],
    }.items():
        assert texts_of(prepare({}, "--separator=%", inputs=[inputs])) == texts


def test_text_gets_the_tokenizers_ids_and_its_end(prepare, tokenizer):
    samples = prepare({"a.txt": "\n".join(tiny.TEXTS)}, tokenizer="tokenizer")
    assert samples == [{"input_ids": tokenizer.encode(text + END)} for text in tiny.TEXTS]


def test_only_the_assistant_and_the_completion_are_learnt(prepare, tokenizer):
    records = [
        {"messages": CHAT},
        {"messages": CHAT[:1]},
        {"prompt": CHAT[:3], "completion": CHAT[3:]},
        {"prompt": "the red", "completion": " fox"},
        {"prompt": "the red ", "completion": "fox"},
    ]
    chat, last_turn, pair, spaced = prepare({"a.jsonl": as_lines(records)}, tokenizer="tokenizer")
    whole = tokenizer.encode(tokenizer.apply_chat_template(CHAT, tokenize=False))
    assert chat["input_ids"] == last_turn["input_ids"] == whole
    assert pair["input_ids"] == tokenizer.encode(f"the red fox{END}")
    assert spaced["input_ids"] == tokenizer.encode("the red ") + tokenizer.encode(f"fox{END}")
    assert [learnt(tokenizer, sample) for sample in (chat, last_turn, pair, spaced)] == [
        f"sleeps{END}no{END}",
        f"no{END}",
        f" fox{END}",
        f"fox{END}",
    ]
    [cells] = prepare({"a.csv": "q,a\nthe red, fox"}, "--prompt-field=q", "--field=a", tokenizer="tokenizer")
    assert cells == pair


def test_packing_loses_no_target(prepare):
    assert texts_of(prepare({"a.txt": "abc\nd\nefghij"}, "--pack=5")) == ["abc\nd", "d\nefg", "ghij\n"]
    ids = np.random.default_rng(0).integers(256, size=70_000, dtype="<u2")
    blocks = [sample["input_ids"] for sample in prepare({"a.bin": ids.tobytes()})]
    assert blocks == [ids[at : at + 1024].tolist() for at in range(0, len(ids) - 1, 1023)]


REFUSALS = [
    ({"a.csv": "id,review\n1,a"}, "has the columns 'id', 'review'; name the text's with --field"),
    ({"a.csv": "id,type,body\n1,text,a\n2,text,b"}, "has the columns 'id', 'type', 'body'"),
    ({"a.bin": b"a\0\0\0" * 8}, "ids of more than 16 bits"),
    ({"a.bin.gz": gzip.compress(b"a\0")}, "unpack it with gunzip"),
    ({"a.csv": "id,text\n1,a, b\n2,c, d"}, "Expected 2 fields in line 2, saw 3"),
    ({"a.tsv": 'id\ttext\n1\t"Oh," he said'}, "give --literal-quotes"),
    ({"a.txt": "id,text\n1,a"}, "looks like a table"),
    ({"a.txt": b"se\xf1or"}, "name its encoding"),
    ({"a.txt.gz": gzip.compress(b"abc")[:-3]}, "a.txt.gz cannot be read"),
    ({"a.parquet": "PAR1"}, "a.parquet cannot be read"),
    ({"a.jsonl": '{"text": "ab"}\n{"text": 7}'}, "a.jsonl:2: 'text' is not text"),
    ({"a.jsonl": '{"text": "ab"}\n{"text"'}, "a.jsonl:2: bad JSON"),
    ({"a.jsonl": '{"text": null}'}, "nothing to learn"),
    ({"a.jsonl": as_lines([{"messages": CHAT}])}, "no chat template; add --chat-template plain"),
    ({"a.bin": b"\0\1"}, "it has the id 256, but the tokenizer has 256"),
    ({"o.jsonl": "before"}, "would be overwritten"),
]


@pytest.mark.parametrize("files, cause", REFUSALS, ids=[cause for _, cause in REFUSALS])
def test_a_bad_file_is_named_with_its_cause_and_leaves_the_output_alone(
    prepare, tmp_path, capsys, files, cause
):
    (tmp_path / "o.jsonl").write_text("before")
    prepare(files, status=2)
    assert cause in capsys.readouterr().err
    assert set(os.listdir()) == {"o.jsonl", *files} and (tmp_path / "o.jsonl").read_text() == "before"


def test_a_config_is_written_only_for_a_gpt2(prepare, tokenizer, tmp_path, capsys):
    (tmp_path / "tokenizer/config.json").write_text('{"model_type": "llama"}')
    prepare({"a.txt": "ab"}, "--write-config=c.json", tokenizer="tokenizer", status=2)
    assert "is a llama model" in capsys.readouterr().err


def test_a_missing_package_is_named_with_the_extra(prepare, monkeypatch, capsys):
    monkeypatch.setattr(_command, "find_spec", lambda name: name != "datasets")
    prepare({"a.txt": "ab"}, status=1)
    assert "needs datasets; run: pip install 'dsparam[prepare]'" in capsys.readouterr().err


def test_it_runs_as_a_module_and_has_no_need_of_torch():
    command = [sys.executable, "-X", "importtime", "-m", "dsparam.prepare", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "examples:" in run.stdout and "dsparam.prepare" in run.stderr and " torch" not in run.stderr
