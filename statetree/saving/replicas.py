"""Compares the replicas of each shard, whose holders share the work of writing it.

Ranks first send one hash for each set of holders, and the checksums themselves only if those
differ. Where declared replicas differ, samples and sums then tell rounding from a real difference.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Literal, NamedTuple

import numpy as np

from ..arrays.checksums import ON_DEVICE
from ..arrays.local import take_all
from ..arrays.source import Array, Source
from ..arrays.staging import BATCH
from ..errors import StateTreeError
from ..format.form import Entry, Form
from ..sharding.box import Box, blocks, ceil_div
from ..sharding.ranks import ADVICE, rank_text
from ..sharding.shardings import BoxSharding
from ..sharding.spec import Spec, dtype_name
from ..tree.paths import Path, shown
from ..tree.values import Doc, from_base64, to_base64
from .describe import Description

Mode = Literal["check", "first"]

_FIRST = 'To save the first holder\'s values and drop the others, pass replicas="first".'
_SAMPLES = 1024
_NAMED = 5

# The relative difference that counts as rounding: two units in the last place of a narrow float.
_ROUNDING = {"float16": 2.0**-9, "bfloat16": 2.0**-6}
_ROUNDING |= dict.fromkeys(("float32", "float64", "complex64", "complex128"), 1e-4)
_LOW_BIT_ROUNDING = 2.0**-3


class Replica(NamedTuple):
    """This rank's copy of `region` of one of its leaves."""

    leaf: int
    path: Path
    entry: Entry
    region: Box
    holders: str  # a name for the set of ranks that hold the region
    is_declared: bool  # by its sharding, or by a wrapper such as DDP
    is_shard: bool

    @property
    def name(self) -> str:
        return f"{self.entry.key} {self.region}"

    @property
    def where(self) -> list[str | None]:
        """For an error: the path and, of a sharded array, the region."""
        return [shown(self.path), str(self.region) if self.is_shard else None]


def find(entries: Sequence[Entry], description: Description, rank: int) -> list[Replica]:
    """This rank's shards that other ranks hold too, but for those that the merge has compared."""
    found, summed, structure = [], set(description.summed), description.structure
    known: dict[tuple[int, str], list[tuple[Box, str, bool]]] = {}
    for entry in entries:
        leaf = description.numbers.get(entry.label)
        if entry.key is None or leaf is None or leaf in summed:
            continue
        node = description.nodes[leaf]
        own = description.forms[node["form"]]
        if (key := (id(entry.form), node["form"])) not in known:
            known[key] = list(_shared(entry.form, Form.from_json(own).spec, rank))
        for region, holders, is_declared in known[key]:
            is_shard = own["split"] or "region" in node
            is_declared |= structure.policies[leaf] == "declared" and not is_shard
            path = structure.paths[leaf]
            found.append(Replica(leaf, path, entry, region, holders, is_declared, is_shard))
    return found


def _shared(form: Form, spec: Spec, rank: int) -> Iterator[tuple[Box, str, bool]]:
    """Each region with a name for its holders, and whether `spec` itself gives it several."""
    own = spec.sharding
    for region in sorted(form.regions(rank)):
        if len(holders := form.holders(region)) > 1:
            is_named = own and any(
                len(own.holders(spec.shape, mine)) > 1
                for mine in own.regions(spec.shape, rank)
                if mine.size
            )
            yield region, _hash(holders), bool(is_named)


def digests(replicas: Sequence[Replica], sums: Sequence[int]) -> dict[str, str]:
    by_holders: dict[str, list[tuple[str | None, int]]] = {}
    for replica, checksum in zip(replicas, sums, strict=True):
        by_holders.setdefault(replica.holders, []).append((replica.entry.key, checksum))
    return {holders: _hash(listed) for holders, listed in by_holders.items()}


def all_equal(messages: Sequence[Sequence[Doc]]) -> bool:
    """Whether the replicas agree, from each rank's `[digests]`."""
    seen: dict[str, str] = {}
    return all(
        seen.setdefault(holders, mine) == mine
        for (found,) in messages
        for holders, mine in found.items()
    )


def listing(replicas: Sequence[Replica], sums: Sequence[int]) -> dict[str, Doc]:
    return {
        r.name: [checksum, r.entry.key, r.where, r.is_declared]
        for r, checksum in zip(replicas, sums, strict=True)
    }


def differing(mode: Mode, ranks: Sequence[int], messages: Sequence[Sequence[Doc]]) -> Doc:
    """The key and the path of each replica that differs, by its name, from each rank's `[listing]`.

    None if some holders hashed on a device and others on the host, so that nobody can tell.
    """
    holders: dict[str, dict[int, int]] = {}  # for each checksum, the set of ranks that have it
    facts: dict[str, Doc] = {}
    for rank, (listed,) in zip(ranks, messages, strict=True):
        for key, (checksum, *facts[key]) in listed.items():
            sides = holders.setdefault(key, {})
            sides[checksum] = sides.get(checksum, 0) | 1 << rank
    found = {key: sides for key, sides in holders.items() if len(sides) > 1}
    if any(len({checksum & ON_DEVICE for checksum in sides}) > 1 for sides in found.values()):
        return None
    for key, sides in found.items():
        _, (path, region), is_declared = facts[key]
        if mode == "check" and not is_declared:
            raise _refusal(path, region, list(sides.values()), "")
    return {key: [facts[key][0], facts[key][1][0]] for key in found}


