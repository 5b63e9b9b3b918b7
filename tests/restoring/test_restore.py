"""`restore`: what is filled, what is replaced, what is refused, and what the errors say."""

import dataclasses
import re
import threading
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from torch import nn

import statetree as st
from tests.ranks import on_ranks
from tests.training import adam, build, mlp, snapshot, train, trained
from tests.trees import Record, Sealed, Twin, assert_same, facts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def full():
    state = adam(mlp())
    return state | {"sched": torch.optim.lr_scheduler.StepLR(state["optim"], 2), "step": 0}


@pytest.fixture
def old(path):
    st.save(state := trained(full) | {"step": 3}, path)
    return state


def test_mutable_containers_are_filled_in_place_and_immutable_ones_rebuilt(path):
    def make(n):
        tensor = lambda: torch.full((2,), n)  # noqa: E731
        return {
            "list": [tensor(), n],
            "record": Record(tensor(), n),
            "seen": {n},
            "nested": {"losses": [0.5] * n},
            "tuple": (tensor(), n),
            "sealed": Sealed((tensor(), n)),
        }

    st.save(make(3), path)
    tree = make(0)
    before, losses = dict(tree), tree["nested"]["losses"]
    assert st.restore(tree, path) is tree
    assert_same(tree, make(3))
    assert [key for key in tree if tree[key] is not before[key]] == ["tuple", "sealed"]
    assert tree["tuple"][0] is before["tuple"][0] and losses == [0.5] * 3


def test_a_container_without_arrays_is_replaced_whole(path):
    saved = {"empty": {}, "none": [], "grown": [1.0, torch.ones(2)], "best": {"a": Twin(1, 2)}}
    st.save(saved | {"late": torch.ones(3), "counts": {"a": 1}}, path)
    shared = []
    tree = {"empty": {"stale": 1}, "none": shared, "grown": shared, "best": {}, "late": None}
    with pytest.warns(UserWarning, match="containers were replaced: empty/stale.$"):
        found = st.restore(tree | {"counts": defaultdict(lambda: 7)}, path)
    assert found.pop("counts")["new"] == 7
    assert_same(found, saved | {"late": torch.ones(3)})


def test_a_list_that_holds_arrays_is_strict(path):
    st.save({"a": [torch.ones(1), torch.ones(1)]}, path)
    with pytest.raises(st.MismatchError) as error:
        st.restore({"a": [torch.zeros(1)]}, path)
    assert error.value.extra == ["a/1"]


def test_one_error_lists_every_leaf_that_does_not_fit_and_nothing_is_changed(old, path):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.LayerNorm(4, bias=False), nn.Linear(4, 4))
    model[2].weight = nn.Parameter(torch.zeros(5, 4))
    tree = {"model": model, "optim": torch.optim.Adam(model.parameters()), "step": 0}
    before = snapshot(tree)
    with pytest.raises(st.MismatchError) as caught:
        st.restore(tree, path)
    error = caught.value
    assert error.misshapen == ["model/2.weight", "optim/state/2.weight"]
    assert sorted(error.missing) == ["model/1.weight", "optim/state/1.weight"]
    assert error.extra == ["model/0.bias", "optim/state/0.bias", "sched"]
    assert_same(snapshot(tree), before)
    skip = eval(re.search(r"skip=(\[.*\])", str(error))[1])
    assert_same(st.restore(tree, path, skip=skip)["model"][0].weight, old["model"][0].weight)


def test_the_error_gives_the_paths_what_was_saved_what_is_wanted_and_the_fix(path):
    st.save({"model": {"head": torch.ones(7, 2), "a": torch.ones(1)}}, path)
    with pytest.raises(st.MismatchError) as error:
        st.restore(
            {"model": {"head": torch.ones(8, 2), "a": torch.ones(1), "b": torch.ones(1)}}, path
        )
    assert str(error.value).splitlines() == [
        f"2 leaves of {path} do not fit the tree being restored; nothing was changed.",
        "  model/head   saved float32[7, 2], wanted float32[8, 2]",
        "  model/b      wanted, but not in the checkpoint",
        'To keep their current values, pass skip=["model/head", "model/b"]. To load whatever '
        "fits, pass strict=False.",
    ]


def test_a_long_error_is_cut_short_and_its_fields_are_not():
    with pytest.raises(st.MismatchError, match="and 960 more") as error:
        st.restore({"a": 0} | {i: torch.ones(1) for i in range(1000)}, {"a": 1})
    assert len(error.value.missing) == 1000 and len(str(error.value)) < 4000


