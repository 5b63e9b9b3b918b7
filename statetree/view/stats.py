"""`stats`: statistics for each array, from one pass over its values."""

import math
import warnings
from collections.abc import Hashable, Iterable, Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from ..arrays.local import identity, is_array
from ..arrays.source import Array
from ..sharding.box import Box
from ..sharding.ranks import ByRank
from ..sharding.spec import dtype_name, is_float
from ..tree.names import Parameter, pair_parameters
from ..tree.nodes import walk
from ..tree.paths import Globs, Path, Selection, text
from .scan import (
    Pass,
    as_real,
    as_tree,
    ratio,
    require_source,
    scan,
    strips,
    sum_squares,
    sum_values,
)
from .table import Record, Table

STATISTICS = ("min", "max", "mean", "std", "norm", "zeros", "nans", "infs", "update")
COLUMNS = ("path", "dtype", "shape", *STATISTICS)
NO_UPDATE = (
    "That takes Adam's state under the names of its parameters. torch.save and the stock Hugging "
    "Face Trainer key it by position: restore it into a model and its optimizer, and pass those."
)


class Summary(NamedTuple):
    """Of some values: the first six fields are of the `finite` ones alone."""

    finite: int = 0
    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    spread: float = 0.0  # the sum of squared distances from the mean
    squares: float = 0.0
    zeros: int = 0
    nans: int = 0
    infs: int = 0

    def columns(self) -> Record:
        some = self.finite > 0
        return {
            "min": self.low if some else math.nan,
            "max": self.high if some else math.nan,
            "mean": self.mean if some else math.nan,
            "std": math.sqrt(self.spread / self.finite) if some else math.nan,
            "norm": math.sqrt(self.squares),
            "zeros": self.zeros,
            "nans": self.nans,
            "infs": self.infs,
        }


class _Adam(NamedTuple):
    """A parameter's next update is `scale * first / (sqrt(second) + eps)`."""

    first: Any
    second: Any
    scale: float
    eps: float


def stats(source: Any, only: Globs = None, *, skip: Globs = None) -> Table:
    """A table with a row for each array of `source`, a path or any tree, that the globs select.

    The columns are path, dtype, shape, min, max, mean, std, norm, zeros, nans, infs and update.
    NaNs and infinities are counted, and left out of the other columns. Sums are taken in float64,
    and complex values count by their magnitude.

    For a weight whose optimizer keeps `exp_avg` and `exp_avg_sq`, `update` is the norm of Adam's
    last step, without weight decay, over the norm of the weight. Otherwise it is None.
    """
    tree = as_tree(source)
    chosen = select_leaves(tree, only, skip)
    rows = measure([(path, leaf) for path, leaf in chosen if is_array(leaf)], tree)
    return Table(COLUMNS, rows)


def select_leaves(tree: Any, only: Globs, skip: Globs) -> list[tuple[Path, Any]]:
    selection = Selection(only, skip)
    chosen = [(path, leaf) for path, leaf in leaves_by_rank(tree) if path in selection]
    selection.require_used()
    return chosen


