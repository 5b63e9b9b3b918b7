"""`open`: a checkpoint as a lazy, read-only tree."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from ..arrays.source import Source
from ..errors import StateTreeError
from ..store import commit, manifest
from ..store.folder import Folder, PathLike, locate
from ..store.reader import Stored
from ..tree.nodes import Root, children, walk
from ..tree.outline import outline
from ..tree.paths import size_text
from ..tree.states import Group
from .capture import capture


class Checkpoint(Root, Mapping[Any, Any]):
    """A saved tree whose arrays are read only when indexed. It is indexed as the tree was."""

    def __init__(
        self, tree: Any, path: str, metadata: dict[str, Any], stored: Stored | None = None
    ) -> None:
        self.tree = Group(tree) if type(tree) is dict else tree
        self.path, self.metadata, self._stored = path, metadata, stored

    def __getitem__(self, key: Any) -> Any:
        return self.tree[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(children(self.tree) or ())

    def __len__(self) -> int:
        return len(self.tree)

    def __contains__(self, key: object) -> bool:
        return key in (self.tree if isinstance(self.tree, Mapping) else children(self.tree) or ())

    def __getattr__(self, name: str) -> Any:
        """What the saved tree itself offers: a model's `trainable`, a lone array's `shape`."""
        if name == "tree" or (name.startswith("_") and name != "__array__"):
            raise AttributeError(name)
        return getattr(self.tree, name)

    def zarr(self) -> Any:
        """A read-only zarr group of whole arrays, whatever the layout."""
        from ..store.zarr_view import group

        return group(self.tree)

    def _ipython_key_completions_(self) -> list[Any]:
        return list(self)

    def __repr__(self) -> str:
        arrays = {id(leaf): leaf for _, leaf in walk(self.tree) if isinstance(leaf, Source)}
        size = size_text(sum(array.spec.nbytes for array in arrays.values()))
        return outline(self, f"Checkpoint {self.path!r}: {len(arrays):,} arrays, {size}")


def open(path: PathLike) -> Checkpoint:
    """The checkpoint at `path` as a lazy, read-only tree, with its `.metadata`.

    This needs no model code, process group or torch, and reads no array. A leaf has `shape`,
    `dtype` and `spec`, and indexing it as in NumPy reads only the chunks that the index touches.
    """
    folder = locate(path)
    found = manifest.read(folder)
    if found is None:
        raise _not_a_checkpoint(folder)
    stored = Stored(folder, found)
    return Checkpoint(stored.tree, folder.url, stored.metadata, stored)


def resolve(source: Any, target: Any = None) -> Any:
    """A source as a tree: a path is opened, and live objects are captured."""
    if isinstance(source, str | os.PathLike):
        return open(source)
    return source if isinstance(source, Checkpoint) else capture(source)


def _not_a_checkpoint(folder: Folder) -> Exception:
    try:
        names = folder.names()
    except NotADirectoryError:
        return StateTreeError(
            f"{folder} is a file, and a checkpoint is the folder that holds {manifest.FILE}."
        )
    if names is None:
        return FileNotFoundError(f"There is no checkpoint at {folder}: it does not exist.")
    if commit.marks(names) or any(manifest.generation_of(name) is not None for name in names):
        return FileNotFoundError(
            f"{folder} is an unfinished checkpoint: it has no {manifest.FILE}. Its save is still running "
            "or was stopped, or a copy of it was cut short. Use an earlier checkpoint."
        )
    steps = sorted((name for name in names if name.isascii() and name.isdigit()), key=int)
    if inside := next(
        (name for name in reversed(steps) if folder.child(name).version(manifest.FILE)), None
    ):
        return FileNotFoundError(
            f"{folder} is a run folder, not a checkpoint. Name one of its steps, such as "
            f"{folder}/{inside}, or use statetree.Run({folder.url!r})."
        )
    return FileNotFoundError(f"There is no checkpoint at {folder}: it has no {manifest.FILE}.")
