"""Gives every rank the entries of a dict that any rank has, and moves arrays between shardings.

Structure and plain values travel as JSON through the call. Array data goes from rank to rank, one
leaf at a time, so a rank holds no more than what it had and what it is meant to get.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from statetree.extend import (
    CLASSES,
    Array,
    Box,
    BoxSharding,
    ByRank,
    Call,
    Doc,
    Group,
    LocalArray,
    ObjectState,
    Path,
    PerRank,
    Shape,
    Shard,
    Sharding,
    Source,
    Spec,
    StateTreeError,
    World,
    as_local,
    as_source,
    cached_property,
    decode,
    dtype_name,
    dumps,
    empty_like,
    encode,
    fill_array,
    from_host,
    has_data,
    is_array,
    join_background_save,
    load,
    rank_text,
    rebuild,
    shown,
    transform,
    unflatten,
    ungroup,
    walk,
)

from ..pytorch import process
from ..pytorch.devices import synchronize
from ..pytorch.tensors import from_numpy, to_numpy

# The parts of a dict that a rank has or lacks as a whole, by their paths.
Items = dict[Path, Any]
# Gives the new array for a path, placed as it is wanted.
Make = Callable[[Path, Spec], Any]


class RemoteArray(Source):
    """An array that only other ranks have."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.shape, self.dtype = spec, spec.shape, spec.dtype

    def lacks(self, box: Box) -> bool:
        return True

    def read(self, box: Box, into: Array) -> None:
        raise ValueError(f"This rank holds no part of an array {self.spec}.")


def for_this_rank(tree: Any) -> Any:
    """`tree` in plain containers, with this rank's value wherever ranks saved different ones."""

    def own_value(_: Path, node: Any) -> Any:
        if isinstance(node, PerRank):
            return for_this_rank(node.value)
        loaded = load(node) if isinstance(node, ByRank | ObjectState) else node
        if isinstance(loaded, ByRank):
            raise StateTreeError(
                f"This state holds a value for each of {len(node)} ranks, and there is another "
                "number now. Leave it out with statetree.tree.select(state, skip=...)."
            )
        return loaded.value if isinstance(loaded, PerRank) else loaded

    def build(node: Any, new: dict[Hashable, Any]) -> Any:
        return ungroup(node, new, CLASSES) if isinstance(node, Group) else rebuild(node, new)

    whole = PerRank | ByRank | ObjectState
    return transform(tree, own_value, lambda node: isinstance(node, whole), build=build)


@dataclass(frozen=True)
class GatheredItems:
    """The items of all ranks. `uneven` has each array that is not whole on every rank."""

    call: Call
    items: Items
    uneven: dict[str, Spec]

    @staticmethod
    def gather(call: Call, mine: Items) -> "GatheredItems":
        """Every rank keeps its own items, and gets the first rank's for those that it lacks."""
        forms = {label: _form(path, leaf) for label, (path, leaf) in _arrays(mine).items()}
        if len(call.world.ranks) == 1:
            return GatheredItems(call, mine, {})

        def array(leaf: Any, path: Path, _: object) -> Doc:
            return {"type": "array", "form": forms[repr(path)][:2]} if is_dense(leaf) else None

        docs = [[encode(key), encode(item, array, key)] for key, item in mine.items()]
        joined, uneven = call.all_reduce([docs, forms], partial(_join, call.world.ranks))
        items = {}
        for path, doc in ((decode(key), doc) for key, doc in joined):
            theirs = partial(decode, doc, lambda array: RemoteArray(Spec(*array["form"])))
            items[path] = mine[path] if path in mine else for_this_rank(theirs())
        specs = {k: Spec(shape, dtype, Sharding.from_json(at)) for k, shape, dtype, at in uneven}
        return GatheredItems(call, items, specs)

    def redistribute(self, make: Make, group: "dist.ProcessGroup | None", keep: bool) -> Items:
        """The items with new arrays from `make`. With `keep`, one that serves as it is stays."""
        call, arrays = self.call, _arrays(self.items)
        if absent := self.uneven.keys() - arrays.keys():
            raise StateTreeError(f"Only some ranks have an array at {min(absent)}.")
        targets, wanted = {}, {}
        for label, (path, leaf) in arrays.items():
            if keep and label not in self.uneven and sharding_of(leaf) is None:
                continue
            spec = as_source(leaf, path).spec
            targets[label] = make(path, Spec(spec.shape, spec.dtype))
            if label in self.uneven:
                want = sharding_of(targets[label])
                serves = want == sharding_of(leaf) and not isinstance(leaf, RemoteArray)
                wanted[label] = [want and want.to_json(), serves]
        # Whatever else can fail has failed by the end of this round, before a rank waits for data.
        moves = call.all_reduce([wanted], self._moves)
        synchronize()  # for the arrays that were just made, too
        peers = PointToPoint(call.world.rank, call.world.ranks, group)
        if moves:
            peers.connect()
        for label, want in moves.items():
            source = as_source(arrays[label][1])
            peers.move(
                source, self.uneven[label], as_local(targets[label]), Sharding.from_json(want)
            )
            call.progress()
        if peers.error:
            raise peers.error
        for label in [label for label in targets if label not in moves]:
            leaf = arrays[label][1]
            serves = keep and sharding_of(leaf) == sharding_of(targets[label])
            targets[label] = leaf if serves else _copy(leaf, targets[label])
            call.progress()
        return {
            root: transform(item, lambda path, leaf: targets.get(repr(path), leaf), path=root)
            for root, item in self.items.items()
        }

    def _moves(self, messages: list[list[Doc]]) -> Doc:
        """Where each array that has to move is wanted."""
        senders, moves = _senders(self.call.world.ranks, [wanted for (wanted,) in messages]), {}
        for label, spec in self.uneven.items():
            if not all(wanted[label][1] for wanted, _ in senders):
                moves[label] = _union([(w[label][0], who) for w, who in senders], spec.shape)
        return moves


