"""A summary of a tree that reads no array data: its rows, and their plain-text form."""

import re
import reprlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from ..progress import size_text
from ..sharding.ranks import ByRank
from ..sharding.shardings import BoxSharding, FlatSharding, NamedSharding, Sharding
from ..sharding.spec import Shard, Spec
from .models import model_leaves
from .nodes import Children, Root, children, fold
from .paths import Path, text
from .states import Group, State
from .ties import tie_key, untie_copies

_MAX_LINES = 80
_MAX_CHARS = 160  # characters shown of a name or a value
_MAX_DOTS = 8  # levels that one name is split into
_LAST_ENTRIES = 3  # those shown of a log
_NUMBERED = re.compile(r"(\D*)\d{1,9}", re.ASCII)
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = _MAX_CHARS


@dataclass(slots=True)
class Row:
    """A leaf, a node, or the names that share a dotted prefix. Its texts are safe to print.

    `label` is the part of the key that the rows above do not show. Rows that are alike but for
    their labels have one `signature`. A row that stands for `repeats` of those shows the first.
    """

    label: str
    key: str
    detail: str = ""
    sharding: str = ""
    nbytes: int = 0
    arrays: int = 0
    parameters: int = 0
    below: list["Row"] = field(default_factory=list)
    is_prefix: bool = False
    repeats: int = 1
    hidden: int = 0  # rows left out of `below`
    signature: int = 0


def printable(name: object) -> str:
    """`name` as text that cannot steer a terminal."""
    name = str(name)
    if name.isprintable():
        return name
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)


def describe(leaf: Any) -> str:
    """One short line for a leaf."""
    if isinstance(leaf, Shard | Spec):
        return printable(repr(leaf))
    if _is_array(leaf):
        return f"{_dtype_name(leaf.dtype)}[{', '.join(map(str, leaf.shape))}]"
    try:
        return _shortened(_SHORT.repr(leaf))
    except ValueError:  # Python refuses to write out an int of thousands of digits
        return f"<a large {type(leaf).__name__}>"


def sharding_text(sharding: Sharding | None) -> str:
    """A sharding in a few words."""
    if isinstance(sharding, BoxSharding):
        return f"{'flat ranges' if sharding.flat else 'boxes'} on {len(sharding.by_rank)} ranks"
    if not isinstance(sharding, NamedSharding | FlatSharding):
        return ""
    how = "flat" if isinstance(sharding, FlatSharding) else sharding.partition or "replicated"
    axes = ", ".join(f"{name}={size}" for name, size in sharding.mesh.shape.items())
    return _shortened(f"{how} over {axes}")


def summarize(tree: Any, most: int | None, nest: bool = True) -> Row:
    """The tree as at most `most` rows, with names grouped by their dots if `nest`.

    Repeated layers are folded, and tied arrays are counted once.
    """
    tree, in_model = untie_copies(tree), model_leaves(tree)
    seen: dict[Hashable, tuple[Path, Any]] = {}  # holding an array keeps its id its own

    def leaf_row(path: Path, leaf: Any) -> Row:
        if not _is_array(leaf):
            return _with_signature(Row("", "", "{}" if isinstance(leaf, State) else describe(leaf)))
        first, _ = seen.setdefault(tie_key(leaf) or id(leaf), (path, leaf))
        return _array_row(leaf, None if first is path else first, in_model.get(path, False))

    def node_row(_: Path, node: Any, rows: dict[Hashable, Row]) -> Row:
        if _is_log(node):
            return _log_row(node, len(node) if most is None else _LAST_ENTRIES)
        entries = []
        for key, row in rows.items():
            row.key = _shortened(key if isinstance(key, str) and key else describe(key))
            entries.append(
                (row.key.split(".", _MAX_DOTS) if isinstance(key, str) else [row.key], row)
            )
        return _parent(Row("", "", _kind(node)), _grouped(entries, "", nest))

    root = fold(tree, leaf_row, node_row, _children)
    if isinstance(tree, Root) and (metadata := getattr(tree, "metadata", None)):
        facts = fold(metadata, leaf_row, node_row, _children)
        root.below.insert(0, replace(facts, label="(metadata)", key="(metadata)"))
    if most is not None:
        _prune(root, most)
    return root


