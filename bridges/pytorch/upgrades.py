"""What a module's own loading code makes of entries that do not fit, tried out without data."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from statetree.extend import Spec, Upgrades, versioned

from . import names
from .tensors import storage_id, torch_dtype


def has_loading_code(module: nn.Module) -> bool:
    """Whether `module` may change a state dict before it is loaded."""
    overrides = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    return overrides or bool(module._load_state_dict_pre_hooks)


def find(
    tree: names.Modules, odd: set[str], saved: Mapping[str, Any], versions: Mapping[str, Any]
) -> Upgrades:
    """What the modules of `tree` do about the `odd` names. The innermost are asked first."""
    found = Upgrades()
    for prefix, _, module in reversed(tree):
        if not has_loading_code(module) or names.wrapped_name(module):
            continue
        mine = {name for name in odd - found.names if name.startswith(prefix)}
        entries = _below(saved, prefix) if mine else {}
        own = _below({f"{name}.".lstrip("."): v for name, v in versions.items()}, prefix)
        tried = entries and _try(module, entries, {name[:-1]: dict(v) for name, v in own.items()})
        if not tried:
            continue
        left, origins = tried
        mine -= {prefix + name for name in left}
        found.names.update(mine)
        for name, origin in origins.items():
            if prefix + name not in mine:
                continue
            if origin not in (None, name) and f"{prefix}{origin}" in mine - found.renamed.keys():
                found.renamed[f"{prefix}{origin}"] = prefix + name
            else:
                found.computed.add(prefix + name)
    return found


def _below(entries: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name[len(prefix) :]: v for name, v in entries.items() if name.startswith(prefix)}


def _on_meta(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def _try(
    module: nn.Module, saved: dict[str, Any], versions: dict[str, Any]
) -> tuple[list[str], dict[str, str | None]] | None:
    """Load `saved` into a copy of `module`; None if that fails.

    Gives the names that are still missing or extra, and for each tensor that was loaded, the
    saved entry that it got, or None if its value was computed.
    """
    origins: dict[str, str | None] = {}
    shapes: dict[str, torch.Size] = {}

    def watch(name: str, each: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for key, tensor in names.tensors(each):
            value = state.get(prefix + key)
            if not torch.is_tensor(value) or storage_id(value) == storage_id(tensor):
                continue  # or it is the module's own value, as a default
            is_same = shapes.get(name + key) == tensor.shape  # unless the module has resized it
            origin = origins[name + key] = given.get(id(value)) if is_same else None
            if origin not in (None, name + key):  # its shape is checked as any other entry's
                state[prefix + key] = _on_meta(tensor.shape, tensor.dtype)

    try:
        entries = {
            name: _on_meta(entry.shape, torch_dtype(entry.dtype)) if type(entry) is Spec else entry
            for name, entry in saved.items()
        }
        given = {id(entry): name for name, entry in entries.items()}
        memo: dict[int, Any] = {id(b): _on_meta(b.shape, b.dtype) for b in module.buffers()}
        memo |= {
            id(p): nn.Parameter(_on_meta(p.shape, p.dtype), False) for p in module.parameters()
        }
        twin = copy.deepcopy(module, memo)
        for name, _, each in names.walk(twin):
            shapes |= {name + key: tensor.shape for key, tensor in names.tensors(each)}
            each.register_load_state_dict_pre_hook(partial(watch, name))
        with warnings.catch_warnings(action="ignore"):  # torch warns of copies to meta tensors
            result = twin.load_state_dict(versioned(entries, versions), strict=False)
        left = [names.canonical(twin, k) for k in (*result.missing_keys, *result.unexpected_keys)]
        return left, origins
    except Exception:  # whatever cannot be tried out is reported as the mismatch that it seems
        return None
