"""What an optimizer saves, read and loaded through its class's own code where it has any."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.optim import Optimizer as TorchOptimizer

from statetree.extend import Path, transform, walk

from .dtensors import device_of, local_tensor
from .roles import STEP
from .tensors import is_plain

_HOOKS = {
    "state_dict": ("_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks"),
    "load_state_dict": (
        "_optimizer_load_state_dict_pre_hooks",
        "_optimizer_load_state_dict_post_hooks",
    ),
}


@dataclass
class Contents:
    """An optimizer's state dict, with parameters in place of their positions."""

    entries: dict[torch.Tensor, Any]
    other: dict[Any, Any]  # the state under keys that are not parameters
    options: list[dict[Any, Any]]  # of each group
    extra: dict[Any, Any] = field(default_factory=dict)  # beside "state" and "param_groups"
    keys: list[list[Any]] | None = None  # each group's "params", if the class's own code gave them
    is_converted: bool = False  # whether that code gave a tensor in another dtype than it keeps


def is_stock(optimizer: object) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def has_own(optimizer: object, method: str) -> bool:
    """Whether `method` is more than `Optimizer`'s. Hooks count, but not on torch's own classes."""
    own = vars(optimizer)
    if method in own or getattr(type(optimizer), method) is not getattr(TorchOptimizer, method):
        return True
    return not is_stock(optimizer) and any(own.get(hooks) for hooks in _HOOKS[method])


def inner_optimizers(optimizer: object) -> dict[str, TorchOptimizer]:
    """Those in an attribute, or in a list or dict there."""
    found = {}
    for name, value in getattr(optimizer, "__dict__", {}).items():
        if isinstance(value, TorchOptimizer):
            found[name] = value
        elif type(value) in (list, tuple, dict):
            held = enumerate(value.values() if type(value) is dict else value)
            found |= {f"{name}.{i}": x for i, x in held if isinstance(x, TorchOptimizer)}
    return found


def family(optimizer: object) -> list[Any]:
    """`optimizer` and all that it holds, at any depth."""
    found = [optimizer]
    for each in found:
        found += [x for x in inner_optimizers(each).values() if x not in found]
    return found


def layers(optimizer: TorchOptimizer) -> list[TorchOptimizer]:
    """`optimizer`, and then each inner one whose state and groups it shows as its own."""
    state, groups = getattr(optimizer, "state", None), getattr(optimizer, "param_groups", None)
    return [optimizer] + [
        inner
        for inner in family(optimizer)[1:]
        if getattr(inner, "state", ()) is state and getattr(inner, "param_groups", ()) is groups
    ]


def from_attributes(optimizer: TorchOptimizer) -> Contents:
    """What `Optimizer.state_dict` would give."""
    ours = {id(p) for group in optimizer.param_groups for p in group["params"]}
    contents = Contents({}, {}, list(map(options_of, optimizer.param_groups)))
    for key, value in optimizer.state.items():
        if id(key) in ours:
            contents.entries[key] = value
        elif not torch.is_tensor(key):
            contents.other[key] = value
        elif value:
            name = type(optimizer).__name__
            raise ValueError(f"{name} has state for a tensor that is in none of its groups.")
    return contents


def from_state_dict(optimizer: TorchOptimizer, own: Any) -> Contents | None:
    """None unless `own` has PyTorch's form, and lists the parameters of the optimizer's groups."""
    live, groups = getattr(optimizer, "state", None), getattr(optimizer, "param_groups", None)
    if not (isinstance(own, dict) and isinstance(own.get("state"), Mapping)):
        return None
    listed = own.get("param_groups")
    if live is None or groups is None or not isinstance(listed, list):
        return None
    keys = [list(group.get("params", ())) if isinstance(group, dict) else [] for group in listed]
    if list(map(len, keys)) != [len(group["params"]) for group in groups]:
        return None
    parameters = _by_key(keys, groups)
    extra = {key: value for key, value in own.items() if key not in ("state", "param_groups")}
    contents = Contents({}, {}, list(map(options_of, listed)), extra, keys)
    for key, value in own["state"].items():
        if key not in parameters:
            contents.other[key] = value
            continue
        contents.entries[parameters[key]] = value
        if value is not (kept := live.get(parameters[key])):
            dtypes = {at: leaf.dtype for at, leaf in walk(kept) if torch.is_tensor(leaf)}
            given = ((at, leaf) for at, leaf in walk(value) if torch.is_tensor(leaf))
            contents.is_converted |= any(dtypes.get(at, x.dtype) != x.dtype for at, x in given)
    return contents


def options_of(group: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in group.items() if key != "param_names"} | {"params": None}


