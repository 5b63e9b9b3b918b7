"""`save`: describe, agree on a plan, write, commit."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from .. import registry
from ..arrays import pump
from ..arrays.form import Write
from ..arrays.source import Array
from ..errors import StateTreeError
from ..plan import delta
from ..plan.describe import Description, describe
from ..plan.merge import merge
from ..plan.writes import choose_layout, deal, writes
from ..store import commit, manifest, writer
from ..store.folder import Folder, PathLike, locate
from ..store.manifest import Manifest
from ..tree import codec
from ..tree.paths import size_text
from ..tree.values import Doc
from . import background
from .call import Call
from .capture import capture, require_tree
from .world import TIMEOUT, find_world

log = logging.getLogger("statetree")


def save(
    tree: Any,
    path: PathLike,
    *,
    overwrite: bool = False,
    metadata: Mapping[str, Any] | None = None,
    layout: str = "auto",
    group: Any = None,
    collective: bool = True,
    timeout: float = TIMEOUT,
    memory: int = pump.MEMORY,
) -> None:
    """Save `tree` to `path`: durable and visible whole when this returns, or not at all.

    Every rank of `group` calls this and writes its own shards; with `collective=False` one process
    saves alone. Neither the tree, a live object nor a random generator is changed.

    `metadata` holds plain values for `open(path).metadata`; the first rank's is kept. `layout` is
    "directory", "packed" or "auto". `timeout` is in seconds without progress, and `memory` bounds
    the bytes that a rank holds beyond the tree.
    """
    background.wait()
    with Call(find_world(group, collective), "save", timeout) as call:
        saving = Saving.of(call, tree, path, overwrite, metadata, layout, memory)
        saving.plan()
        saving.write()


def check_memory(memory: int) -> int:
    if not isinstance(memory, int) or memory < 1 << 20:
        raise ValueError(f"memory is a number of bytes, at least 1 MiB; got {memory!r}.")
    return memory


@dataclass
class Saving:
    """One rank's side of one save. After `of`, only array data is read from the user's tree."""

    call: Call
    folder: Folder
    description: Description
    overwrite: bool
    metadata: Doc
    layout: str
    memory: int
    started: float
    run: Callable[[], Doc] = lambda: None  # the leader's record for a `Run`

    @staticmethod
    def of(
        call: Call,
        tree: Any,
        path: PathLike,
        overwrite: bool,
        metadata: Any,
        layout: str,
        memory: int,
    ) -> "Saving":
        started = time.monotonic()
        require_tree(tree, "save")
        folder = locate(path)
        if layout not in ("auto", *manifest.LAYOUTS):
            raise ValueError(f'layout is "auto", "directory" or "packed", got {layout!r}.')
        if not isinstance(metadata, Mapping | None):
            raise TypeError(f"metadata is a dict of plain values, got {type(metadata).__name__}.")
        facts = codec.encode(dict(metadata or {}), root=("metadata",))
        captured = capture(tree)
        if bridge := registry.torch_bridge():
            bridge.synchronize()
        description = describe(captured, call.world.rank, compare=len(call.world.ranks) > 1)
        return Saving(
            call, folder, description, overwrite, facts, layout, check_memory(memory), started
        )

    def plan(self) -> None:
        """Two rounds: the leader shows its tree, and the ranks say where theirs differ."""
        call, mine = self.call, self.description
        base = call.agree((), lambda _: {"tree": mine.tree, "forms": list(mine.forms)})
        nodes, leaves = ([], []) if call.world.leads else delta.diff(base["tree"], mine.tree)
        forms = {name: mine.forms[name] for name in sorted(mine.forms.keys() - set(base["forms"]))}
        replicas = {ranks: hash_of(sums) for ranks, sums in mine.replicas.items()}
        plan = call.agree([[nodes, forms], leaves, replicas], self._decide)
        if plan == "compare":
            plan = call.agree([mine.replicas], self._name_unequal_replicas)
        if not call.world.leads:
            self.manifest = manifest.decode(plan["manifest"].encode(), self.folder)
            for entry, label in zip(self.manifest.arrays, plan["labels"], strict=True):
                entry.label = label
            if not commit.sees(self.folder, plan["mark"]):
                raise StateTreeError(
                    f"This rank's {self.folder} is not the folder that rank {call.world.ranks[0]} sees "
                    f"as {plan['folder']}. All ranks must save to one path, on storage that they share."
                )
        if len(call.world.ranks) > 1:
            call.agree()  # no rank writes until all see the folder
        self.writes: list[Write] = list(writes(self.manifest.arrays, call.world.rank))

    def _decide(self, messages: list[list[Doc]]) -> Doc:
        mine, ranks = self.description, self.call.world.ranks
        tree, self._entries = merge(*delta.variants(mine.tree, mine.forms, messages, ranks), ranks)
        self._tree = tree
        seen: dict[str, str] = {}
        if any(
            seen.setdefault(who, sums) != sums
            for *_, mine in messages
            for who, sums in mine.items()
        ):
            return "compare"
        return self._claim()

    def _name_unequal_replicas(self, messages: list[list[Doc]]) -> Doc:
        seen: dict[tuple[str, str], tuple[int, int]] = {}
        for rank, (replicas,) in zip(self.call.world.ranks, messages, strict=True):
            for who, sums in replicas.items():
                for path, checksum in sums.items():
                    first, expected = seen.setdefault((who, path), (rank, checksum))
                    if checksum != expected:
                        raise StateTreeError(
                            f"{path} is declared to be replicated, but ranks {first} and {rank} hold "
                            "different values. If each has a value of its own, wrap it in "
                            "statetree.PerRank; if they are parts of one array, in statetree.Shard."
                        )
        return self._claim()

    def _claim(self) -> Doc:
        entries, size = self._entries, len(self.call.world.ranks)
        deal(entries, self.memory)
        layout = choose_layout(entries) if self.layout == "auto" else self.layout
        claim = self.claim = commit.Claim(self.folder, self.overwrite, self.call.progress)
        self.call.on_failure = claim.abandon
        self.manifest = Manifest(
            claim.id,
            time.time(),
            size,
            claim.generation,
            layout,
            self.metadata,
            self.run(),
            entries,
            self._tree,
        )
        self.encoded = manifest.encode(self.manifest)
        if size == 1:
            return None
        labels = [entry.label for entry in entries]
        return {
            "manifest": self.encoded.decode(),
            "labels": labels,
            "mark": claim.mark,
            "folder": self.folder.url,
        }

    def take(self, number: int) -> Array:
        write = self.writes[number]
        return writer.values(write, self.description.sources[write.entry.label])

    def write(self, take: Callable[[int], Array] | None = None) -> None:
        """Write this rank's objects and sync them; in the last round, the leader commits."""
        call, world = self.call, self.call.world
        turn = slice(world.position, None, len(world.ranks))
        jobs = writer.write_jobs(
            self.folder,
            self.manifest,
            self.writes,
            take or self.take,
            world.rank,
            turn,
            self.memory,
        )
        pump.run(jobs, self.memory, call)
        pump.run(self.folder.sync(), self.memory, call)
        call.agree((), lambda _: self.claim.commit(self.encoded))
        if world.leads:
            nbytes = sum(entry.form.spec.nbytes for entry in self.manifest.arrays)
            report("Saved", nbytes, f"to {self.folder}", self.started)


def hash_of(sums: Mapping[str, int]) -> str:
    return blake2b(repr(sorted(sums.items())).encode(errors="replace"), digest_size=8).hexdigest()


def report(verb: str, nbytes: int, where: str, started: float) -> None:
    seconds = max(time.monotonic() - started, 1e-9)
    log.info(
        "%s %s %s in %.2f s (%s/s)",
        verb,
        size_text(nbytes),
        where,
        seconds,
        size_text(nbytes / seconds),
    )
