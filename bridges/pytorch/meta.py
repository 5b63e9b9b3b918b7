"""Where a tensor on the meta device belongs once a restore gives it memory."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

# The storages of meta shards that FSDP2 offloads. Unlike a parameter, a storage is shared by the
# detached tensors of a captured model.
_offloaded: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def default_device() -> torch.device:
    device = torch.get_default_device()
    return torch.device("cpu") if device.type == "meta" else device


def note_offloaded(modules: Iterable[nn.Module]) -> None:
    """Only FSDP2's own state knows of a `CPUOffloadPolicy`: the shards' mesh is the GPUs'."""
    for module in modules:
        if not hasattr(type(module), "_get_fsdp_state"):
            continue
        state = module._get_fsdp_state()  # type: ignore[operator]
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for parameter in (p for group in filter(None, groups) for p in group.fsdp_params):
            if parameter.offload_to_cpu and parameter.sharded_param.is_meta:
                local = parameter.sharded_param._local_tensor
                _offloaded.add(getattr(local, "_tensor", local).untyped_storage())


def shard_device(local: torch.Tensor, mesh: Any) -> torch.device:
    """The device of a DTensor's local tensor: where it is, or where it is going to be."""
    if not local.is_meta:
        return local.device
    return torch.device("cpu" if local.untyped_storage() in _offloaded else mesh.device_type)
