"""Training with accelerate, as it runs on each rank."""

import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from statetree.bridges.trainers.accelerate import load_state, save_state

from . import task

__all__ = ["load_state", "save_state"]


class Progress:
    steps = 0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Job:
    """A usual accelerate script. `split_batches` keeps the batch and schedule at any rank count."""

    def __init__(self, seed, shuffle=False, noisy=False, sharded=False, project=None, **loading):
        self.accelerator = accelerator = Accelerator(
            cpu=True,
            dataloader_config=DataLoaderConfiguration(split_batches=True, **loading),
            project_config=project and ProjectConfiguration("project", None, True, **project),
        )
        # accelerate makes a scaler only on a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        net, self.noisy, self.progress = task.network(seed), noisy, Progress()
        self.net = accelerator.prepare_model(
            fully_shard(net) if sharded else net, evaluation_mode=sharded
        )
        loader = DataLoader(task.rows(), task.BATCH, shuffle=shuffle)
        self.optim, self.schedule, self.loader = accelerator.prepare(
            *task.optimizer(net.parameters()), loader
        )
        accelerator.register_for_checkpointing(self.progress)
        torch.manual_seed(100 * seed + accelerator.process_index)

    def train(self, steps, save_at=None):
        while self.progress.steps < steps:
            for batch in self.loader:
                with self.accelerator.accumulate(self.net):
                    noise = torch.rand(()) if self.noisy else 1
                    self.accelerator.backward(task.loss(self.net, batch) * noise)
                    self.optim.step()
                    self.schedule.step()
                    self.optim.zero_grad()
                self.progress.steps += 1
                if self.progress.steps == save_at:
                    save_state(self.accelerator, "state")
                if self.progress.steps == steps and steps % task.STEPS_PER_EPOCH:
                    break
        return task.outputs(self.net)
