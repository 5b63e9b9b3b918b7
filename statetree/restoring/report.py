"""What does not fit in a restore: gathered on each rank, joined over ranks, and put into words."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any

from ..errors import MismatchError
from ..tree.outline import printable

_SHOWN = 40


@dataclass
class Report:
    """Paths, each with its reason. `loaded` says whether any leaf fits, `used` which globs hit.

    `early` has the objects whose loaders may refuse their state, and so run before all else.
    """

    missing: dict[str, str] = field(default_factory=dict)
    extra: dict[str, str] = field(default_factory=dict)
    misshapen: dict[str, str] = field(default_factory=dict)
    loaded: bool = False
    used: list[str] = field(default_factory=list)
    early: list[str] = field(default_factory=list)

    @staticmethod
    def join(docs: Sequence[dict[str, Any]]) -> "Report":
        """The ranks' reports as one. A saved leaf is extra only if no rank has a place for it."""
        first, *others = (Report(**doc) for doc in {id(doc): doc for doc in docs}.values())
        for report in others:
            first.missing = first.missing | report.missing
            first.misshapen = first.misshapen | report.misshapen
            first.extra = _under(first.extra, report.extra) | _under(report.extra, first.extra)
            first.loaded |= report.loaded
            first.used = sorted({*first.used, *report.used})
            first.early = sorted({*first.early, *report.early})
        return first

    def judge(self, source: str, globs: Sequence[str], strict: bool, pure: bool) -> str | None:
        """Raise if the restore must not go on; else give the warning that it needs, if any."""
        if unused := [glob for glob in globs if glob not in self.used]:
            raise MismatchError(
                f"{', '.join(map(repr, unused))} {'match' if unused[1:] else 'matches'} no path of "
                f"the tree or of {source}; nothing was changed. A glob covers the whole path, as "
                'in "model/lm_head.*", and * matches any text.'
            )
        rows = self.misshapen | self.missing | self.extra
        if not rows:
            if globs and not self.loaded:
                raise MismatchError(f"only= and skip= leave nothing to restore from {source}.")
            return None
        count = "1 leaf" if len(rows) == 1 else f"{len(rows):,} leaves"
        head = f"{count} of {source} {'does' if len(rows) == 1 else 'do'} not fit"
        if pure:
            advice = "Leave them out of `like`, or give it the saved shapes."
            text = f"{head} `like`.\n{_table(rows)}\n{advice}"
        elif strict or not self.loaded:
            head += " the tree being restored; nothing was changed."
            text = f"{head}\n{_table(rows)}\n{self._advice(rows)}"
        else:
            return f"{head} the tree being restored; the rest was loaded.\n{_table(rows)}"
        raise MismatchError(text, self.missing, self.extra, self.misshapen)

    def _advice(self, paths: Collection[str]) -> str:
        listed = [json.dumps(path, ensure_ascii=False) for path in islice(paths, _SHOWN)]
        skip = f"skip=[{', '.join(listed + ['...'] * (len(paths) > _SHOWN))}]"
        if not self.loaded:
            return (
                f"No leaf fits, so {skip if len(paths) < 4 else 'skip='} or strict=False would "
                "leave nothing to load. To restore from one part of a checkpoint, pass "
                "statetree.open(path)[key]."
            )
        verb = "keep their current values" if self.missing or self.misshapen else "leave them out"
        return f"To {verb}, pass {skip}. To load whatever fits, pass strict=False."


def _under(rows: dict[str, str], roots: Collection[str]) -> dict[str, str]:
    """The rows whose paths are among `roots`, or lie under one of them."""
    return {
        path: why
        for path, why in rows.items()
        if any(root in roots for root in accumulate(path.split("/"), "{}/{}".format))
    }


def _table(rows: dict[str, str]) -> str:
    shown = [(printable(path), printable(why)) for path, why in islice(rows.items(), _SHOWN)]
    width = min(60, max(len(path) for path, _ in shown))
    lines = [f"  {path:<{width}}   {why}" for path, why in shown]
    if len(rows) > _SHOWN:
        lines.append(f"  ... and {len(rows) - _SHOWN:,} more: see .missing, .extra and .misshapen")
    return "\n".join(lines)
