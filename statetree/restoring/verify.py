"""`verify`: read every byte of a checkpoint, and list what is damaged."""

from collections.abc import Iterable, Iterator
from functools import partial

from .. import late
from ..arrays.jobs import MEMORY, Job, run_jobs
from ..errors import CorruptError
from ..progress import Progress
from ..storage import checks
from ..storage.checks import Check
from ..storage.folder import PathLike
from ..storage.reader import StoredArray
from ..tree.nodes import walk
from ..tree.paths import shown
from .open import open

_BATCH, _BATCH_CHECKS = 4 << 20, 256
_SHOWN = 20

Faults = dict[int | None, str]  # by the id of the array; None for files that belong to no leaf


def verify(path: PathLike, *, memory: int = MEMORY) -> None:
    """Read the whole checkpoint at `path`, holding at most about `memory` bytes at a time.

    Returns None if it is sound. Otherwise one `CorruptError` lists every damaged leaf, and has
    their paths in `.leaves`. Checksums, array metadata and the stamps that bind each file to its
    save and leaf are all checked. A file of another format is only checked as far as it allows.
    """
    checkpoint = open(path)
    if (stored := checkpoint._stored) is None:
        late.module("bridges.formats").verify(checkpoint)
        return
    leaves = [(at, leaf) for at, leaf in walk(checkpoint) if isinstance(leaf, StoredArray)]
    arrays = {id(leaf): leaf for _, leaf in leaves}.values()
    faults: Faults = {}
    threads = stored.folder.threads
    with Progress("Verifying", sum(array.spec.nbytes for array in arrays)) as progress:
        batches = _batches(_checks(arrays, faults), stored.manifest.layout == "packed")
        jobs = (Job(_cost(batch), partial(_run, batch, faults), threads) for batch in batches)
        run_jobs(progress.track(jobs, checks.COPIES), memory)
    run_jobs(Job(0, partial(_run, [group], faults), threads) for group in checks.of_groups(stored))
    if faults and stored.is_replaced():
        raise CorruptError(f"{checkpoint.path} was overwritten or removed while it was verified.")
    if faults:
        damaged = [(shown(at), faults[id(leaf)]) for at, leaf in leaves if id(leaf) in faults]
        message = _report(checkpoint.path, damaged, len(leaves), faults.get(None))
        raise CorruptError(message, [name for name, _ in damaged])


def _checks(arrays: Iterable[StoredArray], faults: Faults) -> Iterator[Check]:
    for array in arrays:
        for check in checks.of_array(array):
            if id(array) in faults:  # so a shape that no files back costs next to nothing
                break
            yield check


def _cost(batch: list[Check]) -> int:
    return checks.COPIES * sum(check.nbytes for check in batch)


def _batches(found: Iterable[Check], packed: bool) -> Iterator[list[Check]]:
    """Small neighbours in a pack are worth reading in one request."""
    batch: list[Check] = []
    size = 0
    for check in found:
        batch.append(check)
        size += check.nbytes
        if not packed or size >= _BATCH or len(batch) >= _BATCH_CHECKS:
            yield batch
            batch, size = [], 0
    yield batch


def _run(batch: list[Check], faults: Faults) -> None:
    try:
        run_jobs(job for check in batch for job in check.jobs())
    except CorruptError as error:
        if len(batch) == 1:
            owner, reason = batch[0].array, str(error).rpartition(" is damaged: ")[2]
            faults.setdefault(None if owner is None else id(owner), reason.rstrip("."))
            return
        for check in batch:
            if id(check.array) not in faults:
                _run([check], faults)


def _report(where: str, damaged: list[tuple[str, str]], total: int, other: str | None) -> str:
    width = max((len(name) for name, _ in damaged[:_SHOWN]), default=0)
    lines = [f"{where} is damaged: {len(damaged):,} of {total:,} stored arrays cannot be read."]
    lines += [f"  {name:<{width}}   {fault}" for name, fault in damaged[:_SHOWN]]
    if len(damaged) > _SHOWN:
        lines.append(f"  and {len(damaged) - _SHOWN:,} more, which the error's .leaves lists")
    if other:
        lines.append(f"Only plain Zarr readers need this file: {other}.")
    if damaged:
        lines.append("Use another copy or checkpoint, or pass these paths to restore as skip=.")
    return "\n".join(lines)
