"""What PyTorch's wrappers add to names, and how to take it out where there is only text to go by.

With a live module at hand, `bridges.pytorch.names` walks it instead, and has no doubt to settle.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")

# Each wrapper class, with the attribute under which it keeps the module that it wraps.
WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
_POSSIBLE = frozenset(WRAPPERS.values())
_CERTAIN = _POSSIBLE - {"module"}  # which may be a user's own name too


def without_wrappers(name: str, parts: Collection[str] = _CERTAIN) -> str:
    """A dotted name, less the `parts`: by default, those that only a wrapper can have added."""
    return ".".join(part for part in name.split(".") if part not in parts)


def is_wrapped(key: str) -> bool:
    """Whether a key of a state dict seems to have come from a model under a wrapper."""
    return key.startswith("module.") or without_wrappers(key) != key


def match_keys(keys: Iterable[Hashable], names: Collection[Hashable]) -> dict[Hashable, Hashable]:
    """Each of `keys` without what wrappers added, wherever that leaves no doubt among `names`.

    There is no module to walk here, and a user may call a child "module". So the same leading
    parts go from all keys, as many as make most keys fit. An inner part goes only if that is the
    one way to make its key fit.
    """
    found = {key: key for key in keys}
    split = {key: key.split(".") for key in found if isinstance(key, str)}
    if not any(_POSSIBLE.intersection(parts[:-1]) for parts in split.values()):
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


def match_versions(saved: Mapping[str, T], modules: Collection[str]) -> Mapping[str, T]:
    """The `saved` versions of a state dict's `_metadata`, under the names of the bare `modules`."""
    if all(name in modules for name in saved):
        return saved
    # A wrapper is listed before the module that it wraps, so the module's version stands.
    bare = {without_wrappers(name): version for name, version in saved.items()}
    if all(name in modules for name in bare):
        return bare
    bare = {without_wrappers(name, _POSSIBLE): version for name, version in saved.items()}
    keys = {name: without_wrappers(name, _POSSIBLE) for name in modules}
    return {name: bare[key] for name, key in keys.items() if key in bare}


def _bare(name: Hashable) -> Hashable:
    if not isinstance(name, str):
        return name
    module, _, last = name.rpartition(".")
    return without_wrappers(module, _POSSIBLE), last


def _leading(keys: list[list[str]], names: Collection[Hashable]) -> int:
    """How many parts to cut from the front of every key."""
    most = 0
    for column in zip(*(parts[:-1] for parts in keys), strict=False):
        if len(set(column)) > 1 or column[0] not in _POSSIBLE:
            break
        most += 1
    fits = [sum(".".join(parts[cut:]) in names for parts in keys) for cut in range(most + 1)]
    return fits.index(max(fits)) if fits.count(max(fits)) == 1 else 0
