"""Orbax: a JSON file that lists a tree's leaves, and a Zarr array for each, in files or in OCDBT.

A step of a `CheckpointManager` is a folder of such items, and of JSON ones.
"""

import json
from copy import copy
from functools import partial
from typing import Any

from statetree.extend import (
    CorruptError,
    Folder,
    Group,
    Job,
    ObjectState,
    Opaque,
    Path,
    StateTreeError,
    run_jobs,
)

from .files import File
from .zarr_arrays import ChunkCache, ZarrArray, request

TREE, STEP, _OCDBT = "_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt"
_UNFINISHED, _FINISHED = ".orbax-checkpoint-tmp", "commit_success.txt"
_DEFAULT = "default"  # the item of a step that was saved without a name for it
_NEW_API, _NEW_DEFAULTS = "orbax.checkpoint", ("state", "pytree")  # the same under `v1`
_JSON_FILES = "metadata", "metrics", "data.json"

_EMPTY: dict[str, Any] = {"Dict": {}, "List": [], "Tuple": (), "NamedTuple": None, "None": None}
_KINDS = {"jax.Array": "jax", "np.ndarray": "numpy", "scalar": "numpy"}
_POSITION = 1  # the "key_type" of a place in a list or a tuple
_NODE_CACHE = 16 << 20  # for the nodes of OCDBT's tree


def matches(folder: Folder, names: list[str]) -> bool:
    if {TREE, STEP, _OCDBT} & set(names):
        return True
    return _DEFAULT in names and folder.version(f"{_DEFAULT}/{TREE}") is not None


def read(folder: Folder, names: list[str]) -> tuple[Any, dict[str, Any]]:
    """The tree that Orbax's own `restore` gives, and the checkpoint's custom metadata."""
    facts = _json(File(folder, STEP)) if STEP in names else {}
    if not isinstance(facts, dict):
        raise CorruptError(f"{folder}/{STEP} is damaged: it does not describe a checkpoint.")
    is_pending = facts.get("commit_timestamp_nsecs", 0) is None and _FINISHED not in names
    if is_pending or _UNFINISHED in folder.address:
        raise FileNotFoundError(
            f"{folder} is an unfinished Orbax checkpoint: its save is still running or was stopped."
        )
    metadata = dict(facts.get("custom_metadata") or {})
    if TREE in names:
        tree, custom = _tree(folder, names)
        return tree, custom | metadata
    handlers = facts.get("item_handlers")
    if _OCDBT in names or isinstance(handlers, str):
        raise StateTreeError(
            f"{folder} is an Orbax checkpoint with no {TREE}, which is not supported. Restore it "
            "with Orbax, and save the tree again."
        )
    items = _items(folder, names, handlers or {})
    if missing := [name for name in handlers or () if name not in items]:
        raise CorruptError(f"{folder}/{missing[0]} is missing: it is an item that {STEP} lists.")
    only, *others = [name for name in items if name != "metrics"] or [""]
    if others or only not in (_NEW_DEFAULTS if _NEW_API in names else (_DEFAULT,)):
        return items, metadata
    return items[only], metadata | {name: items[name] for name in items if name != only}


def _items(folder: Folder, names: list[str], handlers: Any, depth: int = 0) -> dict[str, Any]:
    items: dict[str, Any] = {}
    for name in names:
        try:
            inside = (child := folder.child(name)).names() or []
        except NotADirectoryError:
            continue
        files, handler = [n for n in inside if n != _FINISHED], str(handlers.get(name))
        if TREE in files:
            tree = _tree(child, inside)[0]
            is_one_array = handler.endswith(".ArrayCheckpointHandler") and len(tree) == 1
            items[name] = next(iter(tree.values())) if is_one_array else tree
        elif len(files) == 1 and (files[0] in _JSON_FILES or ".Json" in handler):
            items[name] = _json(File(child, files[0]))
        elif not depth and any(child.version(f"{file}/{TREE}") for file in files):
            items[name] = _items(child, files, {}, 1)
        elif files and name in handlers:
            items[name] = Opaque("Orbax item", "only trees of arrays and JSON are supported")
    return items


def _json(file: File) -> Any:
    if not file.exists:
        raise CorruptError(f"{file} is missing.")
    with file.parsing("its JSON"):
        return json.loads(file.whole())


