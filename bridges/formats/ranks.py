"""Joins the trees that ranks saved, each to a file of its own, into one lazy tree."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from statetree.extend import (
    Box,
    ByRank,
    CorruptError,
    Group,
    Opaque,
    Path,
    Source,
    State,
    StateTreeError,
    children,
    cover_fault,
    first_few,
    rebuild,
    same_values,
    shown,
    walk,
)

from ..layouts import FLAT_PARAM
from .arrays import Pieces, Strided
from .flat import Unnamed

_SMALL = 1 << 20  # an array that may stand for the other ranks' at another world size
_ABSENT: Any = object()


def join(trees: Sequence[Any], names: Sequence[str]) -> Any:
    """Shards become whole arrays, and whatever else differs between the trees is kept by rank."""
    savers = [next((p.saver for p in _leaves(t, Pieces) if p.saver), None) for t in trees]
    ranks = [saver[0] for saver in savers if saver]
    if len(ranks) == len(trees):
        twice = [name for name, rank in zip(names, ranks, strict=True) if ranks.count(rank) > 1]
        if twice:
            raise StateTreeError(
                f"One rank saved both {twice[0]} and another of {twice[1:4]}. Open the files of "
                "one save together, one for each rank."
            )
        trees = [trees[ranks.index(rank)] for rank in sorted(ranks)]  # "10" sorts before "2"
    count = max((saver[1] for saver in savers if saver), default=0)
    missing = sorted(set(range(count)) - set(ranks))
    advice = (
        f" It was saved one file a rank, and the files of ranks {missing[:8]} of {count} are "
        "missing: pass them all, as in statetree.open([files])."
    )
    return _Joiner(first_few(names, 1), advice * bool(missing)).join(trees, ())


class _Joiner:
    def __init__(self, where: str, advice: str) -> None:
        self._where, self._advice = where, advice

    def join(self, nodes: Sequence[Any], path: Path) -> Any:
        """`nodes` has what each rank holds at `path`."""
        present = [node for node in nodes if node is not _ABSENT]
        first = present[0]
        if all(isinstance(node, Pieces) for node in present):
            whole = self._whole(present, path)
            is_flat = (
                path and isinstance(path[-1], str) and path[-1].rpartition(".")[2] == FLAT_PARAM
            )
            return Unnamed("flat parameter", [whole], len(nodes)) if is_flat else whole
        if len(present) > 1 and all(type(node) is Opaque for node in present):
            return Opaque(first.name, first.why).opened_by(partial(self._contents, nodes, path))
        levels = [{} if node is _ABSENT else children(node) for node in nodes]
        is_dict = all(isinstance(node, Mapping) for node in present)
        if None in levels or not (is_dict or _are_alike_lists(present)):
            return self._by_rank(nodes, path)
        below: dict[Any, Any] = {}
        for key in dict.fromkeys(chain.from_iterable(levels)):  # type: ignore[arg-type]
            if key == "state" and _is_split_optimizer(present):
                states = [node["state"] for node in present]
                replica = partial(self._replica, states, (*path, key))
                below[key] = Unnamed("optimizer state, split by rank", states, len(nodes), replica)
            else:
                values = [(level or {}).get(key, _ABSENT) for level in levels]
                below[key] = self.join(values, (*path, key))
        return _lazy(first, below)

    def _replica(self, nodes: Sequence[Any], path: Path) -> Any:
        """What every rank holds, or None if they differ."""
        joined = self.join(nodes, path)
        leaves = walk(joined, lambda node: isinstance(node, ByRank))
        return None if any(isinstance(leaf, ByRank) for _, leaf in leaves) else joined

    def _contents(self, nodes: Sequence[Any], path: Path) -> Any:
        return self.join([node if node is _ABSENT else node.contents for node in nodes], path)

    def _whole(self, parts: list[Pieces], path: Path) -> Pieces:
        spec = parts[0].spec
        if other := next((part.spec for part in parts if part.spec != spec), None):
            raise StateTreeError(
                f"{self._where} are not the files of one save: {shown(path)} is {spec} in one "
                f"and {other} in another."
            )
        whole = Pieces(spec, [piece for part in reversed(parts) for piece in part.pieces.items()])
        whole.placed = parts[0].placed
        if spec.size and (fault := cover_fault(spec.shape, list(whole.pieces))):
            raise CorruptError(
                f"The shards of {shown(path)} in {self._where} {fault}.{self._advice}",
                [shown(path)],
            )
        return whole

    def _by_rank(self, nodes: Sequence[Any], path: Path) -> Any:
        values: list[Any] = []
        which: list[int | None] = []
        for node in nodes:
            place = next((i for i, value in enumerate(values) if _equal(value, node)), None)
            if place is None and node is not _ABSENT:
                place, values = len(values), [*values, node]
            which.append(place)
        values = [self.join([v], path) if _holds(v) and children(v) else v for v in values]
        if len(values) == 1:
            return values[0]
        is_small = all(leaf.spec.nbytes <= _SMALL for leaf in _leaves(values, Source))
        return ByRank(values, which, "small" if is_small else "own")


def _leaves(tree: Any, kind: Any) -> Any:
    return (leaf for _, leaf in walk(tree) if isinstance(leaf, kind))


def _holds(tree: Any, kind: Any = Source | Opaque) -> bool:
    return any(True for _ in _leaves(tree, kind))


def _are_alike_lists(nodes: list[Any]) -> bool:
    """Lists of plain values are compared whole."""
    if not all(type(node) is type(nodes[0]) and len(node) == len(nodes[0]) for node in nodes):
        return False
    return any(isinstance(item, Mapping) or _holds(item) for item in nodes[0])


def _is_split_optimizer(nodes: list[Any]) -> bool:
    """Whether these are `optimizer.state_dict()`s of FSDP1: flat slices, by position."""
    if len(nodes) < 2 or not all(isinstance(node.get("state"), Mapping) for node in nodes):
        return False
    states = [node["state"] for node in nodes]
    if "param_groups" not in nodes[0] or any(type(k) is not int for s in states for k in s):
        return False
    if not all(type(leaf) is Strided and leaf.ndim <= 1 for leaf in _leaves(states, Source)):
        return False
    return any(leaf.ndim for leaf in _leaves(states, Source))


def _equal(a: Any, b: Any) -> bool:
    if not (isinstance(a, Source) and isinstance(b, Source)):
        return not _holds([a, b], Source) and repr(a) == repr(b)
    if a.spec != b.spec:
        return False
    if isinstance(a, Strided) and isinstance(b, Strided) and a.storage.crc:
        views = {(x.storage.crc, x.storage.size, x.offset, x.strides, x.flags) for x in (a, b)}
        if len(views) == 1:
            return True  # without reading every rank's copy of a large array
    return same_values(a, b, [Box.whole(a.spec.shape)])


def _lazy(node: Any, below: dict[Any, Any]) -> Any:
    """A dict that holds arrays is a read-only `Group`, as in a checkpoint of our own."""
    if isinstance(node, State) or not isinstance(node, dict) or not _holds(below):
        return rebuild(node, below)
    meta: dict[str, Any] = {}
    if type(node) in (OrderedDict, Counter, defaultdict):
        meta["class"] = type(node).__name__
    if hasattr(node, "_metadata"):
        meta["versions"] = node._metadata
    return Group(below, meta)
