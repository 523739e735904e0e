"""The export of a transformers model, against what its own save_pretrained() writes."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import dsparam
import pretrained
import pytest
import torch
from dsparam import _export, _views
from pretrained import CONFIG, MODELS, assert_is_as_saved, assert_same, load, make, train
from safetensors.torch import load_file
from torch import nn


def run(make_job, model, config=CONFIG):
    job = make_job(config)
    daemon = job.listening()
    train(job, model)
    daemon.exits(0)
    return job


@pytest.mark.parametrize("name", MODELS)
def test_it_is_what_save_pretrained_writes(make_job, name, caplog):
    job = run(make_job, model := make(name))
    assert_is_as_saved(job.dir / "model", model, job.home / "saved")
    assert_same(load(job.dir / "model").state_dict(), model.state_dict())
    assert "dsparam" not in caplog.text


def test_the_config_has_the_former_names_of_settings_too():
    scaling = {"rope_type": "linear", "factor": 2.0}
    config = json.loads(_export.Export(make("qwen3-moe", rope_scaling=scaling), []).config)
    assert (config["num_experts"], config["rope_theta"], config["rope_scaling"]["factor"]) == (3, 777, 2)
    assert json.loads(_export.Export(make("llava"), []).config)["text_config"]["rope_theta"] == 777


@pytest.mark.parametrize("name", ["llava", "mixtral"])
def test_a_loaded_bf16_model_is_exported_as_its_checkpoint_was(make_job, tmp_path, name):
    make(name).bfloat16().save_pretrained(tmp_path / "base")
    job = run(make_job, model := load(tmp_path / "base"))
    exported = load_file(job.dir / "model/model.safetensors")
    assert exported.keys() == load_file(tmp_path / "base/model.safetensors").keys()
    assert_same(load(job.dir / "model").state_dict(), model.state_dict())


def test_frozen_tensors_and_the_average_are_exported_after_resuming_with_no_worker(make_job):
    model = make("mixtral")
    model.model.layers[0].requires_grad_(False)
    job = run(make_job, model, CONFIG | {"dsparam": {"max_steps": 2, "ema_decay": 0.5}})
    average = load(job.dir / "model/ema").state_dict()
    for name, p in model.named_parameters():
        assert torch.equal(average[name], p) != p.requires_grad

    shutil.rmtree(job.dir / "model")
    daemon = job.listening("--set=dsparam.max_steps=3")
    job.dsctl("stop").exits(0)
    daemon.exits(0)
    assert_is_as_saved(job.dir / "model", model, job.home / "saved")
    assert_same(load(job.dir / "model/ema").state_dict(), average)


def test_it_is_converted_from_the_shards_if_the_last_checkpoint_cannot_be_saved(make_job):
    job, model = make_job(CONFIG), make("mixtral")
    daemon, _ = job.sharded(2)
    engine = dsparam.initialize(model, job_dir=job.dir)

    @engine.on_step
    def block_checkpoints(record):
        if record["step"] == 1:
            (job.dir / "checkpoints").rename(job.dir / "aside")
            (job.dir / "checkpoints").touch()

    with ThreadPoolExecutor() as pool:
        training = pool.submit(pretrained.train_with, engine)
        daemon.says("exported the model")
        (job.dir / "checkpoints").unlink()
        assert [path.name for path in (job.dir / "aside").iterdir()] == ["step-0"]
        (job.dir / "aside").rename(job.dir / "checkpoints")
        training.result()
    assert daemon.exits(0).log.count("exported the model") == 1
    assert_is_as_saved(job.dir / "model", model, job.home / "saved")


def test_a_large_frozen_part_costs_no_bytes_and_is_announced_at_once(make_job, caplog):
    model, job = make("llama", vocab_size=600_000, tie_word_embeddings=True), make_job(CONFIG)
    model.model.embed_tokens.requires_grad_(False)
    daemon = job.listening()
    engine = dsparam.initialize(model, job_dir=job.dir)
    assert "from_pretrained() will not load it, because 37 MiB are frozen" in caplog.text
    pretrained.train_with(engine)
    daemon.exits(0)
    assert not (job.dir / "model/config.json").exists()
    assert sum(path.stat().st_size for path in job.dir.rglob("*") if path.is_file()) < 1 << 20


def test_a_conversion_that_is_no_view_is_announced_and_left_out(make_job, caplog, monkeypatch):
    monkeypatch.setattr(_export, "_to_checkpoint", lambda _, state: {k: 2 * v for k, v in state.items()})
    job = run(make_job, model := make("mixtral"))
    assert "as they are in memory" in caplog.text and ".weight: it computes new values" in caplog.text
    assert_same(load(job.dir / "model").state_dict(), model.state_dict())


def declare(monkeypatch, config=None, plan=None):
    """Makes workers declare this config and plan, whatever their model."""

    def fill(export, *_):
        export.config, export._frozen, export._files = config and json.dumps(config).encode(), {}, {}
        export.plan = plan and (plan if isinstance(plan, str) else json.dumps(plan)).encode()

    monkeypatch.setattr(_export.Export, "__init__", fill)


@pytest.mark.parametrize("name", ["vit", "whisper"])
def test_a_job_that_began_without_a_plan_resumes(make_job, monkeypatch, name):
    """The first release gave no config if anything was frozen, and otherwise one without a version."""
    config = json.loads(make(name).config.to_json_string())
    del config["transformers_version"]
    with monkeypatch.context() as patch:
        declare(patch, config if name == "vit" else None)
        job = run(make_job, make(name))
    daemon = job.listening("--set=dsparam.max_steps=3")
    model = train(job, make(name))
    assert len(job.steps) == 3 and ("cannot take this worker's" in daemon.exits(0).log) == (name == "whisper")
    if name == "vit":
        assert_is_as_saved(job.dir / "model", model, job.home / "saved")


def test_a_worker_may_differ_in_its_plan_and_version_but_not_in_its_settings(make_job, monkeypatch):
    job = run(make_job, make("whisper"))
    daemon = job.listening("--set=dsparam.max_steps=3")
    with pytest.raises(dsparam.DsparamError, match="differs from the job's in 'dropout'"):
        train(job, make("whisper", dropout=0.5))
    other = {"transformers_version": "4.57.6", "d_model": 16, "only_there": 1}
    declare(monkeypatch, other | {"d_model": 8})
    with pytest.raises(dsparam.DsparamError, match="in 'd_model'"):
        train(job, make("whisper"))
    declare(monkeypatch, other, {"tensors": {"other": "model.encoder.conv1.bias"}})
    model = train(job, make("whisper"))
    daemon.exits(0)
    assert_is_as_saved(job.dir / "model", model, job.home / "saved")


def joined(shape, *views):
    return {"tensors": {"new": {"shape": shape, "views": views}}}


def test_views_of_tensors_and_buffers_are_joined_and_the_rest_keeps_its_name(make_job, monkeypatch):
    model = nn.Sequential(nn.Linear(700, 500), nn.BatchNorm1d(500))
    plan = joined([701, 500], ["0.weight", 0, [700, 500], [1, 700]], ["1.running_var", 0, [500], [1]])
    plan["tensors"] |= {
        "count": "1.num_batches_tracked",
        "odd": {"shape": [250], "views": [["0.bias", 1, [250], [2]]]},
    }
    plan["sources"] = {
        "1.running_var": {"dtype": "F32", "shape": [500]},
        "1.num_batches_tracked": {"dtype": "I64", "shape": []},
    }
    declare(monkeypatch, plan=plan)
    job, state = run(make_job, model), model.state_dict()
    state["new"] = torch.cat([state.pop("0.weight").T, state.pop("1.running_var")[None]])
    state["count"], state["odd"] = state.pop("1.num_batches_tracked"), state.pop("0.bias")[1::2]
    assert_same(load_file(job.dir / "model/model.safetensors"), state)


def test_a_bad_plan_is_refused_at_once(make_job, monkeypatch):
    job, count = make_job(CONFIG), {"sources": {"count": {"dtype": "I64", "shape": [1]}}}
    job.listening()
    for plan, text in [
        ('{"tensors": {"a": "bias", "a": "weight"}}', "duplicate"),
        ({"tensor": {}}, "tensor"),
        ({"tensors": []}, "Expected object"),
        ({"tensors": {"bias": "weight"}}, "'bias' has the name of a source"),
        ({"tensors": {"new": "wait"}}, "no source 'wait'"),
        ({"tensors": {"__metadata__": "bias"}}, "no name for a tensor"),
        ({"sources": {"a": {"dtype": "F31", "shape": []}}}, "a type that safetensors does not"),
        (joined([6], ["weight", 1, [6], [1]]), "not within the 6 elements"),
        (joined([7], ["weight", 0, [7], [0]]), "not within the 6 elements"),
        (joined([2], ["weight", 1, [2], [-1]]), r"not \[source, offset"),
        (joined([2], ["weight", 0, [2], [1, 1]]), r"not \[source, offset"),
        (joined([2**32, 2**32], ["weight", 0, [6], [1]]), "has more than"),
        (joined([5], ["weight", 0, [6], [1]]), "more elements"),
        (joined([7], ["weight", 0, [6], [1]]), "fewer elements"),
        (joined([2], ["bias", 0, [], []], ["count", 0, [], []]) | count, "joins F32 with I64"),
    ]:
        declare(monkeypatch, plan=plan)
        with pytest.raises(dsparam.DsparamError, match=f"the export plan: .*{text}"):
            dsparam.initialize(nn.Linear(3, 2), job_dir=job.dir)


@pytest.mark.parametrize("seed", range(2))
def test_the_traced_views_of_random_rearrangements_give_the_same_elements(seed):
    inputs = {"a": torch.arange(72).view(6, 12), "b": torch.arange(72, 144).view(4, 18)}

    def rearrange(tensors):
        pick, pool = random.Random(seed).choice, list(tensors.values())
        for _ in range(100):
            x, y, rows, dim = pick(pool), pick(pool), pick([2, 3, 4, 6]), pick([0, 1])
            if x.numel() % rows == y.numel() % rows == 0 and x.numel() + y.numel() < 300:
                x, y = x.reshape(rows, -1), y.reshape(rows, -1)
                options = [x.T, x.T.contiguous(), torch.cat([x, y], 1), x.chunk(2, dim)[-1], x[:, ::2]]
                pool.append(pick([*options, torch.stack([x, x], dim), torch.cat([x.T, y.T])]))
        return {str(i): tensor for i, tensor in enumerate(pool)}

    expected = rearrange(inputs)
    assert len(expected) > 30
    for name, (shape, views) in _views.trace(rearrange, inputs).items():
        parts = [
            inputs[source].as_strided([n for n, _ in axes], [stride for _, stride in axes], offset).flatten()
            for source, offset, axes in views
        ]
        assert torch.equal(torch.cat(parts).view(shape), expected[name])