def _arrays(items: Items) -> dict[str, tuple[Path, Any]]:
    """Each array with its path, under a label that ranks can exchange."""
    leaves = (found for root, item in items.items() for found in walk(item, path=root))
    return {repr(path): (path, leaf) for path, leaf in leaves if is_dense(leaf)}


def _form(path: Path, leaf: Any) -> Doc:
    if not has_data(leaf):
        raise ValueError(f"{shown(path)} is on the meta device, so it has no data.")
    if isinstance(leaf, Shard) and leaf.sharding is None:
        raise TypeError(f"{shown(path)} is a Shard without a sharding; go through a checkpoint.")
    spec, sharding = as_source(leaf, path).spec, sharding_of(leaf)
    return [list(spec.shape), dtype_name(spec.dtype), sharding and sharding.to_json(), shown(path)]


def _senders(ranks: Sequence[int], docs: Sequence[Doc]) -> list[tuple[Doc, list[int]]]:
    """Each distinct message, with the ranks that sent it."""
    senders: dict[int, tuple[Doc, list[int]]] = {}
    for rank, doc in zip(ranks, docs, strict=True):
        senders.setdefault(id(doc), (doc, []))[1].append(rank)
    return list(senders.values())


def _join(ranks: Sequence[int], messages: list[list[Doc]]) -> Doc:
    """The first rank's version of every item, and where the uneven arrays are."""
    items: dict[bytes, Doc] = {}
    for docs, _ in _senders(ranks, [docs for docs, _ in messages]):
        for key, doc in docs:
            items.setdefault(dumps(key), [key, doc])
    senders, uneven = _senders(ranks, [forms for _, forms in messages]), []
    for label in dict.fromkeys(label for forms, _ in senders for label in forms):
        found = [(forms[label], who) for forms, who in senders if label in forms]
        if len(found) == len(senders) and all(form[2] is None for form, _ in found):
            continue
        shape, dtype, _, where = found[0][0]
        if any(form[:2] != [shape, dtype] for form, _ in found):
            raise StateTreeError(f"Ranks disagree on the shape or dtype of {where}.")
        shardings = [(form[2], who) for form, who in found]
        _require_holders(shardings, tuple(shape), where)
        uneven.append([label, shape, dtype, _union(shardings, tuple(shape))])
    return [list(items.values()), uneven]


def _require_holders(shardings: Sequence[tuple[Doc, list[int]]], shape: Shape, where: str) -> None:
    present: dict[Sharding, set[int]] = {}
    for doc, who in shardings:
        if doc:
            present.setdefault(Sharding.from_json(doc), set()).update(who)
    for sharding, ranks in present.items():
        if absent := [rank for rank in ranks_of(sharding) - ranks if sharding.boxes(shape, rank)]:
            raise StateTreeError(
                f"{where} is sharded, but its part on {rank_text(sum(1 << r for r in absent))} is "
                "missing. Every rank must pass its own."
            )


def _union(shardings: Sequence[tuple[Doc, list[int]]], shape: Shape) -> Doc:
    """The ranks' shardings as one. They differ where each rank knows only its own sub-mesh."""
    first = shardings[0][0]
    if first and all(doc == first for doc, _ in shardings):
        return first
    boxes: dict[int, Any] = {}
    for doc, who in shardings:
        sharding = doc and Sharding.from_json(doc)
        boxes |= {r: sharding.boxes(shape, r) if sharding else [Box.whole(shape)] for r in who}
    return BoxSharding(boxes).to_json()


def _copy(leaf: Any, target: Any) -> Any:
    source = as_source(leaf)
    if isinstance(source, LocalArray) and source.spec.sharding == sharding_of(target):
        if next(source.coded(Box.whole(source.spec.shape)), None):
            target = empty_like(leaf)  # low-bit state keeps its codes
    fill_array(target, source)
    return target


