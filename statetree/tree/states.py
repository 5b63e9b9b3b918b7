"""Typed nodes: what models, optimizers and other live objects become in a tree."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from typing import Any, ClassVar, NoReturn, Self

from .. import late
from ..sharding.ranks import Policy
from .paths import Path


class State(dict[Any, Any]):
    """A read-only dict with facts about itself (`meta`) and about each child (`notes`).

    Both hold JSON values and are saved with the node. It is a real dict because parts of PyTorch,
    such as `functional_call`, take no other mapping. `copy()` gives a plain dict to edit.
    """

    tag: ClassVar[str]

    def __init__(
        self,
        children: Mapping[Any, Any] | None = None,
        meta: Mapping[str, Any] | None = None,
        notes: Mapping[Any, Any] | None = None,
    ) -> None:
        super().__init__(children or ())
        self.meta = dict(meta or {})
        self.notes = {key: note for key, note in (notes or {}).items() if key in self}

    @property
    def data(self) -> Mapping[Any, Any]:
        return self

    def with_children(self, children: Mapping[Any, Any]) -> Self:
        """A node of the same type and with the same facts, over other children."""
        return type(self)(children, self.meta, self.notes)

    def policy(self, path: Path) -> Policy:
        """What it means if the array at `path`, counted from this node, differs between ranks."""
        return "same"

    def __missing__(self, key: Hashable) -> NoReturn:
        keys = {str(k): k for k in self}
        near = get_close_matches(str(key), keys) or [k for k in keys if str(key) in k][:3]
        if (parts := str(key).split("/"))[1:] and parts[0] in keys:
            hint = f"for a path, index key by key: {''.join(f'[{part!r}]' for part in parts)}"
        elif near:
            hint = f"did you mean {' or '.join(repr(keys[k]) for k in near)}?"
        else:
            listed = ", ".join(map(repr, islice(self, 8))) + ", ..." * (len(self) > 8)
            hint = f"the keys are {listed}" if self else "it is empty"
        raise KeyError(f"no key {key!r}; {hint}")

    def _refuse_change(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"This {type(self).__name__} is read-only. Edit it with statetree.tree's functions, "
            "or call .copy() for a plain dict."
        )

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = _refuse_change

    def update(self, *other: Any, **more: Any) -> None:
        """Replace values under existing keys, as `functional_call` does with a module's buffers."""
        new = dict(*other, **more)
        if new.keys() - self.keys():
            self._refuse_change()
        super().update(new)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.copy(),), vars(self)  # pickle would set the items one by one

    def __repr__(self) -> str:
        return str(late.module("tree.outline").outline(self))

    def _repr_html_(self) -> str:
        return str(late.module("view.html").tree_html(self))


# In a `Group`'s meta, for a save by DCP's rules: the ranks' dicts are united at every depth, and
# whatever else differs is kept for each rank.
UNITED = "united"


class Group(State):
    """A read-only dict: one of a lazy tree, or the per-parameter part of an `OptimizerState`.

    `meta` names the container that it was saved from, which loading turns it back into.
    """

    tag = "group"


@dataclass(frozen=True)
class Member:
    """What ties one entry of a `ModelState` to the live module. Never saved.

    `leaf` is the array to fill. `parameter` is what an optimizer holds for it, if anything: the
    leaf itself, or a flat parameter that several members share. In that case `part` gives this
    member's `Shard` of any tensor that is laid out like the parameter. `changed` is called once a
    restore has filled the leaf without the module's knowledge.
    """

    leaf: Any
    parameter: Any = None
    part: Callable[[Any], Any] | None = None
    changed: Callable[[], None] | None = None


class ModelState(State):
    """A model's parameters, buffers and extra state, under the names of the bare module.

    It is a read-only dict, and a pytree node to `torch.utils._pytree`, optree and `jax.tree`, so
    it serves wherever a state dict does: in `load_state_dict`, `torch.func` and Optax.
    """

    tag = "model"  # a child's note is "parameter", "frozen", "buffer" or "extra"

    def __init__(
        self,
        children: Mapping[Any, Any] | None = None,
        meta: Mapping[str, Any] | None = None,
        notes: Mapping[Any, Any] | None = None,
        members: Mapping[str, Member] | None = None,
    ) -> None:
        super().__init__(children, meta, notes)
        self.members = dict(members or {})

    def with_children(self, children: Mapping[Any, Any]) -> Self:
        members = {k: m for k, m in self.members.items() if children.get(k) is self[k]}
        return type(self)(children, self.meta, self.notes, members)

    def update(self, *other: Any, **more: Any) -> None:
        before = self.with_children(self)
        super().update(*other, **more)
        self.members = before.with_children(self).members

    @property
    def _metadata(self) -> dict[str, Any] | None:
        """The modules' versions, where `load_state_dict` looks for them."""
        versions = self.meta.get("versions")
        return versions and {name: dict(version) for name, version in versions.items()}

    def trainable(self) -> "ModelState":
        """Only the parameters that require a gradient: all that LoRA needs to save."""
        return self.with_children({k: self[k] for k in self if self.notes.get(k) == "parameter"})

    def policy(self, path: Path) -> Policy:
        if self.notes.get(path[0]) in ("buffer", "extra"):
            return "small"
        return "declared" if self.meta.get("replicated") else "same"


class OptimizerState(State):
    """An optimizer's `["state"][name][key]` and `["param_groups"]`, with names for positions.

    It is a read-only dict and a pytree node, and `optimizer.load_state_dict` takes it.
    """

    # The notes of `["state"]` give each parameter's shape and dtype, and each entry's role.
    tag = "optimizer"
    # The parameters whose state, if they have any, only other ranks hold. Never saved.
    _elsewhere: frozenset[Hashable] = frozenset()

    def with_children(self, children: Mapping[Any, Any]) -> Self:
        node = super().with_children(children)
        if children.get("state") is not None:
            node._elsewhere = self._elsewhere
        return node

    def policy(self, path: Path) -> Policy:
        if path[0] == "state" and len(path) > 1:
            note = getattr(self["state"], "notes", {}).get(path[1], {})
            if "sharding" in note:
                return "local"
        return "declared" if self.meta.get("replicated") else "same"


class ObjectState(State):
    """What an object's `state_dict()` returned. If that is no dict, it is the child "value"."""

    tag = "object"

    @staticmethod
    def of(state: Any, meta: Mapping[str, Any]) -> "ObjectState":
        if type(state) is dict:
            return ObjectState(state, meta)
        if isinstance(state, dict) and not isinstance(state, State):
            versions = getattr(state, "_metadata", None)
            return ObjectState(state, {**meta, **({"versions": versions} if versions else {})})
        return ObjectState({"value": state}, {**meta, "boxed": True})

    def unwrap(self) -> Any:
        """The state as `load_state_dict` takes it."""
        if self.meta.get("boxed"):
            return self["value"]
        return versioned(self, self.meta["versions"]) if "versions" in self.meta else dict(self)

    def policy(self, path: Path) -> Policy:
        return "object"


def versioned(entries: Mapping[Any, Any], versions: Mapping[str, Any]) -> dict[Any, Any]:
    """A state dict that carries its modules' versions where PyTorch looks for them."""
    state = OrderedDict(entries)
    state._metadata = OrderedDict(versions)  # type: ignore[attr-defined]
    return state
