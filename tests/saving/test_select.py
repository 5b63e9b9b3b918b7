"""`only=` and `skip=` of a save."""

import ast
import dataclasses
import re
import threading

import numpy as np
import pytest
import torch

import statetree as st
from tests.ranks import on_ranks


def build(steps=0):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    optim = torch.optim.Adam(model.parameters(), lr=0.1 if steps else 0.5)
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optim.step()
    return {"model": model, "optim": optim, "step": steps, "log": [steps] * 300}


@pytest.mark.parametrize(
    "globs",
    [
        {"only": "optim"},
        {"only": ["model/1.*", "step"]},
        {"skip": "*.bias"},
        {"skip": ["model", "model/0.bias"]},
        {"skip": "optim/param_groups"},
        {"skip": ["optim/state", "log/7"]},
        {"only": ["model", "log/*"], "skip": "*/0.weight"},
    ],
    ids=str,
)
def test_a_selection_restores_as_the_same_selection_of_the_whole_tree_does(globs, tmp_path):
    state = build(2)
    st.save(state, tmp_path / "all")
    st.save(state, tmp_path / "some", **globs)
    found = []
    for name in ("all", "some"):
        torch.manual_seed(0)
        found.append(st.capture(st.restore(build(), tmp_path / name, **globs)))
    assert not st.diff(*found)
    stored = st.tree.glob(st.open(tmp_path / "some"))
    wanted = st.tree.glob(st.open(tmp_path / "all"), **globs)
    assert {path for path in stored if "/params/" not in path} == {
        path for path in wanted if "/params/" not in path
    }


def test_background_saves_and_runs_select_too(tmp_path):
    tree = {"x": np.ones(2), "lock": threading.Lock()}
    st.save_async(tree, tmp_path / "a", skip="lock").result()
    with st.Run(tmp_path / "run") as run:
        run.save(1, tree, only="x")
    assert list(st.open(tmp_path / "a")) == list(st.open(tmp_path / "run/1")) == ["x"]


@pytest.mark.parametrize(
    "globs, text", [({"skip": "modle"}, "'modle' matches no path"), ({"skip": "*"}, "nothing")]
)
def test_a_glob_that_matches_nothing_or_leaves_nothing_is_an_error(globs, text, path):
    with pytest.raises(st.MismatchError, match=text):
        st.save({"model": 1}, path, **globs)
    assert not path.exists()


class Broken:
    def state_dict(self):
        raise TypeError("it has no state yet")

    load_state_dict = state_dict


@dataclasses.dataclass
class Settings:
    lr: float
    act: object


def test_one_error_lists_all_that_cannot_be_stored_with_the_skip_that_passes(path):
    tree = {
        "ok": 1,
        "no": 2,
        "lock[0]": threading.Lock(),
        "lock0": 3,
        "cfg": Settings(0.1, print),
        "arrays": [np.array([None]), np.ones(1), torch.ones(1, device="meta")],
        "keys": {object(): 1},
        "broken": Broken(),
        "many": [object()] * 100,
    }
    with pytest.raises(TypeError, match="106 leaves cannot be stored") as caught:
        st.save(tree, path, skip="no")
    said = str(caught.value)
    for name in ("lock[0]", "cfg/act", "arrays/0", "arrays/2", "keys", "broken", "many/0"):
        assert f"\n  {name}" in said
    assert not path.exists()
    st.save(tree, path, skip=ast.literal_eval(re.search(r"skip=(\[.*\])\.$", said)[1]))
    assert st.load(path) == {"ok": 1, "lock0": 3, "cfg": {"lr": 0.1}, "arrays": [None, 1, None]}


def test_a_glob_need_match_on_one_rank_only_and_long_lists_are_kept_for_each(tmp_path):
    def run(rank):
        order = {"same": [0] * 300, "own": list(range(rank, rank + 300))}
        tree = {f"stage{rank}": np.ones(2), "order": order, "w": np.ones(1)}
        st.save(tree, tmp_path / "a", skip="stage1")
        assert set(st.open(tmp_path / "a")) == {"stage0", "order", "w"}
        assert st.restore({"order": {}}, tmp_path / "a", only="order")["order"] == order
        with pytest.raises(st.MismatchError, match="stage2"):
            st.save(tree, tmp_path / "b", skip="stage2" if rank else None)

    on_ranks(2, run)
