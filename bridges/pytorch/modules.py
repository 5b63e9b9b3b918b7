"""Modules whose `state_dict` shares their memory: plain, DDP, compiled, FSDP2, tensor parallel."""

import inspect
import warnings
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from statetree.extend import (
    Conversion,
    LiveModel,
    Member,
    ModelState,
    Upgrades,
    identity,
    is_array,
    require_kind,
    versioned,
)

from . import names, upgrades
from .dtensors import is_dtensor_type, local_tensor
from .hub import buffers, configs, restoring
from .meta import default_device, note_offloaded
from .upgrades import has_loading_code


class Module(LiveModel):
    """Goes through `state_dict` and `load_state_dict`, so hooks and versions work as in PyTorch.

    `keys` has the state dict's key for each canonical name, and `tensors` every parameter and
    buffer, persistent or not.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.tree = list(names.walk(module))
        wrapped = any(names.wrapped_name(each) for _, _, each in self.tree)
        # FSDP2 reshards here, so this comes before any look at the parameters.
        raw = _state_dict(module)
        note_offloaded(each for _, _, each in self.tree)
        self.keys = {names.canonical(module, key) if wrapped else key: key for key in raw}
        if len(self.keys) < len(raw):
            raise ValueError(
                f"Two entries of {type(module).__name__} have one name once it is unwrapped."
            )
        self.tensors = {
            prefix + name: tensor
            for prefix, _, each in self.tree
            for name, tensor in names.tensors(each)
        }
        meta = describe(self.tree, getattr(raw, "_metadata", {}))
        self.state = self._take_apart({name: raw[key] for name, key in self.keys.items()}, meta)
        self._prefixes: Mapping[Any, list[str]] = {}

    def _take_apart(self, entries: dict[str, Any], meta: Mapping[str, Any]) -> ModelState:
        notes, members, detached = {}, {}, {}
        for name, value in entries.items():
            if _is_extra(name, value):
                notes[name] = "extra"
                continue
            tensor = self.tensors.get(name, value)
            if is_array(value):  # a wrapper subclass is not, and has a bridge of its own
                if value is not tensor and is_array(tensor) and identity(value) == identity(tensor):
                    value = tensor
                if id(value) not in detached:  # so that tied entries are one object
                    detached[id(value)] = value.detach() if value.requires_grad else value
                entries[name] = detached[id(value)]
            if isinstance(tensor, nn.Parameter):
                notes[name] = "parameter" if tensor.requires_grad else "frozen"
                members[name] = Member(value, tensor)
            else:
                notes[name], members[name] = "buffer", Member(value)
        return ModelState(entries, meta, notes, members)

    def convert(self, saved: Mapping[Hashable, Any], skipped: Collection[Hashable]) -> Conversion:
        conversion = restoring.convert(self.tree, self.state, saved, skipped)
        self._prefixes = conversion.prefixes
        return conversion

    def prepare(self, filled: Sequence[str], computed: Collection[str] = ()) -> None:
        members, device = self.state.members, None
        for name in (*filled, *computed):
            # Where a hook computes an entry, the tensor that it is loaded into needs memory too.
            for tensor in (members[name].leaf, self.tensors.get(name)) if name in members else ():
                if is_array(tensor) and local_tensor(tensor).is_meta:
                    device = device or _device(list(self.tensors.values()))
                    require_kind(tensor).materialize(tensor, device)  # type: ignore[attr-defined]
                    if name in computed:  # its module may take what it holds for a default
                        local_tensor(tensor).detach().zero_()

    def put(self, state: ModelState) -> nn.Module:
        """Arrays are in place by now, so only what has loading code of its own is loaded.

        That matters: `load_state_dict` takes time in the square of a container's length.
        """
        versions, module = state.meta["versions"], self.module
        overridden = type(module).load_state_dict is not nn.Module.load_state_dict
        hooked = {prefix for prefix, _, each in self.tree if has_hooks(each)}
        old = self._outdated(versions) if hooked else set()
        entries = dict(self.state) if overridden else {}
        for name, value in state.items():
            in_place = name in self.tensors and value is self.tensors[name]
            if in_place and old and not old.isdisjoint(_prefixes(name)):
                entries[name] = value.detach().clone()  # an upgrade may move it over another
            elif overridden or not in_place or (hooked and not hooked.isdisjoint(_prefixes(name))):
                entries[name] = value
        if entries:
            self._load(entries, versions)
        buffers.initialize(self.tree, lambda: _device(list(self.tensors.values())))
        configs.note_prefixes(self._prefixes)
        return module

    def _outdated(self, versions: Mapping[str, Any]) -> set[str]:
        """The prefixes of the modules that were saved at another version, and know what to do."""
        mine = self.state.meta["versions"]
        return {
            prefix
            for prefix, _, module in self.tree
            if versions.get(prefix[:-1]) != mine.get(prefix[:-1])
            and has_loading_code(module)
            and not names.wrapped_name(module)
        }

    def _load(self, entries: Mapping[str, Any], versions: Mapping[str, Any]) -> None:
        prefixes = {prefix: names.in_keys(raw) for prefix, raw, _ in self.tree}
        keys = {self.keys.get(name) or _raw_key(name, prefixes): name for name in entries}
        # The versions are copied, because load_state_dict writes into them.
        raw = {r[:-1]: dict(versions[p[:-1]]) for p, r, _ in self.tree if p[:-1] in versions}
        load = self.module.load_state_dict
        options = {"strict": False} if _takes(load, "strict") else {}
        result = load(versioned({key: entries[name] for key, name in keys.items()}, raw), **options)
        unexpected = (keys[key] for key in getattr(result, "unexpected_keys", ()) if key in keys)
        if lost := [name for name in unexpected if not _is_own(entries[name], self.tensors)]:
            warnings.warn(
                f"{type(self.module).__name__} has these in its state dict, but its "
                f"load_state_dict does not take them: {', '.join(lost)}.",
                stacklevel=2,
            )

    def unfilled(self) -> list[str]:
        found = {
            prefix + name: value
            for prefix, _, module in self.tree
            for name, value in vars(module).items()
            if type(value) is torch.Tensor  # such as a mask that was never registered as a buffer
        }
        return [
            name
            for name, tensor in (self.tensors | found).items()
            if local_tensor(tensor).is_meta and not nn.parameter.is_lazy(tensor)
        ]

    def adapts(
        self, missing: Sequence[str], saved: Mapping[str, Any], versions: Mapping[str, Any]
    ) -> Upgrades:
        odd = {*missing, *(saved.keys() - self.state.keys())}
        return upgrades.find(self.tree, odd, saved, versions)


def _state_dict(module: nn.Module) -> dict[str, Any]:
    options = {"keep_vars": True} if _takes(module.state_dict, "keep_vars") else {}
    state: dict[str, Any] = module.state_dict(**options)  # type: ignore[call-overload]
    return state


def _takes(method: Any, argument: str) -> bool:
    """An override may take fewer arguments than `nn.Module`'s own method."""
    found = inspect.signature(method).parameters
    return argument in found or any(p.kind is p.VAR_KEYWORD for p in found.values())


