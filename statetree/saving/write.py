"""The write step of a save: this rank's files, in format 1 or, if it is incremental, format 2."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import NamedTuple

from ..arrays.jobs import Job, run_jobs
from ..progress import Progress, size_text
from ..ranks.call import Call
from ..storage.base import Base, open_base
from ..storage.folder import Folder
from ..storage.incremental import IncrementalWriter
from ..storage.reader import DAMAGE
from ..storage.writer import Writer

_MOST_DAMAGE = 1000  # entries that the ranks tell each other


class Sharing(NamedTuple):
    """What a rank did not write again, and anything that kept it from sharing more."""

    nbytes: int = 0
    refusal: str = ""


def write_all(call: Call, writer: Writer) -> Sharing:
    _run(call, writer, writer.jobs())
    run_jobs(writer.folder.sync(), writer.share.memory, call)
    return Sharing()


def write_changed(
    call: Call, writer: Writer, base: Folder | None, damage: Mapping[str, float]
) -> Sharing:
    opened = open_base(base, damage) if base else ""
    usable = opened if isinstance(opened, Base) else None
    changed = IncrementalWriter(writer, usable, call.world.rank)
    _run(call, writer, changed.jobs())
    changed.write_index()
    run_jobs(writer.folder.sync(), writer.share.memory, call)
    return Sharing(changed.shared, (opened.refusal if isinstance(opened, Base) else opened)[:300])


def _run(call: Call, writer: Writer, jobs: Iterable[Job]) -> None:
    with Progress("Saving", writer.share.nbytes, show=call.world.is_coordinator) as progress:
        run_jobs(progress.track(jobs, copies=2), writer.share.memory, call)


def latest_damage(found: Iterable[Mapping[str, float]] = (DAMAGE,)) -> dict[str, float]:
    """The newest of what these processes have seen; by default, this one."""
    by_time = sorted((seen, name) for each in found for name, seen in dict(each).items())
    newest = {name: seen for seen, name in by_time}
    return dict(islice(reversed(newest.items()), _MOST_DAMAGE))


def sharing_text(base: Folder | None, ranks: list[Sharing]) -> str:
    """For the log line."""
    if base is None:
        return ""
    refusal = next((each.refusal for each in ranks if each.refusal), "")
    shared = size_text(sum(each.nbytes for each in ranks))
    return f", of which {shared} is shared with {base}{f' ({refusal})' * bool(refusal)},"