def heading(tree: Any, root: Row) -> str:
    """What the tree is, and how large."""
    name = type(tree).__name__
    if isinstance(tree, Root):
        name = printable(f"{name} {getattr(tree, 'path', '')!r}")
    facts = f"{root.arrays:,} array{'s' * (root.arrays != 1)}, {size_text(root.nbytes)}"
    count = root.parameters
    return f"{name}: {facts}" + f", {count:,} parameter{'s' * (count != 1)}" * (count > 0)


def count_text(parameters: int) -> str:
    """Such as "7.24B params"; empty for none."""
    rounded = float(f"{parameters:.3g}")
    power = min(4, (len(f"{rounded:.0f}") - 1) // 3)
    number = f"{rounded / 1000**power:g}{' KMBT'[power].strip()}"
    return f"{number} param{'s' * (parameters > 1)}" if parameters else ""


def outline(tree: Any, title: str | None = None, most: int | None = _MAX_LINES) -> str:
    """A line for each key, with its array's shape, size and sharding or its plain value."""
    root = summarize(tree, most, nest=False)
    lines = list(_lines(root, "  "))
    if not children(tree):
        lines.append(("  " + root.detail, "", "", "", root.sharding))
    names = min(56, max((len(name) for name, *_ in lines), default=0))
    details = min(32, max((len(detail) for _, detail, size, *_ in lines if size), default=0))
    counts = max((len(count) + 2 for *_, count, _ in lines if count), default=0)
    body = (
        f"{a:{names}}  {b:{details}}  {c:>7}{d:>{counts or ''}}  {e}".rstrip()
        for a, b, c, d, e in lines
    )
    return "\n".join([title or heading(tree, root), *body])


def _lines(parent: Row, indent: str) -> Iterator[tuple[str, str, str, str, str]]:
    for row in parent.below:
        size = size_text(row.nbytes) if row.arrays else ""
        detail = row.detail or "..." * (row.hidden > 0)
        yield indent + row.key, detail, size, count_text(row.parameters), row.sharding
        if row.below:
            yield from _lines(row, indent + "  ")
    if parent.hidden:
        yield f"{indent}... and {parent.hidden:,} more", "", "", "", ""


def _is_array(leaf: Any) -> bool:
    if type(leaf) in (dict, Group) or isinstance(leaf, np.generic | type):
        return False
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


@lru_cache(maxsize=256)
def _dtype_name(dtype: Hashable) -> str:
    return str(dtype).removeprefix("torch.")


def _shortened(name: str) -> str:
    if len(name) > _MAX_CHARS:
        name = f"{name[: _MAX_CHARS - 23]}...{name[-20:]}"
    return printable(name)


def _kind(node: Any) -> str:
    if isinstance(node, ByRank):
        return f"by rank, of {len(node)}"
    name = (isinstance(node, State) and node.meta.get("class")) or type(node).__name__
    return "" if name in ("dict", "Group", "OrderedDict", "list", "tuple") else _shortened(name)


def _children(_: Path, node: Any) -> Children | None:
    """What to show below a node; None for a leaf, and for a list that reads best as one value."""
    if isinstance(node, ByRank):
        return {f"rank {rank}": node[rank] for rank, at in enumerate(node.which) if at is not None}
    below = None if _is_array(node) else children(node)
    if below and type(node) in (list, tuple):
        return below if any(_is_array(x) or children(x) for x in node) else None
    return below or None


def _is_log(node: Any) -> bool:
    """Whether `node` is a long list of dicts of numbers and text, as a trainer's log is."""
    return (
        type(node) is list
        and len(node) > 2 * _LAST_ENTRIES
        and all(isinstance(entry, dict) for entry in node)
        and all(isinstance(x, int | float | str | None) for entry in node for x in entry.values())
    )


def _log_row(log: list[dict[Any, Any]], last: int) -> Row:
    """One line for each of the `last` entries."""
    rows = []
    for number, entry in list(enumerate(log))[-last:]:
        values = (f"{x:.6g}" if isinstance(x, float) else describe(x) for x in entry.values())
        line = ", ".join(f"{key}={value}" for key, value in zip(entry, values, strict=True))
        rows.append(_with_signature(Row(str(number), str(number), printable(line))))
    shown = f", the last {last} shown" * (last < len(log))
    return _parent(Row("", "", f"{len(log):,} entries{shown}"), rows)


def _array_row(leaf: Any, tied_to: Path | None, is_parameter: bool) -> Row:
    spec = leaf if isinstance(leaf, Spec) else getattr(leaf, "spec", None)
    row = Row("", "", describe(leaf))
    if isinstance(spec, Spec):
        row.detail, row.sharding = str(spec), sharding_text(spec.sharding)
    values = leaf if isinstance(leaf, np.ndarray) else getattr(leaf, "values", None)
    if isinstance(values, np.ndarray) and not values.shape:  # a checkpoint has these at hand
        row.detail += f" {values}"
    if tied_to is not None:
        row.sharding = _shortened(f"same as {text(tied_to)}")
    else:
        row.arrays, row.nbytes = 1, prod(leaf.shape) * leaf.dtype.itemsize
        row.parameters = prod(leaf.shape) * is_parameter
    return _with_signature(row)


def _with_signature(row: Row) -> Row:
    row.signature = hash((row.detail, row.sharding, *((r.label, r.signature) for r in row.below)))
    return row


def _parent(row: Row, below: list[Row]) -> Row:
    row.below = below
    row.arrays, row.nbytes = sum(r.arrays for r in below), sum(r.nbytes for r in below)
    row.parameters = sum(r.parameters for r in below)
    return _with_signature(row)


def _grouped(entries: list[tuple[list[str], Row]], prefix: str, nest: bool) -> list[Row]:
    """Rows for names, given by their parts after `prefix`: one for all that begin alike."""
    shared: dict[Hashable, list[tuple[list[str], Row]]] = {}
    for number, (parts, row) in enumerate(entries):
        shared.setdefault(parts[0] if parts[1:] and all(parts) else number, []).append((parts, row))
    rows = []
    for first, members in shared.items():
        if isinstance(first, str):
            below = _grouped([(p[1:], row) for p, row in members], f"{prefix}{first}.", nest)
            rows.append(_parent(Row(first, prefix + first, is_prefix=True), below))
        else:
            ((parts, row),) = members
            row.label = ".".join(parts)
            rows.append(row)
    result = []
    for row in _folded(rows):
        if row.is_prefix and row.repeats == 1 and (len(row.below) == 1 or not nest):
            for inner in row.below:
                inner.label = f"{row.label}.{inner.label}"
            result += row.below
        else:
            result.append(row)
    return result


def _folded(rows: list[Row]) -> list[Row]:
    """One row for each run of numbered rows that look alike: 0, 1, 2, or block1, block2, ..."""
    if len(rows) < 3:
        return rows
    alike: dict[Hashable, list[Row]] = {}
    for number, row in enumerate(rows):
        match = _NUMBERED.fullmatch(row.label)
        alike.setdefault((match[1], row.signature) if match else number, []).append(row)
    gone: set[int] = set()
    for first, *rest in alike.values():
        if len(rest) < (2 if first.label.isdigit() else 3):
            continue
        stem = first.label.rstrip("0123456789")
        numbers = "{" + _numbers([int(row.label[len(stem) :]) for row in (first, *rest)]) + "}"
        first.key = first.key.removesuffix(first.label) + stem + numbers
        first.label, first.repeats = stem + numbers, len(rest) + 1
        first.detail = f"{first.repeats:,} {f'of {first.detail}' if first.detail else 'alike'}"
        first.arrays += sum(row.arrays for row in rest)
        first.nbytes += sum(row.nbytes for row in rest)
        first.parameters += sum(row.parameters for row in rest)
        gone.update(map(id, rest))
    return [row for row in rows if id(row) not in gone]


def _numbers(numbers: list[int]) -> str:
    """Such as 0-2,5."""
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and spans[-1][-1] + 1 == number:
            spans[-1][1:] = [number]
        else:
            spans.append([number])
    texts = ["-".join(map(str, span)) for span in spans]
    return ",".join(texts if len(texts) < 7 else [*texts[:3], "...", texts[-1]])


def _prune(root: Row, most: int) -> None:
    """Level by level, cut the longest lists of rows, and leave room for the levels below."""
    level = [root]
    while level := [row for row in level if row.below]:
        room = most // 2 if any(r.below for row in level for r in row.below) else most
        width = max(len(row.below) for row in level)
        if sum(len(row.below) for row in level) > most:
            width = min(width, room)
            while width and sum(min(len(row.below), width + 1) for row in level) > room:
                width = width * 9 // 10
        for row in level:
            row.hidden = sum(r.repeats for r in row.below[width:])
            del row.below[width:]
            most -= len(row.below) + bool(row.hidden and row.below)
        level = [r for row in level for r in row.below]
