"""What one match of a tree with a source has found so far. Matching changes neither of the two.

Every step of a match gives a `Build`: a function to call once the arrays are filled, which puts
the values in their places and returns the restored subtree. What does not fit goes into the
report. `match.py` chooses the steps, and each other `match_*.py` has those for one sort of node.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ..arrays.local import is_array
from ..live.protocol import Live
from ..live.registry import CLASSES, bridge_of
from ..sharding.ranks import ByRank, PerRank
from ..sharding.spec import Spec
from ..tree.nodes import Children, children, descend, walk
from ..tree.opaque import Opaque
from ..tree.outline import describe
from ..tree.paths import Path, Selection, shown
from ..tree.states import ObjectState, State
from .fills import Fills
from .report import Report

Build = Callable[[], Any]
# Takes a saved array and its path; gives its Build, or None to have it loaded whole.
Allocate = Callable[[Any, Path], Build | None]

ABSENT: Any = type("Absent", (), {"__slots__": ()})()
MISSING = "wanted, but not in the checkpoint"
STILL_META = "Nothing filled these, so they are still on the meta device"


def given(value: Any) -> Build:
    return lambda: value


def built(builds: Mapping[Hashable, Build]) -> Children:
    values = ((key, build()) for key, build in builds.items())
    return {key: value for key, value in values if value is not ABSENT}


def is_place(node: Any) -> bool:
    """Whether `node` is filled, rather than replaced."""
    if type(node) in (int, float, str, bool, dict, list, tuple):
        return False
    if is_array(node) or isinstance(node, Spec | PerRank | State):
        return True
    return bridge_of(node) is not None


def has_places(node: Any, path: Path) -> bool:
    """Whether anything below `node` is filled, rather than replaced."""
    leaves = walk(node, lambda inner: inner is not node and is_place(inner), path)
    return any(is_place(leaf) for _, leaf in leaves)


class Matching(ABC):
    """`open_live` gives the `Live` of a live object, and None for anything else.

    `seats` are the `(position, rank count)` pairs that this process may stand for. If `pure`, the
    tree is only a pattern for a new one.
    """

    def __init__(
        self,
        open_live: Callable[[Any], Live | None],
        selection: Selection,
        rank: int,
        seats: Sequence[tuple[int, int]],
        pure: bool,
    ) -> None:
        self.open_live, self.selection = open_live, selection
        self.rank, self.seats, self.pure = rank, seats, pure
        self.report, self.fills = Report(), Fills()
        self.before: list[Callable[[], None]] = []  # run once everything fits, before any fill
        self.after: list[Callable[[], None]] = []  # run once everything is in place
        self.warnings: dict[str, list[str]] = {}  # each text, with the paths that it is about
        self.classes = dict(CLASSES)  # the dataclasses and namedtuples to rebuild
        self.lacking: list[tuple[Hashable, Path]] = []  # arrays that only a tie can still fill
        self.poured: set[int] = set()  # the ids of the placeholders that have been refilled
        self._above: tuple[int, ...] = ()

    @abstractmethod
    def match(self, target: Any, source: Any, path: Path) -> Build:
        """Fill `target`, which decides the structure of the result. `source` may be ABSENT."""

    @abstractmethod
    def replace(self, old: Any, source: Any, path: Path, allocate: Allocate | None = None) -> Build:
        """Load `source` as it was saved, in place of `old`, which may be ABSENT.

        `old` lends its devices, shardings and classes, and stays wherever a path is not selected.
        """

    @abstractmethod
    def load(self, source: Any) -> Any:
        """`source`, read now and as it was saved."""

    @contextmanager
    def inside(self, node: Any, path: Path) -> Iterator[None]:
        """Around the matching of a node's children; refuses a cycle."""
        outer, self._above = self._above, descend(node, path, self._above)
        yield
        self._above = outer

    def warn(self, text: str, path: Path) -> None:
        self.warnings.setdefault(text, []).append(shown(path))

    def misfit(self, path: Path, why: str, kept: Any = ABSENT) -> Build:
        if path in self.selection:
            self.report.misshapen[shown(path)] = why
        return given(kept)

    def other_sort(self, target: Any, source: Any, path: Path, wanted: object) -> Build:
        """Report a `source` that is not at all what `target` takes, such as a list for an array."""
        if self.selected(target, path):
            saved = str(source) if isinstance(source, Opaque) else _sort(source)
            self.report.misshapen[shown(path)] = f"saved {saved}, wanted {wanted}"
        return given(target)

    def selected(self, tree: Any, path: Path) -> bool:
        """Whether any path in `tree` is selected. All are looked at, so globs count as used."""
        if self.selection.everything:
            return True
        live = self.open_live(tree)
        node = tree if live is None else live.state
        below = children(node)
        if not below:
            return path in self.selection
        shared = isinstance(node, PerRank | ByRank)  # their values stand at their own path
        with self.inside(node, path):
            return any([self.selected(v, path if shared else (*path, k)) for k, v in below.items()])

    def missing(self, target: Any, path: Path) -> Build:
        for inner, unit in self._units(target, path):
            if is_array(unit) and not self.pure and (key := self.fills.tie(unit)):
                self.lacking.append((key, inner))
            else:
                self.report.missing[shown(inner)] = MISSING
        return given(target)

    def extra(self, source: Any, path: Path) -> None:
        for inner, unit in () if self.pure else self._units(source, path):
            how = f" as {unit}" if isinstance(unit, Opaque) else ""
            self.report.extra[shown(inner)] = f"in the checkpoint{how}, but not in the tree"

    def _units(self, tree: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        """The selected parts of `tree` that an error names: arrays, objects, plain containers."""
        live = self.open_live(tree)
        node = tree if live is None else live.state
        below = None if isinstance(node, ObjectState | ByRank | PerRank) else children(node)
        if below and has_places(node, path):
            with self.inside(node, path):
                for key, child in below.items():
                    yield from self._units(child, (*path, key))
        elif self.selected(node, path):
            yield path, node

    def settle(self) -> Report:
        """Finish the report with what only the whole tree can tell: which ties are filled."""
        filled = set(self.fills.by_target)
        for path, first in self.fills.drop_conflicts():
            self.report.misshapen[shown(path)] = (
                f"is tied to {shown(first)} in the tree, but the two were saved with "
                "different values"
            )
        for key, path in self.lacking:
            if key not in filled:
                self.report.missing[shown(path)] = MISSING
        self.report.used = sorted(self.selection.used)
        return self.report


def _sort(source: Any) -> str:
    if isinstance(source, ObjectState):
        return f"the state of a {source.meta.get('class', 'live object')}"
    if isinstance(source, State) and source.tag != "group":
        return f"{'an' if source.tag == 'optimizer' else 'a'} {source.tag}"
    if (below := children(source)) is not None:
        return f"a {'dict' if isinstance(source, Mapping) else 'list'} of {len(below)}"
    return describe(source)
