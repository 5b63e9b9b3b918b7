"""The states that are saved: real shapes, filled with values that any sharding can recompute."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from fastcrc.crc32 import iscsi
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor import empty as sharded_empty
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

Shapes = dict[str, tuple[int, ...]]
State = dict[str, torch.Tensor]


def gpt2(width: int = 768, layers: int = 12) -> Shapes:
    shapes: Shapes = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    for i in range(layers):
        for name, rows, columns in [
            ("attn.c_attn", width, 3 * width),
            ("attn.c_proj", width, width),
            ("mlp.c_fc", width, 4 * width),
            ("mlp.c_proj", 4 * width, width),
        ]:
            shapes |= {f"h.{i}.{name}.weight": (rows, columns), f"h.{i}.{name}.bias": (columns,)}
        shapes |= {f"h.{i}.ln_{n}.{p}": (width,) for n in (1, 2) for p in ("weight", "bias")}
    return shapes | {"ln_f.weight": (width,), "ln_f.bias": (width,)}


def with_adam(shapes: Shapes) -> Shapes:
    parts = ("model", "exp_avg", "exp_avg_sq")
    return {f"{part}.{name}": shape for part in parts for name, shape in shapes.items()}


WORK = {
    "gpt2": lambda: with_adam(gpt2()),
    "large": lambda: with_adam(gpt2(1600, 38)),
    "small": lambda: {f"layer{i // 200}.expert{i % 200}.w": (64, 64) for i in range(20_000)},
    "prime": lambda: {"table": (488_287, 1024)},
}
TITLES = {
    "gpt2": "GPT-2 small with Adam, 1.5 GB",
    "large": "A GPT-2 of 1.25 billion parameters with Adam, 15 GB",
    "small": "20,000 leaves of 16 kB",
    "prime": "One 2 GB leaf of 488,287 rows, a prime",
}


def build(shapes: Shapes, axis: int | None = 0) -> State:
    """DTensors cut along `axis`, or whole tensors on every rank if that is None."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    noise = torch.randn(1 << 20, generator=torch.Generator().manual_seed(0))
    state = {}
    for number, (name, shape) in enumerate(shapes.items()):
        offset: Any = (0, 0)
        if axis is None:
            state[name] = torch.empty(shape)
        else:
            placements = [Shard(min(axis, len(shape) - 1))]
            state[name] = sharded_empty(*shape, device_mesh=mesh, placements=placements)
            offset = compute_local_shape_and_global_offset(shape, mesh, placements)[1]
        data = local(state[name])
        sides = [
            noise[number + at + 99 * a :][:n]
            for a, (at, n) in enumerate(zip(offset, data.shape, strict=False))
        ]
        if data.ndim == 1:
            data.copy_(sides[0])
        else:
            torch.outer(*sides, out=data)
    return state


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()


def buffers(tensors: list[torch.Tensor]) -> Iterator[Any]:
    return (tensor.numpy().reshape(-1).view("u1") for tensor in tensors)


def checksum(tensors: list[torch.Tensor]) -> int:
    total = 0
    for buffer in buffers(tensors):
        total = iscsi(buffer, total)
    return total
