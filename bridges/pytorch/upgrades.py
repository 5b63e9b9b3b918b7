"""Modules with loading code of their own, which may take entries that do not fit as they are."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from statetree.extend import Spec, versioned

from . import names
from .tensors import torch_dtype


def has_loading_code(module: nn.Module) -> bool:
    """Whether `module` may change a state dict before it is loaded."""
    overrides = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    return overrides or bool(module._load_state_dict_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    """Whether loading a state dict into `module` does more than copy tensors."""
    return has_loading_code(module) or bool(module._load_state_dict_post_hooks)


def adapted(
    tree: names.Modules, odd: set[str], saved: Mapping[str, Any], versions: Mapping[str, Any]
) -> set[str]:
    """The `odd` names that the modules take care of. Each is tried on a copy that has no data."""
    found: set[str] = set()
    for prefix, _, module in reversed(tree):
        if not has_loading_code(module) or names.wrapped_name(module):
            continue
        mine = {name for name in odd - found if name.startswith(prefix)}
        entries = _below(saved, prefix) if mine else {}
        if entries:
            own = _below({f"{name}.".lstrip("."): v for name, v in versions.items()}, prefix)
            left = _try(module, entries, {name[:-1]: dict(v) for name, v in own.items()})
            found |= set() if left is None else mine - {prefix + name for name in left}
    return found


def _below(entries: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name[len(prefix) :]: v for name, v in entries.items() if name.startswith(prefix)}


def _hollow(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def _try(module: nn.Module, saved: dict[str, Any], versions: dict[str, Any]) -> list[str] | None:
    """The names that are still missing or extra once `module` has loaded; None if it could not."""
    try:
        entries = {
            name: _hollow(entry.shape, torch_dtype(entry.dtype)) if type(entry) is Spec else entry
            for name, entry in saved.items()
        }
        memo: dict[int, Any] = {id(b): _hollow(b.shape, b.dtype) for b in module.buffers()}
        memo |= {id(p): nn.Parameter(_hollow(p.shape, p.dtype), False) for p in module.parameters()}
        twin = copy.deepcopy(module, memo)
        with warnings.catch_warnings(action="ignore"):  # torch warns of copies to meta tensors
            result = twin.load_state_dict(versioned(entries, versions), strict=False)
        return [names.canonical(twin, k) for k in (*result.missing_keys, *result.unexpected_keys)]
    except Exception:  # whatever cannot be tried out is reported as the mismatch that it seems
        return None
