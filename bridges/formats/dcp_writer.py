"""Writes what torch.distributed.checkpoint loads, and says what it cannot hold."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path as FilePath
from typing import IO, Any

from statetree.extend import (
    Box,
    Path,
    Source,
    Spec,
    blocks,
    dtype_name,
    dumps,
    encode,
    is_array,
    text,
)

from . import pickling, torch_save
from .arrays import Reshaped
from .dcp import METADATA, OUR_METADATA, PACKAGE, keeps_keys
from .pickling import Call, Pairs, instance

_CHUNK = 256 << 20  # dcp.load reads a chunk whole, on each rank that wants any of it


class FlatOptimizer(dict[Any, Any]):
    """An optimizer's state that DCP had flat, and that is flat again."""


def by_key(tree: Mapping[Any, Any]) -> dict[str, tuple[Path, Any]]:
    """The leaves, with their paths, under the dotted keys that DCP would give them."""
    leaves: dict[str, tuple[Path, Any]] = {}
    for path, leaf in _flatten(tree):
        first, _ = leaves.setdefault(key := ".".join(map(str, path)), (path, leaf))
        if first is not path:
            raise ValueError(f"DCP would call both {text(first)} and {text(path)} {key!r}.")
    return leaves


def differences(tree: Any, path: Path = ()) -> Iterator[tuple[str, Path]]:
    """What a reader will not get back as it is in `tree`: a sentence, and the place."""
    if isinstance(tree, list) and is_opened(tree):
        for place, child in enumerate(tree):
            yield from differences(child, (*path, place))
    if not isinstance(tree, Mapping) or type(tree) is FlatOptimizer:
        return
    if not tree:
        yield "DCP leaves out empty dicts", path
    elif not all(type(key) is str for key in tree):
        yield "DCP turns keys into text, in", path
    elif not keeps_keys(tree):
        yield "statetree will read these as a dict by number, or as an optimizer's state", path
    elif isinstance(tree, Counter):
        yield "DCP turns these into plain dicts", path
    for key, child in tree.items():
        yield from differences(child, (*path, key))


def write(
    leaves: Mapping[str, tuple[Path, Any]],
    metadata: Mapping[Any, Any],
    folder: FilePath,
    advance: Callable[[int], None],
) -> None:
    """The index is made as it is written: whole, it would take kilobytes for each leaf."""
    name = "__0_0.distcp"

    def stored(out: IO[bytes]) -> Iterator[tuple[Call, Call]]:
        for key, (_, leaf) in leaves.items():
            for value, index in _chunks(leaf):
                start = out.tell()
                torch_save.write(value, out, advance)
                where = {"relative_path": name, "offset": start, "length": out.tell() - start}
                place = instance(f"{PACKAGE}.filesystem._StorageInfo", where)
                yield _of("MetadataIndex", fqn=key, **index), place

    with open(folder / name, "wb") as data, open(folder / METADATA, "wb") as out:
        index = _of(
            "Metadata",
            state_dict_metadata=Pairs((key, _entry(leaf)) for key, (_, leaf) in leaves.items()),
            planner_data=Pairs((key, path) for key, (path, _) in leaves.items()),
            storage_data=Pairs(stored(data)),
            version="1.0.0",
            **({OUR_METADATA: dumps(encode(metadata)).decode()} if metadata else {}),
        )
        pickling.dump(index, out)


def _boxes(spec: Spec) -> list[Box]:
    whole = Box.whole(spec.shape)
    return list(blocks(whole, _CHUNK // spec.dtype.itemsize)) or [whole]


def _chunks(leaf: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """What is saved of a leaf, each with the fields that tell it from the others."""
    if not isinstance(leaf, Source):
        yield leaf, {}
        return
    start = 0  # the boxes follow each other in C order
    for number, box in enumerate(_boxes(leaf.spec)):
        chunk = leaf if box.shape == leaf.spec.shape else Reshaped(leaf, box.shape, start)
        yield chunk, {"offset": _size(box.offset), "index": number}
        start += box.size


def _of(kind: str, **fields: Any) -> Call:
    return instance(f"{PACKAGE}.metadata.{kind}", fields)


def _size(shape: tuple[int, ...]) -> Call:
    return Call("torch.Size", (shape,))


def _entry(leaf: Any) -> Call:
    if not isinstance(leaf, Source):
        return _of("BytesStorageMetadata")
    spec = leaf.spec
    properties = (
        Call(f"torch.{dtype_name(spec.dtype)}"),
        Call("torch.serialization._get_layout", ("torch.strided",)),
        False,  # requires_grad
        Call(f"{PACKAGE}.metadata._MEM_FORMAT_ENCODING", (0,)),  # contiguous
        False,  # pin_memory
    )
    return _of(
        "TensorStorageMetadata",
        properties=instance(f"{PACKAGE}.metadata.TensorProperties", properties),
        size=_size(spec.shape),
        chunks=[
            _of("ChunkStorageMetadata", offsets=_size(box.offset), sizes=_size(box.shape))
            for box in _boxes(spec)
        ],
    )


def _flatten(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(node, Mapping):
        for key, child in node.items():
            yield from _flatten(child, (*path, str(key)))
    elif is_opened(node):
        for place, child in enumerate(node):
            yield from _flatten(child, (*path, place))
    else:
        yield path, node


def is_opened(node: Any) -> bool:
    """DCP looks into every dict, and into the lists that hold a dict or a tensor."""
    if isinstance(node, list):
        if set(map(type, node)) <= {int, float, str}:  # which may be millions
            return False
        return any(is_opened(item) or is_array(item) for item in node)
    return isinstance(node, Mapping)