def _is_extra(name: str, value: Any) -> bool:
    """Whether the entry is handed to its module as it was saved, rather than filled in place."""
    if not isinstance(value, torch.Tensor) or name.rpartition(".")[2] == "_extra_state":
        return True
    return nn.parameter.is_lazy(value) or value.is_sparse


def _is_own(value: Any, tensors: Mapping[str, Any]) -> bool:
    return is_array(value) and any(
        is_array(tensor) and identity(value)[0] == identity(tensor)[0]
        for tensor in tensors.values()
    )


def describe(tree: names.Modules, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A model's meta: its modules' versions, whether DDP keeps replicas equal, and its config."""
    versions = {
        name[:-1]: dict(metadata.get(raw[:-1]) or {"version": module._version})
        for name, raw, module in tree
        if not names.wrapped_name(module)
    }
    outermost = (module for name, _, module in tree if not name)
    is_replicated = any(
        isinstance(module, nn.parallel.DistributedDataParallel) and not module.parameters_to_ignore
        for module in outermost
    )
    replicated = {"replicated": True} if is_replicated else {}
    return {"versions": versions, **replicated, **configs.describe(tree)}


def _prefixes(name: str) -> Iterator[str]:
    """For "a.b.weight": "", "a." and "a.b."."""
    return accumulate((part + "." for part in name.split(".")[:-1]), initial="")


def _raw_key(name: str, prefixes: Mapping[str, str]) -> str:
    prefix = [p for p in _prefixes(name) if p in prefixes][-1]
    return prefixes[prefix] + name[len(prefix) :]


def _device(tensors: Sequence[Any]) -> torch.device:
    """Where a model's meta tensors belong: on its mesh, or beside its other tensors."""
    for tensor in tensors:
        if is_dtensor_type(type(tensor)):
            return torch.device(tensor.device_mesh.device_type)
    return next((t.device for t in tensors if not t.is_meta), default_device())


def has_hooks(module: nn.Module) -> bool:
    """Whether loading a state dict into `module` does more than copy tensors."""
    return has_loading_code(module) or bool(module._load_state_dict_post_hooks)
