"""Models with flat parameters, read and filled shard by shard.

For the length of a `state_dict` or `load_state_dict` call the model is made to look bare: its
wrappers are out of the way, and meta tensors of the true shapes stand in for what was flattened.
So names, hooks, buffers and extra state work as for any module, and FSDP's own state-dict code,
which gathers and depends on the user's settings, never runs.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from statetree.extend import Conversion, LiveModel, Member, ModelState, Undo, Upgrades

from . import flat, names
from .flat import FlatSlice, Piece, Unit
from .modules import Module, has_hooks
from .tensors import TENSOR, is_plain

_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def is_flat_model(obj: object) -> bool:
    return (
        isinstance(obj, nn.Module)
        and flat.in_use()
        and any(flat.is_wrapper(module) or _leftovers(module) for module in obj.modules())
    )


def _leftovers(module: nn.Module) -> list[str]:
    """The names under which `module` itself holds something that a wrapper has flattened."""
    return [name for name, p in names.tensors(module) if flat.is_flattened(p)] + [
        name for name, value in vars(module).items() if flat.is_view_of_flat(value)
    ]


def _swap(stack: Undo, mapping: MutableMapping[str, Any], key: str, value: Any) -> None:
    stack.callback(mapping.__setitem__, key, mapping[key])
    mapping[key] = value


def _unwrap(stack: Undo, module: nn.Module) -> nn.Module:
    """Take the wrappers out of `module`. What a user has added to one moves to its module."""
    *wrappers, inner = layers = flat.layers(module)
    for wrapper in wrappers:
        for table in ("_modules", "_parameters", "_buffers", *_HOOKS):
            added = {
                key: value
                for key, value in vars(wrapper)[table].items()
                if not (table in _HOOKS and flat.is_wrappers_hook(value))
                and not any(value is layer for layer in layers)
                and not (table == "_parameters" and flat.is_flattened(value))
            }
            if added:
                _swap(stack, vars(inner), table, vars(inner)[table] | added)
        hidden = inner._non_persistent_buffers_set | wrapper._non_persistent_buffers_set
        _swap(stack, vars(inner), "_non_persistent_buffers_set", hidden)
    for key, child in names.children(inner).items():
        if (bare := _unwrap(stack, child)) is not child:
            _swap(stack, inner._modules, key, bare)
    return inner


@contextmanager
def unwrapped(model: nn.Module) -> Iterator[nn.Module]:
    """`model` without its flattening wrappers, until the block ends."""
    with Undo() as stack:
        yield _unwrap(stack, model)


class FlatModule(LiveModel):
    def __init__(self, module: nn.Module, units: Sequence[Unit] | None = None) -> None:
        self.module, self.units = module, flat.units(module) if units is None else units
        self.stand_ins = {
            FlatSlice(unit, piece): _stand_in(unit, piece)
            for unit in self.units
            for piece in unit.pieces
        }
        with self._bare() as bare:
            _require_wrappers(bare)
            self.inner = Module(bare)
        self.keys, plain = self.inner.keys, self.inner.state
        known = {TENSOR.identity(stand_in): part for part, stand_in in self.stand_ins.items()}
        made = {part: _member(part) for part in self.stand_ins}
        entries, members = dict(plain), dict(plain.members)
        self.flat: dict[str, torch.Tensor] = {}  # the stand-in for each entry that has one
        for name, found in plain.members.items():
            if not (is_plain(found.leaf) and found.leaf.is_meta):
                continue
            if part := known.get(TENSOR.identity(found.leaf)):
                self.flat[name] = self.stand_ins[part]
                entries[name], members[name] = made[part].leaf, made[part]
            elif found.leaf is not self.inner.tensors.get(name):
                raise TypeError(
                    f"A state-dict hook computes {name} from a parameter that FSDP or DeepSpeed "
                    "has flattened, which takes a gather. Remove the hook, or save the model's own "
                    "state dict."
                )
        self.state = ModelState(entries, plain.meta, plain.notes, members)

    @contextmanager
    def _bare(self) -> Iterator[nn.Module]:
        # A parameter that stays in its modules is replaced by identity; a flat one is left out.
        new: dict[int, Any] = {id(unit.parameter): None for unit in self.units}
        placed: dict[nn.Module, dict[str, Any]] = {}
        for part, stand_in in self.stand_ins.items():
            if part.piece.own is not None or not part.piece.places:
                new[id(part.parameter)] = stand_in
            for module, name in part.piece.places:
                placed.setdefault(module, {})[name] = stand_in
        with Undo() as stack:
            bare = _unwrap(stack, self.module)
            for module in bare.modules():
                table = {name: new.get(id(p), p) for name, p in module._parameters.items()}
                _swap(stack, vars(module), "_parameters", table | placed.get(module, {}))
                for name in placed.get(module, {}).keys() & vars(module).keys():
                    _swap(stack, vars(module), name, placed[module][name])
            yield bare

    def convert(self, saved: Mapping[Hashable, Any], skipped: Collection[Hashable]) -> Conversion:
        with self._bare():
            return self.inner.convert(saved, skipped)

    def prepare(self, filled: Sequence[str], computed: Collection[str] = ()) -> None:
        self.inner.prepare([name for name in filled if name not in self.flat], computed)

    def changed(self) -> None:
        for changed in dict.fromkeys(unit.changed for unit in self.units):
            changed()

    def put(self, state: ModelState) -> nn.Module:
        self.changed()
        entries = {name: value for name, value in state.items() if name not in self.flat}
        with self._bare(), Undo() as stack:
            if any(has_hooks(module) for _, _, module in self.inner.tree):
                entries |= {name: self.flat[name].detach() for name in state if name in self.flat}
                for prefix, _, module in self.inner.tree:
                    guard = module.register_load_state_dict_pre_hook(partial(self._guard, prefix))
                    stack.callback(guard.remove)
            self.inner.put(ModelState(entries, state.meta))
        return self.module

    def _guard(self, name: str, module: nn.Module, entries: Any, prefix: str, *_: Any) -> None:
        """What a model's own loading code does to a stand-in would be lost without a word."""
        for key, stand_in in names.tensors(module):
            if name + key in self.flat and prefix + key in entries:
                if TENSOR.identity(entries[prefix + key]) != TENSOR.identity(stand_in):
                    raise TypeError(
                        f"A hook changes {name}{key} as it is loaded, which takes a gather when "
                        "FSDP or DeepSpeed has flattened it. Restore the model before you wrap it."
                    )

    def unfilled(self) -> list[str]:
        ours = set(map(id, self.stand_ins.values()))
        return [name for name in self.inner.unfilled() if id(self.inner.tensors[name]) not in ours]

    def adapts(
        self, missing: Sequence[str], saved: Mapping[str, Any], versions: Mapping[str, Any]
    ) -> Upgrades:
        if any(name in self.flat for name in missing):
            return Upgrades()  # the model's own loading code would fill the stand-in
        with self._bare():
            return self.inner.adapts(missing, saved, versions)


def _stand_in(unit: Unit, piece: Piece) -> nn.Parameter:
    data = torch.empty(piece.shape, dtype=unit.shard.dtype, device="meta")
    return nn.Parameter(data, FlatSlice(unit, piece).parameter.requires_grad)


def _member(part: FlatSlice) -> Member:
    leaf = part.unit.leaf(part.piece, flat.current_data(part.unit, part.piece))
    return Member(leaf, part.parameter, part, part.unit.changed)


def _require_wrappers(bare: nn.Module) -> None:
    for prefix, _, module in names.walk(bare):
        for name in _leftovers(module):
            raise ValueError(
                f"{prefix}{name} of this {type(bare).__name__} was flattened by an FSDP wrapper "
                "around it. Pass the wrapped model, and choose a part of it with only= or "
                "statetree.tree.select."
            )
