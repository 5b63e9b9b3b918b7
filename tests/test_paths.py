"""One save and one restore stay short enough to follow, and cheap for each leaf."""

import sys
import threading
from collections import Counter
from pathlib import Path

import torch

import statetree as st

ROOT = Path(__file__).parent.parent
SOURCE = str(ROOT / "statetree"), str(ROOT / "bridges")


def calls_by_file(work):
    calls = Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(SOURCE):
            calls[frame.f_code.co_filename] += 1

    threading.setprofile(count)
    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return calls


def test_a_flat_dict_enters_few_files_and_makes_at_most_50_calls_a_leaf(tmp_path):
    st.save({"imports": torch.ones(2)}, tmp_path / "first")
    st.restore({"imports": torch.ones(2)}, tmp_path / "first")
    tree, path = {f"w{i}": torch.randn(8, 8) for i in range(2000)}, tmp_path / "ckpt"
    for work in (lambda: st.save(tree, path), lambda: st.restore(tree, path)):
        calls = calls_by_file(work)
        assert 10 < len(calls) <= 40 and calls.total() <= 50 * len(tree)
