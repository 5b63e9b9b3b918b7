"""The errors that statetree adds to Python's own."""

from collections.abc import Iterable


class StateTreeError(Exception):
    """Base of every error that statetree defines."""


class MismatchError(StateTreeError):
    """A checkpoint does not fit the tree that it is restored into.

    `missing` holds the paths that the tree wants and the checkpoint lacks, `extra` the
    reverse, and `misshapen` those that both have in forms that do not fit.
    """

    def __init__(
        self,
        message: str,
        missing: Iterable[str] = (),
        extra: Iterable[str] = (),
        misshapen: Iterable[str] = (),
    ) -> None:
        super().__init__(message)
        self.missing = list(missing)
        self.extra = list(extra)
        self.misshapen = list(misshapen)


class CorruptError(StateTreeError):
    """A checkpoint's files are damaged, incomplete, or not the ones that were saved.

    `leaves` holds the paths of the damaged leaves, where they are known.
    """

    def __init__(self, message: str, leaves: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.leaves = list(leaves)


class Damaged(Exception):
    """A file is not what the manifest says. The text goes after the file's name: "is missing"."""
