"""Training that can be killed at any moment, and started again on any number of ranks.

    torchrun --standalone --nproc-per-node 2 --max-restarts 100 examples/elastic.py runs/elastic

Kill a worker, or stop it all and run the command again with 1, 3 or 4 processes: the run goes on
from its newest checkpoint, and ends at the same loss. On several machines, which share the folder:

    TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --nnodes 1:2 --nproc-per-node 2 \\
        --max-restarts 100 --rdzv-backend c10d --rdzv-endpoint HOST:29400 \\
        examples/elastic.py runs/elastic
"""

import argparse
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import statetree as st
from statetree.bridges.pytorch.versions import enable_fsdp2_on_cpu

BATCH = 24  # of all ranks together, so that every rank count trains alike


def join_the_other_ranks() -> None:
    """torchrun keeps its store over restarts, where gloo would find the addresses of the dead.

    On one machine each attempt gets keys of its own. Several machines count attempts differently,
    so there the variable in the command above gives each attempt a new store.
    """
    store, rank, size = next(dist.rendezvous("env://"))
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def my_batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step))
    inputs = inputs[dist.get_rank() :: dist.get_world_size()]
    return inputs, inputs[:, :4].sin() + inputs[:, 4:8] * inputs[:, 8:12]


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--pause", type=float, default=0.1, help="seconds added to each step")
    args = parser.parse_args()

    join_the_other_ranks()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 100), nn.Tanh(), nn.Linear(100, 4))
    enable_fsdp2_on_cpu()  # only torch 2.6 and 2.7 need this, and only without a GPU
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    state = {"model": model, "optim": optimizer, "sched": scheduler, "step": 0}

    with st.Run(args.folder, keep=2, every=5, signals=True) as run:
        state = run.restore(state)
        say(f"starting at step {state['step']} on {dist.get_world_size()} ranks")
        while state["step"] < args.steps and not run.should_stop:
            inputs, targets = my_batch(state["step"])
            loss = (model(inputs) - targets).square().sum() / BATCH
            (loss * dist.get_world_size()).backward()  # FSDP takes the mean of the gradients
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            state["step"] += 1
            dist.all_reduce(loss := loss.detach())
            run.save(state["step"], state, force=state["step"] == args.steps)
            say(f"step {state['step']} loss {loss:.6f}")
            time.sleep(args.pause)
    dist.destroy_process_group()
    if state["step"] < args.steps:
        sys.exit(os.EX_TEMPFAIL)  # 75: stopped by a signal, so the scheduler should start it again


if __name__ == "__main__":
    main()
