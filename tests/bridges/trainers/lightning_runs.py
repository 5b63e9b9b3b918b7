"""Training with Lightning's Trainer and with Fabric, as it runs on each rank."""

import warnings
from functools import partialmethod

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader
from torchao.optim import AdamW8bit

from statetree.bridges.trainers import fabric as our_fabric
from statetree.bridges.trainers import lightning as ours

from . import task

OPTIMIZERS = {"AdamW": torch.optim.AdamW, "AdamW8bit": AdamW8bit}


def parallelize(net, mesh):
    if mesh["tensor_parallel"].size() > 1:
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return parallelize_module(net, mesh["tensor_parallel"], plan)
    return fully_shard(net, mesh=mesh["data_parallel"])


def strategy(name, classes):
    count, options = task.ranks()[1], {}
    if name == "single":
        return classes.SingleDeviceStrategy()
    if name == "ddp":
        return classes.DDPStrategy()
    if name == "flat":
        options |= {"use_orig_params": False, "activation_checkpointing_policy": {torch.nn.Tanh}}
    if name in ("fsdp", "flat"):
        # Lightning gives FSDP the index of its device, and a CPU has none.
        start = FullyShardedDataParallel.__init__
        FullyShardedDataParallel.__init__ = partialmethod(
            lambda *args, **kwargs: start(*args, **kwargs | {"device_id": torch.device("cpu")})
        )
        return classes.FSDPStrategy(auto_wrap_policy={torch.nn.Linear}, **options)
    data, tensor = {"fsdp2": (count, 1), "tp": (1, count)}[name]
    if classes is our_fabric:
        options["parallelize_fn"] = parallelize
    return classes.ModelParallelStrategy(
        data_parallel_size=data, tensor_parallel_size=tensor, **options
    )


def batch_size(name):
    return task.BATCH if name == "tp" else task.BATCH // task.ranks()[1]


class Model(L.LightningModule):
    def __init__(self, seed=0, optimizer="AdamW"):
        super().__init__()
        self.save_hyperparameters()
        self.net = task.network(seed)

    def configure_model(self):
        if self.device_mesh is not None:
            parallelize(self.net, self.device_mesh)

    def forward(self, batch):
        return self.net(batch)

    def training_step(self, batch):
        # The best is epoch 1, then 2. Each rank has a score of its own, and so another file name.
        self.log("score", abs(self.current_epoch - 1.4) + self.global_rank / 10)
        return task.loss(self, batch)

    def test_step(self, batch):
        self.log("loss", task.loss(self, batch), sync_dist=True)

    def configure_optimizers(self):
        kind = OPTIMIZERS[self.hparams.optimizer]
        optim, schedule = task.optimizer(self.trainer.model.parameters(), kind)
        return [optim], [{"scheduler": schedule, "interval": "step"}]


def trainer(name, epochs, callbacks=None, classes=ours, **arguments):
    return L.Trainer(
        strategy=strategy(name, classes),
        accelerator="cpu",
        devices=task.ranks()[1],
        max_epochs=epochs,
        callbacks=callbacks or [ModelCheckpoint("run", save_last=True)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **arguments,
    )


def loader(name):
    data = task.rows()
    sampler = None
    if name != "tp":
        rank, count = task.ranks()
        sampler = torch.utils.data.DistributedSampler(data, count, rank, shuffle=False)
    return DataLoader(data, batch_size(name), sampler=sampler)


def fit(name, epochs, resume=None, optimizer="AdamW", model=Model, **arguments):
    """The outputs after training. A run that resumes starts from other weights."""
    run = trainer(name, epochs, use_distributed_sampler=False, **arguments)
    run.fit(model(int(bool(resume)), optimizer), loader(name), ckpt_path=resume)
    return task.outputs(run.model)


def warned(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return call(), "\n".join(str(warning.message) for warning in caught)


def fabric_state(name, seed, optimizer="AdamW", classes=our_fabric):
    fabric = L.Fabric(accelerator="cpu", devices=task.ranks()[1], strategy=strategy(name, classes))
    fabric.launch()
    model = fabric.setup_module(task.network(seed))
    optim, schedule = task.optimizer(model.parameters(), OPTIMIZERS[optimizer])
    optim = fabric.setup_optimizers(optim)
    return fabric, {"model": model, "optim": optim, "schedule": schedule, "step": 0}


def fabric_train(name, fabric, state, steps):
    batches = list(loader(name))
    while state["step"] < steps:
        fabric.backward(task.loss(state["model"], batches[state["step"] % len(batches)]))
        state["optim"].step()
        state["optim"].zero_grad()
        state["schedule"].step()
        state["step"] += 1
    return task.outputs(state["model"])


def fabric_fit(name, steps, resume=False, optimizer="AdamW", **arguments):
    fabric, state = fabric_state(name, int(resume), optimizer, **arguments)
    if resume:
        assert fabric.load("state.ckpt", state) == {}
    outputs = fabric_train(name, fabric, state, steps)
    fabric.save("state.ckpt", state)
    return outputs
