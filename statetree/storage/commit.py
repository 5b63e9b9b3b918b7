"""The commit protocol, which makes a save atomic. It is the same on disks and object stores.

1. An in-progress marker is created. Its name lists the generations (folders of arrays) that the
   save will write and replace, so whoever finds a dead save's marker knows what may be deleted.
2. The ranks write a new generation, and sync it.
3. The manifest is swapped in, which commits the save.
4. The old generation is deleted, and then the marker.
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
from .folder import Folder, read_manifest

_MARKER = re.compile(r"unfinished-[0-9a-f]{32}((?:-\d{1,18})+)", re.ASCII)
_PACK = re.compile(r"packs/\d+/(\d+|index)", re.ASCII)
_OURS = re.compile(rf"arrays[.\d]*/((.+/)?zarr\.json|.+/c(/\d+)+|{_PACK.pattern})", re.ASCII)
_SCRATCH = ".json"  # the marker's name plus this holds the manifest until it is swapped in

# The generations that this process abandoned while a write was stuck, which may still land there.
_abandoned: set[tuple[str, int]] = set()


def find_markers(names: Iterable[str]) -> dict[str, list[int]]:
    """Return the in-progress markers among `names`, each with the generations that it lists."""
    found = ((name, _MARKER.fullmatch(name)) for name in names)
    return {name: [int(n) for n in match[1][1:].split("-")] for name, match in found if match}


class Transaction:
    """Locks a folder for one save. If it cannot, it raises FileExistsError and changes nothing."""

    def __init__(
        self, folder: Folder, overwrite: bool, progress: Callable[[], None] = lambda: None
    ) -> None:
        self.folder, self.id, self._progress = folder, secrets.token_hex(16), progress
        self._version = folder.version(MANIFEST)
        try:
            names = folder.names()
        except NotADirectoryError:
            raise FileExistsError(
                f"{folder} is a file, or lies under one; a checkpoint is a folder."
            ) from None
        self._is_new, names = names is None, names or []
        self._stale = find_markers(names)
        self._old = _saved_generations(folder, names, self._stale)
        self._require_ours(names, overwrite)
        dead = {m: ns for m, ns in self._stale.items() if folder.marker_owner(m) == "dead"}
        freed = {n for listed in dead.values() for n in listed} - self._old
        # Even a dead save may have left a rank that still writes, so its generation is not reused.
        # The exception is generation 0, because that is where plain Zarr readers look.
        taken = {n for marker, ns in self._stale.items() for n in ns if n or marker not in dead}
        taken |= {n for n in map(generation_of, names) if n is not None} - freed
        taken |= {n for n in freed if folder.has_links(folder_name(n))}  # never write through one
        taken |= {n for address, n in list(_abandoned) if address == folder.address}
        self.generation = next(n for n in count(max(self._old, default=-1) + 1) if n not in taken)
        self.marker = "-".join(
            map(str, ["unfinished", self.id, self.generation, *sorted(self._old)])
        )
        self._started = self.committed = False
        # A marker that stayed locked would shut this process out of the folder.
        on_error(lambda _: folder.unlock_marker(self.marker))
        try:
            folder.create_marker(self.marker)
            self._require_alone()
            self._delete(freed, dead)
        except BaseException:
            self.abort()
            raise
        self._started = True

    def _require_ours(self, names: list[str], overwrite: bool) -> None:
        folder = self.folder
        if MANIFEST in names or self._old:
            if not (self._old or _has_our_manifest(folder)):
                raise FileExistsError(f"{folder} holds a {MANIFEST} that statetree did not write.")
            if not overwrite:
                raise FileExistsError(
                    f"{folder} already holds a checkpoint. Pass overwrite=True to replace it."
                )
        elif names and not self._stale:
            raise FileExistsError(
                f"{folder} is not a checkpoint, and holds other files ({', '.join(names[:3])}). "
                "statetree never deletes those, even with overwrite=True: save to a new or empty "
                "folder."
            )

    def _require_alone(self) -> None:
        """If two saves each create a marker and then list the folder, at least one sees both."""
        folder, found = self.folder, find_markers(self.folder.names() or ())
        if self.marker not in found and marker_exists(folder, self.marker):
            # tensorstore takes a listing that Google Cloud Storage refuses for an empty one.
            raise PermissionError(f"Could not list {folder}, which a save must be allowed to do.")
        others = found.keys() - {self.marker}
        if (
            self.marker not in found
            or others - self._stale.keys()
            or any(folder.marker_owner(marker) == "alive" for marker in others)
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
        self.folder.prepare_swap(self.marker + _SCRATCH, manifest)
        if not marker_exists(self.folder, self.marker):
            raise self._conflict()
        self.committed = True  # if the swap fails we cannot tell, and must not clear its arrays
        if not self.folder.swap(MANIFEST, manifest, self._version, self.marker + _SCRATCH):
            self.committed = False
            raise self._conflict()
        self._finish({self.generation})

    def remove(self) -> None:
        """Remove the checkpoint that is there, instead of replacing it."""
        self.folder.delete([MANIFEST])
        self._finish(set())
        self.folder.prune()

    def sweep(self) -> None:
        """Clear what dead saves left, and keep the checkpoint that is there."""
        self._finish(self._old)

    def _finish(self, keep: set[int]) -> None:
        listed = {n for generations in self._stale.values() for n in generations}
        try:
            self._delete((self._old | listed) - keep, [*self._stale, self.marker])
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
            self.folder.delete([marker + _SCRATCH, marker])


def marker_exists(folder: Folder, marker: str) -> bool:
    """Check that the marker exists, without opening it: closing it would drop its lock."""
    if folder.version(marker) is None:
        folder.refresh()
        return folder.version(marker) is not None
    return True


def _committed(folder: Folder) -> set[int]:
    try:
        manifest = read_manifest(folder)
    except StateTreeError:
        return set()
    return set() if manifest is None else {manifest.generation}


def _saved_generations(folder: Folder, names: list[str], stale: dict[str, list[int]]) -> set[int]:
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
