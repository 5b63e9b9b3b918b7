"""A tiny training job, and the comparison that the tests of all formats share."""

from collections.abc import Mapping

import torch
from torch import nn


def build(seed=0):
    """Ties, odd sizes, and two blocks of equal size, which a wrong order would swap unseen."""
    torch.manual_seed(seed)
    blocks = [nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.Linear(5, 3)) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(7, 3), *blocks, nn.Linear(3, 7))
    model[3].weight = model[0].weight
    return model


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.arange(6)).square().mean().backward()
        optimizer.step()


def truth(model, optimizer):
    """PyTorch's own full state dicts, by name."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    weights, moments = get_state_dict(
        model, optimizer, options=StateDictOptions(full_state_dict=True)
    )
    return {"model": dict(weights), "state": moments["state"]}


def assert_same(found, expected, path=""):
    if isinstance(expected, Mapping):
        assert set(found) == set(expected), path
        for key in expected:
            assert_same(found[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        assert type(found) is type(expected) and len(found) == len(expected), path
        for place, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{path}/{place}")
    elif torch.is_tensor(expected):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), path
        assert _bits(found) == _bits(expected), path
    else:
        assert type(found) is type(expected) and found == expected, path


def _bits(tensor):
    flat = tensor.detach().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).tolist()


def bytes_read():
    """What this process has asked of the kernel so far."""
    import psutil

    return psutil.Process().io_counters().read_chars
