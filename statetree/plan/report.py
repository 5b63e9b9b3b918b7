"""What does not fit in a restore: gathered on each rank, joined over ranks, and put into words."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import MismatchError
from ..tree.outline import printable

_SHOWN = 40


@dataclass
class Report:
    """Paths, each with its reason. `loaded` counts the leaves that fit, `used` the globs that hit."""

    missing: dict[str, str] = field(default_factory=dict)
    extra: dict[str, str] = field(default_factory=dict)
    misshapen: dict[str, str] = field(default_factory=dict)
    loaded: bool = False
    used: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.missing or self.extra or self.misshapen)

    @staticmethod
    def join(docs: Sequence[dict[str, Any]]) -> "Report":
        """The ranks' reports as one. A saved leaf is extra only if no rank has a place for it."""
        reports = [Report(**doc) for doc in {id(doc): doc for doc in docs}.values()]
        joined = Report(extra=reports[0].extra)
        for report in reports:
            joined.missing |= report.missing
            joined.misshapen |= report.misshapen
            joined.extra = {path: why for path, why in joined.extra.items() if path in report.extra}
            joined.loaded |= report.loaded
            joined.used += [glob for glob in report.used if glob not in joined.used]
        return joined

    def _table(self) -> tuple[list[str], str]:
        rows = self.misshapen | self.missing | self.extra
        shown = [(printable(path), why) for path, why in list(rows.items())[:_SHOWN]]
        width = min(60, max(len(path) for path, _ in shown))
        lines = [f"  {path:<{width}}   {why}" for path, why in shown]
        if len(rows) > _SHOWN:
            lines.append(
                f"  ... and {len(rows) - _SHOWN:,} more: see .missing, .extra and .misshapen"
            )
        return list(rows), "\n".join(lines)

    def _head(self, source: str) -> str:
        count = len(self.misshapen | self.missing | self.extra)
        return f"{count:,} {'leaf' if count == 1 else 'leaves'} of {source} {'does' if count == 1 else 'do'} not fit"

    def warning(self, source: str) -> str:
        return f"{self._head(source)} the tree being restored, and stay as they were:\n{self._table()[1]}"

    def error(self, source: str, pure: bool = False) -> MismatchError:
        paths, table = self._table()
        if pure:
            text = f"{self._head(source)} `like`.\n{table}\nLeave them out of `like`, or give it the saved shapes."
        else:
            listed = ", ".join(json.dumps(path, ensure_ascii=False) for path in paths[:_SHOWN])
            listed += ", ..." * (len(paths) > _SHOWN)
            advice = f"To keep their current values, pass skip=[{listed}], or strict=False to load whatever fits."
            if not self.loaded:
                advice = "No leaf fits at all. To restore from a part of a checkpoint, pass statetree.open(path)[key]."
            text = f"{self._head(source)} the tree being restored; nothing was changed.\n{table}\n{advice}"
        return MismatchError(text, self.missing, self.extra, self.misshapen)

    def judge(self, source: str, globs: Sequence[str], strict: bool, pure: bool) -> str | None:
        """Raise if the restore must not go on; else give the warning that it needs, if any."""
        if unused := [glob for glob in globs if glob not in self.used]:
            raise MismatchError(
                f"{', '.join(map(repr, unused))} matches no path of the tree or of {source}; nothing "
                'was changed. Paths look like "model/fc.weight", and * matches any text.'
            )
        if self and (strict or not self.loaded):
            raise self.error(source, pure)
        if globs and not self.loaded:
            raise MismatchError(f"only= and skip= leave nothing to restore from {source}.")
        return self.warning(source) if self else None
