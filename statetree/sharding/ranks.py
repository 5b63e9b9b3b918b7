"""State that differs by rank."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, overload

# What becomes of a value that differs between ranks:
#   "same"      an error at save time
#   "declared"  the same, but a wrapper vouches for the replicas, so a sample is compared
#   "small"     kept for every rank; rank 0's, with a warning, at another world size
#   "object"    kept for every rank; an error at another world size
#   "local"     kept for every rank; an error under another sharding
#   "own"       the user said so, with PerRank
Policy = Literal["same", "declared", "small", "object", "local", "own"]


ADVICE = (
    "If each rank has a value of its own, wrap it in statetree.PerRank; if they are parts of one "
    "array, in statetree.Shard."
)

_NON_GROUP_MEMBER = -100  # what torch's `new_group` gives the other ranks


class PerRank:
    """Marks `value` as different on every rank: each saves its own and gets its own back.

    At another world size, restoring is an error unless `resize` says what to do: "keep" leaves
    `value` as it is, and a function takes the list of saved values and returns this rank's.

    With `group`, a process group or a 1-D device mesh, the value belongs to this rank's place in
    that group, and only the group's size counts. So `PerRank(loader, group=mesh["dp"])` survives a
    change of tensor or pipeline parallelism, and `resize` gets one value for each place.
    """

    warning = ""  # given when the value is kept; takes the saved world size
    _place: tuple[int, int] | None = None  # the rank in `group`, and the size of that

    def __init__(
        self,
        value: Any,
        resize: Literal["keep"] | Callable[[list[Any]], Any] | None = None,
        *,
        group: Any = None,
    ) -> None:
        if not (resize is None or resize == "keep" or callable(resize)):
            raise ValueError(f'resize is None, "keep" or a function, got {resize!r}.')
        self.value = value
        self.resize = resize
        if group is not None:
            self._place = _place_in(group)

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


def _place_in(group: Any) -> tuple[int, int]:
    if hasattr(group, "get_coordinate"):
        if group.ndim != 1:
            raise ValueError(
                f'group= takes a mesh of one dimension, such as mesh["dp"], not of {group.ndim}.'
            )
        if (coordinate := group.get_coordinate()) is not None:
            return coordinate[0], group.size()
    elif callable(getattr(group, "rank", None)):
        return group.rank(), group.size()
    elif group != _NON_GROUP_MEMBER:
        raise TypeError(f"group= takes a process group or a 1-D device mesh, got {group!r}.")
    raise ValueError("This rank is not in the group that it gave to PerRank.")


class Places(NamedTuple):
    """Of a `PerRank` with a group: the group's size, and each saving rank's place in its own."""

    size: int
    of_ranks: tuple[int | None, ...]


class ByRank(Sequence[Any]):
    """What a checkpoint holds where ranks differed: `saved[rank]` is that rank's value.

    Each distinct value is held once in `values`; `which` gives each rank's place among them, or
    None for a rank that had no such leaf.
    """

    def __init__(
        self,
        values: Iterable[Any],
        which: Iterable[int | None],
        policy: Policy,
        places: Places | None = None,
    ) -> None:
        self.values = tuple(values)
        self.which = tuple(which)
        self.policy = policy
        self.places = places

    @overload
    def __getitem__(self, rank: int) -> Any: ...
    @overload
    def __getitem__(self, rank: slice) -> list[Any]: ...
    def __getitem__(self, rank: int | slice) -> Any:
        if isinstance(rank, slice):
            return list(self)[rank]
        place = self.which[rank]
        return None if place is None else self.values[place]

    def __len__(self) -> int:
        return len(self.which)

    def __repr__(self) -> str:
        shown = [repr(value) for value in self[:4]] + ["..."] * (len(self) > 4)
        return f"ByRank([{', '.join(shown)}])"


RankSet = int  # bit r is set for rank r


@lru_cache(maxsize=1024)
def rank_runs(ranks: RankSet) -> list[list[int]]:
    """A set of ranks as `[start, stop]` pairs."""
    return [list(run.span()) for run in re.finditer("1+", f"{ranks:b}"[::-1])]


@lru_cache(maxsize=64)
def members(ranks: RankSet) -> tuple[int, ...]:
    return tuple(rank for start, stop in rank_runs(ranks) for rank in range(start, stop))


def rank_text(ranks: RankSet) -> str:
    spans = [str(a) if b == a + 1 else f"{a}-{b - 1}" for a, b in rank_runs(ranks)]
    listed = ", ".join(spans[:20]) + ", ..." * (len(spans) > 20)
    return f"rank {listed}" if ranks.bit_count() == 1 else f"ranks {listed}"
