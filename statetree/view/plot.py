"""Plots of arrays and runs. Each streams its data, and draws on `ax` or on a new figure."""

import math
import os
import re
import textwrap
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from ..arrays.lazy import LazyArray
from ..arrays.local import is_array
from ..arrays.source import Array, Source
from ..live.registry import needs_extra
from ..run.run import Run
from ..sharding.box import Box, Shape
from ..tree.nodes import unwrap
from ..tree.outline import printable
from ..tree.paths import Globs
from .history import statistic_history
from .scan import Pass, as_real, require_source, scan
from .stats import NO_UPDATE, Summary, merge_summaries, summarize

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["heatmap", "histogram", "norms"]

_NONFINITE_COLOUR = "#00e000"  # NaNs and infinities: a colour that no map used here holds
_LABELS = 30
_RINGS = 100


def histogram(leaf: Any, bins: int = 100, *, log: bool = True, ax: "Axes | None" = None) -> "Axes":
    """A histogram of all the finite values of an array; the title counts the others.

    Counts are on a logarithmic axis unless `log=False`, so that a lone outlier shows.
    """
    source = _source(leaf)
    if not isinstance(bins, int | np.integer) or bins < 1:
        raise ValueError(f"bins is a count of at least 1, got {bins!r}.")
    ax = _axes(ax)
    summary = merge_summaries(scan("Measuring", [Pass([source], summarize)])[0])
    low, high = (float(summary.low), float(summary.high)) if summary.finite else (0.0, 0.0)
    if high - low <= bins * 4 * math.ulp(high):  # too narrow to cut into bins
        low, high = low - max(0.5, abs(low) / 1e6), high + max(0.5, abs(high) / 1e6)
    counts, adding = np.zeros(bins, np.int64), threading.Lock()

    def count(_: Box, values: Array) -> None:
        found, _edges = np.histogram(as_real(values).astype(np.float64), bins, (low, high))
        with adding:
            counts[:] += found

    scan("Counting", [Pass([source], count)])
    ax.stairs(counts, np.linspace(low, high, bins + 1), fill=True)
    if log and summary.finite:
        ax.set_yscale("log")
        ax.set_ylim(bottom=0.5)
    ax.set(xlabel="value", ylabel="count")
    _set_title(ax, source, summary)
    return ax


def heatmap(leaf: Any, size: int = 256, *, ax: "Axes | None" = None) -> "Axes":
    """An array as an image of at most `size` cells a side: axis 0 down, the other axes across.

    A cell shows the value of the largest magnitude among those that it covers, never their mean.
    One that covers a NaN or an infinity is green. A few such cells, or outliers, are ringed.
    """
    source = _source(leaf)
    if size < 1 or not source.spec.size:
        raise ValueError(f"There is nothing to draw of {source.spec} at size={size}.")
    ax, shape = _axes(ax), source.spec.shape
    shape = (1,) * (2 - len(shape)) + shape
    rows, columns = shape[0], math.prod(shape[1:])
    # A cell gets about two pixels at the least: with less than one, drawing would drop some.
    across, down = (max(1, min(size, int(n / 2))) for n in ax.get_window_extent().size)
    image, summary = _extremes(source, shape, (min(rows, down), min(columns, across)))
    is_bad = ~np.isfinite(image)
    sizes = np.where(is_bad, 0, np.abs(image))
    limit, extent = float(sizes.max()) or 1.0, (0, columns, rows, 0)
    _show(ax, image, "RdBu_r", "largest in cell", vmin=-limit, vmax=limit, extent=extent)
    for marked, colour in ((is_bad, _NONFINITE_COLOUR), (sizes > 10 * np.median(sizes), "black")):
        if 0 < marked.sum() <= _RINGS:
            y, x = ((np.argwhere(marked) + 0.5) * (rows, columns) / image.shape).T
            ax.scatter(x, y, s=90, facecolors="none", edgecolors=colour, clip_on=False)
    ax.locator_params(integer=True)
    _set_title(ax, source, summary)
    return ax


