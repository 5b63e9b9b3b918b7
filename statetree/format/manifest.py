"""`statetree.json`: the commit of a checkpoint. Reading it trusts nothing in it."""

import json
import re
import string
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote

from ..errors import CorruptError, Damaged, StateTreeError
from ..tree.codec import MALFORMED
from ..tree.values import MAX_VALUES, Doc, dumps
from .form import Entry, Form, ranks_implied
from .objects import crc32c

MANIFEST = "statetree.json"
VERSION = 2  # the newest. Only an incremental save needs it; any other writes format 1
BLANK = "0" * 8  # in place of a checksum, while that is computed
MAGIC = b'{"format":"statetree",'
LAYOUTS = ("directory", "packed")

MAX_BYTES = 256 << 20
MAX_ARRAYS = 2_000_000
MAX_NODES = 8_000_000  # JSON lists and objects
MAX_RANKS_IMPLIED = 1 << 21  # in all the different meshes together

_CHECKSUM = re.compile(rb'"crc32c":"([0-9a-f]{8})"')
_VERSION = re.compile(rb'"version"\s*:\s*(\d{1,9})\b')
_FORMAT = re.compile(rb'"format"\s*:\s*"statetree"')
_SHARED = re.compile(rb',"shared":(\d+)}$')
SAVE_ID = re.compile(rb'"id":"([0-9a-f]{32})"')
HEAD_BYTES = 128  # the version, the checksum and the id lie in the first so many bytes
_FOLDER = re.compile(r"arrays(?:\.([1-9]\d{0,17}))?", re.ASCII)
_KEY_BYTES = f"{string.ascii_letters}{string.digits}_.%~-/".encode()


@dataclass
class Manifest:
    """`tree` and `metadata` are in the JSON of `tree.codec`; `run` is a `Run`'s own record."""

    id: str
    time: float
    ranks: int
    generation: int
    layout: str
    metadata: Doc
    run: Doc
    arrays: list[Entry]
    tree: Doc
    version: int = 1
    shared: int = 0  # bytes of values that format 2 did not write again


class Header(NamedTuple):
    """What a list of steps needs of a manifest. `shared` is None in format 1."""

    id: str
    time: float
    run: Doc
    shared: int | None


def folder_name(generation: int) -> str:
    return f"arrays.{generation}" if generation else "arrays"


def generation_of(name: str) -> int | None:
    match = _FOLDER.fullmatch(name)
    return int(match[1] or 0) if match else None


def encode(manifest: Manifest) -> bytes:
    """The file's bytes. Refuses a manifest that `decode` would refuse for its size."""
    numbers: dict[bytes, int] = {}
    known: dict[int, int] = {}
    forms: list[Doc] = []
    arrays = []
    for entry in manifest.arrays:
        if id(entry.form) not in known:
            doc = entry.form.to_json()
            known[id(entry.form)] = numbers.setdefault(dumps(doc), len(forms))
            forms += [doc] * (len(numbers) > len(forms))
        place = {"data": entry.data} if entry.key is None else {"key": entry.key}
        arrays.append(
            {
                "form": known[id(entry.form)],
                **place,
                **({"first": entry.first} if entry.first else {}),
            }
        )
    data = dumps(
        {
            "format": "statetree",
            "version": manifest.version,
            "crc32c": BLANK,
            "id": manifest.id,
            "time": manifest.time,
            "ranks": manifest.ranks,
            "folder": folder_name(manifest.generation),
            "layout": manifest.layout,
            "metadata": manifest.metadata,
            "run": manifest.run,
            "forms": forms,
            "arrays": arrays,
            "tree": manifest.tree,
        }
    )
    if excess := excess_of(data) or _crowd(forms):
        raise StateTreeError(f"The manifest would have {excess}. Keep bulk data in arrays.")
    return with_checksum(data)


def with_shared(data: bytes, shared: int) -> bytes:
    """An encoded manifest, with the one field that is not known until the writes have ended."""
    blank = _CHECKSUM.sub(f'"crc32c":"{BLANK}"'.encode(), data, 1)
    return with_checksum(b'%b,"shared":%d}' % (blank[:-1], shared))


def with_checksum(data: bytes) -> bytes:
    return data.replace(BLANK.encode(), b"%08x" % crc32c(data), 1)


def excess_of(data: bytes) -> str | None:
    """The limit that the JSON in `data` is past, as far as can be told without parsing it."""
    if len(data) > MAX_BYTES:
        return f"more than {MAX_BYTES:,} bytes"
    if len(data) <= MAX_NODES:
        return None
    if data.count(b",") > MAX_VALUES or data.count(b"[") + data.count(b"{") > MAX_NODES:
        return f"more than {MAX_VALUES:,} values or {MAX_NODES:,} nodes"
    return _too_many(data.count(b'"form":'))


def _too_many(arrays: int) -> str | None:
    return f"more than {MAX_ARRAYS:,} arrays" if arrays > MAX_ARRAYS else None


def _crowd(forms: list[Doc]) -> str | None:
    crowded = ranks_implied(forms) > MAX_RANKS_IMPLIED
    return f"meshes of more than {MAX_RANKS_IMPLIED:,} ranks in all" if crowded else None


@contextmanager
def parsing(where: object) -> Iterator[None]:
    """Turn whatever unsound JSON provokes into a CorruptError."""
    try:
        yield
    except (*MALFORMED, Damaged) as error:
        cause = str(error)[:300] if type(error) in (ValueError, Damaged) else repr(error)[:300]
        raise CorruptError(f"The manifest of {where} is damaged: {cause}.") from None


