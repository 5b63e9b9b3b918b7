"""Turns a tree into what PyTorch's own state dicts would hold, and has a format write that."""

import re
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from enum import Enum
from functools import partial
from pathlib import Path as FilePath
from typing import Any

from statetree.extend import (
    Array,
    Box,
    ByRank,
    DType,
    EnumValue,
    Group,
    ModelState,
    ObjectState,
    Opaque,
    OptimizerState,
    Path,
    PerRank,
    Progress,
    Source,
    Spec,
    as_source,
    children,
    copy,
    dtype_name,
    encode,
    first_few,
    has_data,
    identity,
    is_array,
    is_float,
    is_wrapped,
    overflowed,
    rebuild,
    shown,
    text,
    transform,
    ungroup,
    unwrap,
    versioned,
    walk,
)

from . import dcp, safetensors, staging, torch_save

# Where trainers keep the model: our habit, Lightning's, Composer's, and PyTorch's two tutorials'.
_MODEL_PATHS = "model", "state_dict", "state/model", "model_state_dict", "app/model"
_HUB_FILES = re.compile(r"(\w+_)?config\.json|tokenizer.*")


def write(
    tree: Any, path: FilePath, to: str, dtype: DType | None, limit: int, overwrite: bool
) -> None:
    converter = _Converter(dtype)
    stage: AbstractContextManager[FilePath] = staging.new_file(path, overwrite)
    saved: Any
    if to == "safetensors":
        saved = _named_arrays(tree, converter)
        safetensors.check(saved)
        fill: Callable[..., object] = partial(safetensors.write, saved)
        if path.suffix != ".safetensors":
            stage = staging.new_folder(path, overwrite, safetensors.FILES, _HUB_FILES)
            fill = partial(safetensors.write_folder, saved, limit)
    elif to == "dcp":
        saved = converter.convert(tree)
        if not isinstance(saved, Mapping):
            raise TypeError("DCP holds a dict. Put the tree in one, under a name.")
        stage = staging.new_folder(path, overwrite, dcp.FILES)
        fill = partial(dcp.write, dcp.by_key(saved))
    else:
        saved = converter.convert(tree)
        fill = partial(torch_save.write_file, saved)
    sizes = {id(leaf): leaf.spec.nbytes for _, leaf in walk(saved) if isinstance(leaf, Source)}
    with stage as out, Progress("Exporting", sum(sizes.values())) as progress:
        for note, paths in converter.notes.items():
            warnings.warn(f"{note}: {first_few(map(shown, paths), 8)}.", stacklevel=3)
        fill(out, progress.advance)
        if named := [shown(cast.path) for cast in converter.casts if cast.overflowed]:
            warnings.warn(
                f"Values too large for {dtype} became infinite or NaN in: "
                f"{first_few(named, 8)}. bfloat16 has the range of float32.",
                stacklevel=3,
            )


class _Cast(Source):
    def __init__(self, source: Source, dtype: DType, path: Path) -> None:
        self.spec, self._source = Spec(source.spec.shape, dtype), source
        self.path, self.overflowed = path, False

    def read(self, box: Box, into: Array) -> None:
        copy(into, values := self._source.take(box))
        if dtype_name(into.dtype) != "bfloat16" and overflowed(into, values):
            self.overflowed = True


