"""`only=` and `skip=` of a save, and the error that lists every leaf that cannot be stored."""

import glob
import json
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..arrays.local import is_array
from ..errors import MismatchError
from ..live.capture import Scope
from ..sharding.ranks import ByRank, PerRank
from ..tree.codec import class_name, encode_key, encode_leaf
from ..tree.nodes import Children, children, descend, is_keyed, rebuild, unwrap
from ..tree.outline import printable
from ..tree.paths import Path, Selection, shown, text
from ..tree.plain import is_long
from ..tree.states import Group, OptimizerState, State
from ..tree.values import Doc
from .describe import source_of

_DROPPED: Any = object()
_SHOWN = 40


class _Walk:
    """Captures the selected part of a tree. With `faults`, it notes there what cannot be stored.

    What `skip` names is not opened, since its `state_dict` may be the very trouble.
    """

    def __init__(
        self, tree: Any, selection: Selection, faults: dict[Path, Exception] | None = None
    ) -> None:
        self.scope, self.selection, self.faults = Scope(tree), selection, faults
        self.unopened: list[tuple[Any, Path, bool]] = []
        self.hopeless: set[Path] = set()  # the nodes of which nothing can be stored

    def visit(self, node: Any, path: Path, in_state: bool, above: tuple[int, ...] = ()) -> Any:
        if self.selection.skips(path):
            self.unopened.append((node, path, in_state))
            return _DROPPED
        try:
            return self.open(unwrap(node), path, in_state, above)
        except (TypeError, ValueError) as error:
            if not self.selection.may_reach(path):
                return _DROPPED
            if self.faults is None:
                raise
            self.faults[path] = error
            self.hopeless.add(path)
            return None

    def open(self, node: Any, path: Path, in_state: bool, above: tuple[int, ...]) -> Any:
        if is_long(node) and (whole := self.selection.of_values(node, path)) is not None:
            return node if whole else _DROPPED
        state = (self.scope.stored_state_of if in_state else self.scope.state_of)(node)
        below = None if is_array(state) else children(state)
        if not below:
            if path not in self.selection:
                return _DROPPED
            if self.faults is not None and below is None and source_of(state, path) is None:
                encode_leaf(state, path)
            return state
        above = descend(node, path, above)
        in_state |= isinstance(state, State) and type(state) is not Group
        is_shared = isinstance(state, PerRank | ByRank)  # their values stand at their own path
        paths = {key: path if is_shared else (*path, key) for key in below}
        new = {k: self.visit(child, paths[k], in_state, above) for k, child in below.items()}
        kept = {key: child for key, child in new.items() if child is not _DROPPED}
        if not kept:
            return _DROPPED
        if self.faults is not None:
            for key in kept:
                encode_key(key, path)
            if path and len(kept) > _SHOWN and self.hopeless.issuperset(paths.values()):
                self.hopeless.add(path)
            return None
        if len(kept) == len(below) and all(kept[key] is below[key] for key in below):
            return state
        if isinstance(state, OptimizerState):
            kept = _with_names(state, kept)
        return _without(state, below, kept)


def _without(node: Any, below: Children, kept: Children) -> Any:
    """A node like `node` over the children `kept`. A list has `None` in the others' places."""
    if is_keyed(node) and isinstance(node, dict):
        return rebuild(node, kept)
    if isinstance(node, PerRank | ByRank) or (
        not isinstance(node, Mapping) and all(type(key) is int for key in below)
    ):
        kept = {key: kept.get(key) for key in below}
        if isinstance(node, PerRank | ByRank) or type(node).__module__ in (
            "builtins",
            "collections",
        ):
            return rebuild(node, kept)
    return Group(kept, {"class": class_name(type(node))})


def _with_names(optimizer: OptimizerState, kept: Children) -> Children:
    """What is `kept` of an optimizer, and its groups' names, without which it cannot be read."""
    groups = children(optimizer.get("param_groups"))
    if groups is None or "state" not in optimizer:
        return kept
    chosen = children(kept.get("param_groups")) or {}
    named = [
        {**(chosen.get(i) or {}), "params": group["params"]} if is_keyed(group) else group
        for i, group in groups.items()
    ]
    parts: dict[Hashable, Any] = {"state": Group()}
    return parts | kept | {"param_groups": named}


def select(tree: Any, selection: Selection) -> tuple[Any, Doc]:
    """The selected part of `tree`, captured; and this rank's message for `require_used`."""
    walk = _Walk(tree, selection)
    chosen = walk.visit(tree, (), False)
    for node, path, in_state in walk.unopened:  # as in a restore, a glob may repeat another
        if not selection.used.issuperset(selection.globs):
            with suppress(Exception):
                walk.open(unwrap(node), path, in_state, ())
    message = [selection.globs, sorted(selection.used), chosen is not _DROPPED]
    return ({} if chosen is _DROPPED else chosen), message


def require_used(messages: Sequence[Doc]) -> None:
    """Raise for a glob that matches on no rank, and if no rank has anything left."""
    sent = [message for message in messages if message]
    used = {each for _, matched, _ in sent for each in matched}
    if unused := dict.fromkeys(each for globs, *_ in sent for each in globs if each not in used):
        raise MismatchError(
            f"{', '.join(map(repr, unused))} {'match' if len(unused) > 1 else 'matches'} no path "
            "of the tree; nothing was saved. A glob covers the whole path, as in "
            '"model/lm_head.*", and * matches any text.'
        )
    if len(sent) == len(messages) and not any(is_left for *_, is_left in sent):
        raise MismatchError("only= and skip= leave nothing to save.")


def unstorable(tree: Any, selection: Selection) -> Exception | None:
    """One error for all that cannot be stored of `tree`, if that can be told leaf by leaf."""
    faults: dict[Path, Exception] = {}
    walk = _Walk(tree, selection, faults)
    walk.visit(tree, (), False)
    if not faults or () in faults:
        return None
    tops = (next(p[:n] for n in range(len(p) + 1) if p[:n] in walk.hopeless) for p in faults)
    globs = dict.fromkeys([*selection.skipped, *(glob.escape(text(path)) for path in tops)])
    skip = f"skip=[{', '.join(json.dumps(each, ensure_ascii=False) for each in globs)}]"
    lines = [_line(path, error) for path, error in list(faults.items())[:_SHOWN]]
    kind = TypeError if any(isinstance(e, TypeError) for e in faults.values()) else ValueError
    if len(faults) == 1:
        return kind(f"{lines[0]} To leave it out, pass {skip}.")
    lines += [f"... and {len(faults) - _SHOWN:,} more"] * (len(faults) > _SHOWN)
    head = f"{len(faults):,} leaves cannot be stored; nothing was saved."
    return kind("\n  ".join([head, *lines]) + f"\nTo leave them out, pass {skip}.")


def _line(path: Path, error: Exception) -> str:
    why = str(error)
    return printable(why if why.startswith(shown(path)) else f"{shown(path)}: {why}")
