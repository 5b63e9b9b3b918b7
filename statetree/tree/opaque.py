"""The leaf that stands for what another library's file holds and statetree does not read."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

from ..errors import StateTreeError
from ..interrupts import cached_property


class Opaque:
    """`name` says what was saved, and `why` why it is not read. The rest of its tree can be."""

    loadable = True  # whether `load` may hand out this placeholder, with a warning

    def __init__(self, name: str, why: str = "it is not on the allow-list for pickles") -> None:
        self.name, self.why = name, why

    def opened_by(self, read: Callable[[], Any]) -> Self:
        self._read = read
        return self

    @cached_property
    def contents(self) -> Any:
        """Of a pickled object or enum, what a checkpoint of our own would hold; else None.

        It serves only a tree that has the class.
        """
        return self._read() if "_read" in vars(self) else None

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_read"}

    def __str__(self) -> str:
        return f"an opaque {self.name} ({self.why})"

    def __repr__(self) -> str:
        return f"<opaque {self.name!r}>"

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise StateTreeError(f"There is nothing to read in {self}.")

    __getitem__ = __array__