class _Converter:
    """Gives built-in containers, plain values, and one source for each array or tie."""

    def __init__(self, dtype: DType | None) -> None:
        self._dtype = dtype
        self.notes: dict[str, list[Path]] = {}  # each warning, with the paths that it is about
        self._sources: dict[Hashable, Source] = {}
        self.casts: list[_Cast] = []

    def convert(self, tree: Any, path: Path = ()) -> Any:
        return transform(tree, self._leaf, _differs_by_rank, path, build=_container)

    def _leaf(self, path: Path, leaf: Any) -> Any:
        if is_array(leaf):
            return self._array(leaf, path)
        if _differs_by_rank(leaf):
            return self.convert(self._of_ranks(leaf, path), path)
        encode(leaf, root=path)  # raises for what is no plain value
        if isinstance(leaf, Enum | EnumValue):
            self.notes.setdefault("These enums are exported as their values", []).append(path)
            return EnumValue.of(leaf).value
        return leaf

    def _of_ranks(self, node: PerRank | ByRank, path: Path) -> Any:
        if isinstance(node, PerRank):
            return node.value
        if len(node) == 1:
            return node[0]
        if node.policy == "small":
            note = "These differed between the ranks that saved, and are exported as rank 0's"
            value = next(node.values[place] for place in node.which if place is not None)
        else:
            note, value = "These are exported as lists, with each rank's value", list(node)
        self.notes.setdefault(note, []).append(path)
        return value

    def _array(self, array: Any, path: Path) -> Source:
        if (key := identity(array)) not in self._sources:
            source = as_source(array, path)
            spec = source.spec
            if not has_data(array):
                raise ValueError(f"{shown(path)} is on the meta device, so it has no data.")
            if spec.size and source.lacks(Box.whole(spec.shape)):
                raise ValueError(
                    f"{shown(path)} is sharded, and this process holds only a part of it. Save the "
                    "tree with statetree.save, and export the checkpoint from one process."
                )
            # A step count would not survive in 16 bits, and single numbers take no room.
            if self._dtype is not None and is_float(spec.dtype) and spec.shape:
                self.casts.append(source := _Cast(source, self._dtype, path))
            self._sources[key] = source
        return self._sources[key]


def _differs_by_rank(node: Any) -> bool:
    return isinstance(node, PerRank | ByRank)


def _container(node: Any, below: dict[Any, Any]) -> Any:
    if isinstance(node, ModelState):
        return versioned(below, node.meta["versions"]) if "versions" in node.meta else below
    if isinstance(node, ObjectState):
        return node.with_children(below).unwrap()
    if isinstance(node, OptimizerState) and "other" in below:  # keys that are no parameters
        below["state"] = below["state"] | below.pop("other")
    if isinstance(node, Group):
        return ungroup(Group(below, node.meta), below, {})
    if type(node).__module__ in ("builtins", "collections"):
        return rebuild(node, below)
    return below


def _named_arrays(tree: Any, converter: _Converter) -> dict[str, Source]:
    """The tree's model under its own names or, if it has none, every array under a dotted path."""
    root, node = _model_in(tree)
    left_out = list(_tops(tree, root))
    arrays: dict[str, Source] = {}
    paths: dict[str, Path] = {}
    for start, part in walk(node, _differs_by_rank):
        # An opaque leaf may be a tensor, so it is refused rather than left out.
        if not (is_array(part) or isinstance(part, ByRank | PerRank | Opaque)):
            left_out.append((*root, *start))
            continue
        for path, leaf in walk(converter.convert(part, (*root, *start)), path=start):
            name = ".".join(map(str, path))
            if not isinstance(leaf, Source):
                left_out.append((*root, *path))
            elif paths.setdefault(name, path) is not path:
                raise ValueError(f"Both {text(paths[name])} and {text(path)} would be {name!r}.")
            else:
                arrays[name] = leaf
    if not arrays or "" in arrays:
        raise ValueError("safetensors holds arrays by name, and the source has no named array.")
    if not isinstance(node, ModelState) and all(map(is_wrapped, arrays)):
        note = "from_pretrained will not know names with a wrapper's prefix (see tree.rename)"
        converter.notes[note] = list(paths.values())[:1]
    if left_out:
        what = f"only the model at {text(root)}" if root else "only arrays"
        converter.notes[f"The safetensors hold {what}, and leave out"] = left_out
    return arrays


def _model_in(tree: Any) -> tuple[Path, Any]:
    for path in (tuple(written.split("/")) for written in _MODEL_PATHS):
        node = unwrap(tree)
        for key in path:
            node = (children(node) or {}).get(key)
        if isinstance(node, Mapping) and any(map(is_array, node.values())):
            return path, node
    nodes = walk(tree, lambda node: isinstance(node, ModelState))
    models = [(path, node) for path, node in nodes if isinstance(node, ModelState)]
    return models[0] if len(models) == 1 else ((), tree)


def _tops(tree: Any, root: Path) -> Iterable[Path]:
    """The paths that branch off the way to `root`."""
    for depth, step in enumerate(root):
        below = children(tree) or {}
        yield from ((*root[:depth], key) for key in below if key != step)
        tree = below[step]
