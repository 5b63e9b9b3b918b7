"""Finds the target's names for keys that were saved in another library's way."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import Any

from ..tree.nodes import Children
from ..tree.states import Group

# What wrappers add to the keys of a state dict. Only "module" may be a user's own name too.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def keyed_like(target: Any, below: Children, source: Any, saved: Children) -> Children:
    """`saved`, the children of `source`, under the keys that `target` has for them."""
    if type(source) in (list, tuple) and isinstance(target, tuple) and hasattr(target, "_fields"):
        fields: dict[Hashable, Hashable] = dict(enumerate(below))
        return {fields.get(key, key): child for key, child in saved.items()}
    if below and isinstance(source, Group) and source.meta.get("text_keys"):
        mine = {str(key): key for key in below}
        return {mine.get(str(key), key): child for key, child in saved.items()}
    return saved


def unwrapped(keys: Iterable[Hashable], names: Collection[Hashable]) -> dict[Hashable, Hashable]:
    """Each of `keys` without what wrappers added, wherever that leaves no doubt among `names`.

    There is no module to walk here, and a user may call a child "module". So the same leading
    parts go from all keys, as many as make most keys fit. An inner part goes only if that is the
    one way to make its key fit.
    """
    found = {key: key for key in keys}
    split = {key: key.split(".") for key in found if isinstance(key, str)}
    if not any(_WRAPPERS.intersection(parts[:-1]) for parts in split.values()):
        return found
    cut = _leading(list(split.values()), names)
    found |= {key: ".".join(parts[cut:]) for key, parts in split.items()}
    free = defaultdict(list)
    for name in set(names) - set(found.values()):
        free[_bare(name)].append(name)
    strays = {key: _bare(name) for key, name in found.items() if name not in names}
    rivals = Counter(strays.values())
    for key, bare in strays.items():
        if rivals[bare] == len(free[bare]) == 1 and len(str(free[bare][0])) < len(str(found[key])):
            found[key] = free[bare][0]
    return found


def without_wrappers(prefix: str) -> str:
    """The name of a module, less every part that a wrapper may have added."""
    return ".".join(part for part in prefix.split(".") if part not in _WRAPPERS)


def _bare(name: Hashable) -> Hashable:
    if not isinstance(name, str):
        return name
    module, _, last = name.rpartition(".")
    return without_wrappers(module), last


def _leading(keys: list[list[str]], names: Collection[Hashable]) -> int:
    """How many parts to cut from the front of every key."""
    most = 0
    for column in zip(*(parts[:-1] for parts in keys), strict=False):
        if len(set(column)) > 1 or column[0] not in _WRAPPERS:
            break
        most += 1
    fits = [sum(".".join(parts[cut:]) in names for parts in keys) for cut in range(most + 1)]
    return fits.index(max(fits)) if fits.count(max(fits)) == 1 else 0
