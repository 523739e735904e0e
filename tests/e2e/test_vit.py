"""dsworker's vit against the same model in PyTorch, which sees each image by itself."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from reference import evaluations, relative_error
from rig import PROGRAMS, ROOT, lacking
from safetensors.torch import load_file

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
MODEL = {"type": "vit", "patch_size": 32, "n_layer": 2, "n_embd": 24, "n_head": 3}


class Vit:
    """The model in an exported folder, as dsworker computes it."""

    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.w = {
            name: t.requires_grad_() for name, t in sorted(load_file(folder / "model.safetensors").items())
        }

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"] + self.w[f"{name}.bias"]

    def norm(self, name, x):
        return F.layer_norm(x, x.shape[-1:], self.w[f"{name}.weight"], self.w[f"{name}.bias"])

    def __call__(self, images):
        """From [images, channels, height, width] in [-1, 1] to logits."""
        side, n = self.config["patch_size"], self.config["n_embd"] // 4
        images = F.pad(images, (0, -images.shape[3] % side, 0, -images.shape[2] % side))
        patches = images.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
        places = torch.cartesian_prod(*((torch.arange(count) + 0.5) / count for count in patches.shape[1:3]))
        angles = places[..., None] * (torch.pi * 64 ** (torch.arange(n).double() / n)).float()
        x = self.linear("patch", patches.flatten(3).flatten(1, 2))
        x = x + torch.cat([angles.sin(), angles.cos()], 2).flatten(1)
        for block in (f"h.{i}" for i in range(self.config["n_layer"])):
            qkv = self.linear(f"{block}.attn.c_attn", self.norm(f"{block}.ln_1", x))
            q, k, v = qkv.unflatten(2, (3, self.config["n_head"], -1)).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
            x = x + self.linear(f"{block}.attn.c_proj", mixed)
            inner = self.linear(f"{block}.mlp.c_fc", self.norm(f"{block}.ln_2", x))
            x = x + self.linear(f"{block}.mlp.c_proj", F.gelu(inner, approximate="tanh"))
        return self.linear("head", self.norm("ln_f", x).mean(1))

    def flat(self):
        return torch.cat([tensor.detach().flatten() for tensor in self.w.values()]).double()

    def score(self, samples):
        """The mean loss and the accuracy on (image, label) pairs."""
        logits = torch.cat([self(image) for image, _ in samples])
        labels = torch.tensor([label for _, label in samples])
        return F.cross_entropy(logits, labels), (logits.argmax(1) == labels).double().mean().item()


def resized(images, size):
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def read_folder(folder):
    """(image, label) pairs, in the order of their ids."""
    samples = []
    for label, class_folder in enumerate(sorted(folder.iterdir())):
        for path in sorted(class_folder.iterdir()):
            rgba = torch.tensor(np.array(Image.open(path).convert("RGBA"))).permute(2, 0, 1)[None] / 255
            samples.append(((2 * rgba[:, :3] - 1) * rgba[:, 3:], label))
    return samples


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Three classes of noisy tiles, with four images of 256x256 for each of 512x512, half of them JPEG."""
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for i in range(60):
        side, label = 512 if i % 5 == 0 else 256, i % 3
        tiles = random.integers(0, 160, (side // 16, side // 16, 3)) + 90 * np.eye(3, dtype=int)[label]
        image = Image.fromarray(tiles.astype(np.uint8)).resize((side, side), Image.Resampling.NEAREST)
        (folder / f"class-{label}").mkdir(exist_ok=True)
        # Decoders may round a JPEG differently, but not one whose blocks are flat and stay in RGB.
        image.save(folder / f"class-{label}/{i:02}.{'jpg' if i % 2 else 'png'}", quality=100, keep_rgb=True)
    return folder


def config(data, model=MODEL, kind="SGD", params=None, **dsparam):
    return {
        "optimizer": {"type": kind, "params": params or {"lr": 0.02}},
        "gradient_clipping": 0,
        "dsparam": {
            "train_batch_tokens": 1024,
            "max_steps": 1,
            "log_samples": True,
            "model": model,
            "data": data,
        }
        | dsparam,
    }


@pytest.fixture
def start(make_job, photos):
    """A model folder, exported by dsworker."""
    return make_job(config({"train": str(photos)})).train([]).dir / "model"


@pytest.mark.parametrize(
    "kind, params", [("SGD", {"lr": 0.02}), ("AdamW", {"lr": 3e-4, "weight_decay": 0.1})]
)
def test_mixed_resolutions_on_two_unequal_workers_equal_one_pytorch_process(
    make_job, photos, start, kind, params, record_property
):
    job = make_job(
        config({"train": str(photos)}, {"type": "vit", "init": str(start)}, kind, params, max_steps=20)
    )
    job.train(["--max-tokens=128"], ["--max-tokens=600"])

    model, samples = Vit(start), read_folder(photos)
    first, optimizer = model.flat(), getattr(torch.optim, kind)(model.w.values(), **params)
    for step in job.steps:
        batch = [samples[i] for i in step["sample_ids"]]
        optimizer.zero_grad()
        loss, _ = model.score(batch)
        loss.backward()
        optimizer.step()
        assert step["weight"] == len(batch)
        assert step["tokens"] == sum((image.shape[2] // 32) ** 2 for image, _ in batch)
        assert step["loss"] == pytest.approx(loss.item(), rel=1e-4)

    error = relative_error(Vit(job.dir / "model").flat(), model.flat(), first)
    record_property("relative_error", error)
    assert error < 1e-3
    assert len(job.steps) == 20
    assert any({samples[i][0].shape[2] for i in ids} == {256, 512} for ids in job.sample_ids)
    assert all(sum(step["workers"][name] for step in job.steps) > 0 for name in ("w0", "w1"))


def test_any_kind_of_png_at_any_size_scores_as_in_pytorch(make_job, tmp_path, photos, start):
    random, odd = np.random.default_rng(1), tmp_path / "odd"
    kinds = [
        ("L", {}),
        ("LA", {}),
        ("RGBA", {}),
        ("P", {"transparency": 0}),
        ("1", {}),
        ("RGB", {"transparency": (0, 0, 0)}),
    ]
    for i, (mode, options) in enumerate(kinds):
        pixels = random.integers(0, 256, (20 + 17 * i, 100 - 13 * i, 4), dtype=np.uint8)
        pixels[:10] = 0
        image = Image.fromarray(pixels if mode.endswith("A") else pixels[..., :3])
        (odd / f"class-{i % 3}").mkdir(parents=True, exist_ok=True)
        image.convert(mode).save(odd / f"class-{i % 3}/{i}.png", **options)
    sizes = {"small": [33, 18], "large": [150, 131]}
    sets = {"as stored": str(odd)} | {
        name: {"path": str(odd), "resize": size} for name, size in sizes.items()
    }
    data = {"train": str(photos), "validation": sets}
    job = make_job(config(data, {"type": "vit", "init": str(start)}, eval_every=1)).train([])

    model, samples = Vit(job.dir / "model"), read_folder(odd)
    lines = {line["set"]: line for line in evaluations(job)}
    assert lines.keys() == sets.keys()
    for name, line in lines.items():
        loss, accuracy = model.score([(resized(x, sizes.get(name, x.shape[2:])), y) for x, y in samples])
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert line["accuracy"] == pytest.approx(accuracy)


def test_what_a_vit_cannot_do_is_refused_by_name(make_job, tmp_path, photos, start):
    def refusal(settings, *options):
        job = make_job(settings)
        job.listening()
        return job.worker(*options)

    curriculum = {
        "enabled": True,
        "curriculum_type": "seqlen",
        "min_difficulty": 8,
        "max_difficulty": 64,
        "schedule_type": "fixed_linear",
        "schedule_config": {"total_curriculum_step": 10, "difficulty_step": 8},
    }
    plain = config({"train": str(photos)})
    refusal(plain | {"curriculum_learning": curriculum}).fails(2, "curriculum_learning", "a vit cannot")
    refusal(plain, "--stream=-").fails(2, "--stream is for text")
    (tmp_path / "new").mkdir()
    (tmp_path / "new/zebra").symlink_to(photos / "class-0")
    other_classes = config({"train": "../new"}, {"type": "vit", "init": str(start)})
    refusal(other_classes).fails(2, 'the class "zebra", which the model in "init" lacks')


def test_damage_inside_a_file_is_named_by_the_worker_and_by_the_head(make_job, tmp_path):
    for name in "ab":
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.new("L", (9, 9)).save(tmp_path / "data" / name / "x.png")
    damaged = tmp_path / "data/b/x.png"
    damaged.write_bytes(damaged.read_bytes().replace(b"IDATx", b"IDATy"))
    job = make_job(config({"train": "../data"}))
    daemon = job.daemon()
    job.worker().fails(2, "b/x.png is damaged")
    daemon.says("b/x.png is damaged")


@pytest.mark.heavy
@pytest.mark.long
def test_the_fashion_mnist_example_passes_80_percent_at_both_sizes(make_job, record_property):
    if not FASHION_MNIST.is_dir():
        lacking("Debian's package dataset-fashion-mnist")
    job = make_job({})
    example = job.start(
        ROOT / "examples/fashion-mnist", job.dir, "--device=cpu", env={"DSPARAM_PROGRAMS": str(PROGRAMS)}
    )
    assert example.wait() == 0, example.log
    printed = {int(side): float(share) for side, share in re.findall(r"(\d+)x\d+: ([\d.]+)%", example.out)}

    def read(name, header_bytes):
        return torch.tensor(
            np.frombuffer(gzip.decompress((FASHION_MNIST / name).read_bytes())[header_bytes:], "u1")
        )

    images = read("t10k-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28) / 127.5 - 1
    labels, model = read("t10k-labels-idx1-ubyte.gz", 8), Vit(job.dir / "model")
    for side in (28, 14):
        with torch.no_grad():
            percent = 100 * (model(resized(images, side)).argmax(1) == labels).double().mean().item()
        record_property(f"percent_at_{side}", percent)
        assert percent > 80
        assert printed[side] == pytest.approx(percent, abs=0.1)
