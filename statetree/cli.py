"""The `statetree` command. Nothing here loads torch or tensorstore, so `ls` starts quickly."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any, TypeVar

import numpy as np
import typer

from . import __version__, tree
from .arrays.lazy import LazyArray
from .errors import CorruptError, StateTreeError
from .format.manifest import MANIFEST
from .progress import size_text
from .restoring.export import export, format_named_by
from .restoring.open import Checkpoint, open
from .restoring.verify import verify as verify_checkpoint
from .run.live import verify_step, verify_steps
from .run.steps import Step, list_steps, resumable
from .saving.save import save
from .sharding.spec import DType, as_dtype, dtype_name, is_float
from .storage.folder import locate
from .tree.nodes import unwrap, walk
from .tree.outline import describe, outline, printable, sharding_text
from .tree.paths import Path, text
from .tree.states import ModelState
from .view.diff import diff as compute_diff
from .view.run import written_at
from .view.shell import print_error, print_json, print_lines, print_table, print_warning
from .view.stats import COLUMNS, NO_UPDATE, select_leaves
from .view.stats import stats as compute_stats
from .view.table import Record, Table

EXIT_OK, EXIT_FAILED, EXIT_USAGE = 0, 1, 2

F = TypeVar("F", bound=Callable[..., Any])

Source = Annotated[str, typer.Argument(metavar="PATH", help="A checkpoint or a run folder.")]
Globs = Annotated[
    list[str] | None, typer.Argument(metavar="GLOB", help="Only these, such as 'model/*'.")
]
Only = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Only these leaves.")]
Skip = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Not these leaves.")]
AtStep = Annotated[int | None, typer.Option("--step", help="Of a run: this step.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]


class Format(StrEnum):
    statetree = "statetree"
    safetensors = "safetensors"
    torch = "torch"
    dcp = "dcp"
    huggingface = "huggingface"


class Layout(StrEnum):
    auto = "auto"
    directory = "directory"
    packed = "packed"


def _examples(*lines: str) -> str:
    return "\n\n".join(["Examples:", *(f"statetree {line}" for line in lines)])


app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=_examples("ls run", "stats run/100 'model/*' --sort update", "diff run/100 run/200"),
)


def _command(*examples: str) -> Callable[[F], F]:
    return app.command(epilog=_examples(*examples))


@app.callback(invoke_without_command=True)
def _start(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Look into checkpoints, compare, verify and convert them.

    The exit status is 0 for fine, 1 for differs or damaged, and 2 for misuse.
    """
    if version:
        print_lines([f"statetree {__version__}"])
        raise typer.Exit()
    if context.invoked_subcommand is None:
        raise ValueError("Name a command: ls, show, stats, diff, verify or convert; or --help.")


@_command("ls run", "ls run/100 'model/*.weight'", "ls s3://bucket/run --step 100 --json")
def ls(
    path: Source,
    globs: Globs = None,
    only: Only = None,
    skip: Skip = None,
    step: AtStep = None,
    json: Json = False,
    csv: Csv = False,
) -> None:
    """List a checkpoint's leaves, or a run's steps. No array is read."""
    only = _all_globs(globs, only)
    if step is None and not (only or skip) and (steps := _steps(path)):
        print_table(_step_table(steps, locate(path).address, not (json or csv)), json, csv)
        return
    checkpoint = _open(path, step)
    rows = [_leaf_row(*pair) for pair in select_leaves(checkpoint, only, skip)]
    if json or csv:
        columns = "path", "dtype", "shape", "bytes", "sharding", "value"
        print_table(Table(columns, rows), json, csv)
        return
    for row in rows:
        is_array = row["dtype"] is not None
        row["size"] = size_text(row["bytes"]) if is_array else None
        row["leaf"] = f"{row['dtype']}{list(row['shape'])}" if is_array else describe(row["value"])
    print_table(Table(("path", "leaf", "size", "sharding"), rows), False, False)
    if checkpoint._stored and (shared := checkpoint._stored.manifest.shared):
        print_lines([f"{size_text(shared)} was shared with the base of this save."])


