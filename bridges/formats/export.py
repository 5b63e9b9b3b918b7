"""Turns a tree into what PyTorch's own state dicts would hold, and has a format write that."""

import warnings
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from functools import partial
from pathlib import Path as FilePath
from typing import Any

import numpy as np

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
    TorchValue,
    as_source,
    children,
    copy,
    dp_keys,
    dtype_name,
    encode,
    first_few,
    flatten_optimizer,
    fold,
    has_data,
    identity,
    is_array,
    is_float,
    is_wrapped,
    overflowed,
    rebuild,
    shown,
    text,
    ungroup,
    unwrap,
    versioned,
    walk,
)

from . import dcp, dcp_writer, huggingface, pickling, safetensors, staging, torch_save

# Where trainers keep the model: our habit, Lightning's, Composer's, and PyTorch's two tutorials'.
_MODEL_PATHS = "model", "state_dict", "state/model", "model_state_dict", "app/model"

_CONTAINERS = dict, list, tuple, deque, OrderedDict, Counter

_NOT_TENSORS = (
    "load_state_dict will not take these sparse or subclassed tensors, which are exported as their "
    "parts (restore the checkpoint into the model, and save that with torch)"
)


def write(
    tree: Any,
    metadata: Mapping[Any, Any],
    path: FilePath,
    to: str,
    dtype: DType | None,
    limit: int,
    overwrite: bool,
    origin: str | None = None,
) -> None:
    """`origin` is the path that `tree` was opened from, if it was."""
    converter = _Converter(to, dtype)
    stage: AbstractContextManager[FilePath] = staging.new_file(path, overwrite)
    saved: Any
    if to == "safetensors":
        saved = _named_arrays(tree, converter)
        safetensors.check(saved)
        header = safetensors.header_metadata(metadata, saved, lambda n, k: converter.note(n, (k,)))
        fill: Callable[..., object] = partial(safetensors.write, saved, header)
        if not path.name.lower().endswith(".safetensors"):
            stage = staging.new_folder(path, overwrite, safetensors.FILES, huggingface.COMPANIONS)
            fill = partial(safetensors.write_folder, saved, header, limit)
    elif to == "huggingface":
        root, model = _model_in(tree)
        if not isinstance(model, Mapping):
            raise TypeError("The source is no model, and holds none under a name.")
        array = partial(_model_array, model, root, converter, converter.uncast())
        folders = huggingface.plan(unwrap(model), array, dtype, origin, path)
        saved = [contents.arrays for contents in folders.values()]
        every = {name: x for arrays in saved for name, x in arrays.items()}
        header = safetensors.header_metadata(metadata, every, lambda n, k: converter.note(n, (k,)))
        stage = nullcontext(path)  # it may be several folders, and stages each itself
        fill = partial(huggingface.write, folders, header | {"format": "pt"}, limit, overwrite)
    elif to == "dcp":
        saved = converter.convert(tree)
        if not isinstance(saved, Mapping):
            raise TypeError("DCP holds a dict. Put the tree in one, under a name.")
        for note, where in dcp_writer.differences(saved):
            converter.note(note, where)
        stage = staging.new_folder(path, overwrite, dcp.FILES)
        fill = partial(dcp_writer.write, dcp_writer.by_key(saved), metadata)
    else:
        saved = converter.convert(tree)
        fill = partial(torch_save.write_file, saved, metadata)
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
        self.kind, self.path, self.overflowed = source.kind, path, False

    def read(self, box: Box, into: Array) -> None:
        copy(into, values := self._source.take(box))
        has_range = dtype_name(into.dtype) == "bfloat16" and values.itemsize <= 4
        if not has_range and overflowed(into, values):
            self.overflowed = True


