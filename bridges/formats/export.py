"""Turns a tree into what PyTorch's own state dicts would hold, and has a format write that."""

import re
import warnings
from collections.abc import Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path as FilePath
from typing import Any

from statetree.extend import (
    Array,
    Box,
    ByRank,
    DType,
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
    descend,
    dtype_name,
    encode,
    has_data,
    identity,
    is_array,
    is_float,
    overflowed,
    rebuild,
    shown,
    text,
    ungroup,
    unwrap,
    versioned,
    walk,
)

from . import dcp, safetensors, staging, torch_save

# Where trainers keep the model: our habit, Lightning's, Composer's, and PyTorch's two tutorials'.
_MODEL_PATHS = "model", "state_dict", "state/model", "model_state_dict", "app/model"
_WRAPPED = re.compile(r"module\.|(.+\.)?_orig_mod\.")
_HUB_FILES = re.compile(r"(\w+_)?config\.json|tokenizer.*")


def write(
    tree: Any, path: FilePath, to: str, dtype: DType | None, limit: int, overwrite: bool
) -> None:
    notes: dict[str, list[Path]] = {}
    plain = _Plain(dtype, notes)
    stage: AbstractContextManager[FilePath] = staging.new_file(path, overwrite)
    saved: Any
    if to == "safetensors":
        saved = _named_arrays(tree, plain, notes)
        safetensors.check(saved)
        fill: Any = partial(safetensors.write, saved)
        if path.suffix != ".safetensors":
            stage = staging.new_folder(path, overwrite, safetensors.FILES, _HUB_FILES)
            fill = partial(safetensors.write_folder, saved, limit)
    elif to == "dcp":
        saved = plain(tree)
        if not isinstance(saved, Mapping):
            raise TypeError("DCP holds a dict. Put the tree in one, under a name.")
        stage = staging.new_folder(path, overwrite, dcp.FILES)
        fill = partial(dcp.write, dcp.by_key(saved))
    else:
        saved = plain(tree)
        fill = partial(torch_save.write_file, saved)
    sizes = {id(leaf): leaf.spec.nbytes for _, leaf in walk(saved) if isinstance(leaf, Source)}
    with stage as out, Progress("Exporting", sum(sizes.values())) as progress:
        for note, paths in notes.items():
            warnings.warn(f"{note}: {_some(map(shown, paths))}.", stacklevel=3)
        fill(out, progress.advance)
        if named := [shown(cast.path) for cast in plain.casts if cast.overflowed]:
            warnings.warn(
                f"Values too large for {dtype} became infinite or NaN in: {_some(named)}. "
                "bfloat16 has the range of float32.",
                stacklevel=3,
            )


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:8]) + f", and {len(listed) - 8:,} more" * (len(listed) > 8)


class _Cast(Source):
    def __init__(self, source: Source, dtype: DType, path: Path) -> None:
        self.spec, self._source = Spec(source.spec.shape, dtype), source
        self.path, self.overflowed = path, False

    def read(self, box: Box, into: Array) -> None:
        copy(into, values := self._source.take(box))
        if dtype_name(into.dtype) != "bfloat16" and overflowed(into, values):
            self.overflowed = True


class _Plain:
    """Gives built-in containers, plain values, and one source for each array or tie."""

    def __init__(self, dtype: DType | None, notes: dict[str, list[Path]]) -> None:
        self._dtype, self._notes = dtype, notes
        self._sources: dict[Hashable, Source] = {}
        self.casts: list[_Cast] = []

    def __call__(self, node: Any, path: Path = (), above: tuple[int, ...] = ()) -> Any:
        node = unwrap(node)
        if is_array(node):
            return self._array(node, path)
        if isinstance(node, PerRank | ByRank):
            return self(self._of_ranks(node, path), path, above)
        below = children(node)
        if below is None:
            encode(node, root=path)  # raises for what is no plain value
            return node
        above = descend(node, path, above)
        return _container(node, {k: self(v, (*path, k), above) for k, v in below.items()})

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
        self._notes.setdefault(note, []).append(path)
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


def _named_arrays(tree: Any, plain: _Plain, notes: dict[str, list[Path]]) -> dict[str, Source]:
    """The tree's model under its own names or, if it has none, every array under a dotted path."""
    root, node = _model_in(tree)
    left_out = list(_tops(tree, root))
    arrays: dict[str, Source] = {}
    paths: dict[str, Path] = {}
    for start, part in walk(node, lambda node: isinstance(node, ByRank | PerRank)):
        # An opaque leaf may be a tensor, so it is refused rather than left out.
        if not (is_array(part) or isinstance(part, ByRank | PerRank | Opaque)):
            left_out.append((*root, *start))
            continue
        for path, leaf in walk(plain(part, (*root, *start)), path=start):
            name = ".".join(map(str, path))
            if not isinstance(leaf, Source):
                left_out.append((*root, *path))
            elif paths.setdefault(name, path) is not path:
                raise ValueError(f"Both {text(paths[name])} and {text(path)} would be {name!r}.")
            else:
                arrays[name] = leaf
    if not arrays or "" in arrays:
        raise ValueError("safetensors holds arrays by name, and the source has no named array.")
    if not isinstance(node, ModelState) and all(map(_WRAPPED.match, arrays)):
        note = "from_pretrained will not know names with a wrapper's prefix (see tree.rename)"
        notes[note] = list(paths.values())[:1]
    if left_out:
        what = f"only the model at {text(root)}" if root else "only arrays"
        notes[f"The safetensors hold {what}, and leave out"] = left_out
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
