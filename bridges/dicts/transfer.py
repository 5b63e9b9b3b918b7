"""Gives every rank the entries of a dict that any rank has, and moves arrays between shardings.

Structure and plain values travel as JSON through the call. Array data goes from rank to rank, one
leaf at a time, so a rank holds no more than what it had and what it is meant to get.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from statetree.arrays import pump
from statetree.arrays.held import Held, as_source, empty_like, has_data, hold
from statetree.arrays.source import Array, Source
from statetree.checkpoint.call import Call
from statetree.checkpoint.restore import load
from statetree.errors import StateTreeError
from statetree.plan.merge import rank_text
from statetree.registry import CLASSES, require_kind
from statetree.sharding.box import Box, unflatten
from statetree.sharding.dtypes import dtype_name
from statetree.sharding.ranks import ByRank, PerRank
from statetree.sharding.shardings import BoxSharding, Sharding
from statetree.sharding.spec import Shard, Spec
from statetree.tree import codec
from statetree.tree.nodes import children, rebuild, walk
from statetree.tree.paths import Path, shown
from statetree.tree.states import Group, ObjectState
from statetree.tree.values import Doc, dumps

from ..pytorch.flat_state import mapped
from ..pytorch.tensors import from_numpy, to_numpy
from .subject import is_dense, sharding_of

# The parts of a dict that a rank has or lacks as a whole, by their paths.
Items = dict[Path, Any]
# Gives the new array for a path, placed as it is wanted.
Make = Callable[[Path, Spec], Any]


class Elsewhere(Source):
    """An array that only other ranks have."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.shape, self.dtype = spec, spec.shape, spec.dtype

    def lacks(self, box: Box) -> bool:
        return True

    def read(self, box: Box, into: Array) -> None:
        raise ValueError(f"This rank holds no part of an array {self.spec}.")


def settled(node: Any) -> Any:
    """`node` in plain containers, with this rank's value wherever ranks saved different ones."""
    if isinstance(node, PerRank):
        return settled(node.value)
    if isinstance(node, ByRank | ObjectState):
        loaded = load(node)
        if isinstance(loaded, ByRank):
            raise StateTreeError(
                f"This state holds a value for each of {len(node)} ranks, and there is another "
                "number now. Leave it out with statetree.tree.select(state, skip=...)."
            )
        return loaded.value if isinstance(loaded, PerRank) else loaded
    below = children(node)
    if below is None:
        return node
    new = {key: settled(child) for key, child in below.items()}
    return codec.ungroup(node, new, CLASSES) if isinstance(node, Group) else rebuild(node, new)


@dataclass(frozen=True)
class Pool:
    """The items of all ranks. `uneven` has each array that is not whole on every rank."""

    call: Call
    items: Items
    uneven: dict[str, Spec]

    @staticmethod
    def of(call: Call, mine: Items) -> "Pool":
        """Every rank keeps its own items, and gets the first rank's for those that it lacks."""
        forms = {
            repr(path): _form(path, leaf)
            for root, item in mine.items()
            for path, leaf in walk(item, path=root)
            if is_dense(leaf)
        }
        if len(call.world.ranks) == 1:
            return Pool(call, mine, {})

        def array(leaf: Any, path: Path, _: object) -> Doc:
            return {"type": "array", "form": forms[repr(path)][:2]} if is_dense(leaf) else None

        docs = [
            [codec.encode(path), codec.encode(item, array, path)] for path, item in mine.items()
        ]
        joined, uneven = call.agree([docs, forms], partial(_join, call.world.ranks))
        items = {}
        for path, doc in ((codec.decode(key), doc) for key, doc in joined):
            theirs = partial(codec.decode, doc, lambda array: Elsewhere(Spec(*array["form"])))
            items[path] = mine[path] if path in mine else settled(theirs())
        specs = {k: Spec(shape, dtype, Sharding.from_json(at)) for k, shape, dtype, at in uneven}
        return Pool(call, items, specs)

    def arrange(self, make: Make, group: Any, keep: bool) -> Items:
        """The items with each array as `make` wants it. With `keep`, one that serves is not copied."""
        leaves = {
            repr(path): (path, leaf)
            for root, item in self.items.items()
            for path, leaf in walk(item, path=root)
            if is_dense(leaf)
        }
        new, moves = {}, {}
        for label, (path, leaf) in leaves.items():
            source = as_source(leaf, path)
            if keep and label not in self.uneven and sharding_of(leaf) is None:
                continue
            target = make(path, Spec(source.spec.shape, source.spec.dtype))
            have = self.uneven[label].sharding if label in self.uneven else sharding_of(leaf)
            if label in self.uneven and have != sharding_of(target):
                new[label], moves[label] = target, source
            elif not keep or isinstance(leaf, Elsewhere) or have != sharding_of(target):
                new[label] = _copy(leaf, source, target)
            self.call.progress()
        if absent := self.uneven.keys() - leaves.keys():
            raise StateTreeError(f"Only some ranks have an array at {min(absent)}.")
        self.call.agree()  # whatever can fail has failed before any rank waits for data
        link = _Link(self.call.world.rank, self.call.world.ranks, group)
        for label, spec in self.uneven.items():
            if label in moves:
                link.move(moves[label], spec, hold(new[label]))
                self.call.progress()
        if link.error:
            raise link.error
        return {
            root: mapped(item, lambda path, leaf: new.get(repr(path), leaf), root)
            for root, item in self.items.items()
        }


