"""torch.distributed.checkpoint: a pickled index, and files of `torch.save`d chunks end to end.

DCP keeps a flat list of leaves, and every dict key as text.
"""

import json
import re
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from typing import Any

from statetree.extend import (
    Array,
    Box,
    CodedPiece,
    CorruptError,
    Folder,
    Group,
    Job,
    Opaque,
    Path,
    Source,
    Spec,
    StateTreeError,
    cached_property,
    decode,
    dp_keys,
    is_flat_optimizer,
    nest_optimizer,
    run_jobs,
)

from . import pickles, torch_save
from .arrays import Foreign, Pieces, Storage
from .files import File
from .pickles import Record, Unreadable, name_of
from .tensors import dtype_of, shape_of

METADATA = ".metadata"
BY_RANK = re.compile(r"__(\d+)\.metadata")  # with `use_collectives=False` each rank writes one
LIGHTNING = "meta.pt"  # what Lightning saves beside its sharded arrays
FILES = re.compile(r"(__\d+)?\.metadata|__\d+_\d+\.distcp|meta\.pt")

PACKAGE = "torch.distributed.checkpoint"
OUR_METADATA = "statetree_metadata"  # a checkpoint's metadata, in an attribute that DCP passes over

Place = tuple[File, int, int]  # a file, an offset and a length

_DATA = re.compile(r"__(\d+)_\d+\.distcp")
_LOADER = "_iterator_finished"  # a key of every StatefulDataLoader's state
_NUMBER = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)


class _Chunk(Foreign):
    """A saved tensor that is parsed only when it is first read."""

    def __init__(self, spec: Spec, name: str, place: Place) -> None:
        self.spec, self._name, self._place = spec, name, place

    @cached_property
    def _tensor(self) -> Foreign:
        found, file = torch_save.read(*self._place), self._place[0]
        if isinstance(found, Opaque):
            raise StateTreeError(f"{self._name} in {file} is {found}. Skip it to read the rest.")
        if not isinstance(found, Foreign) or found.spec != self.spec:
            raise CorruptError(f"{file} does not hold the chunk of {self._name} that it should.")
        return found

    def storages(self) -> Iterator[Storage]:
        return self._tensor.storages()

    def read(self, box: Box, into: Array) -> None:
        self._tensor.read(box, into)

    def coded(self, box: Box) -> Iterator[CodedPiece]:
        return self._tensor.coded(box)


def read(folder: Folder, name: str) -> tuple[Any, Any]:
    """The tree that the index `name` describes, and its metadata."""
    index = File(folder, name)
    if not index.head().startswith(b"\x80"):
        raise CorruptError(f"{index} is damaged: it is not a pickle.")
    with index.parsing("its pickle"):
        metadata = pickles.parse(index.stream())
        if name_of(metadata) != f"{PACKAGE}.metadata.Metadata":
            found = name_of(metadata) or type(metadata).__name__
            raise StateTreeError(f"{index} holds a pickled {found!r} in place of DCP's Metadata.")
        places = _places(index, folder, metadata.fields["storage_data"])
        paths = metadata.fields.get("planner_data")
        paths = paths if isinstance(paths, dict) else {}
        leaves = {
            tuple(paths.get(key, (key,))): _leaf(key, entry, places)
            for key, entry in metadata.fields["state_dict_metadata"].items()
        }
        tree = _nest(leaves, _world_size(metadata) if name == METADATA else None)
        return tree, decode(json.loads(metadata.fields.get(OUR_METADATA, "null"))) or {}


def _world_size(metadata: Record) -> int | None:
    """DCP spreads replicated leaves over all ranks, and names each file after its writer."""
    if "storage_meta" not in metadata.fields:  # an export, or a version that did not spread them
        return None
    names = {entry.fields["relative_path"] for entry in metadata.fields["storage_data"].values()}
    return max((int(m[1]) + 1 for m in map(_DATA.fullmatch, names) if m), default=None)


def _places(index: File, folder: Folder, stored: dict[Record, Record]) -> dict[Hashable, Place]:
    """Where each chunk lies, by name and offset. Every file is checked to be long enough."""
    ends: dict[str, int] = {}
    spans = {}
    for key, entry in stored.items():
        what, where = key.fields, entry.fields
        if transforms := where.get("transform_descriptors"):
            raise StateTreeError(
                f"{folder} was saved through {transforms}, which only DCP itself can undo."
            )
        if not where["length"]:
            raise StateTreeError(f"{folder} has safetensors for chunks, which is not supported.")
        name, offset = where["relative_path"], what.get("offset")
        spans[what["fqn"], None if offset is None else shape_of(offset)] = where
        ends[name] = max(ends.get(name, 0), where["offset"] + where["length"])
    files = {}

    def find(name: str) -> None:
        files[name] = File.named_by(index, folder, name)
        files[name].require(ends[name])

    run_jobs(Job(0, partial(find, name), folder.threads) for name in ends)
    return {k: (files[w["relative_path"]], w["offset"], w["length"]) for k, w in spans.items()}


def _leaf(key: str, entry: Record, places: Mapping[Hashable, Place]) -> Any:
    if name_of(entry) == f"{PACKAGE}.metadata.BytesStorageMetadata":
        return torch_save.read(*places[key, None])
    if name_of(entry) != f"{PACKAGE}.metadata.TensorStorageMetadata":
        return Opaque(name_of(entry))
    properties = entry.fields["properties"]
    try:
        dtype = dtype_of(properties.fields.get("dtype") or properties.state[0])
    except Unreadable as why:
        return Opaque(*why.args)
    pieces = []
    for chunk in entry.fields["chunks"]:
        box = Box(shape_of(chunk.fields["offsets"]), shape_of(chunk.fields["sizes"]))
        if box.size:
            pieces.append((box, _Chunk(Spec(box.shape, dtype), key, places[key, box.offset])))
    return Pieces(Spec(shape_of(entry.fields["size"]), dtype), pieces)


class _Branch(dict[Any, Any]):
    """A level that paths went through, as opposed to a dict that was saved whole."""


def _nest(leaves: Mapping[Path, Any], world_size: int | None) -> Any:
    root = _Branch()
    for path, leaf in leaves.items():
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, _Branch())
        node[path[-1]] = leaf
    return _settle(root, world_size)


def _settle(node: Any, world_size: int | None = None) -> Any:
    if type(node) is not _Branch:
        return node
    world_size = None if dp_keys(node) else world_size  # such keys say whose state they hold
    below = {key: _settle(child, world_size) for key, child in node.items()}
    if world_size and _LOADER in below:  # its position counts for one of that many ranks
        return Group(below, {"world_size": world_size})
    if below and all(type(key) is int for key in below):
        if max(below) > len(below) + 10_000:
            raise ValueError("a list is longer than what was saved of it")
        return [below.get(place, {}) for place in range(max(below) + 1)]  # DCP drops empty dicts
    if is_flat_optimizer(below):
        return nest_optimizer(below)
    if "param_groups" in below:
        below.setdefault("state", {})
    if not (below and all(_NUMBER.fullmatch(key) for key in below)):
        return below
    # Arrays under "0", "1", ... are a ParameterList's. Other such keys most likely were numbers,
    # as a scheduler's milestones and an optimizer's positions are; a target's own keys decide.
    is_model = all(isinstance(child, Source) for child in below.values())
    return Group({key if is_model else int(key): below[key] for key in below}, {"text_keys": True})


def keeps_keys(node: Mapping[str, Any]) -> bool:
    """Whether reading gives a dict's keys back as they are, with none of the guesses above."""
    return not is_flat_optimizer(node) and list(_settle(_Branch(node))) == list(node)
