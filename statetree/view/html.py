"""A tree as collapsible HTML. It has no script, and takes its colours from the page around it."""

from html import escape
from typing import Any

from ..progress import size_text
from ..tree.nodes import children
from ..tree.outline import Row, count_text, heading, summarize

_ROWS = 1500
_OPEN = 40  # rows that show before any click

_STYLE = """<style>
.st-tree{font:12px/1.7 ui-monospace,SFMono-Regular,Menlo,Consolas,monospace;max-width:56rem}
.st-tree details>div{margin-left:.6ch;padding-left:1.4ch;border-left:1px solid #8885}
.st-tree summary,.st-tree p{display:flex;gap:1.5ch;margin:0;padding:0 1ch 0 0;list-style:none;
font:inherit}
.st-tree summary{cursor:pointer}
.st-tree summary::-webkit-details-marker{display:none}
.st-tree summary:hover,.st-tree p:hover{background:#8882}
.st-tree summary::before,.st-tree p::before{content:"";flex:0 0 1.2ch;margin-right:-.7ch}
.st-tree summary::before{content:"\\25B8"}
.st-tree details[open]>summary::before{content:"\\25BE"}
.st-tree b,.st-tree i{white-space:pre-wrap;overflow-wrap:anywhere;unicode-bidi:isolate}
.st-tree b{font-weight:600}
.st-tree i{flex:1 1 auto;font-style:normal;color:color-mix(in srgb,currentColor 45%,#2b7fe0)}
.st-tree small{font:inherit;opacity:.75;text-align:right}
.st-tree small.st-size{flex:0 0 8ch}
.st-tree small.st-count{flex:0 0 12ch}
</style>"""


def tree_html(tree: Any) -> str:
    """Names, shapes, sizes, shardings and plain values. No array data is read."""
    root = summarize(tree, _ROWS)
    if not children(tree):
        root.below.append(Row("", "", root.detail, root.sharding))
    title = f"<summary><b>{escape(heading(tree, root))}</b></summary>"
    body = _below(root, _opened(root), root.parameters > 0)
    # Notebooks would take what stands between two dollar signs for a formula.
    classes = "st-tree tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}">{_STYLE}<details open>{title}{body}</details></div>'


def _opened(root: Row) -> set[int]:
    """As many levels as fit on a screen: first of the model, and then of each other part."""
    opened: set[int] = set()
    model = [row for row in root.below if row.parameters]
    shown = len(root.below)
    for level in (model, *([row] for row in root.below if not row.parameters)):
        while level and shown + (more := sum(len(row.below) for row in level)) <= _OPEN:
            opened.update(map(id, level))
            level, shown = [inner for row in level for inner in row.below], shown + more
    return opened


def _below(parent: Row, opened: set[int], counts: bool) -> str:
    more = f"<p><i>... and {parent.hidden:,} more</i></p>" * (parent.hidden > 0)
    return f"<div>{''.join(_row(row, opened, counts) for row in parent.below)}{more}</div>"


def _row(row: Row, opened: set[int], counts: bool) -> str:
    key = f' title="{escape(row.key)}"' * (row.key != row.label)
    cells = f"<b{key}>{escape(row.label)}</b><i>{escape(row.detail)}</i>"
    cells += f"<small>{escape(row.sharding)}</small>" * bool(row.sharding)
    if row.arrays:
        cells += f'<small class="st-size">{size_text(row.nbytes)}</small>'
        cells += f'<small class="st-count">{count_text(row.parameters)}</small>' * counts
    if not (row.below or row.hidden):
        return f"<p>{cells}</p>"
    state = " open" * (id(row) in opened)
    return f"<details{state}><summary>{cells}</summary>{_below(row, opened, counts)}</details>"