def sharding_of(leaf: Any) -> Sharding | None:
    """How an array in memory is spread over ranks. Every rank can read all of a lazy one."""
    if not is_dense(leaf) or isinstance(leaf, Source):
        return None
    return as_local(leaf).spec.sharding


def is_dense(leaf: object) -> bool:
    return is_array(leaf) and not getattr(leaf, "is_sparse", False)


def ranks_of(sharding: Any) -> frozenset[int]:
    if isinstance(sharding, BoxSharding):
        return frozenset(rank for rank, _ in sharding.by_rank)
    return frozenset(sharding.mesh.ranks.ravel().tolist())


@contextmanager
def collective(ranks: tuple[int, ...], name: str, timeout: float) -> Iterator[Call]:
    """A call among `ranks`, or of this process alone, in which all return or all raise."""
    if len(ranks) > 1:
        join_background_save()  # calls among the same ranks must not overlap
    world = process.world_of(ranks) if len(ranks) > 1 else World(_rank(), (_rank(),))
    try:
        with Call(world, name, timeout) as call, torch.no_grad():
            yield call
            call.barrier()
    except TimeoutError as error:  # these functions have no collective=False to advise
        raise TimeoutError(str(error).partition("; to act on")[0].rstrip(".") + ".") from None


def _rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


@dataclass
class PointToPoint:
    """Sends boxes between `ranks`. A failed read is kept in `error`, so that no peer hangs."""

    rank: int
    ranks: Sequence[int]
    group: "dist.ProcessGroup | None"
    error: Exception | None = None

    @cached_property
    def _is_whole_group(self) -> bool:
        return len(self.ranks) == dist.get_world_size(self.group)

    def connect(self) -> None:
        """NCCL sets a group up in its first call, which hangs unless all of its ranks make it."""
        if self._is_whole_group:
            dist.all_reduce(torch.zeros(1, device=self._device()), group=self.group)

    def routes(self, have: Spec, want: Sharding) -> Iterator[tuple[int, int, Box]]:
        """Each box that this rank sends or gets, as `(from, to, box)`, in the order of all."""
        shape, sharding = have.shape, have.sharding
        assert sharding is not None
        for region in sharding.touching(shape, Box.whole(sharding.space(shape))):
            holders = sharding.holders(shape, region)
            boxes = [box for box, _ in unflatten(region, shape)] if sharding.flat else [region]
            for to in self.ranks if self.rank in holders else (self.rank,):
                sender = to if to in holders else holders[to % len(holders)]
                if self.rank in (sender, to):
                    wanted = want.boxes(shape, to)
                    shared = (box.intersect(other) for box in boxes for other in wanted)
                    yield from ((sender, to, box) for box in shared if box)

    def move(self, source: Source, have: Spec, target: LocalArray, want: Sharding) -> None:
        operations, arriving = [], []
        outgoing: dict[Box, torch.Tensor] = {}
        for sender, to, box in self.routes(have, want):
            if sender == to:
                _put(target, box, self._read(source, box))
            elif sender == self.rank:
                if box not in outgoing:
                    values = np.ascontiguousarray(self._read(source, box)).reshape(-1)
                    outgoing[box] = from_numpy(values.view(np.uint8)).to(self._device())
                operations.append(dist.P2POp(dist.isend, outgoing[box], to, self.group))
            else:
                size = box.size * have.dtype.itemsize
                arriving.append((box, torch.empty(size, dtype=torch.uint8, device=self._device())))
                operations.append(dist.P2POp(dist.irecv, arriving[-1][1], sender, self.group))
        if self._is_whole_group and operations:
            started = dist.batch_isend_irecv(operations)
        else:
            # One by one they connect just the two ranks, and cannot deadlock: all keep one order.
            started = [each.op(each.tensor, each.peer, self.group) for each in operations]
        for work in started:
            work.wait()
        for box, data in arriving:
            _put(target, box, to_numpy(data.cpu()).view(have.dtype).reshape(box.shape))

    def _read(self, source: Source, box: Box) -> Array:
        try:
            return source.take(box)
        except Exception as error:
            self.error = self.error or error
            return np.zeros(box.shape, source.spec.dtype)

    def _device(self) -> torch.device:
        config = dist.get_backend_config(self.group)  # such as "cpu:gloo,cuda:nccl"
        bound = getattr(self.group or dist.group.WORLD, "bound_device_id", None)
        if bound is not None and "cpu:" not in config:
            return bound  # type: ignore[no-any-return]
        return torch.device("cpu" if "cpu:" in config else config.partition(":")[0])


def _put(target: LocalArray, box: Box, values: Array) -> None:
    for mine, data in target.boxes():
        if both := box.intersect(mine):
            from_host([(values[both.index(box)], data[both.index(mine)])])
