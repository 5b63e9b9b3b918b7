"""One small model under each wrapper and optimizer, trained and observed without statetree."""

import copy
import hashlib
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor


class Block(nn.Linear):
    """Its dropout draws from the device's generator, and its buffer differs by rank."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_buffer("mean", torch.randn(outputs))

    def forward(self, x):
        x = nn.functional.dropout(super().forward(x).tanh(), 0.2)
        self.mean.lerp_(x.detach().mean(0), 0.1)
        return x - self.mean


def net():
    """torchao quantizes the moments of the first weight at any world size, and never the last."""
    return nn.Sequential(Block(128, 192), Block(192, 64), nn.Linear(64, 7))


@dataclass(frozen=True)
class Setup:
    wrapper: str  # "plain", "ddp", "fsdp1", "fsdp1_orig" or "fsdp2"
    optimizer: str = "adamw"  # or "fused" or "8bit"
    offload: bool = False
    ema: bool = False

    def __str__(self):
        flags = [name for name in ("offload", "ema") if getattr(self, name)]
        return "+".join([self.wrapper, self.optimizer, *flags])


@cache
def mesh(kind, group):
    """Not `init_device_mesh`: beside a GPU it puts NCCL in the place of gloo.

    The name keeps DTensor's caches from taking one group's mesh for another's.
    """
    return DeviceMesh.from_group(group, kind, mesh_dim_names=(f"dp{group.group_name}",))


def wrap(model, setup, device, group=None):
    group = group or dist.group.WORLD
    if setup.wrapper == "fsdp2":
        options = {"mesh": mesh(device.type, group)}
        if device.type == "cpu" and torch.__version__ < "2.8":
            # On the CPU, autograd may take the second gather for a change of the weights.
            options["reshard_after_forward"] = False
        if setup.offload:
            options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=device.type == "cuda")
        for module in (*(m for m in model if isinstance(m, Block)), model):
            fsdp.fully_shard(module, **options)
        return model
    if setup.wrapper.startswith("fsdp1"):
        with warnings.catch_warnings(action="ignore"):  # one rank has nothing to shard
            return fsdp.FullyShardedDataParallel(
                model,
                process_group=group,
                auto_wrap_policy=ModuleWrapPolicy([Block]),
                cpu_offload=fsdp.CPUOffload(setup.offload),
                device_id=device,
                use_orig_params=setup.wrapper == "fsdp1_orig",
            )
    model.to(device)
    if setup.wrapper == "ddp":
        # Without the flag DDP regroups gradients after its first step, and adds in another order.
        return nn.parallel.DistributedDataParallel(
            model, process_group=group, find_unused_parameters=True
        )
    return model


def optimizer(model, name):
    if name != "8bit":
        return torch.optim.AdamW(model.parameters(), 0.01, fused=name == "fused" or None)
    try:
        from torchao.optim import AdamW8bit
    except Exception as error:  # a torchao that is too new for this torch raises all sorts
        pytest.skip(f"needs torchao's AdamW8bit: {error!r}")
    return AdamW8bit(model.parameters(), 0.01)


def build(device, setup, seed, meta=False):
    """A new training state. It leaves the generators at a state that depends on `seed`."""
    torch.manual_seed(seed)
    with torch.device("meta") if meta else nullcontext():
        model = net()
    state = {"ema": copy.deepcopy(model).to(device).requires_grad_(False)} if setup.ema else {}
    model = wrap(model, setup, device)
    if setup.wrapper != "plain":  # where nothing averages gradients, all ranks get the same data
        torch.manual_seed(100 * seed + dist.get_rank() + 1)
    return state | {"model": model, "optim": optimizer(model, setup.optimizer), "step": 0}


@contextmanager
def _no_accelerator():
    """FSDP1's offload pins memory and waits for a stream, and FSDP2 of torch 2.6 uses events."""
    wanted = ("synchronize", "record_event", "wait_event")
    lacking = {name: lambda *_: None for name in wanted if not hasattr(torch.cpu.Stream, name)}
    with (
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor, *_, **__: tensor),
        mock.patch.multiple(torch.cpu.Stream, create=True, **lacking) if lacking else nullcontext(),
    ):
        yield


def step(device, state):
    """One step on a batch from the host's generator. The loss stays on the device."""
    with _no_accelerator() if device.type == "cpu" else nullcontext():
        loss = state["model"](torch.randn(8, 128).to(device)).square().mean()
        loss.backward()
    state["optim"].step()
    state["optim"].zero_grad()
    if "ema" in state:
        for mean, now in zip(state["ema"].parameters(), state["model"].parameters(), strict=True):
            mean.lerp_(now.detach(), 0.1)
    state["step"] += 1
    return loss.detach()


@torch.no_grad()
def describe(tensor):
    """The device, type and bits of this rank's part of a tensor, as a line of text."""
    tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    if hasattr(tensor, "codes"):
        return f"{describe(tensor.codes)} quantized with {describe(tensor.scale)}"
    data = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1)
    bits = data.view(torch.uint8).numpy().tobytes() if data.numel() else b""
    digest = hashlib.sha256(bits).hexdigest()[:16]
    return f"{tensor.device.type} {tensor.dtype}{list(tensor.shape)} {digest}"


def snapshot(state):
    """All that this rank holds, by name. It takes no collective, so it works on any backend."""
    found = {"step": str(state["step"])}
    for key in state.keys() & {"model", "ema"}:
        for name, buffer in state[key].named_buffers():
            found[f"{key}/buffer/{name}"] = describe(buffer)
        for name, parameter in state[key].named_parameters():
            found[f"{key}/parameter/{name}"] = describe(parameter)
            for entry, value in state["optim"].state.get(parameter, {}).items():
                found[f"optim/{entry}/{name}"] = describe(value)
    return found


def assert_equal(found, expected, what):
    """Compares two dicts of descriptions, with a message short enough for a report."""
    wrong = [key for key in sorted(found | expected) if found.get(key) != expected.get(key)]
    lines = [f"{key}: {found.get(key)}, expected {expected.get(key)}" for key in wrong[:3]]
    if wrong:
        raise AssertionError("\n".join([f"{what}: {len(wrong)} of {len(expected)} differ", *lines]))
