"""Start a run under FSDP1 on 2 ranks, and go on under FSDP2 on 3.

    torchrun --standalone --nproc-per-node 2 examples/fsdp1_to_fsdp2.py fsdp1 10 ckpt/moved
    torchrun --standalone --nproc-per-node 3 examples/fsdp1_to_fsdp2.py fsdp2 20 ckpt/moved

Only the wrapping differs between the two: there is no conversion step, and nothing is gathered.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import statetree as st
from statetree.bridges.pytorch.versions import enable_fsdp2_on_cpu

BATCH = 24  # of all ranks together, so that every rank count trains alike


def fsdp1(model: nn.Module) -> nn.Module:
    policy = ModuleWrapPolicy([nn.Linear])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))


def fsdp2(model: nn.Module) -> nn.Module:
    enable_fsdp2_on_cpu()  # only torch 2.6 and 2.7 need this, and only without a GPU
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.children():
        if isinstance(layer, nn.Linear):
            fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def train(wrapper: str, until: int, path: str) -> None:
    rank, count = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 100), nn.Tanh(), nn.Linear(100, 4))
    model = fsdp1(model) if wrapper == "fsdp1" else fsdp2(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)

    state = {"model": model, "optim": optimizer, "sched": scheduler, "step": 0}
    if os.path.exists(path):
        state = st.restore(state, path)

    while state["step"] < until:
        batch = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(state["step"]))
        inputs = batch[rank::count]
        loss = (model(inputs) - inputs[:, :4].sin()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        state["step"] += 1
        dist.all_reduce(loss := loss.detach() / count)
        if rank == 0:
            print(f"{wrapper} on {count} ranks: step {state['step']}, loss {loss:.6f}")

    st.save(state, path, overwrite=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wrapper", choices=["fsdp1", "fsdp2"])
    parser.add_argument("until", type=int, help="the step to stop at")
    parser.add_argument("path", help="the checkpoint to go on from, if it exists, and to write")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    train(args.wrapper, args.until, args.path)
    dist.destroy_process_group()
