"""`open` and `abstract`: a checkpoint as a lazy, read-only tree, or as a tree of specs."""

import copy
import os
from collections import UserDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from .. import late
from ..arrays.kinds import kind_of
from ..arrays.lazy import LazyArray
from ..arrays.local import as_source, identity, is_array, local
from ..format import manifest
from ..format.manifest import MANIFEST
from ..live.capture import Scope, capture
from ..live.registry import CLASSES
from ..sharding.ranks import ByRank
from ..sharding.spec import Spec
from ..storage import commit
from ..storage.folder import Folder, PathLike, locate, read_manifest
from ..storage.reader import Stored
from ..tree.codec import ungroup
from ..tree.nodes import Children, Root, children, fold, rebuild, walk
from ..tree.opaque import Opaque
from ..tree.outline import outline
from ..tree.paths import Path
from ..tree.pytrees import register_node
from ..tree.states import Group
from ..tree.ties import note_ties, untie_copies

if TYPE_CHECKING:
    import zarr


@register_node
class Checkpoint(Root, Mapping[Any, Any]):
    """What `open` gives: a saved tree whose arrays are `LazyArray`s. It is indexed as the tree was.

    A path such as "model/fc.weight" works as one key, where no key has that very name.

    It is a pytree node to `torch.utils._pytree`, optree and `jax.tree`. The class is public for
    annotations and `isinstance`, and its constructor is not.

    Attributes:
        path: Where it was opened from.
        metadata: What `save` was given as `metadata=`. Neither is part of the tree's structure.

    Example:
        ```python
        ckpt = statetree.open("run/100")
        ckpt.metadata, ckpt["model"]["fc.weight"].shape
        ```
    """

    def __init__(
        self,
        tree: Any,
        path: str,
        metadata: dict[str, Any],
        stored: Stored | None = None,
        format: str = "statetree",
    ) -> None:
        self.tree = Group(tree) if type(tree) is dict else tree
        self.path, self.metadata, self._stored, self._format = path, metadata, stored, format
        if stored is None:
            note_ties(tree)
            _note_paths(tree)

    def with_tree(self, tree: Any) -> Self:
        other = copy.copy(self)
        other.tree, other._stored = Group(tree) if type(tree) is dict else tree, None
        return other

    # IPython completes `ckpt["a"]["` only through a __getitem__ that it knows to be harmless.
    __getitem__: Callable[..., Any] = UserDict.__getitem__
    data = ()  # so that every key goes to __missing__

    def __missing__(self, key: Any) -> Any:
        return _at_path(self.tree, key)

    def __iter__(self) -> Iterator[Any]:
        return iter(children(self.tree) or ())

    def __len__(self) -> int:
        return len(self.tree)

    def __contains__(self, key: object) -> bool:
        if key in (self.tree if isinstance(self.tree, Mapping) else children(self.tree) or ()):
            return True
        return isinstance(key, str) and any(not rest for _, rest in _along(self.tree, key))

    def __getattr__(self, name: str) -> Any:
        """What the saved tree itself offers: a model's `trainable`, a lone array's `shape`."""
        if name == "tree" or (name.startswith("_") and name != "__array__"):
            raise AttributeError(name)
        return getattr(self.tree, name)

    def zarr(self) -> "zarr.Group":
        """A read-only zarr group of whole arrays, whatever the layout."""
        return late.module("view.zarr_view").group(self.tree)  # type: ignore[no-any-return]

    def _ipython_key_completions_(self) -> list[Any]:
        return list(self)

    def __repr__(self) -> str:
        return outline(self)

    def _repr_html_(self) -> str:
        return str(late.module("view.html").tree_html(self))


def _note_paths(tree: Any) -> None:
    paths: dict[int, list[Path]] = {}
    for path, leaf in walk(tree):
        if isinstance(leaf, LazyArray):
            leaf._paths = paths.setdefault(id(leaf), [])
            leaf._paths.append(path)


def _at_path(tree: Any, key: Any) -> Any:
    """`tree[key]` or, failing that, what lies at the path `key`."""
    if not isinstance(key, str) or "/" not in key or (isinstance(tree, Mapping) and key in tree):
        return tree[key]
    node, rest = min([(tree, key.split("/")), *_along(tree, key)], key=lambda at: len(at[1]))
    if not rest:
        return node
    reached = key.removesuffix("/".join(rest)).rstrip("/") or "the checkpoint"
    try:
        Group(_named(node))[rest[0]]
    except KeyError as error:  # it suggests similar keys
        fault = error.args[0] if _named(node) else "no keys"
    raise KeyError(f"no path {key!r}: {reached} has {fault}")


def _along(tree: Any, path: str) -> Iterator[tuple[Any, list[str]]]:
    """Each node on the way to `path`, with the parts that are left. Keys may hold slashes too."""
    parts, below = path.split("/"), _named(tree)
    for end in range(len(parts), 0, -1) if parts[1:] else ():
        if (name := "/".join(parts[:end])) in below:
            yield below[name], parts[end:]
            if (rest := "/".join(parts[end:])) in (inner := _named(below[name])) and parts[end:]:
                yield inner[rest], []
            yield from _along(below[name], rest)


def _named(node: Any) -> dict[str, Any]:
    """A node's children, by what a path calls them."""
    if isinstance(node, ByRank):
        return {str(rank): node[rank] for rank, at in enumerate(node.which) if at is not None}
    return {str(key): child for key, child in (children(node) or {}).items()}


