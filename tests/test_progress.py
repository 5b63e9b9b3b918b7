import io
import sys

import numpy as np
import pytest

import statetree as st
from statetree import progress
from tests.ranks import on_ranks


class Terminal(io.StringIO):
    def isatty(self):
        return True


def long_work(path):
    st.save({"w": np.ones(9)}, path)
    st.restore({"w": np.ones(9)}, path)
    st.stats(path)
    st.diff(path, path)
    st.verify(path)


def test_long_work_draws_a_bar_on_the_terminal_of_rank_0_only(path):
    def job(rank):
        progress.DELAY, sys.stderr = 0, Terminal()
        long_work(path)
        return sys.stderr.getvalue()

    first, second = on_ranks(2, job)
    assert all(
        label in first for label in ("Saving", "Restoring", "Measuring", "Comparing", "Verifying")
    )
    assert second == ""


@pytest.mark.parametrize("stream, delay", [(io.StringIO, 0), (Terminal, 3600)])
def test_logs_and_short_work_get_no_bar(stream, delay, path, monkeypatch):
    monkeypatch.setattr(progress, "DELAY", delay)
    monkeypatch.setattr(sys, "stderr", stream())
    long_work(path)
    assert sys.stderr.getvalue() == ""


def test_saves_and_restores_log_one_line_each(path, caplog):
    with caplog.at_level("INFO", "statetree"):
        long_work(path)
    assert [message.split()[:3] for message in caplog.messages] == [
        ["Saved", "72", "B"],
        ["Restored", "72", "B"],
    ]
    assert all(" s (" in message and message.endswith("B/s)") for message in caplog.messages)