@pytest.mark.parametrize(
    "saved, wanted, text",
    [
        (3, torch.ones(()), "saved 3, wanted float32"),
        ({"a": torch.ones(1)}, torch.ones(1), "saved a dict of 1, wanted float32"),
        (torch.ones(1), {"a": torch.ones(1)}, r"saved float32\[1\], wanted a dict"),
        ([1], nn.Linear(1, 1), "saved a list of 1, wanted a model"),
        (nn.Linear(1, 1), full()["optim"], "saved a model, wanted an optimizer"),
        (3, full()["sched"], "saved 3, wanted the state of a StepLR"),
        (torch.amp.GradScaler("cpu"), full()["sched"], "saved from a GradScaler"),
        (torch.ones(1), torch.ones(1).long(), r"saved float32\[1\], wanted int64"),
        (torch.ones(1).long(), torch.ones(1), r"saved int64\[1\], wanted float32"),
        (torch.ones(1).long(), torch.ones(1).int(), r"saved int64\[1\], wanted int32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_leaf_of_another_sort_is_misshapen(saved, wanted, text):
    with pytest.raises(st.MismatchError, match=text) as error:
        st.restore({"x": wanted}, {"x": saved})
    assert error.value.misshapen == ["x"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.float8_e5m2])
def test_floats_are_cast_as_torch_casts_them(dtype, path):
    st.save(old := torch.randn(500), path)
    assert_same(st.restore(torch.zeros(500, dtype=dtype), path), old.to(dtype))


def test_only_and_skip_leave_the_rest_alone_and_are_strict_on_the_remainder(old, path):
    new = trained(full, 1)
    before, saved = snapshot(new), snapshot(old)
    st.restore(new, path, only=["model", "step"], skip="*.bias")
    before["model"] |= {k: saved["model"][k] for k in ("0.weight", "2.weight")}
    assert_same(snapshot(new), before | {"step": 3})
    st.restore(new, path, only=["optim/state/0.bias/exp_avg", "sched/last_epoch", "*/lr"])
    before["optim"]["state"][1]["exp_avg"] = saved["optim"]["state"][1]["exp_avg"]
    before["optim"]["param_groups"][0]["lr"] = saved["optim"]["param_groups"][0]["lr"]
    before["sched"]["last_epoch"] = 3
    assert_same(snapshot(new), before | {"step": 3})
    with pytest.raises(st.MismatchError) as error:
        st.restore({"model": mlp()[:1]}, path, only="model/*")
    assert error.value.extra == ["model/2.weight", "model/2.bias"]


@pytest.mark.parametrize("choice", [{"only": "modle"}, {"skip": ["step", "0.*"]}, {"skip": "*"}])
def test_a_glob_that_matches_nothing_or_leaves_nothing_is_an_error(choice, old, path):
    before = snapshot(new := full())
    with pytest.raises(st.MismatchError, match="matches no path|leave nothing"):
        st.restore(new, path, strict=False, **choice)
    assert_same(snapshot(new), before)


def test_a_path_with_glob_characters_matches_itself():
    found = st.restore({"a[0]": 0, "b": 0}, {"a[0]": 1, "b": 1}, skip="a[0]")
    assert found == {"a[0]": 0, "b": 1}


def test_strict_false_loads_what_fits_and_warns_of_the_rest_unless_nothing_fits(old, path):
    model = mlp().append(nn.Linear(4, 1))
    with pytest.warns(UserWarning, match=r"(?s)model/3.weight.*sched") as caught:
        st.restore({"model": model}, path, strict=False)
    assert caught[0].filename == __file__
    assert_same(model[:3].state_dict(), old["model"].state_dict())
    with pytest.raises(st.MismatchError, match=r"statetree.open\(path\)\[key\]"):
        st.restore(mlp(), path, strict=False)


def test_a_part_of_an_open_checkpoint_restores_under_a_new_head(old, path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 9))
    head = model[2].weight.clone()
    assert st.restore(model, st.open(path)["model"], skip="2.*") is model
    assert_same([model[0].weight, model[2].weight], [old["model"][0].weight, head])


@pytest.mark.parametrize("how", [st.capture, st.load, lambda state: state])
def test_a_tree_in_memory_is_a_source_and_shares_nothing_with_the_result(how):
    old = trained(full)
    before = snapshot(old)
    new = train(st.restore(build(full, 1), how(old)), range(3, 6))
    assert_same([snapshot(new), snapshot(old)], [snapshot(trained(full, 6)), before])


def test_a_source_may_be_the_target_itself_even_with_its_arrays_swapped():
    state, a, b = trained(full), torch.zeros(2), torch.ones(2)
    before = snapshot(state)
    assert_same(snapshot(st.restore(state, st.capture(state))), before)
    assert_same(st.restore([a, b], [b, a]), [torch.ones(2), torch.zeros(2)])


def test_a_captured_optimizer_is_refused_as_a_target(old, path):
    before = snapshot(new := trained(full, 1))
    with pytest.raises(TypeError, match="optim is a captured optimizer"):
        st.restore(st.capture(new), path)
    assert_same(snapshot(new), before)


def test_arguments_in_the_wrong_order_are_a_type_error(old, path):
    calls = [(path, old), (str(path), old), (st.open(path), old), (st.open(path)["model"], mlp())]
    for arguments in calls:
        with pytest.raises(TypeError, match="takes the tree first"):
            st.restore(*arguments)


def cycle():
    inner = {"x": torch.ones(1)}
    inner["self"] = [inner]
    return inner


@pytest.mark.parametrize(
    "value, kind, text",
    [
        (threading.Lock(), TypeError, r"a/0 is a lock.*statetree.register\(lock"),
        (lambda: 0, TypeError, "a/0 is the function <lambda>"),
        ({object(): 1}, TypeError, "a/0 has a key that is a.? object"),
        (np.array([None]), TypeError, "a/0.*object"),
        (torch.ones(2, 2).to_sparse_coo().to_dense().to_mkldnn(), TypeError, "a/0.*layout"),
        (st.Spec((1,), "int8"), TypeError, "a/0 is a Spec"),
        (cycle(), ValueError, "a/0/self/0 contains itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_stored_is_named_and_nothing_is_left_on_disk(value, kind, text, path):
    with pytest.raises(kind, match=text):
        st.save({"ok": torch.ones(2), "a": [value]}, path)
    assert not path.exists()


def test_a_target_that_cannot_be_filled_is_named_before_anything_changes():
    tree = {"x": torch.zeros(1), "y": threading.Lock()}
    with pytest.raises(TypeError, match="y is a lock"):
        st.restore(tree, {"x": torch.ones(1), "y": 1})
    with pytest.raises(ValueError, match="contains itself"):
        st.restore(cycle(), {"x": torch.ones(1), "self": [{"x": torch.ones(1)}]})
    assert not tree["x"]


class Buffer:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        if state == "poison":
            raise KeyError("rows")
        self.state = state


class Proxy:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize(
    "state", [{"rows": torch.ones(5), 3: [Twin(1, 2)]}, {}, [torch.ones(1)], None], ids=repr
)
def test_an_object_gets_its_state_as_it_was_saved_whatever_it_holds_now(state, path):
    st.save([Buffer(state), Proxy(Buffer(state))], path)
    new = [Buffer({"rows": torch.zeros(0), "stale": 1}), Proxy(Buffer(None))]
    assert_same([obj.state for obj in st.restore(new, path)], [state, state])


def test_an_object_gets_back_the_classes_that_it_uses(path):
    @dataclasses.dataclass
    class Position:
        epoch: int

    class Settings(dict):
        pass

    def make(n):
        return Buffer({"at": Position(n), "settings": Settings(n=n), "order": OrderedDict(a=n)})

    st.save(make(2), path)
    assert_same(st.restore(make(0), path).state, make(2).state)


def damage(path, leaf):
    (file,) = (path / "arrays" / leaf / "c").rglob("0")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def test_a_failure_says_whether_the_tree_was_changed(path):
    st.save({"x": torch.ones(4000), "step": 5}, path, layout="directory")
    damage(path, "x")
    with pytest.raises(st.CorruptError, match="x of .* partly overwritten"):
        st.restore({"x": torch.zeros(4000), "step": 0}, path)
    tree = {"x": None, "step": 0}
    with pytest.raises(st.CorruptError, match="Nothing in the tree was changed"):
        st.restore(tree, path)
    assert tree == {"x": None, "step": 0}
    (path / "statetree.json").write_text("{")
    with pytest.raises(st.CorruptError, match="Nothing in the tree was changed"):
        st.restore({"x": torch.zeros(4000), "step": 0}, path)


def test_an_error_from_load_state_dict_names_the_object_and_says_that_the_tree_was_changed():
    with pytest.raises(KeyError, match="(?s)came from data/0.*partly overwritten"):
        st.restore({"data": [Buffer(None)]}, {"data": [Buffer("poison")]})


def test_no_rank_changes_its_objects_if_another_cannot_read(path):
    st.save({"x": torch.ones(4000), "losses": [1.0]}, path, layout="directory")
    damage(path, "x")

    def run(rank):
        tree = {"losses": []} | ({"x": None} if rank else {})
        before = facts(tree)
        with pytest.raises(st.CorruptError, match="On rank 1: .* Nothing in the tree was changed"):
            st.restore(tree, path)
        assert facts(tree) == before

    on_ranks(2, run)


def test_autograd_notices_that_a_restore_changed_a_weight(old, path):
    model = mlp()
    loss = model(torch.ones(4)).sum()
    st.restore(model, st.open(path)["model"])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
