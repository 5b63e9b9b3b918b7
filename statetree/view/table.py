"""The table in which statistics, differences and histories come."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from html import escape
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from ..live.registry import needs_extra
from ..tree.outline import printable

if TYPE_CHECKING:
    import pandas

Record = dict[str, Any]

_SHOWN = 60
_STYLE = (
    "<style>.st-table{border-collapse:collapse;color:inherit;font:12px/1.5 ui-monospace,monospace}"
    ".st-table td,.st-table th{padding:1px 8px;text-align:right;white-space:pre}"
    ".st-table .st-text{text-align:left!important}"  # or JupyterLab's own rule would win
    ".st-table th{border-bottom:1px solid #8888}"
    ".st-table caption{text-align:left;padding:2px 8px;caption-side:top;color:inherit}"
    ".st-table tbody th{padding-top:8px}"
    ".st-table tbody tr:nth-child(odd){background:#8881}</style>"
)


class Table(Sequence[Record]):
    """Rows, each a dict over `columns`. `table["model/fc.weight"]` is the row with that path."""

    def __init__(self, columns: Iterable[str], rows: Iterable[Record]) -> None:
        self.columns = tuple(columns)
        self._rows = list(rows)
        self._by_path: dict[str, list[Record]] = {}

    @overload
    def __getitem__(self, key: int | str) -> Record: ...
    @overload
    def __getitem__(self, key: slice) -> "Table": ...
    def __getitem__(self, key: int | str | slice) -> "Record | Table":
        if isinstance(key, slice):
            return self._with_rows(self._rows[key])
        if not isinstance(key, str):
            return self._rows[key]
        rows = self._paths().get(key, [])
        if len(rows) > 1:
            raise KeyError(f"{len(rows)} rows have the path {key!r}; iterate, or use to_pandas()")
        if not rows:
            near = [repr(path) for path in get_close_matches(key, self._paths())]
            near = [f"column({key!r})"] if key in self.columns else near
            hint = f"; did you mean {' or '.join(near)}?" if near else ""
            raise KeyError(f"no row for {key!r}{hint}")
        return rows[0]

    def __contains__(self, item: object) -> bool:
        return item in self._paths() if isinstance(item, str) else item in self._rows

    def __iter__(self) -> Iterator[Record]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def column(self, name: str) -> list[Any]:
        """One column's values."""
        if name not in self.columns:
            raise ValueError(f"There is no column {name!r}, only {', '.join(self.columns)}.")
        return [row[name] for row in self._rows]

    def sort(self, column: str) -> "Table":
        """A table of these rows by `column`: NaN first, then the largest; or text from A on."""

        def order(pair: tuple[Any, Record]) -> tuple[int, Any]:
            value = pair[0]
            if isinstance(value, int | float):
                return (1, -value) if value == value else (0, 0)
            return (3, 0) if value is None else (2, str(value))

        pairs = sorted(zip(self.column(column), self._rows, strict=True), key=order)
        return self._with_rows((row for _, row in pairs))

    def to_pandas(self) -> "pandas.DataFrame":
        """The table as a DataFrame, with the same columns."""
        with needs_extra("pandas"):
            import pandas

        return pandas.DataFrame(self._rows, columns=list(self.columns))

    def to_csv(self) -> str:
        """The table as CSV, in which no text can pass for a spreadsheet's formula."""
        out = io.StringIO()
        writer = csv.writer(out, lineterminator="\n")
        writer.writerow(self.columns)
        writer.writerows([_csv_cell(row[name]) for name in self.columns] for row in self._rows)
        return out.getvalue()

    def _paths(self) -> dict[str, list[Record]]:
        if not self._by_path:
            for row in self._rows:
                self._by_path.setdefault(row.get("path", ""), []).append(row)
        return self._by_path

    def _ipython_key_completions_(self) -> list[str]:
        return list(self._paths())

    def _caption(self) -> str:
        return ""

    def _with_rows(self, rows: Iterable[Record]) -> "Table":
        return type(self)(self.columns, rows)

    def _groups(self) -> dict[str, list[Record]]:
        """The rows as they are shown, under titles. One group needs none."""
        return {"": self._rows}

    def _cells(self, most: int | None) -> tuple[list[list[str] | str], list[bool]]:
        """The heading and first rows as text, and which columns hold words.

        A line that is one text is a group's title, or counts the rows that it leaves out.
        """
        groups = self._groups()
        # The first group has two thirds of the room, and any that the others leave.
        others = sum(map(len, list(groups.values())[1:]))
        room = most or len(self)
        shown: dict[str, list[Record]] = {}
        for title, group in groups.items():
            shown[title] = group[: room if shown else room - min(others, room // 3 if most else 0)]
            room -= len(shown[title])
        rows = [row for group in shown.values() for row in group]
        names = [n for n in self.columns if any(row[n] is not None for row in rows) or not rows]
        cells: list[list[str] | str] = [names]
        for title, group in shown.items():
            left = len(groups[title]) - len(group)
            cells += [title] * bool(title)
            cells += ([_cell(row[name]) for name in names] for row in group)
            cells += [f"... and {left:,} more rows"] * (left > 0)
        return cells, [any(isinstance(row[name], str) for row in rows) for name in names]

    def _lines(self, most: int | None = None) -> list[str]:
        cells, words = self._cells(most)
        if len(self._groups()) > 1:
            del cells[1]  # the first row follows the heading, for scripts that read it there
        columns = zip(*(row for row in cells if isinstance(row, list)), strict=True)
        widths = [min(100, max(map(len, column))) for column in columns]
        forms = [f"{{:{'<' if w else '>'}{n}}}" for w, n in zip(words, widths, strict=True)]
        form = "  ".join(forms)
        return [row if isinstance(row, str) else form.format(*row).rstrip() for row in cells]

    def __repr__(self) -> str:
        caption = [self._caption()] if self._caption() else []
        return "\n".join(caption + (self._lines(_SHOWN) if self or not caption else []))

    def _repr_html_(self) -> str:
        (head, *body), words = self._cells(_SHOWN)

        def line(tag: str, row: list[str] | str) -> str:
            if isinstance(row, str):
                span = "td" if row.startswith("...") else "th"
                return (
                    f'<tr><{span} class="st-text" colspan={len(words)}>{escape(row)}</{span}></tr>'
                )
            kinds = (' class="st-text"' * word for word in words)
            cells = (f"<{tag}{k}>{escape(c)}</{tag}>" for k, c in zip(kinds, row, strict=True))
            return f"<tr>{''.join(cells)}</tr>"

        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">'
            f'{_STYLE}<table class="st-table">'
            f"<caption>{escape(self._caption())}</caption>"
            f"<thead>{line('th', head) if body else ''}</thead>"
            f"<tbody>{''.join(line('td', row) for row in body)}</tbody></table></div>"
        )


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4g}" if math.isfinite(value) else str(value)
    if isinstance(value, np.ndarray):
        return " ".join(np.array2string(value, precision=4, threshold=8).split())
    return printable(value)


def _csv_cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = printable(value.tolist() if isinstance(value, np.ndarray) else value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