class _Converter:
    """Gives built-in containers, plain values, and one source for each array or tie.

    Each step either keeps what it is given, as PyTorch's state dicts have it, or leaves a note.
    """

    def __init__(self, to: str, dtype: DType | None) -> None:
        self._to, self._dtype = to, dtype
        # Each warning, with the paths that it is about.
        self.notes: dict[str, dict[Path, None]] = {}
        self._sources: dict[Hashable, Source] = {}
        self.casts: list[_Cast] = []

    def note(self, text: str, *paths: Path) -> None:
        self.notes.setdefault(text, {}).update(dict.fromkeys(paths))

    def uncast(self) -> "_Converter":
        """A converter that keeps dtypes, and leaves its notes here."""
        other = _Converter(self._to, None)
        other.notes = self.notes
        return other

    def convert(self, tree: Any, path: Path = ()) -> Any:
        def expand(_: Path, node: Any) -> dict[Hashable, Any] | None:
            return None if _differs_by_rank(node) else children(node)

        return fold(tree, self._leaf, self._container, expand, path)

    def _leaf(self, path: Path, leaf: Any) -> Any:
        if _is_simple(leaf):
            return leaf
        if is_array(leaf):
            return self._array(leaf, path)
        if _differs_by_rank(leaf):
            return self.convert(self._of_ranks(leaf, path), path)
        encode(leaf, root=path)  # raises for what is no plain value
        return self._plain(leaf, path)

    def _plain(self, value: Any, path: Path) -> Any:
        """A value or a key. torch.load takes no NumPy scalar unless told to run any pickle."""
        if _is_simple(value):
            return value
        if isinstance(value, np.generic) and value.dtype.kind not in "mM":
            value = value.item()
        if isinstance(value, Enum | EnumValue):
            self.note("These enums are exported as their values", path)
            return EnumValue.of(value).value
        if type(value) in (tuple, set, frozenset):
            items = type(value)(self._plain(item, path) for item in value)
            if type(value) is not frozenset:
                return items
            value = items
        is_torchs = type(value).__module__ == "torch"
        if self._to == "torch" and not (is_torchs or pickling.is_weights_only(value)):
            self.note("torch.load needs weights_only=False for", path)
        return value

    def _container(self, path: Path, node: Any, below: dict[Any, Any]) -> Any:
        if isinstance(node, Mapping) and not all(type(key) is str for key in below):
            encode(dict.fromkeys(below), root=path)  # raises for a key that is no plain value
            plain = {self._plain(key, path): child for key, child in below.items()}
            if len(plain) < len(below):
                raise ValueError(f"Two keys of {shown(path)} would be exported as one value.")
            below = plain
        if isinstance(node, ModelState):
            return versioned(below, node.meta["versions"]) if "versions" in node.meta else below
        if isinstance(node, ObjectState):
            return self._object(path, node.with_children(below))
        if isinstance(node, OptimizerState):
            if "other" in below:  # keys that are no parameters
                below["state"] = below["state"] | below.pop("other")
            return below
        if self._to == "dcp" and isinstance(node, Group) and node.meta.get("flat"):
            if flat := flatten_optimizer(below):
                return dcp_writer.FlatOptimizer(flat)
        name = node.meta.get("class", "dict") if isinstance(node, Group) else type(node).__name__
        if isinstance(node, Group) and name in ("dict", "OrderedDict", "Counter"):
            return ungroup(Group(below, node.meta), below, {})
        if type(node) is deque and self._to == "torch":
            self.note("torch.load needs weights_only=False for", path)
        if type(node) in _CONTAINERS:
            return rebuild(node, below)
        if self._to != "safetensors":  # which has no containers at all
            self.note("These lose their class, and are exported as plain dicts", path)
        return below

    def _object(self, path: Path, state: ObjectState) -> Any:
        if str(state.meta.get("type")).startswith("torch."):
            self.note(_NOT_TENSORS, path)
        elif "type" in state.meta or "module" in state.meta:
            self.note("These lose their class, and are exported as the values in them", path)
        elif any(isinstance(x, Source) and x.kind != "torch" for _, x in walk(state)):
            self.note("These objects will get tensors back in place of their arrays", path)
        return state.unwrap()

    def _of_ranks(self, node: PerRank | ByRank, path: Path) -> Any:
        if isinstance(node, PerRank):
            return node.value
        if len(node) == 1:
            return node[0]
        if self._to == "dcp" and node.policy != "own" and all(map(dp_keys, node.values)):
            if len(keys := [key for value in node.values for key in dp_keys(value)]) > len({*keys}):
                self.note("Of ranks that had the same dp_rank key, the first is exported", path)
            united = {key: child for value in node.values[::-1] for key, child in value.items()}
            return dict(sorted(united.items(), key=lambda item: str(item[0])))
        if node.policy == "small":
            note = "These differed between the ranks that saved, and are exported as rank 0's"
            value = next(node.values[place] for place in node.which if place is not None)
        else:
            note, value = "These are exported as lists, with each rank's value", list(node)
        self.note(note, path)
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
            if spec.size and any(True for _ in source.coded(Box.whole(spec.shape))):
                self.note("These low-bit arrays are exported as the floats they stand for", path)
            # A step count would not survive in 16 bits, and single numbers take no room.
            if self._dtype is not None and is_float(spec.dtype) and spec.shape:
                self.casts.append(source := _Cast(source, self._dtype, path))
                name = dtype_name(self._dtype)
                if path[-1:] == ("exp_avg_sq",) and name.startswith(("float16", "float8")):
                    self.note(f"{name} rounds Adam's small moments to 0: do not resume from", path)
            self._sources[key] = source
        return self._sources[key]


