"""Modules whose `state_dict` shares their memory: plain, DDP, compiled, FSDP2, tensor parallel."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from statetree.live import LiveModel
from statetree.registry import require_kind
from statetree.sharding.spec import Spec
from statetree.tree.states import Member, ModelState, versioned

from . import names
from .dtensors import is_dtensor_type, local_tensor
from .tensors import default_device, torch_dtype


class Module(LiveModel):
    """Goes through `state_dict` and `load_state_dict`, so hooks and versions work as in PyTorch."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.tree = list(names.walk(module))
        wrapped = any(names.wrapped_name(m) for _, _, m in self.tree)
        # FSDP2 reshards here, so this comes before any look at the parameters.
        raw = _state_dict(module)
        self.keys = {names.canonical(module, key) if wrapped else key: key for key in raw}
        if len(self.keys) < len(raw):
            raise ValueError(
                f"Two entries of {type(module).__name__} have one name once it is unwrapped."
            )
        own = {
            prefix + name: tensor
            for prefix, _, m in self.tree
            for name, tensor in (
                *m.named_parameters(recurse=False, remove_duplicate=False),
                *m.named_buffers(recurse=False, remove_duplicate=False),
            )
        }
        self.tensors = own
        entries, notes, members, detached = {}, {}, {}, {}
        for name, key in self.keys.items():
            value = entries[name] = raw[key]
            if (
                not torch.is_tensor(value)
                or name.rpartition(".")[2] == "_extra_state"
                or nn.parameter.is_lazy(value)
                or value.is_sparse
            ):
                notes[name] = "extra"
                continue
            tensor = own.get(name, value)
            if (
                value is not tensor
                and not value.is_meta
                and require_kind(value).identity(value) == require_kind(tensor).identity(tensor)
            ):
                value = tensor
            if id(value) not in detached:
                detached[id(value)] = value.detach() if value.requires_grad else value
            entries[name] = detached[id(value)]
            is_parameter = isinstance(tensor, nn.Parameter)
            notes[name] = (
                "buffer" if not is_parameter else "parameter" if tensor.requires_grad else "frozen"
            )
            members[name] = Member(value, tensor if is_parameter else None)
        self.state = ModelState(
            entries, describe(self.tree, getattr(raw, "_metadata", {})), notes, members
        )

    def prepare(self, filled: Sequence[str]) -> None:
        leaves = [self.state.members[name].leaf for name in filled if name in self.state.members]
        if any(local_tensor(leaf).is_meta for leaf in leaves):
            device = _device(list(self.tensors.values()))
            for leaf in leaves:
                if local_tensor(leaf).is_meta:
                    require_kind(leaf).materialize(leaf, device)  # type: ignore[attr-defined]

    def put(self, state: ModelState) -> nn.Module:
        # A tensor that was filled in place is copied onto itself here, which torch skips.
        prefixes = {name: raw for name, raw, _ in self.tree}
        entries = {
            self.keys.get(name) or _raw_key(name, prefixes): value for name, value in state.items()
        }
        versions = _raw_versions(self.tree, state.meta["versions"])
        self.module.load_state_dict(versioned(entries, versions), strict=False)
        return self.module

    def unfilled(self) -> list[str]:
        return [
            name
            for name, tensor in self.tensors.items()
            if local_tensor(tensor).is_meta and not nn.parameter.is_lazy(tensor)
        ]

    def adapts(
        self, missing: Sequence[str], saved: Mapping[str, Any], versions: Mapping[str, Any]
    ) -> set[str]:
        """Try each module that has loading code of its own on a copy of it that holds no data."""
        odd = {*missing, *(saved.keys() - self.state.keys())}
        adapted: set[str] = set()
        for prefix, _, module in reversed(self.tree):
            mine = (
                {name for name in odd - adapted if name.startswith(prefix)}
                if _has_loading_code(module)
                else ()
            )
            if (
                mine
                and not names.wrapped_name(module)
                and any(name.startswith(prefix) for name in saved)
            ):
                adapted |= mine - _still_odd(module, prefix, saved, versions, mine)
        return adapted


def _state_dict(module: nn.Module) -> dict[str, Any]:
    try:
        return module.state_dict(keep_vars=True)
    except TypeError as error:  # an override that takes fewer arguments
        if "keep_vars" not in str(error):
            raise
        return module.state_dict()


def describe(
    tree: Sequence[tuple[str, str, nn.Module]], metadata: Mapping[str, Any]
) -> dict[str, Any]:
    """A model's meta: the versions of its modules, and whether DDP keeps its replicas equal."""
    versions = {}
    for name, raw, module in tree:
        found = metadata.get(raw[:-1], {"version": module._version})
        if not names.wrapped_name(module):
            versions[name[:-1]] = dict(found)
    is_ddp = any(
        isinstance(m, nn.parallel.DistributedDataParallel) for name, _, m in tree if not name
    )
    return {"versions": versions, **({"replicated": True} if is_ddp else {})}


def _raw_versions(
    tree: Sequence[tuple[str, str, nn.Module]], versions: Mapping[str, Any]
) -> dict[str, Any]:
    # Copies, because load_state_dict writes into them.
    return {raw[:-1]: dict(versions[name[:-1]]) for name, raw, _ in tree if name[:-1] in versions}


def _raw_key(name: str, prefixes: Mapping[str, str]) -> str:
    prefix = max((p for p in prefixes if name.startswith(p)), key=len)
    return prefixes[prefix] + name[len(prefix) :]


def _device(tensors: Sequence[Any]) -> torch.device:
    """Where a model's meta tensors belong: on its mesh, or beside its other tensors."""
    for tensor in tensors:
        if is_dtensor_type(type(tensor)):
            return torch.device(tensor.device_mesh.device_type)
    return next((t.device for t in tensors if not t.is_meta), default_device())


def _has_loading_code(module: nn.Module) -> bool:
    overrides = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    return overrides or bool(module._load_state_dict_pre_hooks)


def _still_odd(
    module: nn.Module,
    prefix: str,
    saved: Mapping[str, Any],
    versions: Mapping[str, Any],
    odd: set[str],
) -> set[str]:
    def hollow(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(tuple(shape), dtype=dtype, device="meta")

    entries = {
        name[len(prefix) :]: hollow(entry.shape, torch_dtype(entry.dtype))
        if isinstance(entry, Spec)
        else entry
        for name, entry in saved.items()
        if name.startswith(prefix)
    }
    inner = {
        (name + ".")[len(prefix) : -1]: dict(v)
        for name, v in versions.items()
        if (name + ".").startswith(prefix)
    }
    try:
        memo: dict[int, Any] = {id(b): hollow(b.shape, b.dtype) for b in module.buffers()}
        memo |= {id(p): nn.Parameter(hollow(p.shape, p.dtype), False) for p in module.parameters()}
        result = copy.deepcopy(module, memo).load_state_dict(
            versioned(entries, inner), strict=False
        )
    except Exception:  # whatever cannot be tried out is reported as the mismatch that it seems
        return odd
    return {prefix + key for key in (*result.missing_keys, *result.unexpected_keys)}
