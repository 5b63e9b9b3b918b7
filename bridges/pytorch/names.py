"""Canonical names: those of the bare module, found by walking modules and never by editing text."""

from collections.abc import Iterator

from torch import nn

# Wrapper class: the attribute under which it keeps the module that it wraps.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}


def wrapped_name(module: nn.Module) -> str | None:
    """The name of the child that `module` wraps, or None if it is no wrapper."""
    for kind in type(module).__mro__:
        if kind.__name__ in _WRAPPERS and kind.__module__.startswith("torch."):
            return _WRAPPERS[kind.__name__]
    return None


def children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, this lists a shared child under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


def walk(module: nn.Module, name: str = "", raw: str = "") -> Iterator[tuple[str, str, nn.Module]]:
    """Every module, wrappers too, with its canonical prefix and its real one. Both end in a dot."""
    yield name, raw, module
    inner = wrapped_name(module)
    for key, child in children(module).items():
        yield from walk(child, name if key == inner else f"{name}{key}.", f"{raw}{key}.")


def canonical(root: nn.Module, key: str) -> str:
    """The canonical name for a key of `root.state_dict()`. Some wrappers show in keys, some do not."""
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
