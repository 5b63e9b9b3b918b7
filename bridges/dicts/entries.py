"""A state as items that ranks can pool, and the parameter that each of its arrays follows."""

from collections.abc import Mapping
from typing import Any

from statetree.extend import Path, walk

from ..pytorch import flat_state
from .subject import Subject, is_dense
from .transfer import Items


def nested(items: Items) -> tuple[dict[Any, Any], dict[str, Any]]:
    """The entries and the meta of a state. The path of an item of the meta begins with None."""
    entries: dict[Any, Any] = {}
    for (first, *rest), item in items.items():
        if rest:
            entries.setdefault(first, {})[rest[0]] = item
        else:
            entries[first] = item
    return entries, entries.pop(None, {})


def counterparts(subject: Subject, items: Items, is_model: bool) -> dict[Path, Any]:
    """For the path of each array that is sharded like a tensor of the model, that tensor."""
    members = subject.state.members
    if is_model:
        return {(name,): member.leaf for name, member in members.items()}
    state: Mapping[Any, Any] = nested(items)[0].get("state", {})
    ours = {name: members[name].leaf for name in state if name in members}
    # A flat parameter's entry is cut up for all its members or for none.
    cut = flat_state.elementwise((ours[n].shape, state[n]) for n in ours if subject.part(n))
    return {
        ("state", name, *key): like
        for name, like in ours.items()
        for key, leaf in walk(state[name])
        if is_dense(leaf) and tuple(leaf.shape) == tuple(like.shape)
        if key in cut or not (subject.part(name) or key in flat_state.SCALARS)
    }