def norms(
    run: Run | str | os.PathLike[str],
    only: Globs = None,
    stat: str = "norm",
    *,
    skip: Globs = None,
    relative: bool = True,
    ax: "Axes | None" = None,
) -> "Axes":
    """A statistic of each chosen array at each step of a run: layers down, steps across.

    If `relative`, a row is divided by its first value that is not 0, so that layers of different
    sizes share one scale. A cell is green where the array holds a NaN or an infinity. If there
    is no room to name every row, those that moved most are named.
    """
    run = run if isinstance(run, Run) else Run(run, collective=False)
    if not run.steps():
        raise ValueError(
            f"The run {run.dir} has no steps to draw. Name the folder that holds them."
        )
    is_new_figure, ax = ax is None, _axes(ax)
    rows = statistic_history(run, only, stat, skip)
    if not rows:
        why = f" {NO_UPDATE}" * (stat == "update")
        raise ValueError(f"The run has no array whose {stat} could be drawn.{why}")
    paths = {path: i for i, path in enumerate(_in_layer_order(rows.column("path")))}
    steps = {step: i for i, step in enumerate(dict.fromkeys(rows.column("step")))}
    image, absent = np.zeros((len(paths), len(steps))), np.ones((len(paths), len(steps)), bool)
    for row in rows:
        at = paths[row["path"]], steps[row["step"]]
        image[at], absent[at] = row["value"], False
    room = _LABELS
    if is_new_figure:  # tall enough for the labels, and for every row to have its pixels
        room = 2 * _LABELS
        height = max(4.8, 0.8 + min(len(paths), room) / 6, len(paths) / 30)
        ax.figure.figure.set_size_inches(9, min(height, 200))
    labelled = _rows_to_label(image, absent, room)
    if relative:
        for line in image:
            line /= next((abs(value) for value in line if value and math.isfinite(value)), 1.0)
    shown = image[np.isfinite(image) & ~absent]
    is_wide = shown.size and 0 < 10 * shown.min() < shown.max()
    label = f"{stat}, relative to the first step" if relative else stat
    scale = "log" if is_wide else "linear"
    _show(ax, np.where(absent, np.nan, image), "magma", label, norm=scale)
    if absent.any():
        ax.imshow(np.where(absent, 0.5, np.nan), "gray", vmin=0, vmax=1, aspect="auto")
    columns = list(range(0, len(steps), math.ceil(len(steps) / 10)))
    for axis, names, ticks in ((ax.yaxis, [*paths], labelled), (ax.xaxis, [*steps], columns)):
        labels = [printable(names[tick])[-60:] for tick in ticks]
        axis.set_ticks(ticks, labels, parse_math=False, fontsize="small")
    ax.set_xlabel("step")
    return ax


def _in_layer_order(listed: list[str]) -> list[str]:
    """A safetensors file has its names in alphabetical order, with layer 10 before layer 2."""
    paths = list(dict.fromkeys(listed))
    if paths == sorted(paths):
        paths.sort(key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(12), path))
    return paths


def _rows_to_label(image: Array, absent: Array, room: int) -> list[int]:
    """At most `room` rows, far enough apart. Those that moved most are the first to be chosen."""
    sizes = np.ma.array(np.abs(image), mask=absent)
    with np.errstate(all="ignore"):
        moved = sizes.max(1).filled(0) / np.ma.masked_equal(sizes, 0).min(1).filled(1)
    gap, chosen = math.ceil(len(image) / room), list[int]()
    for row in np.argsort(-np.nan_to_num(moved, nan=np.inf), kind="stable").tolist():
        if all(abs(row - other) >= gap for other in chosen):
            chosen.append(row)
    return sorted(chosen)


def _source(leaf: Any) -> Source:
    leaf = unwrap(leaf)
    if not is_array(leaf):
        raise TypeError(
            f"Expected one array, such as ckpt['model'][name], got {type(leaf).__name__}."
        )
    source = require_source(leaf, ())
    if source.lacks(Box.whole(source.spec.shape)):
        raise ValueError("This rank holds only a part of the array: plot it from a checkpoint.")
    return source


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    with needs_extra("plot"):
        from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _show(ax: "Axes", image: Array, colours: str, label: str, **options: Any) -> None:
    from matplotlib import colormaps

    palette = colormaps[colours].with_extremes(bad=_NONFINITE_COLOUR)
    drawn = ax.imshow(image, palette, aspect="auto", interpolation="nearest", **options)
    for spine in ax.spines.values():
        spine.set_position(("outward", 3))  # or it and its ticks would cover the outermost cells
    ax.figure.colorbar(drawn, ax=ax, label=label)


def _set_title(ax: "Axes", source: Source, summary: Summary) -> None:
    counts = (f"{n:,} {name}" for n, name in ((summary.nans, "NaN"), (summary.infs, "inf")) if n)
    path = printable(source._saved_as()) if isinstance(source, LazyArray) else ""
    lines = [
        *textwrap.wrap(path, 72, max_lines=3, break_on_hyphens=False),
        ", ".join([str(source.spec), *counts]),
    ]
    ax.set_title("\n".join(lines), parse_math=False, fontsize="medium")


def _extremes(source: Source, shape: Shape, cells: tuple[int, int]) -> tuple[Array, Summary]:
    """For each cell, the value farthest from 0. A NaN wins over any other."""
    low, high = np.full(cells, np.inf), np.full(cells, -np.inf)
    merging = threading.Lock()

    def reduce(box: Box, values: Array) -> Summary:
        lead = len(shape) - len(box.shape)
        offset, sides = (0,) * lead + box.offset, (1,) * lead + box.shape
        grid = np.ix_(*map(range, offset[1:], np.add(offset, sides)[1:]))
        down = np.arange(offset[0], offset[0] + sides[0]) * cells[0] // shape[0]
        across = np.ravel_multi_index(grid, shape[1:]).ravel() * cells[1] // math.prod(shape[1:])
        (rows, tops), (columns, lefts) = (np.unique(v, return_index=True) for v in (down, across))
        table, place = as_real(values).reshape(sides[0], -1), np.ix_(rows, columns)
        for pick, into in ((np.minimum, low), (np.maximum, high)):
            found = pick.reduceat(pick.reduceat(table, lefts, 1), tops, 0)
            with merging:
                into[place] = pick(into[place], found)
        return summarize(box, values)

    summary = merge_summaries(scan("Reading", [Pass([source], reduce)])[0])
    return np.where(-low > high, low, high), summary
