"""A Lightning script, as people write them. Its argument is JSON: a variant, the batch, and the Trainer's."""

import copy
import importlib
import json
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

options = json.loads(sys.argv[1])
variant, batch_size = options.pop("variant", ""), options.pop("per_device_train_batch_size", 4)
options["accumulate_grad_batches"] = options.pop("gradient_accumulation_steps", 1)
pl = importlib.import_module("pytorch_lightning" if "old name" in variant else "lightning.pytorch")
checkpoint = options.pop("ckpt_path", None)
pl.seed_everything(0)
x = torch.randn(60, 4)
data, held_out = (TensorDataset(one, one[:, :2].sin() * 3) for one in x.split(44))


class Stream(IterableDataset):
    def __iter__(self):
        return (one for number, one in enumerate(data) if number % trainer.world_size == trainer.global_rank)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 6), nn.Tanh()), nn.Linear(6, 2)
        self.norm = nn.BatchNorm1d(4) if "norm" in variant else nn.Identity()
        self.calls, self.factor = 0, torch.ones(())

    def loss_of(self, batch):
        outputs = self.head(self.body(self.norm(batch[0])))
        return nn.functional.mse_loss(
            self.all_gather(outputs, sync_grads=True) if "gathers" in variant else outputs, batch[1]
        )

    def training_step(self, batch, _):
        self.calls += "counts" in variant
        self.log("loss", loss := self.loss_of(batch), on_step=False, on_epoch=True)
        return {"loss": loss * self.factor, "inputs": batch[0]}

    def on_train_batch_end(self, outputs, batch, _):
        assert not outputs or torch.equal(outputs["inputs"], batch[0])

    def on_train_epoch_end(self):
        self.factor = self.factor * 0.1

    def validation_step(self, batch, _):
        self.log("eval_loss", self.loss_of(batch), sync_dist=True)

    def on_before_optimizer_step(self, optimizer):
        if self.head.weight.grad is not None:
            self.head.weight.grad[0, :2] = 0

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 0.02)
        interval = "epoch" if "thaws" in variant or "averages" in variant else "step"
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": interval}
        ]


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        optimizers = self.optimizers()
        for optimizer in optimizers if "gan" in variant else [optimizers[index % 2]]:
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.log("loss", loss := self.loss_of(batch), on_step=False, on_epoch=True)
            self.manual_backward(loss)
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()
            self.untoggle_optimizer(optimizer)
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [
            torch.optim.AdamW(self.head.parameters(), 0.02),
            torch.optim.SGD(self.body.parameters(), 0.1, 0.9),
        ]
        return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[0], 1, 0.9)]


class Thaw(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body, optimizer)


class Doubles(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        batch[1].mul_(2)


if "released" in variant:
    from dsparam.lightning import DsparamStrategy

    options["strategy"] = DsparamStrategy()
best = pl.callbacks.ModelCheckpoint(monitor="eval_loss", save_top_k=2)
callbacks = {
    "thaws": Thaw(),
    "averages": pl.callbacks.StochasticWeightAveraging(0.01, 2, 1),
    "doubles": Doubles(),
    "stops": pl.callbacks.EarlyStopping("eval_loss", patience=1, min_delta=10),
}
model = (Manual if "manual" in variant else Model)()
first = copy.deepcopy(model.state_dict())
trainer = pl.Trainer(
    logger=pl.loggers.CSVLogger("out"),
    callbacks=[best, *(one for name, one in callbacks.items() if name in variant)],
    **{"max_epochs": 3, "log_every_n_steps": 1, "gradient_clip_val": None if "manual" in variant else 0.5}
    | options,
)
shuffled = {"dataset": data, "shuffle": True, "generator": torch.Generator().manual_seed(1)}
loader = DataLoader(batch_size=batch_size, **{"dataset": Stream()} if "stream" in variant else shuffled)
trainer.fit(model, loader, DataLoader(held_out, 8), ckpt_path=checkpoint)
logs = [
    {"step": trainer.global_step} | {name: float(value) for name, value in trainer.callback_metrics.items()}
]
last = copy.deepcopy(model.state_dict())
logs += [{"step": 0} | one for one in trainer.validate(model, DataLoader(held_out, 8), ckpt_path="best")]
print("done")
if trainer.global_rank == 0:
    torch.save({"first": first, "last": last, "logs": logs}, "result.pt")
