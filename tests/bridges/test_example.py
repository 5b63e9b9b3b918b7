"""`examples/fsdp1_to_fsdp2.py` does what it says."""

import contextlib
import io
import runpy
from pathlib import Path

import torch

import statetree as st
from tests.ranks import on_ranks

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "fsdp1_to_fsdp2.py")


def test_a_run_that_moves_from_fsdp1_on_2_ranks_to_fsdp2_on_3_ends_as_one_that_stayed(tmp_path):
    def train(rank, *runs):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            for wrapper, until, name in runs:
                runpy.run_path(EXAMPLE)["train"](wrapper, until, tmp_path / name)
        return printed.getvalue()

    on_ranks(2, train, ("fsdp1", 10, "stayed"), ("fsdp1", 5, "moved"))
    assert on_ranks(3, train, ("fsdp2", 10, "moved"))[0].startswith("fsdp2 on 3 ranks: step 6,")

    moved, stayed = st.load(tmp_path / "moved"), st.load(tmp_path / "stayed")
    assert (moved["step"], moved["sched"]) == (10, stayed["sched"])
    torch.testing.assert_close(moved["model"], stayed["model"])
    torch.testing.assert_close(moved["optim"]["state"], stayed["optim"]["state"])
