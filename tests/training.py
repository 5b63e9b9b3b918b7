"""Tiny training runs in one process, and what it means for one to resume."""

import copy

import torch
from torch import nn

import statetree as st
from tests.trees import assert_same


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def adam(model, **options):
    return {"model": model, "optim": torch.optim.Adam(model.parameters(), 0.01, **options)}


def batch(step, dtype=torch.float32):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(step)).to(dtype)


def loss_of(state, step):
    model = state["model"]
    return model(batch(step, next(model.parameters()).dtype)).square().mean()


def train(state, steps, loss=loss_of):
    """Steps every optimizer in `state`, and then every scheduler."""
    optimizers = [x for x in state.values() if isinstance(x, torch.optim.Optimizer)]

    for step in steps:

        def closure(step=step):
            for optimizer in optimizers:
                optimizer.zero_grad()
            (value := loss(state, step)).backward()
            return value

        for optimizer in optimizers:
            optimizer.step(closure)
        for x in state.values():
            if isinstance(x, torch.optim.lr_scheduler.ReduceLROnPlateau):
                x.step(1.0)
            elif isinstance(x, torch.optim.lr_scheduler.LRScheduler):
                x.step()
    return state


def _sorted(value):
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value, key=repr)}
    return [_sorted(item) for item in value] if isinstance(value, list) else value


def snapshot(state):
    """A copy of PyTorch's own view of `state`, which owes nothing to statetree."""
    own = {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()}
    return copy.deepcopy(_sorted(own))


def build(make, seed):
    torch.manual_seed(seed)
    return make()


def trained(make, steps=3, loss=loss_of):
    return train(build(make, 0), range(steps), loss)


def assert_resumes(make, path, into=None, loss=loss_of, steps=3, view=snapshot):
    """N steps, a save, a restore into new objects and N more equal 2N steps, bit for bit."""
    st.save(trained(make, steps, loss), path)
    resumed = st.restore(build(into or make, 1), path)
    train(resumed, range(steps, 2 * steps), loss)
    assert_same(view(resumed), view(trained(make, 2 * steps, loss)))
    return resumed


def by_name(state):
    """Weights and optimizer state by parameter name, however the optimizer lists them."""
    named = sorted(state["model"].named_parameters())
    return {name: (p, _sorted(state["optim"].state.get(p, {}))) for name, p in named}
