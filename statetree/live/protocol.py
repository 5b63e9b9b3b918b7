"""The bridge protocol: a live object taken apart into a typed node, and the way to put it back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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

    def put(self, state: Any) -> Any:
        """Give the object `state`, a node of the type of `self.state`; return the object."""
        raise NotImplementedError

    def misfit(self, saved: Mapping[Any, Any]) -> str | None:
        """Why an object whose state is replaced whole cannot take `saved`, if it cannot."""
        return None

    def allocator(self, matcher: "Matcher", saved: ObjectState, path: Path) -> "Allocate | None":
        """What makes the arrays of such an object's `saved` state, if not any will do."""
        return None

    def after_restore(self) -> None:
        """Called once the whole tree is restored, whether this object took any state or not."""


class LiveModel(Live):
    state: ModelState

    def prepare(self, names: Sequence[str]) -> None:
        """Called before the entries `names` are filled: the moment to give meta tensors memory."""

    def adapts(
        self, missing: Sequence[str], saved: Mapping[str, Any], versions: Mapping[str, Any]
    ) -> set[str]:
        """The names that do not fit, but that the model's own loading code takes care of.

        `missing` has those that are not saved, or not in their shape. `saved` has a `Spec`, or a
        plain value, for every saved entry.
        """
        return set()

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
