"""Canonical names: those of the bare module, found by walking the live modules."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from torch import Tensor, nn

from statetree.extend import WRAPPERS, without_wrappers

# Modules, each with its canonical prefix and its real one.
Modules = Sequence[tuple[str, str, nn.Module]]


def wrapped_name(module: nn.Module) -> str | None:
    """The name of the child that `module` wraps, or None if it is no wrapper."""
    return _wrapped_name(type(module))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _wrapped_name(cls: type) -> str | None:
    for kind in cls.__mro__:
        if kind.__name__ in WRAPPERS and kind.__module__.startswith("torch."):
            return WRAPPERS[kind.__name__]
    return None


def children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, this lists a shared child under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


def tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """The module's own parameters and buffers, tied ones under each of their names."""
    found = (*module._parameters.items(), *module._buffers.items())
    return [(name, tensor) for name, tensor in found if tensor is not None]


def in_keys(prefix: str) -> str:
    """A module's real prefix as state dicts have it: activation checkpointing hides its part."""
    return without_wrappers(prefix, [WRAPPERS["ActivationWrapper"]])


def walk(module: nn.Module, name: str = "", raw: str = "") -> Iterator[tuple[str, str, nn.Module]]:
    """Every module, wrappers too, with its canonical prefix and its real one. Both end in a dot."""
    yield name, raw, module
    inner = wrapped_name(module)
    for key, child in children(module).items():
        yield from walk(child, name if key == inner else f"{name}{key}.", f"{raw}{key}.")


def canonical(root: nn.Module, key: str) -> str:
    """The canonical name for a key of `root.state_dict()`. Not all wrappers show in keys."""
    parts, kept = key.split("."), []
    module: nn.Module | None = root
    while parts and module is not None:
        inner = wrapped_name(module)
        if inner is not None and (parts[0] == inner or parts[0] not in module._modules):
            parts = parts[1:] if parts[0] == inner else parts
            module = module._modules[inner]
        else:
            module = module._modules.get(parts[0])
            kept.append(parts.pop(0))
    return ".".join(kept + parts)
