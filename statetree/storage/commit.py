"""The commit protocol, which makes a save atomic. It is the same on disks and object stores.

1. An in-progress marker is created. Its name lists the generations (folders of arrays) that the
   save will write and replace, so whoever finds a dead save's marker knows what may be deleted.
2. The ranks write a new generation, and sync it.
3. The manifest is swapped in, which commits the save.
4. The old generation is deleted, and then the marker.

Where locks cannot tell, a marker's save may be paused and not dead, and wake at any point. So it is
revoked before its files are deleted, and its generation is never given to another save.
"""

import json
import re
import secrets
import warnings
from collections.abc import Callable, Iterable
from itertools import count

from ..errors import Damaged, StateTreeError
from ..format import manifest as manifests
from ..format.manifest import (
    MANIFEST,
    folder_name,
    generation_of,
)
from ..format.objects import ZARR_JSON
from ..interrupts import on_error
from .folder import Folder, read_manifest, read_save_id
from .markers import (
    SCRATCH,
    Markers,
    find_markers,
    is_revoked,
    marker_exists,
    new_marker,
    owner_of,
    revoked_marker,
)

__all__ = ["Transaction", "find_markers", "has_arrays", "marker_exists"]

_PACK = re.compile(r"packs/\d+/(\d+|index)|__index/\d+", re.ASCII)
_OURS = re.compile(rf"arrays[.\d]*/((.+/)?zarr\.json|.+/c(/\d+)+|{_PACK.pattern})", re.ASCII)

# The generations that this process abandoned while a write was stuck, which may still land there.
_abandoned: set[tuple[str, int]] = set()