def checksum_holds(data: bytes) -> bool:
    match = _CHECKSUM.search(data, 0, HEAD_BYTES)
    if match is None:
        return False
    head = data[: match.start(1)] + b"0" * 8
    return bool(crc32c(memoryview(data)[match.end(1) :], crc32c(head)) == int(match[1], 16))


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def decode(data: bytes, where: object) -> Manifest:
    sound = checksum_holds(data)
    version = _VERSION.search(data, 0, HEAD_BYTES)
    # The file may be a link to anything, so nothing is quoted from one that is not a manifest.
    if version and int(version[1]) > VERSION and (sound or _FORMAT.search(data, 0, HEAD_BYTES)):
        newer = (
            f"{where} is in format version {int(version[1])}, which is newer than the version "
            f"{VERSION} that this statetree reads. Upgrade statetree to open it."
        )
        if sound:
            raise StateTreeError(newer)
        raise CorruptError(f"{newer} (Its checksum does not hold, so it may be damaged instead.)")
    with parsing(where):
        if not sound:
            raise ValueError(f"{MANIFEST} fails its checksum")
        if excess := excess_of(data):
            raise ValueError(f"it has {excess}")
        doc = json.loads(data, parse_constant=_refuse_constant)
        generation = generation_of(doc["folder"])
        if excess := _crowd(doc["forms"]) or _too_many(len(doc["arrays"])):
            raise ValueError(f"it has {excess}")
        if (
            doc["format"] != "statetree"
            or doc["version"] not in (1, 2)
            or doc["layout"] not in LAYOUTS
            or generation is None
            or not re.fullmatch("[0-9a-f]{32}", doc["id"])
        ):
            raise ValueError("its header is not one of format 1 or 2")
        forms = dict(enumerate(map(Form.from_json, doc["forms"])))
        arrays = [_entry(array, forms[array["form"]]) for array in doc["arrays"]]
        _check_keys([entry.key for entry in arrays if entry.key is not None])
        head = doc["id"], float(doc["time"]), int(doc["ranks"]), generation, doc["layout"]
        tail = int(doc["version"]), int(doc.get("shared", 0))
        return Manifest(*head, doc["metadata"], doc["run"], arrays, doc["tree"], *tail)


def decode_header(data: bytes, where: object) -> Header:
    """Check the checksum, and parse only what precedes the arrays, which is a small part."""
    end = data.find(b',"forms":[')
    if end > 0 and checksum_holds(data) and not excess_of(head := data[:end] + b"}"):
        with suppress(*MALFORMED):  # as when the metadata has such a key
            doc = json.loads(head, parse_constant=_refuse_constant)
            if doc["version"] in (1, 2) and re.fullmatch("[0-9a-f]{32}", doc["id"]):
                shared = int(_SHARED.findall(data[-40:])[0]) if doc["version"] > 1 else None
                return Header(doc["id"], float(doc["time"]), doc["run"], shared)
    whole = decode(data, where)
    return Header(whole.id, whole.time, whole.run, whole.shared if whole.version > 1 else None)


def _entry(doc: dict[str, Any], form: Form) -> Entry:
    if not form.chunk:
        return Entry(form, data=doc["data"])
    key, first = doc["key"], doc.get("first", 0)
    if type(key) is not str or type(first) is not int:
        raise ValueError("an array's key is malformed")
    return Entry(form, "", key, None, first)


def _check_keys(keys: list[str]) -> None:
    if keys and not _are_sound(keys):
        key = next(key for key in keys if not _are_sound([key]))
        raise ValueError(f"no array can be stored under the key {key[:80]!r}")
    if len(set(keys)) < len(keys):
        raise ValueError("two arrays are stored under one key")


def _are_sound(keys: list[str]) -> bool:
    """Whether all are paths that stay inside the folder. All at once is quicker than one by one."""
    joined = "/".join(keys).encode(errors="replace")
    parts = set(joined.split(b"/"))
    return (
        not joined.translate(None, _KEY_BYTES)
        and parts.isdisjoint((b"", b".", b".."))
        and max(map(len, parts)) <= 200
        and max(map(len, keys)) <= 1000
    )


_UNQUOTED = re.compile(r"[\w.-]*", re.ASCII)
_LONGEST_NAME = 120
_LONGEST_KEY = 700  # S3 allows 1,024 bytes, with the user's prefix


def folder_names(keys: Iterable[Hashable]) -> list[str]:
    """One folder name for each of a node's keys.

    Text is percent-encoded. A name that is too long, or that an earlier one has but for case or
    for the key's type, is cut and ends in "~" and the key's position.
    """
    found, taken = [], set()
    for position, key in enumerate(keys):
        if not _UNQUOTED.fullmatch(name := str(key)):
            name = quote(name, safe="", errors="surrogatepass").replace("~", "%7E")
        if name.lower() == "zarr.json" or name.startswith("__"):
            name = f"%{ord(name[0]):02X}{name[1:]}"
        if name.endswith((".", ".__lock")):  # tensorstore keeps the second for itself
            name = f"{name[:-1]}%{ord(name[-1]):02X}"
        name = name or "%"
        if len(name) > _LONGEST_NAME or name.lower() in taken:
            name = f"{name[:_LONGEST_NAME]}~{position}"
        taken.add(name.lower())
        found.append(name)
    return found


def array_key(folders: tuple[str, ...], number: int) -> str:
    """Where the array with this number in the manifest is stored, under the folder of arrays."""
    key = "/".join(folders)
    return key if 0 < len(key) <= _LONGEST_KEY else f"~{number}"
