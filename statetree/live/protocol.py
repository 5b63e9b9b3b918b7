"""The bridge protocol: a live object taken apart into a typed node, and the way to put it back."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..tree.paths import Path
from ..tree.states import ModelState, ObjectState, State

if TYPE_CHECKING:
    from ..restoring.match import Allocate, Matcher
    from ..restoring.steps import Step


class Live:
    """A live object, opened for one call. `state` shares memory with it.

    Restoring checks everything, then fills arrays, then calls `put`. Up to there a bridge changes
    nothing.
    """

    state: State
    lends_arrays = False  # whether arrays of `state` may be filled in place, and then be `put`

    def put(self, state: Any) -> Any:
        """Give the object `state`, a node of the type of `self.state`; return the object."""
        raise NotImplementedError

    def resized(self, matcher: "Matcher", saved: ObjectState) -> ObjectState | str:
        """`saved` as an object takes it at today's world size, or the reason why it cannot."""
        return saved

    def misfit(self, saved: Mapping[Any, Any]) -> str | None:
        """Why a model, or an object whose state is replaced whole, cannot take `saved`."""
        return None

    def allocator(self, matcher: "Matcher", saved: ObjectState, path: Path) -> "Allocate | None":
        """What makes the arrays of such an object's `saved` state, if not any will do."""
        return None

    def after_restore(self) -> None:
        """Called once the whole tree is restored, whether this object took any state or not."""

    def exchange(self) -> None:
        """Called last, once no rank can fail any more: the place for a collective."""


@dataclass(frozen=True)
class Upgrades:
    """The `names` that do not fit a model, but that its own loading code takes care of."""

    names: set[str] = field(default_factory=set)
    renamed: dict[str, str] = field(default_factory=dict)  # saved names, with the model's for them
    computed: set[str] = field(default_factory=set)  # the model's other names that get a value


@dataclass(frozen=True)
class Conversion:
    """A source's `entries` under a model's own names, and the saved names that only changed."""

    entries: dict[Hashable, Any]
    renamed: dict[str, str] = field(default_factory=dict)


class LiveModel(Live):
    state: ModelState

    def convert(self, saved: Mapping[Hashable, Any], skipped: Collection[Hashable]) -> Conversion:
        """`saved` in the model's layout, if the model's library stores it in another.

        This reads nothing. The `skipped` entries stay as they are.
        """
        return Conversion(dict(saved))

    def prepare(self, names: Sequence[str], computed: Collection[str] = ()) -> None:
        """Called before the entries `names` are filled: the moment to give meta tensors memory.

        The model's own loading code is going to fill the `computed` ones.
        """

    def adapts(
        self, missing: Sequence[str], saved: Mapping[str, Any], versions: Mapping[str, Any]
    ) -> Upgrades:
        """What the model's own loading code does about the names that do not fit.

        `missing` has those that are not saved, or not in their shape. `saved` has a `Spec`, or a
        plain value, for every saved entry.
        """
        return Upgrades()

    def unfilled(self) -> list[str]:
        """The names of tensors that still have no data."""
        return []


class SelfMatching(Live):
    """An object whose `state` does not show what it can take: a new optimizer has none yet."""

    def match(self, matcher: "Matcher", source: Any, path: Path) -> "Step | None":
        """The step that gives the state for `put`; None to leave the object as it is.

        Whatever does not fit is reported to `matcher`.
        """
        raise NotImplementedError


# The models and bare parameters of the tree that is being captured, by path.
Owners = Callable[[], Sequence[tuple[Path, Any]]]


@dataclass(frozen=True)
class Bridge:
    """`open` takes apart the objects that `matches` accepts.

    Bridges of models are opened first, so that optimizers can find their parameters' names.
    """

    matches: Callable[[Any], bool]
    open: Callable[[Any, Owners], Live]
    is_model: bool = False