def _form(path: Path, leaf: Any) -> Doc:
    if not has_data(leaf):
        raise ValueError(f"{shown(path)} is on the meta device, so it has no data.")
    if isinstance(leaf, Shard) and leaf.sharding is None:
        raise TypeError(f"{shown(path)} is a Shard without a sharding; go through a checkpoint.")
    spec, sharding = as_source(leaf, path).spec, sharding_of(leaf)
    return [list(spec.shape), dtype_name(spec.dtype), sharding and sharding.to_json(), shown(path)]


def _join(ranks: Sequence[int], messages: list[list[Doc]]) -> Doc:
    """The first rank's version of every item, and where the uneven arrays are."""
    items: dict[bytes, Doc] = {}
    for docs in {id(docs): docs for docs, _ in messages}.values():
        for key, doc in docs:
            items.setdefault(dumps(key), [key, doc])
    senders: dict[int, tuple[Doc, list[int]]] = {}
    for rank, (_, forms) in zip(ranks, messages, strict=True):
        senders.setdefault(id(forms), (forms, []))[1].append(rank)
    uneven = []
    for label in dict.fromkeys(label for forms, _ in senders.values() for label in forms):
        found = [(forms[label], who) for forms, who in senders.values() if label in forms]
        shape, dtype, sharding, where = found[0][0]
        present = {rank for _, who in found for rank in who}
        if len(present) == len(ranks) and all(form[2] is None for form, _ in found):
            continue
        if any(form != found[0][0] for form, _ in found):
            raise StateTreeError(f"Ranks disagree on the shape, dtype or sharding of {where}.")
        if sharding is None:
            whole = [Box.whole(tuple(shape))]
            sharding = BoxSharding(dict.fromkeys(present, whole)).to_json()
        elif len(present) < len(ranks):
            _require_holders(
                Sharding.from_json(sharding), tuple(shape), set(ranks) - present, where
            )
        uneven.append([label, shape, dtype, sharding])
    return [list(items.values()), uneven]


def _require_holders(sharding: Sharding, shape: Any, lacking: set[int], where: str) -> None:
    if absent := sum(1 << rank for rank in lacking if sharding.boxes(shape, rank)):
        raise StateTreeError(
            f"{where} is sharded, but its part on {rank_text(absent)} is missing. Every rank must "
            "pass its own."
        )


def _copy(leaf: Any, source: Source, target: Any) -> Any:
    whole = Box.whole(source.spec.shape)
    if isinstance(source, Held) and source.spec.sharding == sharding_of(target):
        if next(source.coded(whole), None):
            target = empty_like(leaf)  # low-bit state keeps its codes
    pump.run(hold(target).fill(source, lambda: None))
    return target


@dataclass
class _Link:
    """Moves arrays between `ranks`. A failed read is kept in `error`, so that no peer hangs."""

    rank: int
    ranks: Sequence[int]
    group: Any
    error: Exception | None = None

    def routes(self, have: Spec, want: Sharding | None) -> Iterator[tuple[int, int, Box]]:
        """Each box that this rank sends or gets, as `(from, to, box)`, in one order on all ranks."""
        shape, sharding = have.shape, have.sharding
        assert sharding is not None
        for region in sharding.touching(shape, Box.whole(sharding.space(shape))):
            holders = sharding.holders(shape, region)
            boxes = [box for box, _ in unflatten(region, shape)] if sharding.flat else [region]
            for to in self.ranks if self.rank in holders else (self.rank,):
                sender = to if to in holders else holders[to % len(holders)]
                if self.rank in (sender, to):
                    wanted = want.boxes(shape, to) if want else [Box.whole(shape)]
                    shared = (box.intersect(other) for box in boxes for other in wanted)
                    yield from ((sender, to, box) for box in shared if box)

    def move(self, source: Source, have: Spec, target: Held) -> None:
        operations, arriving = [], []
        outgoing: dict[Box, torch.Tensor] = {}
        for sender, to, box in self.routes(have, target.spec.sharding):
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
        for work in dist.batch_isend_irecv(operations) if operations else ():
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
        return torch.device("cpu" if "cpu:" in config else config.partition(":")[0])


def _put(target: Held, box: Box, values: Array) -> None:
    for mine, data in target.boxes():
        if both := box.intersect(mine):
            require_kind(data).put(data[both.index(mine)], values[both.index(box)])
