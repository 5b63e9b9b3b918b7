"""The releases of transformers that have been tested, and the error for one that differs."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from statetree.extend import StateTreeError

OLDEST, NEWEST = "5.17", "5.27"


class Unsupported(StateTreeError):
    """The installed transformers lacks something that statetree calls."""


def installed() -> str:
    return str(sys.modules["transformers"].__version__)


def is_too_old() -> bool:
    return _numbers(installed()) < _numbers(OLDEST)


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)[:2]))


@contextmanager
def internals(purpose: str) -> Iterator[None]:
    """Around uses of names that transformers does not promise to keep."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise Unsupported(
            f"statetree cannot {purpose} with transformers {installed()} "
            f"({type(error).__name__}: {error}). It is tested with {OLDEST} to {NEWEST}: "
            f"pip install 'transformers>={OLDEST},<={NEWEST}.99'."
        ) from error