@_command("show run/100", "show run/100 optim/param_groups", "show run/100 '*wte*' --index 0:3,:4")
def show(
    path: Source,
    globs: Globs = None,
    only: Only = None,
    skip: Skip = None,
    index: Annotated[str | None, typer.Option(help="Print this part of each array.")] = None,
    step: AtStep = None,
    json: Json = False,
) -> None:
    """Show a checkpoint as a tree. Name one array, or give --index, to see values."""
    checkpoint, only = _open(path, step), _all_globs(globs, only)
    chosen = select_leaves(checkpoint, only, skip)
    is_one_array = bool(only) and len(chosen) == 1 and isinstance(chosen[0][1], LazyArray)
    if index is not None or is_one_array:
        _show_values([pair for pair in chosen if isinstance(pair[1], LazyArray)], index, json)
    elif json:
        rows = [_leaf_row(*pair) for pair in chosen]
        print_json({"path": checkpoint.path, "metadata": checkpoint.metadata, "leaves": rows})
    else:
        part = tree.select(checkpoint, only, skip=skip) if only or skip else checkpoint
        shown = outline(checkpoint.with_tree(unwrap(part)), most=None)
        print_lines(shown.splitlines(), heading=True)


@_command("stats run/100", "stats run/100 'model/*' --sort update", "stats run --step 100 --csv")
def stats(
    path: Source,
    globs: Globs = None,
    only: Only = None,
    skip: Skip = None,
    sort: Annotated[str | None, typer.Option(metavar="COLUMN", help="Largest first.")] = None,
    step: AtStep = None,
    json: Json = False,
    csv: Csv = False,
) -> None:
    """Print statistics of each array: its range, mean, norm, NaNs, and Adam's update."""
    if sort is not None:
        Table(COLUMNS, []).sort(sort)  # a mistyped column should not cost a pass over the data
    table = compute_stats(_open(path, step), _all_globs(globs, only), skip=skip)
    if sort == "update" and all(update is None for update in table.column(sort)):
        print_warning(f"No array has an update to sort by. {NO_UPDATE}")
    print_table(table if sort is None else table.sort(sort), json, csv)


@_command(
    "diff run/100 run/200", "diff run --only 'model/*'", "diff a model.safetensors --rtol 1e-2"
)
def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A checkpoint or a run folder.")],
    b: Annotated[str | None, typer.Argument(metavar="B", help="Another one.")] = None,
    globs: Globs = None,
    only: Only = None,
    skip: Skip = None,
    rtol: Annotated[float, typer.Option(help="Relative tolerance.")] = 0.0,
    atol: Annotated[float, typer.Option(help="Absolute tolerance.")] = 0.0,
    json: Json = False,
    csv: Csv = False,
) -> None:
    """Print what differs from A to B, worst first; of a run alone, between its last two steps."""
    if b is None:
        steps = [step.number for step in _steps(a) if step.state == "whole"]
        if len(steps) < 2:
            raise ValueError(
                f"diff takes two checkpoints, or a run with two steps; {a} is neither."
            )
        sides = _open(a, steps[-2]), _open(a, steps[-1])
    else:
        sides = _open(a, None), _open(b, None)
    found = compute_diff(*sides, _all_globs(globs, only), skip=skip, rtol=rtol, atol=atol)
    print_table(found, json, csv)
    raise typer.Exit(EXIT_FAILED if found else EXIT_OK)


@_command("verify run/100", "verify s3://bucket/run --json")
def verify(path: Source, step: AtStep = None, json: Json = False) -> None:
    """Read a checkpoint, or every step of a run, and list each damaged leaf."""
    results: list[Record] = []
    for where, error in _verified(path, step):
        damaged, message = (error.leaves, str(error)) if error else ([], None)
        results.append({"path": where, "ok": not error, "damaged": damaged, "error": message})
        if not json:
            lines = message.splitlines() if message else [f"{where} is sound."]
            unlisted = [f"  {leaf}" for leaf in damaged if leaf not in str(message)]
            print_lines(map(printable, lines + unlisted))
    if json:
        print_json(results)
    raise typer.Exit(EXIT_OK if all(result["ok"] for result in results) else EXIT_FAILED)


