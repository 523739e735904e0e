"""dsworker on data as people have it. It trains rightly, at once or after the command that it gives, and
transformers generates from its export."""

import gzip
import json
import re
import shlex
import shutil
import signal
import subprocess

import dsparam.hf
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiny
import torch
import transformers
from PIL import Image
from reference import padded
from tiny import END, TEXTS, as_lines, read_samples, run_prepare
from transformers import AutoTokenizer, GPT2LMHeadModel, pipeline

BYTE_MODEL = {"n_layer": 1, "n_embd": 32, "n_head": 2, "n_positions": 48, "vocab_size": 256}


@pytest.fixture
def pretrained(tmp_path):
    return tiny.save_pretrained(tmp_path / "the model")


def config(train, model=None, lr=0.0, data=None, **keys):
    """With no rate, the export is the model that the first step had. That step has all the samples."""
    model = {"type": "gpt2"} | (model or BYTE_MODEL)
    return {
        "train_batch_size": 1000,
        "optimizer": {"type": "Adam", "params": {"lr": lr}},
        "dsparam": {"model": model, "data": {"train": train} | (data or {})} | keys,
    }


def score(job, samples):
    """The mean loss of the export on the samples, and the number of their targets."""
    batch = padded(samples)
    loss = GPT2LMHeadModel.from_pretrained(job.dir / "model")(**batch).loss.item()
    return pytest.approx(loss, rel=1e-5), (batch["labels"][:, 1:] != -100).sum().item()


def assert_trained_on(job, samples):
    [step] = job.steps
    assert (step["samples"], step["loss"], step["weight"]) == (len(samples), *score(job, samples))


def of_bytes(texts):
    return [{"input_ids": list(text.encode())} for text in texts]


def refusal(job, cause):
    job.listening()
    return job.worker().fails(2, cause).log


def paste(log):
    """Has a shell split the command that is in a log, runs that, and returns the file that it has written."""
    [rest] = re.findall(r"python -m dsparam\.prepare (.*)", log)
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {rest}"], text=True).split("\0")[:-1]
    assert run_prepare(*words) == 0
    return words[words.index("--output") + 1]


def generate(job, prompt, **options):
    [result] = pipeline("text-generation", str(job.dir / "model"), device="cpu")(
        prompt, do_sample=False, **options
    )
    return result["generated_text"]


# What is read as it is.


@pytest.mark.parametrize("train", ["../corpus", "../corpus/**/*.*t*"])
def test_a_folder_or_a_glob_with_gzip_and_empty_records(make_job, tmp_path, train):
    (corpus := tmp_path / "corpus/more").mkdir(parents=True)
    records = as_lines({"text": text} for text in [None, *TEXTS[2:], ""])
    (corpus / "b.txt.jsonl.gz").write_bytes(gzip.compress(records.encode()))
    (corpus.parent / "a.txt").write_text("\n".join(TEXTS[:2]))
    (corpus.parent / "a.dat").write_bytes(bytes(8))
    (corpus.parent / "link.txt").symlink_to("a.txt")
    (corpus.parent / "README.txt").write_text("about")
    job = make_job(config(train)).train([])
    assert_trained_on(job, of_bytes(TEXTS))
    assert "skipped 2 empty records" in job.processes[1].log and "a.dat, as binary" in job.processes[1].log


@pytest.mark.parametrize("eval_every", [0, 5])
def test_a_validation_file_in_the_training_folder_is_never_trained_on(make_job, tmp_path, eval_every):
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / "a.txt").write_text("\n".join(TEXTS[:2]))
    (corpus / "b.txt").write_text("held out")
    job = make_job(config("../corpus", data={"validation": "../corpus/b.txt"}, eval_every=eval_every))
    assert_trained_on(job.train([]), of_bytes(TEXTS[:2]))


def test_cutting_says_how_much_is_lost_and_splitting_loses_nothing(make_job, tmp_path):
    document = "".join(np.random.default_rng(0).choice(list("abc  "), 960))
    (tmp_path / "long.txt").write_text(document)
    (tmp_path / "long.gz").write_bytes(gzip.compress(document.encode()))
    job = make_job(config("../long.txt")).train([])
    assert_trained_on(job, of_bytes([document[:48]]))
    assert re.search(
        r'loses 912 of the 960 tokens \(95%\).* dsparam.data.long to "split"', job.processes[1].log
    )

    pieces = of_bytes(document[at : at + 48] for at in range(0, 959, 47))
    data = {"long": "split", "validation": "../long.txt"}
    for options in ([], ["--stream", tmp_path / "long.gz"]):
        job = make_job(config("../long.txt", data=data, eval_every=1)).train(options)
        assert_trained_on(job, pieces)
        assert (job.scores[0]["loss"], job.steps[0]["weight"]) == (score(job, pieces)[0], 959)


