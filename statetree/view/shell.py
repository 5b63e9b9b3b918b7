"""Output for the command line: text for people, JSON for scripts, and no noise on a closed pipe."""

import json
import math
import os
import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from ..tree.nodes import fold
from ..tree.outline import describe, printable
from ..tree.paths import Path
from .table import Table


def print_lines(lines: Iterable[str], heading: bool = False) -> None:
    """Print lines that are safe to print. If the reader has gone, the command still ends as due."""
    lines = iter(lines)
    try:
        if heading and sys.stdout.isatty():
            from rich.console import Console

            Console().out(next(lines, ""), style="bold", highlight=False)
        encoding = sys.stdout.encoding or "utf-8"
        for line in lines:
            print(line.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_error(what: str, message: object) -> None:
    """One line on standard error."""
    line = " ".join(part.strip() for part in str(message).splitlines())
    print(f"statetree: {what}: {printable(line)}", file=sys.stderr)


def print_json(value: Any) -> None:
    print_lines([json.dumps(fold(value, _json_leaf, _json_node), allow_nan=False)])


def print_table(table: Table, as_json: bool, as_csv: bool) -> None:
    if as_json:
        print_json(list(table))
    elif as_csv:
        print_lines(table.to_csv().splitlines())
    else:
        caption = [table._caption()] if table._caption() else []
        print_lines((table._lines() if table or not caption else []) + caption, heading=True)


def _json_leaf(_: Path, value: Any) -> Any:
    """`value` as strict JSON, which has no NaN or infinity: those become "nan", "inf", "-inf"."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
        if isinstance(value, list):
            return fold(value, _json_leaf, _json_node)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, int) and value.bit_length() > 4096:
        return hex(value)
    if value is None or isinstance(value, int | str):
        return value
    return str(value) if isinstance(value, os.PathLike) else describe(value)


def _json_node(_: Path, node: Any, below: dict[Hashable, Any]) -> Any:
    if not isinstance(node, Mapping):
        return list(below.values())
    return {key if isinstance(key, str) else repr(key): child for key, child in below.items()}