def _is_simple(value: Any) -> bool:
    """Whether every format that holds plain values takes this one as it is."""
    kind = type(value)
    return kind in (type(None), bool, float, str, TorchValue) or (
        kind is int and abs(value) < 1 << 64
    )


def _differs_by_rank(node: Any) -> bool:
    return isinstance(node, PerRank | ByRank)


def _ends_walk(node: Any) -> bool:
    """What is converted as a whole, and empty containers, which a walk would pass over."""
    is_typed = isinstance(node, ObjectState) and "type" in node.meta
    return is_typed or _differs_by_rank(node) or children(node) == {}


def _named_arrays(tree: Any, converter: _Converter) -> dict[str, Source]:
    """The tree's model under its own names or, if it has none, every array under a dotted path."""
    root, node = _model_in(tree)
    left_out = list(_tops(tree, root))
    arrays: dict[str, Source] = {}
    paths: dict[str, Path] = {}
    for start, part in walk(node, _ends_walk):
        # An opaque leaf may be a tensor, so it is refused rather than left out.
        if not (is_array(part) or isinstance(part, ByRank | PerRank | ObjectState | Opaque)):
            left_out.append((*root, *start))
            continue
        for path, leaf in walk(converter.convert(part, (*root, *start)), _ends_walk, start):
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
        converter.note(note, next(iter(paths.values())))
    if not (root or isinstance(node, ModelState) or _has_versions(node)):  # a model ties its own
        first: dict[int, str] = {}
        if tied := [paths[n] for n, x in arrays.items() if first.setdefault(id(x), n) != n]:
            converter.note("Ties are stored once, so safetensors' load_file will not give", *tied)
    if left_out:
        what = f"only the model at {text(root)}" if root else "only arrays"
        converter.note(f"The safetensors hold {what}, and leave out", *left_out)
    return arrays


def _model_array(
    model: Any, root: Path, casting: _Converter, keeping: _Converter, name: str, may_cast: bool
) -> Source | None:
    entry = model[name]
    if not (is_array(entry) or _differs_by_rank(entry)):
        return None
    found = (casting if may_cast else keeping).convert(entry, (*root, name))
    return found if isinstance(found, Source) else None


def _has_versions(node: Any) -> bool:
    """Whether a dict came from `Module.state_dict`."""
    return hasattr(node, "_metadata") or (isinstance(node, Group) and "versions" in node.meta)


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
