"""A training loop made of pure functions, whose whole state is one tree of frozen dataclasses.

    python examples/functional.py runs/functional --steps 20
    torchrun --nproc-per-node 2 examples/functional.py runs/functional --steps 40

The second command goes on from the first. Any rank count that divides the batch of 24 will do.
"""

import argparse
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value

import statetree as st

BATCH = 24
Params = dict[str, Tensor]


@dataclass(frozen=True)
class Adam:
    mean: Params
    square: Params


@dataclass(frozen=True)
class TrainState:
    params: Params
    adam: Adam
    step: int


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))


def initial_state() -> TrainState:
    torch.manual_seed(0)
    params = {name: value.detach() for name, value in network().named_parameters()}
    mean, square = (st.tree.map(torch.zeros_like, params) for _ in range(2))
    return TrainState(params, Adam(mean, square), step=0)


def loss(params: Params, shape: nn.Module, x: Tensor) -> Tensor:
    return (functional_call(shape, params, x) - x.sum(1, keepdim=True).sin()).square().mean()


def update(state: TrainState, grads: Params, rate: float = 0.02) -> TrainState:
    step = state.step + 1
    mean = st.tree.map(lambda m, g: m.lerp(g, 0.1), state.adam.mean, grads)
    square = st.tree.map(lambda s, g: s.lerp(g * g, 0.001), state.adam.square, grads)

    def move(p: Tensor, m: Tensor, s: Tensor) -> Tensor:
        return p - rate * m / (1 - 0.9**step) / ((s / (1 - 0.999**step)).sqrt() + 1e-6)

    return TrainState(st.tree.map(move, state.params, mean, square), Adam(mean, square), step)


def averaged(value: Tensor) -> Tensor:
    if not dist.is_initialized():
        return value
    value = value / dist.get_world_size()
    dist.all_reduce(value)
    return value


def train(folder: str, steps: int) -> TrainState:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    with torch.device("meta"):
        shape = network()  # only says how the parameters are used
    run = st.Run(folder, keep=2)
    state: TrainState = run.restore(initial_state())  # frozen, so the result is a new one
    while state.step < steps:
        x = torch.randn(BATCH, 4, generator=torch.Generator().manual_seed(state.step))
        grads, value = grad_and_value(loss)(state.params, shape, x[rank::ranks])
        state, value = update(state, st.tree.map(averaged, grads)), averaged(value)
        if state.step % 10 == 0 or state.step == steps:
            run.save(state.step, state)
            if rank == 0:
                print(f"step {state.step}: loss {value:.4f}")
    run.wait()
    return state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", default="runs/functional")
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    train(arguments.folder, arguments.steps)
    if dist.is_initialized():
        dist.destroy_process_group()