def open(path: PathLike | Iterable[PathLike]) -> Checkpoint:
    """The checkpoint at `path` as a lazy, read-only tree, with its `.metadata`.

    This needs no model code, process group or torch, and reads no array. A leaf has `shape`,
    `dtype` and `spec`, and indexing it as in NumPy reads only the chunks that the index touches.

    `path` may also name a DCP, Orbax, DeepSpeed or Hugging Face folder, a `torch.save`, safetensors
    or `.npz` file, or be a list of files that were saved one a rank. No pickle in them is run:
    an object that is not on an allow-list becomes an opaque leaf.
    """
    if isinstance(path, Iterable) and not isinstance(path, str | bytes | Mapping):
        if not (files := list(path)):
            raise FileNotFoundError("open was given an empty list of files.")
        kind, tree, metadata = late.module("bridges.formats").open_files(files)
        name = f"{files[0]}" + f" and {len(files) - 1} more" * (len(files) > 1)
        return Checkpoint(tree, name, metadata, format=kind)
    folder = locate(path)  # type: ignore[arg-type]
    if found := read_manifest(folder):
        stored = Stored(folder, found)
        return Checkpoint(stored.tree, folder.url, stored.metadata, stored)
    if other := late.module("bridges.formats").open_path(path):
        return Checkpoint(other.tree, folder.url, other.metadata, format=other.format)
    raise _not_a_checkpoint(folder)


def resolve(source: Any, target: Any = None) -> Any:
    """A source as a tree: a path or a list of files is opened, and live objects are captured.

    The models in `target` name the parts of FSDP1's local state dicts.
    """
    if isinstance(source, str | os.PathLike) or _lists_files(source):
        source = open(source)
    elif not isinstance(source, Checkpoint):
        source = untie_copies(capture(source))
        late.synchronize()
    elif not source._stored:
        source = untie_copies(source)
    is_open = isinstance(source, Checkpoint)
    if target is None or (is_open and source._stored):
        return source
    if not any(isinstance(leaf, Opaque) for _, leaf in walk(source)):
        return source
    named = late.module("bridges.formats").name_parts(source, target, Scope(target).live)
    note_ties(named)
    return source.with_tree(named) if is_open else named


def abstract(source: Any) -> Any:
    """The tree of `source` with a `Spec` in place of each array, to inspect or to pass as `like=`.

    No array is read. Tied arrays share one `Spec` object, and no others do. An array that is
    sharded over this run's ranks keeps its sharding, so `load` gives this rank's `Shard` of it. A
    saved array has none, whichever ranks saved it, and what differed by rank loads as it was saved.

    Args:
        source: A path, an opened checkpoint, or any tree. Live objects are captured.

    >>> import numpy as np
    >>> abstract({"w": np.ones((2, 3), "float32"), "step": 7})
    {'w': Spec(float32[2, 3]), 'step': 7}
    """
    specs: dict[Hashable, Spec] = {}

    def on_leaf(path: Path, leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        spec, kind = as_source(leaf, path).spec, kind_of(local(leaf))
        sharding = spec.sharding if kind and (kind.over_ranks or local(leaf) is not leaf) else None
        # A new object, since alike arrays may share theirs, which would look like a tie.
        return specs.setdefault(identity(leaf), Spec(spec.shape, spec.dtype, sharding))

    def on_node(_: Path, node: Any, new: Children) -> Any:
        return ungroup(node, new, CLASSES) if isinstance(node, Group) else rebuild(node, new)

    tree = fold(resolve(source), on_leaf, on_node)
    note_ties(tree)
    return tree


def _lists_files(source: Any) -> bool:
    if type(source) not in (list, tuple) or not source:
        return False
    are_paths = all(isinstance(item, str | os.PathLike) for item in source)
    return are_paths and bool(late.module("bridges.formats").is_list_of_files(source))


def _not_a_checkpoint(folder: Folder) -> Exception:
    try:
        names = folder.names()
    except NotADirectoryError:  # a device, or a path that leads through a file
        names = None
    if names is None:
        return FileNotFoundError(f"There is no checkpoint at {folder}: it does not exist.")
    if commit.find_markers(names) or any(
        manifest.generation_of(name) is not None for name in names
    ):
        return FileNotFoundError(
            f"{folder} is an unfinished checkpoint: it has no {MANIFEST}. Its save is still "
            "running or was stopped, or a copy of it was cut short. Use an earlier checkpoint."
        )
    steps = sorted((name for name in names if name.isascii() and name.isdigit()), key=int)
    if inside := next(
        (name for name in reversed(steps) if folder.child(name).version(MANIFEST)), None
    ):
        return FileNotFoundError(
            f"{folder} is a run folder, not a checkpoint. Name one of its steps, such as "
            f"{folder}/{inside}, or use statetree.Run({folder.url!r})."
        )
    if others := [
        name for name in names if name.startswith(("checkpoint-", "step", "global_step"))
    ]:
        return FileNotFoundError(
            f"There is no checkpoint at {folder}, but it holds {max(others)}. Name one step, or "
            f"use statetree.Run({folder.url!r})."
        )
    return FileNotFoundError(f"There is no checkpoint at {folder}: it has no {MANIFEST}.")
