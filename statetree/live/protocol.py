"""The bridge protocol: a live object taken apart into a typed node, and the way to put it back."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..sharding.spec import Spec
from ..tree.paths import Path
from ..tree.states import ModelState, OptimizerState, State


@dataclass(frozen=True)
class Slot:
    """One named parameter of a live optimizer.

    `names` has its name and then those tied to it; a parameter that the tree does not name has its
    position instead. State is read only if this rank `holds` some for the parameter.
    """

    names: tuple[Hashable, ...]
    spec: Spec
    holds: bool = True


def shard_rule(spec: Spec) -> Any:
    """How a parameter is cut, as JSON. Parallel slices of one mesh, such as `mesh["dp"]` under
    tensor parallelism, give the same.
    """
    doc = spec.sharding and spec.sharding.to_json()
    if not doc or "mesh" not in doc:
        return doc
    return doc | {"mesh": {key: value for key, value in doc["mesh"].items() if key != "first"}}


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


class LiveOptimizer(Live):
    state: OptimizerState
    groups: list[list[Slot]]

    def make(self, slot: Slot, key: Path, spec: Spec, role: str, kind: str) -> Any:
        """The array to fill for the entry at `key` of a parameter's state; None to load it whole.

        `role` is "elementwise", "replicated" or "local", and `kind` that of the array when it was
        saved. The live entry may be handed out.
        """
        raise NotImplementedError

    def refuses(self, entries: Mapping[Hashable, Mapping[Any, Any]]) -> list[tuple[Hashable, str]]:
        """The parameters whose saved `entries` this optimizer cannot take, each with the reason."""
        return []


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