def leaves_by_rank(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path, in which a value that differed by rank is under each rank."""
    for inner, leaf in walk(tree, lambda node: isinstance(node, ByRank), path):
        if isinstance(leaf, ByRank):
            for rank, value in enumerate(leaf):
                if leaf.which[rank] is not None:
                    yield from leaves_by_rank(value, (*inner, rank) if len(leaf) > 1 else inner)
        else:
            yield inner, leaf


def measure(arrays: list[tuple[Path, Any]], tree: Any = None) -> list[Record]:
    """A row for each array, with updates from the optimizers of `tree`. Each is read once."""
    sources = {identity(leaf): require_source(leaf, path) for path, leaf in arrays}
    adams = {key: adam for key, adam in _adams(tree).items() if key in sources}
    passes, unpaired = [], dict(sources)
    for adam in adams.values():
        moments = [unpaired.pop(identity(moment), None) for moment in adam[:2]]
        function = partial(_summarize_update, adam.eps, any(m is not None for m in moments))
        passes.append(Pass([require_source(moment, ()) for moment in adam[:2]], function))
    passes += [Pass([source], summarize) for source in unpaired.values()]
    results = scan("Measuring", passes)

    summaries = dict(zip(unpaired, map(merge_summaries, results[len(adams) :]), strict=True))
    steps = {}
    for (key, adam), found in zip(adams.items(), results, strict=False):
        steps[key] = abs(adam.scale) * math.sqrt(sum(block[0] for block in found))
        for at, moment in enumerate(adam[:2], 1):
            summaries.setdefault(identity(moment), merge_summaries(block[at] for block in found))

    rows, sharded = [], []
    for path, leaf in arrays:
        key = identity(leaf)
        spec, summary = sources[key].spec, summaries[key]
        row = {"path": text(path), "dtype": dtype_name(spec.dtype), "shape": spec.shape}
        row |= summary.columns()
        update = ratio(steps[key], math.sqrt(summary.squares)) if key in steps else None
        rows.append(row | {"update": update})
        if summary.finite + summary.nans + summary.infs < spec.size:
            sharded.append(text(path))
    if sharded:
        warnings.warn(
            f"{len(sharded):,} arrays, such as {sharded[0]}, are sharded, so their statistics are "
            "of this rank's part. For those of the whole, save the tree and pass its path.",
            stacklevel=3,
        )
    return rows


def summarize(_: Box, values: Array) -> Summary:
    return merge_summaries(_summarize_strip(strip) for (strip,) in strips(values))


def merge_summaries(summaries: Iterable[Summary]) -> Summary:
    return reduce(_merge, summaries, Summary())


def _summarize_strip(values: Array) -> Summary:
    nans = infs = 0
    values = as_real(values)
    low, high = values.min().item(), values.max().item()
    if not (math.isfinite(low) and math.isfinite(high)):
        nans, infs = int(np.isnan(values).sum()), int(np.isinf(values).sum())
        values = values[np.isfinite(values)]
        if not values.size:
            return Summary(nans=nans, infs=infs)
        low, high = values.min().item(), values.max().item()
    zeros = int(np.count_nonzero(values == 0)) if low <= 0 <= high else 0
    wide = values.astype(np.float64, copy=False)
    mean, squared = sum_values(wide) / wide.size, sum_squares(wide)
    spread = squared - mean * mean * wide.size
    if not spread > squared * 1e-3:  # the subtraction has cancelled too many digits
        spread = sum_squares(wide - mean) if low < high else 0.0
    return Summary(wide.size, low, high, mean, spread, squared, zeros, nans, infs)


def _merge(a: Summary, b: Summary) -> Summary:
    """The pairwise update of Chan, Golub and LeVeque."""
    finite, shift = a.finite + b.finite, b.mean - a.mean
    share = b.finite / finite if finite else 0.0
    return Summary(
        finite,
        min(a.low, b.low),
        max(a.high, b.high),
        a.mean + shift * share,
        a.spread + b.spread + shift * share * a.finite * shift,
        a.squares + b.squares,
        a.zeros + b.zeros,
        a.nans + b.nans,
        a.infs + b.infs,
    )


def _summarize_update(
    eps: float, both: bool, _: Box, first: Array, second: Array
) -> tuple[float, Summary, Summary]:
    """The squared norm of the unscaled update and, if `both`, the summaries of the two moments."""
    squared, firsts, seconds = 0.0, [], []
    for m, v in strips(first, second):
        if both:
            firsts.append(_summarize_strip(m))
            seconds.append(_summarize_strip(v))
        step = np.sqrt(v)
        step += eps
        squared += sum_squares(np.divide(m, step, out=step))
    return squared, merge_summaries(firsts), merge_summaries(seconds)


def _adams(tree: Any) -> dict[Hashable, _Adam]:
    """The state of each weight that has Adam's, by the weight's identity."""
    paired = (p for optimizer in pair_parameters(tree).values() for p in optimizer.values())
    return {identity(p.leaf): adam for p in paired if is_array(p.leaf) and (adam := _adam(p))}


def _adam(parameter: Parameter) -> _Adam | None:
    entry, group, shape = parameter.state, parameter.group, tuple(parameter.leaf.shape)
    moments = entry.get("exp_avg"), entry.get("max_exp_avg_sq", entry.get("exp_avg_sq"))
    specs = [require_source(moment, ()).spec for moment in moments if is_array(moment)]
    if len(specs) < 2 or not all(s.shape == shape and is_float(s.dtype) for s in specs):
        return None
    try:
        step, lr = _number(entry.get("step", group.get("step"))), _number(group["lr"])
        beta1, beta2 = (_number(beta) for beta in group["betas"][:2])
        # Bias correction, folded into the two constants.
        root = math.sqrt(1 - beta2**step)
        scale, eps = lr * root / (1 - beta1**step), _number(group.get("eps", 0.0)) * root
    except (ArithmeticError, KeyError, TypeError, ValueError):
        return None  # another algorithm that borrows Adam's names
    return _Adam(*moments, scale, eps)


def _number(value: Any) -> float:
    if not is_array(value):
        return float(value)
    source = require_source(value, ())
    return float(source.take(Box.whole(source.spec.shape)).item())