def test_an_image_root_is_refused_with_the_folders_that_work(make_job, tmp_path):
    for folder in ("train/cat", "train/dog", "val/cat"):
        (tmp_path / "pets" / folder).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / "pets" / folder / "1.png")
    model = {"type": "vit", "n_layer": 1, "n_embd": 8, "n_head": 1}
    log = refusal(make_job(config("../pets", model)), '"train" and "val" would be taken for classes')
    train, validation = re.search(r"train to (\S+), and dsparam.data.validation to (\S+)", log).groups()
    job = make_job(config(train, model, data={"validation": validation}, eval_every=1)).train([])
    assert json.loads((job.dir / "model/config.json").read_text())["classes"] == ["cat", "dog"]


# What needs the command.


def masked(prompt, answer):
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def write_parquet(path):
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), path)


def writer(text):
    return lambda path: path.write_text(text)


CHAT = [{"role": "user", "content": "who?"}, {"role": "assistant", "content": "me"}]
MISREAD = {
    "it's $a.csv": (
        writer("id,text\n" + "".join(f'1,"{text}"\n' for text in TEXTS)),
        "is CSV",
        of_bytes(TEXTS),
    ),
    "a.tsv": (writer("id\ttext\n" + "".join(f"1\t{text}\n" for text in TEXTS)), "is TSV", of_bytes(TEXTS)),
    "a.parquet": (write_parquet, "is a Parquet file", of_bytes(TEXTS)),
    "a.json": (writer(json.dumps([{"text": text} for text in TEXTS])), "a JSON array", of_bytes(TEXTS)),
    "x" * 200 + ".jsonl": (writer(as_lines({"body": text} for text in TEXTS)), '"body"', of_bytes(TEXTS)),
    "train.bin": (
        np.arange(60, dtype="<u2").tofile,
        "nanoGPT",
        [{"input_ids": list(range(48))}, {"input_ids": list(range(47, 60))}],
    ),
    "pairs.jsonl": (
        writer(as_lines([{"prompt": "who?", "completion": " me"}])),
        '"completion"',
        [masked(list(b"who?"), list(b" me"))],
    ),
    "chat.jsonl": (
        writer(as_lines([{"messages": CHAT}])),
        "is a chat",
        [masked(list(b"user: who?\nassistant:"), list(b" me\n"))],
    ),
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", MISREAD, ids=lambda name: name[-12:])
def test_a_file_that_would_be_misread_trains_after_the_command_in_its_refusal(make_job, tmp_path, name):
    write, cause, samples = MISREAD[name]
    write(tmp_path / name)
    output = paste(refusal(make_job(config(f"../{name}")), cause))
    assert_trained_on(make_job(config(output)).train([]), samples)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_text_for_a_pretrained_model_trains_after_the_command_in_its_refusal(
    make_job, tmp_path, pretrained, name
):
    _, tokenizer = pretrained
    (tmp_path / "a.txt").write_text("\n%\n".join(TEXTS))
    (tmp_path / "a.jsonl").write_text(as_lines({"text": text} for text in TEXTS))
    init = {"init": "../the model"}
    job = make_job(config(f"../{name}", init, data={"separator": "%"}))
    job = make_job(config(paste(refusal(job, "the ids of its own tokenizer")), init)).train([])
    assert_trained_on(job, [{"input_ids": tokenizer.encode(text + END)} for text in TEXTS])


@pytest.mark.heavy
def test_data_from_another_tokenizer_is_refused(make_job, tmp_path, pretrained):
    (tmp_path / "a.txt").write_text("abc")
    tiny.make_tokenizer(["other words"]).save_pretrained(tmp_path / "other")
    assert (
        run_prepare(tmp_path / "a.txt", "--tokenizer", tmp_path / "other", "--output", tmp_path / "o.jsonl")
        == 0
    )
    refusal(make_job(config("../o.jsonl", {"init": "../the model"})), "o.jsonl.tokenizer is not the one in")
    refusal(
        make_job(config(["../o.jsonl", "../a.txt"], BYTE_MODEL | {"vocab_size": 300})),
        "some of the data is text",
    )
    for path in (tmp_path / "the model").glob("tokenizer*"):
        path.unlink()
    (tmp_path / "the model/config.json").write_text('{"eos_token_id": 50256}')
    refusal(make_job(config("../a.txt", {"init": "../the model"})), "the ids of its own tokenizer")


# The export.


def test_a_byte_level_export_generates_and_starts_another_job_on_text(make_job, tmp_path):
    (tmp_path / "a.txt").write_text(text := "señor, the owl sleeps; é" * 2)
    job = make_job(config("../a.txt", lr=0.01, max_steps=80, data={"long": "split"})).train([])
    every_byte = "".join(map(chr, [*range(0x800), *range(0x800, 0x110000, 0x1100)])).encode(errors="ignore")
    tokenizer = AutoTokenizer.from_pretrained(job.dir / "model")
    assert tokenizer.encode(every_byte.decode()) == list(every_byte)
    assert tokenizer.decode(list(every_byte)) == every_byte.decode()
    assert generate(job, "se", max_new_tokens=30).encode() == text.encode()[:32]
    assert_trained_on(
        make_job(config("../a.txt", {"init": str(job.dir / "model")})).train([]),
        [{"input_ids": list(text.encode()[:48])}],
    )


@pytest.mark.heavy
def test_the_tokenizer_is_exported_by_a_head_that_has_only_its_checkpoint(make_job, tmp_path):
    (tmp_path / "chat.jsonl").write_text(as_lines([{"messages": CHAT}]))
    (tokenizer := tiny.make_tokenizer()).save_pretrained(tmp_path / "words")
    options = [
        "--tokenizer",
        tmp_path / "words",
        "--chat-template=plain",
        "--output",
        tmp_path / "far/a.jsonl",
    ]
    assert run_prepare(tmp_path / "chat.jsonl", *options) == 0
    model = BYTE_MODEL | {"vocab_size": len(tokenizer)}
    job = make_job(config("a.jsonl", model, lr=0.01, max_steps=40, ema_decay=0.5))
    job.train(["--data-root", tmp_path / "far"])
    for folder in (tmp_path / "far", tmp_path / "words", job.dir / "model"):
        shutil.rmtree(folder)
    daemon = job.listening("--set=dsparam.max_steps=41")
    job.dsctl("stop").exits(0)
    daemon.exits(0)
    assert generate(job, CHAT[:1])[-1] == {"role": "assistant", "content": " me"}
    assert AutoTokenizer.from_pretrained(job.dir / "model/ema").get_vocab() == tokenizer.get_vocab()


def test_a_worker_that_waits_for_its_stream_outlives_its_head(make_job):
    """The tokenizer is user state, so the worker is told to load that when it has joined again."""
    job = make_job(config(None, checkpoint_every=1) | {"train_batch_size": 1})
    daemon, worker = job.listening(), job.worker("--stream=-", "--micro-batch=1", stdin=subprocess.PIPE)
    with worker.stdin:
        worker.says("joined with")
        job.status_when(lambda _: job.checkpoints)
        daemon.send_signal(signal.SIGKILL)
        daemon.wait()
        daemon = job.listening()
        job.status_when(lambda status: status["state"] == "running")
        worker.stdin.write(b"abc\nde\n")
    worker.exits(0)
    daemon.exits(0)
    assert sum(step["tokens"] for step in job.steps) == 5 and (job.dir / "model/tokenizer.json").exists()


@pytest.mark.heavy
def test_three_commands_lead_from_a_table_to_generated_text(
    make_job, tmp_path, pretrained, capsys, monkeypatch
):
    job = make_job({})
    monkeypatch.chdir(job.home)
    (job.home / "a.csv").write_text("text\n" + f'"{TEXTS[0]}"\n' * 8)
    capsys.readouterr()
    assert (
        run_prepare("a.csv", "--tokenizer=../the model", "--output=a.jsonl", "--write-config=my/c.json") == 0
    )
    assert read_samples(job.home / "a.jsonl") == [{"input_ids": pretrained[1].encode(TEXTS[0] + END)}] * 8
    # The config's rate is for a model that knows a language already.
    job.start(*shlex.split(capsys.readouterr().out), "--device=cpu", "--set=optimizer.params.lr=0.02").exits(
        0
    )
    assert generate(job, "the") == TEXTS[0]


@pytest.mark.heavy
@pytest.mark.parametrize("update", ["daemons", "workers"])
def test_a_trainers_export_has_its_tokenizer(make_job, update):
    job = make_job({"dsparam": {"update": update}})
    daemon = job.listening()
    job.fork(train_with_trainer, job.home, env={"DSPARAM_JOB_DIR": str(job.dir)}).exits(0)
    daemon.exits(0)
    assert generate(job, "the", max_new_tokens=30) == TEXTS[0]


def train_with_trainer(home):
    tokenizer = tiny.make_tokenizer(pad_token=END)
    ids = torch.tensor(tokenizer.encode(TEXTS[0] + END))
    arguments = transformers.TrainingArguments(
        home / "out", max_steps=30, learning_rate=0.02, use_cpu=True, report_to=[], save_strategy="no"
    )
    data = [{"input_ids": ids, "labels": ids}] * 8
    dsparam.hf.Trainer(
        tiny.make_model(tokenizer), arguments, train_dataset=data, processing_class=tokenizer
    ).train()
