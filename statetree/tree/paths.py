"""Paths to leaves, and globs over them."""

import re
from collections.abc import Hashable, Iterable
from fnmatch import translate
from typing import Any

from .plain import paths_below

Path = tuple[Hashable, ...]
Globs = str | Iterable[str] | None


def text(path: Path) -> str:
    """A path as people read and write it: `optim/state/fc.weight/exp_avg`."""
    return "/".join(map(str, path))


def shown(path: Path) -> str:
    return text(path) if path else "the tree's root"


def first_few(names: Iterable[str], limit: int) -> str:
    """The first `limit` of `names` for a message, and a count of the rest: "a, b and 3 more"."""
    listed = list(names)
    rest = len(listed) - limit
    return ", ".join(listed[:limit]) + f" and {rest:,} more" * (rest > 0)


class Selection:
    """The paths that match one of `only`, if that is given, and none of `skip`.

    `*` matches any text, slashes too. A glob that matches a node matches all that lies under it,
    and a path always matches itself, whatever characters it holds.
    """

    def __init__(self, only: Globs = None, skip: Globs = None) -> None:
        self._only = None if only is None else _compile("only", only)
        self._skip = _compile("skip", () if skip is None else skip)
        if self._only == {}:
            raise ValueError("only=[] selects nothing; pass None to select everything.")
        self.everything = self._only is None and not self._skip
        self.used: set[str] = set()
        self._seen: dict[tuple[str, ...], tuple[bool, bool]] = {(): (self._only is None, False)}

    @property
    def globs(self) -> list[str]:
        return [*(self._only or ()), *self._skip]

    def __contains__(self, path: Path) -> bool:
        if self.everything:
            return True
        chosen, skipped = self._classify(tuple(map(str, path)))
        return chosen and not skipped

    @property
    def skipped(self) -> list[str]:
        return list(self._skip)

    def skips(self, path: Path) -> bool:
        """Whether `skip` matches `path`, and so all that lies under it."""
        return self._classify(tuple(map(str, path)))[1]

    def may_reach(self, path: Path) -> bool:
        """Whether `path` is selected, or a glob of `only` might match something under it."""
        return path in self or any(_may_match(glob, _start(path)) for glob in self._only or ())

    def of_values(self, node: Any, path: Path) -> bool | None:
        """Whether the plain values in the container `node` are selected; None if only some are."""
        if self.everything:
            return True
        start, found = _start(path), []
        classes = self._classify(tuple(map(str, path)))
        for globs, matched in zip((self._only or {}, self._skip), classes, strict=True):
            some = False
            for glob, regex in globs.items():
                if glob.endswith("*") and regex.match(start):
                    matched = True
                elif _may_match(glob, start) and any(
                    name == glob or regex.match(name) for name in paths_below(node, start)
                ):
                    some = True
                else:
                    continue
                self.used.add(glob)
            found.append(matched or (None if some else False))
        chosen, skipped = found
        if skipped or chosen is False:
            return False
        return None if None in found else True

    def require_used(self) -> None:
        """Raise if a glob has matched nothing: it is most likely mistyped."""
        if unused := [repr(glob) for glob in self.globs if glob not in self.used]:
            raise ValueError(
                f"{', '.join(unused)} matches no path of the tree. A glob covers the whole path, "
                'as in "model/lm_head.*" or "*.bias".'
            )

    def _classify(self, path: tuple[str, ...]) -> tuple[bool, bool]:
        if path not in self._seen:
            chosen, skipped = self._classify(path[:-1])
            name = "/".join(path)
            chosen |= self._matches(self._only or {}, name)
            self._seen[path] = chosen, self._matches(self._skip, name) or skipped
        return self._seen[path]

    def _matches(self, globs: dict[str, re.Pattern[str]], name: str) -> bool:
        found = [glob for glob, regex in globs.items() if glob == name or regex.match(name)]
        self.used.update(found)
        return bool(found)


def _start(path: Path) -> str:
    """How the paths under `path` begin."""
    return f"{text(path)}/" if path else ""


def _may_match(glob: str, start: str) -> bool:
    literal = re.split(r"[*?[]", glob, maxsplit=1)[0]
    return glob.startswith(start) or (literal != glob and start.startswith(literal))


def _compile(argument: str, globs: str | Iterable[str]) -> dict[str, re.Pattern[str]]:
    listed = list(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else [globs]
    if not all(isinstance(glob, str) for glob in listed):
        raise TypeError(f"{argument} takes a glob or a list of globs, got {globs!r}.")
    return {glob: re.compile(translate(glob)) for glob in listed}