class Transaction:
    """Locks a folder for one save. If it cannot, it raises FileExistsError and changes nothing.

    A run passes `require_turn`, which raises if another job has taken the run over. Generations
    below `first_generation` may belong to saves whose markers are gone. With `shares_folder`, the
    folder may hold other files, which stay.
    """

    def __init__(
        self,
        folder: Folder,
        overwrite: bool,
        progress: Callable[[], None] = lambda: None,
        require_turn: Callable[[], None] = lambda: None,
        first_generation: int = 0,
        shares_folder: bool = False,
    ) -> None:
        self.folder, self.id, self._progress = folder, secrets.token_hex(16), progress
        self._version, self._require_turn = folder.version(MANIFEST), require_turn
        try:
            names = folder.names()
        except NotADirectoryError:
            raise FileExistsError(
                f"{folder} is a file, or lies under one; a checkpoint is a folder."
            ) from None
        self._is_new, names = names is None, names or []
        self._stale = find_markers(names)
        present = {n for n in map(generation_of, names) if n is not None}
        if MANIFEST not in names and (late := sorted(n for n in present if n < first_generation)):
            self._stale[revoked_marker(late)] = late
        self._old = _saved_generations(folder, names, self._stale)
        self._require_ours(names, overwrite, shares_folder)
        dead = {m: ns for m, ns in self._stale.items() if owner_of(folder, m) == "dead"}
        freed = {n for listed in dead.values() for n in listed} - self._old
        # Even a dead save may have left a rank that still writes, so its generation is not reused.
        # The exception is generation 0, because that is where plain Zarr readers look.
        used = {n for marker, ns in self._stale.items() for n in ns if n or marker not in dead}
        first = max(first_generation, max(used | self._old, default=-1) + 1)
        taken = present - freed | {n for at, n in list(_abandoned) if at == folder.address}
        taken |= {n for n in freed if folder.has_links(folder_name(n))}  # never write through one
        self.generation = next(n for n in count(first) if n not in taken)
        self.marker = new_marker([self.generation, *sorted(self._old)])
        self._started = self.committed = False
        # A marker that stayed locked would shut this process out of the folder.
        on_error(lambda _: folder.unlock_marker(self.marker))
        try:
            folder.create_marker(self.marker)
            self._require_alone()
            require_turn()  # after the marker: a job that takes over later will find that
            self._delete(freed, dead)
        except BaseException:
            self.abort()
            raise
        self._stale = {m: ns for m, ns in self._stale.items() if m not in dead}
        self._started = True

    def _require_ours(self, names: list[str], overwrite: bool, shares_folder: bool) -> None:
        folder = self.folder
        if MANIFEST in names or self._old:
            if not (self._old or _has_our_manifest(folder)):
                raise FileExistsError(f"{folder} holds a {MANIFEST} that statetree did not write.")
            if not overwrite:
                raise FileExistsError(
                    f"{folder} already holds a checkpoint. Pass overwrite=True to replace it."
                )
        elif names and not (self._stale or shares_folder):
            raise FileExistsError(
                f"{folder} is not a checkpoint, and holds other files ({', '.join(names[:3])}). "
                "statetree never deletes those, even with overwrite=True: save to a new or empty "
                "folder."
            )

    def _require_alone(self) -> None:
        """If two saves each create a marker and then list the folder, at least one sees both."""
        folder, found = self.folder, find_markers(self.folder.names() or ())
        if self.marker not in found and marker_exists(folder, self.marker):
            raise PermissionError(f"Could not list {folder}, which a save must be allowed to do.")
        others = found.keys() - {self.marker}
        if (
            self.marker not in found
            or others - self._stale.keys()
            or any(owner_of(folder, marker) == "alive" for marker in others)
            or folder.version(MANIFEST) != self._version
        ):
            raise self._conflict()

    def _conflict(self) -> FileExistsError:
        return FileExistsError(
            f"Another save is writing to {self.folder}. A folder takes one writing job; with "
            "several processes, initialize torch.distributed or give each its own path."
        )

    def commit(self, manifest: bytes) -> None:
        """Make the save visible. Everything that it wrote must be durable by now."""
        folder, scratch = self.folder, self.marker + SCRATCH
        folder.prepare_swap(scratch, manifest)
        self._require_turn()
        if not marker_exists(folder, self.marker):
            raise self._conflict()
        if folder.swaps_by_rename:  # which has no condition, so no rival may be left to do it too
            self._revoke_others()
        self.committed = True  # if the swap fails we cannot tell, and must not clear its arrays
        try:
            self.committed = folder.swap(MANIFEST, manifest, self._version, scratch)
        except PermissionError:
            self.committed = folder.version(MANIFEST) != self._version
            raise
        if not self.committed:
            raise self._conflict()
        if self._version is None and not folder.swaps_by_rename and self._was_cleared():
            self.committed = False
            if read_save_id(folder) == self.id:
                folder.delete([MANIFEST])
            raise self._conflict()
        self._finish({self.generation})

    def _was_cleared(self) -> bool:
        """Nothing can stop a bucket from taking the first manifest of a save that was revoked.

        A rival deletes our marker and then looks for the manifest, and we do the reverse. So if
        the marker is still there, the rival will see the commit, and leave the arrays alone.
        """
        if marker_exists(self.folder, self.marker):
            return False
        found = find_markers(self.folder.names() or ())
        is_clearing = any(is_revoked(m) and self.generation in ns for m, ns in found.items())
        return is_clearing or not self.folder.keys(folder_name(self.generation))

    def remove(self, keep_revoked: bool = False) -> None:
        """Remove the checkpoint that is there, or the unfinished save, instead of replacing it.

        With `keep_revoked`, the markers of revoked saves stay, to keep their generations unused.
        """
        self._revoke_others()
        self._require_unchanged()
        if self._version is not None:
            self.folder.delete([MANIFEST])
        self._finish(set(), keep_revoked)
        self.folder.prune()

    def sweep(self, keep_revoked: bool = False) -> None:
        """Clear what dead saves left, and keep the checkpoint that is there."""
        if self.folder.swaps_by_rename:
            self._revoke_others()
            self._require_unchanged()
        elif any(max(ns) > max(self._old, default=-1) for ns in self._stale.values()):
            self._stale = {}  # in a bucket, an overwrite can commit until the manifest changes
        self._finish(self._old, keep_revoked)

    def _revoke_others(self) -> None:
        """Take away the markers of other saves, and the files that they would rename."""
        for marker, generations in list(self._stale.items()):
            if not is_revoked(marker):
                self.folder.create_marker(revoked := revoked_marker(generations))
                self.folder.unlock_marker(revoked)
                self.folder.delete([marker, marker + SCRATCH])
                self._stale[revoked] = self._stale.pop(marker)

    def _require_unchanged(self) -> None:
        if not marker_exists(self.folder, self.marker):
            raise self._conflict()
        if self.folder.version(MANIFEST) != self._version:
            raise self._conflict()

    def _finish(self, keep: set[int], keep_revoked: bool = False) -> None:
        listed = {n for generations in self._stale.values() for n in generations}
        markers = [*(() if keep_revoked else self._stale), self.marker]
        try:
            self._delete((self._old | listed) - keep, markers)
        except OSError as error:
            warnings.warn(f"Could not remove the old files of {self.folder}: {error}", stacklevel=2)
        finally:
            self.folder.unlock_marker(self.marker)

    def abort(self, writers_stopped: bool = True) -> None:
        """Delete what this save wrote. The marker stays if some rank may still be writing."""
        if not writers_stopped:
            _abandoned.add((self.folder.address, self.generation))
        try:
            if not self.committed:
                written = {self.generation} if self._started else set()
                self._delete(written - _committed(self.folder), [self.marker] * writers_stopped)
                if self._is_new:
                    self.folder.prune()
        except OSError:
            pass  # the marker tells the next save what to clear
        finally:
            self.folder.unlock_marker(self.marker)

    def _delete(self, generations: Iterable[int], markers: Iterable[str]) -> None:
        for name in map(folder_name, generations):
            keys = [key for key in self.folder.keys(name) if _OURS.fullmatch(key)]
            for at in range(0, len(keys), 500):
                self.folder.delete(keys[at : at + 500])
                self._progress()
            self.folder.prune(name)
        for marker in markers:
            self.folder.unlock_marker(marker)
            self.folder.delete([marker + SCRATCH, marker])