def _tree(folder: Folder, names: list[str]) -> tuple[Any, dict[str, Any]]:
    doc = _json(index := File(folder, TREE))
    with index.parsing("its list of leaves"):
        listed = doc["tree_metadata"].values()
        types = {_path(leaf["key_metadata"]): _type(leaf["value_metadata"]) for leaf in listed}
        custom = dict(doc.get("custom_metadata") or {})
    arrays = _open_arrays(folder, names, index, doc, types)
    strings = _json(File(folder, "_strings.json")) if "string" in types.values() else {}
    keys = _random_keys(folder) if "array_metadatas" in names else {}

    def leaf(path: Path, kind: str) -> Any:
        if _name(path) in keys and path in arrays:
            state = {"data": arrays[path], "impl": keys[_name(path)]}
            return ObjectState(state, {"class": "jax.key", "type": "jax.key"})
        if path in arrays:
            return arrays[path]
        if kind in _EMPTY:
            return copy(_EMPTY[kind])
        if kind == "string":
            return strings[_name(path)]
        return Opaque("Orbax value", f"its type is {kind}")

    with index.parsing("its list of leaves"):
        return _nest({path: leaf(path, kind) for path, kind in types.items()}), custom


def _path(keys: list[dict[str, Any]]) -> Path:
    return tuple((int if key["key_type"] == _POSITION else str)(key["key"]) for key in keys)


def _name(path: Path) -> str:
    return ".".join(map(str, path))


def _type(entry: dict[str, Any]) -> str:
    kind = str(entry["value_type"])
    is_elsewhere = entry.get("skip_deserialize") and kind not in _EMPTY
    return f"{kind} in msgpack, as old versions kept it" if is_elsewhere else kind


def _open_arrays(
    folder: Folder, names: list[str], index: File, doc: dict[str, Any], types: dict[Path, str]
) -> dict[Path, Any]:
    """Reads each array's own metadata, and the values of Python's numbers."""
    import tensorstore

    paths = [path for path, kind in types.items() if kind in _KINDS]
    store, cache = folder.tensorstore(), ChunkCache()
    if paths and (doc.get("use_ocdbt") or _OCDBT in names):
        base = store.spec(retain_context=True)
        spec = {"driver": "ocdbt", "base": base, "cache_pool": {"total_bytes_limit": _NODE_CACHE}}
        store = request(lambda: tensorstore.KvStore.open(spec), _OCDBT, index)
    options = {
        "driver": "zarr3" if doc.get("use_zarr3") else "zarr",
        # Old versions left out chunks of zeros. Otherwise a missing chunk is damage.
        "fill_missing_data_reads": not doc.get("store_array_data_equal_to_fill_value"),
    }
    arrays: dict[Path, Any] = {}

    def open_array(path: Path) -> None:
        name = _name(path)
        if ".." in name.split("/"):
            raise CorruptError(f"{index} names an array that is not in its folder.")
        place = store / f"{name}/"
        opened = request(lambda: tensorstore.open(options, kvstore=place, read=True), name, index)
        try:
            array = ZarrArray(opened, name, _KINDS[types[path]], index, cache)
        except TypeError:
            arrays[path] = Opaque("array", f"its dtype is {opened.dtype.name}")
        else:
            arrays[path] = array.item() if types[path] == "scalar" and not array.ndim else array

    run_jobs(Job(0, partial(open_array, path), folder.threads) for path in paths)
    return arrays


def _random_keys(folder: Folder) -> dict[str, str]:
    """The arrays that hold JAX's typed random keys, each with the name of its generator."""
    if not (file := File(folder, "array_metadatas/process_0")).exists:
        return {}
    with file.parsing("its list of arrays"):
        arrays = [entry["array_metadata"] for entry in _json(file)["array_metadatas"]]
        extras = {array["param_name"]: array.get("ext_metadata") or {} for array in arrays}
        return {k: v["random_key_impl"] for k, v in extras.items() if "random_key_impl" in v}


def _nest(leaves: dict[Path, Any]) -> Any:
    if () in leaves:
        return leaves[()]
    levels: dict[Any, dict[Path, Any]] = {}
    for path, leaf in leaves.items():
        levels.setdefault(path[0], {})[path[1:]] = leaf
    below = {key: _nest(level) for key, level in levels.items()}
    if below and all(type(key) is int for key in below):
        return [below[place] for place in range(len(below))]
    # Orbax writes every key as text. A target's own keys say which were numbers.
    return Group(below, {"text_keys": True}) if any(map(str.isdigit, below)) else below