def summaries(replicas: Sequence[Replica], sources: Sequence[Source]) -> dict[str, Doc]:
    """Each replica cut into up to 1,024 runs: each run's first element, sum and sum of sizes."""
    tables = {r.name: np.zeros((4, min(_SAMPLES, r.region.size))) for r in replicas}
    done = dict.fromkeys(tables, 0)
    for batch in _batches([r for r in replicas if _tolerance(r.entry.form)]):
        reads = [(sources[r.leaf], box, r.entry.form.flat) for r, box in batch]
        for (replica, box), values in zip(batch, take_all(reads), strict=True):
            length = ceil_div(replica.region.size, _SAMPLES)
            _add_runs(tables[replica.name], values.reshape(-1), done[replica.name], length)
            done[replica.name] += box.size
    return {
        r.name: [to_base64(tables[r.name].tobytes()), r.where, _tolerance(r.entry.form)]
        for r in replicas
    }


def _batches(replicas: Sequence[Replica]) -> Iterator[list[tuple[Replica, Box]]]:
    batch: list[tuple[Replica, Box]] = []
    limit, size = BATCH // 8, 0
    for replica in replicas:
        for box in blocks(replica.region, limit):
            batch.append((replica, box))
            if (size := size + box.size) >= limit:
                yield batch
                batch, size = [], 0
    yield batch


def _add_runs(table: Array, values: Array, start: int, length: int) -> None:
    """Add the elements from `start` on to the rows: samples, sums, sizes, and non-finite ones."""
    values = values.real + values.imag / 2 if values.dtype.kind == "c" else values
    values = values.astype(np.float64)
    runs, place = np.divmod(np.arange(start, start + len(values)), length)
    odd = np.nan_to_num(np.where(np.isfinite(values), 0, values), nan=1, posinf=2, neginf=4)
    values[odd > 0] = 0
    for row, terms in zip(table, (values * (place == 0), values, abs(values), odd), strict=True):
        row += np.bincount(runs, terms, len(row))


def _tolerance(form: Form) -> float:
    name = dtype_name(form.spec.dtype)
    is_low_bit = form.coding is not None or name.startswith("float8")
    return _LOW_BIT_ROUNDING if is_low_bit else _ROUNDING.get(name, 0.0)


def require_rounding(ranks: Sequence[int], messages: Sequence[Sequence[Doc]]) -> None:
    """Raise unless each holder is close to the first, from each rank's `[summaries]`."""
    firsts: dict[str, tuple[int, Array]] = {}
    for rank, (found,) in sorted(zip(ranks, messages, strict=True), key=lambda pair: pair[0]):
        for key, (data, (path, region), tolerance) in found.items():
            table = np.frombuffer(from_base64(data)).reshape(4, -1)
            first, expected = firsts.setdefault(key, (rank, table))
            if rank != first and not (tolerance and _is_close(table, expected, tolerance)):
                why = " That is more than rounding."
                raise _refusal(path, region, [1 << first, 1 << rank], why)


def _is_close(a: Array, b: Array, tolerance: float) -> bool:
    """Each figure is measured against its own size plus the usual one, since some are near 0."""
    samples, sizes = abs(b[0]), b[2]
    with np.errstate(all="ignore"):
        return bool(
            (abs(a[0] - b[0]) <= tolerance * (samples + samples.mean())).all()
            and (abs(a[1:3] - b[1:3]) <= tolerance * (sizes + sizes.mean())).all()
            and (a[3] == b[3]).all()
        )


def _refusal(path: str, region: str | None, sides: list[int], why: str) -> StateTreeError:
    if region:
        first, second = ((side & -side).bit_length() - 1 for side in sides[:2])
        what = (
            f"The shards of {path} overlap at {region}: ranks {first} and {second} "
            "both hold it, as replicas would, but with different values."
        )
    else:
        where = " and on ".join(map(rank_text, sides[:3]))
        what = f"{path} is not sharded, yet holds different values on {where}."
    return StateTreeError(f"{what}{why} {ADVICE} {_FIRST}")


def keep_first_holders(entries: list[Entry], keys: Collection[str]) -> list[Entry]:
    """Leave each region of the arrays at `keys` one holder, who then writes all of its objects.

    Readers work out an object's writer from the holders, so the manifest must list no other.
    """
    return [_first_holders(entry) if entry.key in keys else entry for entry in entries]


def _first_holders(entry: Entry) -> Entry:
    form, spec = entry.form, entry.form.spec
    regions: dict[int, list[Box]] = {}
    for region in form.touching(form.space):
        regions.setdefault(form.holders(region)[0], []).append(region)
    if isinstance(form.sharding, BoxSharding):  # one box's first may be another's second
        spec = Spec(spec.shape, spec.dtype, BoxSharding(regions, flat=form.flat))
    form = replace(form, spec=spec, ranks=sum(1 << rank for rank in regions))
    return entry._replace(form=form, first=0)


def warning(paths: Sequence[str], mode: Mode) -> str:
    paths = list(dict.fromkeys(paths))
    named = ", ".join(paths[:_NAMED]) + f" and {len(paths) - _NAMED:,} more" * (len(paths) > _NAMED)
    how = " by rounding" if mode == "check" else ""
    return (
        f"The replicas of {named} differ between ranks{how}; the first holder's values are saved."
    )


def _hash(value: object) -> str:
    return blake2b(ascii(value).encode(), digest_size=8).hexdigest()