@_command(
    "convert run/100 small --only model --dtype bfloat16",
    "convert run/100 packed --layout packed",
    "convert run/100 hub --only model --to safetensors",
    "convert old.pt run/0",
)
def convert(
    sources: Annotated[
        list[str], typer.Argument(metavar="SRC", help="A checkpoint, a run, or rank files.")
    ],
    destination: Annotated[str, typer.Argument(metavar="DST", help="Where to write.")],
    to: Annotated[
        Format | None, typer.Option(help="The format; else by DST's suffix, or statetree.")
    ] = None,
    only: Only = None,
    skip: Skip = None,
    dtype: Annotated[str | None, typer.Option(help="Cast floats, such as to bfloat16.")] = None,
    layout: Annotated[Layout, typer.Option(help="For statetree's own format.")] = Layout.auto,
    max_shard_size: Annotated[str, typer.Option(help="For safetensors and huggingface.")] = "5GB",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace DST.")] = False,
    step: AtStep = None,
    json: Json = False,
) -> None:
    """Copy a checkpoint: in part, in another dtype, in another layout or in another format."""
    to = to or Format(format_named_by(destination))
    if to is not Format.statetree and layout is not Layout.auto:
        raise ValueError(f"--layout is for statetree's own format, not for {to}.")
    if step is not None and len(sources) > 1:
        raise ValueError("--step is for one run folder, not for several files.")
    checkpoint = _open(sources[0], step) if len(sources) == 1 else open(sources)
    part = tree.select(checkpoint, only or None, skip=skip) if only or skip else checkpoint
    cast = None if dtype is None else _parse_float_dtype(dtype)
    if to is Format.statetree:
        is_narrow = cast is not None and dtype_name(cast).startswith(("float16", "float8"))
        if is_narrow and _has_moments(part):
            print_warning(f"{dtype} rounds Adam's small moments to 0: do not resume from this.")
        part = part if cast is None else _cast(part, cast)
        save(
            part,
            destination,
            overwrite=overwrite,
            metadata=checkpoint.metadata,
            layout=layout.value,
        )
    else:
        export(
            checkpoint.with_tree(unwrap(part)),
            destination,
            to.value,
            dtype=dtype,
            max_shard_size=max_shard_size,
            overwrite=overwrite,
        )
    if json:
        print_json({"source": checkpoint.path, "destination": destination, "format": to.value})


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. An error is one line, with no traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print_warning(message)
        try:
            return app(arguments, prog_name="statetree", standalone_mode=False) or EXIT_OK
        except KeyboardInterrupt:
            return 130
        except Exception as error:
            if os.environ.get("STATETREE_TRACEBACK"):
                raise
            print_error(_message(error))
            return EXIT_FAILED if isinstance(error, CorruptError) else EXIT_USAGE


def _message(error: Exception) -> str:
    if hasattr(error, "format_message"):  # typer's own, for arguments that do not parse
        return f"{error.format_message()} See --help."
    if isinstance(error, StateTreeError | OSError | ValueError | TypeError | ImportError):
        return str(error).replace("overwrite=True", "--overwrite")
    return f"{type(error).__name__}: {error}"


def _all_globs(globs: list[str] | None, only: list[str] | None) -> list[str] | None:
    return [*(globs or ()), *(only or ())] or None


def _steps(path: str) -> list[Step]:
    """The steps of a run folder, the newest last. Any other path has none."""
    folder = locate(path)
    try:
        return [] if folder.version(MANIFEST) else list_steps(folder)
    except NotADirectoryError:
        return []


def _own_steps(path: str) -> list[Step]:
    """Likewise, but a folder that has weights beside other tools' steps stands for the weights."""
    steps = [found for found in _steps(path) if found.state != "unfinished"]
    if steps and all(found.source == "other" for found in steps):
        with suppress(FileNotFoundError):
            open(path)
            return []
    return steps


def _open(path: str, step: int | None) -> Checkpoint:
    """The checkpoint at `path`; of a run, that of `step` or the newest."""
    if step is not None:
        return _require_step(path, step).open(path)
    steps = resumable(_own_steps(path))
    newest = max(
        steps, key=lambda found: (found.state == "whole", steps.index(found)), default=None
    )
    for damaged in (found for found in steps if found.state == "damaged" and found is not newest):
        print_warning(f"Step {damaged.number} is passed over. {damaged.error}")
    return newest.open(path) if newest else open(path)


def _require_step(path: str, step: int) -> Step:
    steps = {found.number: found for found in _steps(path) if found.state != "unfinished"}
    if step not in steps:
        last = ", ".join(map(str, sorted(steps)[-10:]))
        has = f"its last are {last}" if steps else "it is no run"
        raise FileNotFoundError(f"{path} has no step {step}: {has}.")
    return steps[step]