def _committed(folder: Folder) -> set[int]:
    try:
        manifest = read_manifest(folder)
    except StateTreeError:
        return set()
    return set() if manifest is None else {manifest.generation}


def _saved_generations(folder: Folder, names: list[str], stale: Markers) -> set[int]:
    """Return the generations that belong to a checkpoint, even a damaged one, not a dead save."""
    if MANIFEST in names and (found := _committed(folder)):
        return found
    listed = set() if MANIFEST in names else {n for ns in stale.values() for n in ns}
    generations = {generation_of(name) for name in names} - listed
    return {n for n in generations if n is not None and _is_our_group(folder, folder_name(n))}


def _is_our_group(folder: Folder, name: str) -> bool:
    if "statetree" in _attributes(folder, name):
        return True
    if folder.version(f"{name}/{ZARR_JSON}") is not None:
        return False
    # A copy that was cut short may lack the root's metadata. An array's own says where it belongs.
    keys = [key.removeprefix(f"{name}/") for key in folder.keys(name)]
    nodes = [key.rpartition("/")[0] for key in keys if key.endswith(f"/{ZARR_JSON}")]
    for node in sorted(nodes, key=lambda node: -node.count("/"))[:8]:
        if "statetree" in (attributes := _attributes(folder, f"{name}/{node}")):
            return attributes.get("key") == node
    return bool(keys) and all(map(_PACK.fullmatch, keys))


def _attributes(folder: Folder, node: str) -> dict[str, object]:
    try:
        return dict(json.loads(folder.read(f"{node}/{ZARR_JSON}", 1 << 16) or b"")["attributes"])
    except (Damaged, LookupError, RecursionError, TypeError, ValueError):
        return {}


def has_arrays(folder: Folder, names: Iterable[str]) -> bool:
    """Check whether `names` has a generation, ignoring any that holds only others' files."""
    found = (folder.keys(name) for name in names if generation_of(name) is not None)
    return any(not keys or any(map(_OURS.fullmatch, keys)) for keys in found)


def _has_our_manifest(folder: Folder) -> bool:
    head = bytearray(len(manifests.MAGIC))
    try:
        folder.read_into(MANIFEST, 0, [head], None)
    except Damaged:
        return False
    return head == manifests.MAGIC
