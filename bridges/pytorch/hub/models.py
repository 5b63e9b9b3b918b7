"""Finds the Hugging Face models in a module, and makes copies of them that hold no data."""

import sys
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from .. import names

# What the libraries note on a module: that it is initialized, and that a save must gather it.
_MARKS = "_is_hf_initialized", "_tp_info"


def outermost(tree: names.Modules, *, with_peft: bool) -> dict[str, Any]:
    """The `PreTrainedModel`s, and perhaps the `PeftModel`s, that lie in no other, by prefix."""
    wanted = [("transformers.modeling_utils", "PreTrainedModel"), ("peft.peft_model", "PeftModel")]
    known = (
        getattr(sys.modules.get(module), name, None) for module, name in wanted[: 1 + with_peft]
    )
    kinds = tuple(kind for kind in known if isinstance(kind, type))
    found: dict[str, Any] = {}
    for prefix, _, module in tree if kinds else ():
        if isinstance(module, kinds) and not prefix.startswith(tuple(found)):
            found[prefix] = module
    return found


def is_peft_model(model: nn.Module) -> bool:
    return isinstance(model, getattr(sys.modules.get("peft.peft_model"), "PeftModel", ()))


def has_adapters(model: nn.Module) -> bool:
    """Whether it is a `PeftModel`, or has had transformers' own `add_adapter` called on it."""
    return is_peft_model(model) or bool(vars(model).get("_hf_peft_config_loaded"))


def own_class(module: nn.Module) -> type[Any]:
    """The class that `module` had before `fully_shard` gave it another."""
    return _own_class(type(module))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _own_class(cls: type) -> type:
    return next(
        kind
        for kind in cls.__mro__
        if issubclass(kind, nn.Module)
        and not any(base.__module__.startswith("torch.distributed.") for base in kind.__mro__)
    )


def is_custom(model: nn.Module) -> bool:
    return not own_class(model).__module__.startswith("transformers.")


def hollow(module: nn.Module, made: dict[int, Any] | None = None) -> Any:
    """A copy of `module` with no wrappers and no hooks, whose tensors are whole and on meta.

    The libraries' code is run on this. It finds its rules by the names of classes and submodules,
    which wrappers change; and here it can neither gather a shard nor overwrite a weight.

    `made` has the copy of each module and tensor by its id, and may start with some.
    """
    made = {} if made is None else made
    while inner := names.wrapped_name(module):
        module = names.children(module)[inner]
    if id(module) in made:
        return made[id(module)]
    twin = made[id(module)] = object.__new__(own_class(module))
    vars(twin).update({key: value for key, value in vars(module).items() if key not in _MARKS})
    vars(twin).update(vars(nn.Module()), training=module.training)
    vars(twin).update({k: _empty(x, made) for k, x in vars(twin).items() if torch.is_tensor(x)})
    twin._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
    for table, copy in (("_parameters", _empty), ("_buffers", _empty), ("_modules", hollow)):
        for key, value in vars(module)[table].items():
            vars(twin)[table][key] = None if value is None else copy(value, made)
    return twin


def _empty(tensor: Any, made: dict[int, Any]) -> Any:
    if id(tensor) not in made:
        shape = () if nn.parameter.is_lazy(tensor) else tensor.shape
        empty: Any = torch.empty(shape, dtype=tensor.dtype, device="meta")
        empty = nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty
        empty._is_hf_initialized = True  # so transformers spends no time on it
        made[id(tensor)] = empty
    return made[id(tensor)]