def _step_table(steps: list[Step], run: str, is_for_people: bool) -> Table:
    rows: list[Record] = []
    is_incremental = any(step.shared is not None for step in steps)
    for step in sorted(steps, key=lambda step: step.number):
        seconds = written_at(step, run)
        at = datetime.fromtimestamp(seconds, UTC).isoformat("T", "seconds") if seconds else None
        rows.append({"step": step.number, "state": step.state, "time": at, "metric": step.metric})
        if is_incremental:
            is_text = is_for_people and step.shared is not None
            rows[-1]["shared"] = size_text(step.shared or 0) if is_text else step.shared
    return Table(tuple(rows[0]), rows)


def _leaf_row(path: Path, leaf: Any) -> Record:
    row = {"path": text(path), "dtype": None, "shape": None, "bytes": None, "sharding": None}
    if not isinstance(leaf, LazyArray):
        return row | {"value": leaf}
    spec = leaf.spec
    facts = {"dtype": dtype_name(spec.dtype), "shape": spec.shape, "bytes": spec.nbytes}
    return row | facts | {"sharding": sharding_text(spec.sharding) or None, "value": None}


def _show_values(arrays: list[tuple[Path, LazyArray]], index: str | None, as_json: bool) -> None:
    if not arrays:
        raise ValueError("--index is for arrays, and none is chosen.")
    rows = []
    for path, leaf in arrays:
        name, key = text(path), index or "..."
        if index is None and leaf.size > 1 << 20:
            key = ",".join(f":{min(n, 4)}" for n in leaf.shape)
            print_warning(f"Only [{key}] of {name} is shown; --index picks another part.")
        try:
            values = np.asarray(leaf[_parse_index(key)])
        except IndexError as error:
            raise ValueError(f"{name} is {leaf.spec}: {error}.") from None
        rows.append(_leaf_row(path, leaf) | {"value": values})
        if not as_json:
            title = printable(f"{name}  {leaf.spec}" + f"  [{key}]" * (key != "..."))
            print_lines([title, *str(values).splitlines()], heading=True)
    if as_json:
        print_json(rows)


def _parse_index(written: str) -> tuple[Any, ...]:
    """An index as it is written between NumPy's brackets: integers, slices and `...`."""

    def item(part: str) -> Any:
        if ":" in part:
            return slice(*(int(n) if n.strip() else None for n in part.split(":", 2)))
        return ... if part.strip() == "..." else int(part)

    try:
        return tuple(map(item, written.strip("[] ").split(",")))
    except ValueError:
        raise ValueError(f"--index is such as 0:3,::2 or -1, got {written!r}.") from None


def _verified(path: str, step: int | None) -> Iterator[tuple[str, CorruptError | None]]:
    found = None if step is None else _require_step(path, step)
    if found is None and _steps(path):
        is_run = bool(_own_steps(path))
        yield from verify_steps(locate(path))
        if is_run:
            return
    where = found.path(path) if found else path
    try:
        verify_step(path, found) if found else verify_checkpoint(path)
    except CorruptError as error:
        yield where, error
    else:
        yield where, None


def _parse_float_dtype(name: str) -> DType:
    try:
        dtype = as_dtype(name)
    except TypeError:
        dtype = np.dtype(bool)
    if not is_float(dtype):
        raise ValueError(f"--dtype is a float type such as bfloat16 or float32, got {name!r}.")
    return dtype


def _has_moments(source: Any) -> bool:
    return any(path[-1:] == ("exp_avg_sq",) for path, _ in walk(source))


def _cast(source: Any, dtype: DType) -> Any:
    """Floats in another dtype. Single numbers keep theirs: bfloat16 would round a step count."""
    models = (node for _, node in walk(source, lambda node: isinstance(node, ModelState)))
    weights = {id(x) for node in models if isinstance(node, ModelState) for x in node.values()}

    def cast(leaf: Any) -> Any:
        is_cast = isinstance(leaf, LazyArray) and (leaf.ndim or id(leaf) in weights)
        return leaf.astype(dtype) if is_cast and is_float(leaf.dtype) else leaf

    return tree.map(cast, source)
