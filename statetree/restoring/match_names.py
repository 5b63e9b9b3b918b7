"""Finds the target's names for keys that were saved in another library's way."""

from collections.abc import Hashable
from typing import Any

from ..tree.nodes import Children
from ..tree.states import Group


def keyed_like(target: Any, below: Children, source: Any, saved: Children) -> Children:
    """`saved`, the children of `source`, under the keys that `target` has for them."""
    if type(source) in (list, tuple) and isinstance(target, tuple) and hasattr(target, "_fields"):
        fields: dict[Hashable, Hashable] = dict(enumerate(below))
        return {fields.get(key, key): child for key, child in saved.items()}
    if below and isinstance(source, Group) and source.meta.get("text_keys"):
        mine = {str(key): key for key in below}
        return {mine.get(str(key), key): child for key, child in saved.items()}
    return saved