def _by_key(keys: Sequence[Sequence[Any]], groups: Sequence[Any]) -> dict[Any, torch.Tensor]:
    return {
        key: parameter
        for listed, group in zip(keys, groups, strict=True)
        for key, parameter in zip(listed, group["params"], strict=True)
    }


def to_state_dict(optimizer: TorchOptimizer, contents: Contents) -> dict[Any, Any]:
    groups, positions = optimizer.param_groups, count()
    keys = contents.keys or [[next(positions) for _ in group["params"]] for group in groups]
    held = _by_key(keys, groups).items()
    state = {key: contents.entries[p] for key, p in held if p in contents.entries}
    listed = [
        options | {"params": members} | {k: v for k, v in group.items() if k == "param_names"}
        for options, members, group in zip(contents.options, keys, groups, strict=True)
    ]
    return {"state": state | contents.other, "param_groups": listed, **contents.extra}


def set_attributes(optimizer: TorchOptimizer, contents: Contents) -> None:
    """What `Optimizer.load_state_dict` would do, but in place and without a cast."""
    groups, live = optimizer.param_groups, optimizer.state
    for group, options in zip(groups, contents.options, strict=True):
        group.update({key: value for key, value in options.items() if key != "params"})
    live.clear()
    live.update({key: dict(entry) for key, entry in contents.entries.items()})
    live.update(contents.other)
    # The optimizer's own upgrades, such as an old int `step`, live in __setstate__.
    optimizer.__setstate__({"state": live, "param_groups": groups})


@contextmanager
def without_casts(optimizer: object, widen: bool = False) -> Iterator[None]:
    """Keeps `Optimizer.load_state_dict` from casting each tensor to its parameter's dtype, and
    from garbling strings. With `widen`, floats that are narrower than that are still cast.
    """
    with ExitStack() as hooks:
        for each in family(optimizer):
            if _HOOKS["load_state_dict"][0] in getattr(each, "__dict__", ()):
                hook = partial(_keyed_by_parameter, widen=widen)
                hooks.enter_context(each.register_load_state_dict_pre_hook(hook))
        yield


def _keyed_by_parameter(optimizer: TorchOptimizer, saved: Any, widen: bool) -> Any:
    """PyTorch takes state as it is wherever its key is not a position."""
    keys, groups = [group["params"] for group in saved["param_groups"]], optimizer.param_groups
    if list(map(len, keys)) != [len(group["params"]) for group in groups]:
        return None  # PyTorch has an error for that
    parameters, state = _by_key(keys, groups), {}
    for key, entry in saved["state"].items():
        if key in parameters:
            key = parameters[key]
            entry = transform(entry, partial(_moved, key, widen))
        state[key] = entry
    return {**saved, "state": state}


def _moved(parameter: torch.Tensor, widen: bool, key: Path, leaf: Any) -> Any:
    if not torch.is_tensor(leaf) or key == STEP:
        return leaf
    if widen and leaf.is_floating_point() and leaf.itemsize < parameter.itemsize:
        leaf = leaf.to(parameter.dtype) if is_plain(local_tensor(leaf)) else leaf
    device = device_of(parameter)
    return leaf if device_of(leaf) == device else leaf.to(device)


@contextmanager
def staying_linked(optimizer: object) -> Iterator[None]:
    """`load_state_dict` makes a new state and new groups. Afterwards, a wrapper or an inner
    optimizer that shared the old ones gets the new, so that a scheduler still reaches them.
    """
    members = [getattr(each, "__dict__", {}) for each in family(optimizer)]
    before = [(own, own.get("state"), own.get("param_groups")) for own in members]
    yield
    new: dict[int, Any] = {}
    for own, state, groups in before:
        if state is not None and own["state"] is not state:
            new[id(state)] = own["state"]
        if groups is not None and own["param_groups"] is not groups:
            new[id(groups)] = own["param_groups"]
            new.update(zip(map(id, groups), own["param_groups"], strict=False))
    for own in members:
        for name, value in own.items():
            if name in ("state", "param_groups") and id(value) in new:
                own[name] = new[id(value)]
            elif type(value) is list and any(id(item) in new for item in value):
                value[:] = [new.get(id(item), item) for item in value]


def place_steps(optimizer: object) -> None:
    """Fused and capturable steps count on the device. Those options are the saved ones by now."""
    for each in family(optimizer):
        state = getattr(each, "state", {})
        for group in getattr(each, "param_groups", ()):
            for p in group["params"] if group.get("fused") or group.get("capturable") else ():
                if torch.is_tensor((entry := state.get(p) or {}).get("step")):
                    device = device_of(p)
                    entry["step"] = entry["step"].to(device, non_blocking=device.type != "cpu")
