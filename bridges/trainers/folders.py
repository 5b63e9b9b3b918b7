"""Paths that a framework chooses, where its own checkpoints may lie beside statetree's."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import statetree as st
from statetree.extend import MANIFEST, PathLike, Transaction, find_markers, locate


def is_ours(path: PathLike) -> bool:
    """Whether statetree wrote `path`, or began to. All else is left to the framework."""
    try:
        names = locate(path).names() or []
    except (NotADirectoryError, ValueError):  # a file, or a URL that only fsspec knows
        return False
    return MANIFEST in names or bool(find_markers(names))


def remove(path: PathLike) -> None:
    """Remove a checkpoint of ours, its manifest first. Of a link, only the link goes."""
    if os.path.islink(path):
        os.unlink(path)
    else:
        Transaction(locate(path), overwrite=True).remove()


def save_over(strategy: Any, tree: Any, path: PathLike, options: Mapping[str, Any] | None) -> None:
    """Save to rank 0's `path`, in place of the checkpoint that Lightning or statetree left there.

    Lightning's own cannot be overwritten atomically, so it stays until the new one is whole.
    """
    path, beside = strategy.broadcast((os.fspath(path), _is_lightnings(Path(path).expanduser())))
    target = f"{path.rstrip(os.sep)}.new" if beside else path
    st.save(tree, target, overwrite=True, collective=strategy.world_size > 1, **(options or {}))
    if beside and strategy.is_global_zero:
        old = Path(path).expanduser()
        shutil.rmtree(old) if old.is_dir() and not old.is_symlink() else old.unlink()
        os.rename(os.path.expanduser(target), old)


def _is_lightnings(path: Path) -> bool:
    """A file, a sharded checkpoint, or the link that `save_last="link"` makes."""
    is_link = path.is_symlink() and (is_ours(path) or not path.exists())
    return is_link or path.is_file() or all((path / n).is_file() for n in ("meta.pt", ".metadata"))
