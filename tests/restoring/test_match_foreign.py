"""PyTorch's own state dicts as sources: keyed by position, or with a wrapper's prefixes."""

import copy

import pytest
import torch
from torch import nn

import statetree as st
from statetree.restoring.report import Report
from statetree.tree.wrappers import match_keys, match_versions
from tests.training import adam, build, by_name, mlp, snapshot, train, trained
from tests.trees import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def plain():
    return adam(mlp())


def backwards():
    model = mlp()
    return {"model": model, "optim": torch.optim.Adam(list(model.parameters())[::-1], 0.01)}


def dicts(state):
    return copy.deepcopy({key: value.state_dict() for key, value in state.items()})


def keyed(saved, name, listed=None):
    """`saved` with its optimizer's positions turned into `name(position)`."""
    saved["optim"]["state"] = {name(i): entry for i, entry in saved["optim"]["state"].items()}
    group = saved["optim"]["param_groups"][0]
    group["params"] = list(map(listed or name, group["params"]))
    return saved


def assert_trains_on(saved, make=plain):
    resumed = train(st.restore(build(make, 1), saved), range(3, 6))
    assert_same(by_name(resumed), by_name(trained(plain, 6)))


def test_an_optimizer_dict_keyed_by_position_resumes_even_with_its_keys_as_text():
    assert_trains_on(dicts(trained(plain)))
    assert_trains_on(keyed(dicts(trained(plain)), str, int))


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_dicts_keyed_by_name_resume_in_any_order_and_under_a_wrappers_prefix(prefix):
    saved = dicts(trained(plain))
    saved["model"] = {prefix + name: value for name, value in saved["model"].items()}
    names = list(saved["model"])
    with_names = copy.deepcopy(saved)
    with_names["optim"]["param_groups"][0]["param_names"] = names
    assert_trains_on(with_names, backwards)
    assert_trains_on(keyed(saved, names.__getitem__), backwards)


def test_positions_that_may_have_shifted_or_another_algorithm_are_refused():
    saved, model = dicts(trained(plain)), mlp()
    fewer = torch.optim.Adam(model[2].parameters())
    with pytest.raises(st.MismatchError, match="had 4 parameters and now has 2"):
        st.restore({"model": model, "optim": fewer}, saved)
    with pytest.raises(st.MismatchError, match="whose state SGD cannot use"):
        st.restore({"model": model, "optim": torch.optim.SGD(model.parameters())}, saved)


def test_a_dict_of_an_old_pytorch_resumes():
    saved = dicts(trained(plain))
    group = saved["optim"]["param_groups"][0]
    old_keys = ("lr", "betas", "eps", "weight_decay", "amsgrad", "params")
    saved["optim"]["param_groups"] = [{key: group[key] for key in old_keys} | {"initial_lr": 1.0}]
    for entry in saved["optim"]["state"].values():
        entry["step"] = 3
    assert_trains_on(saved)


def test_state_under_other_keys_comes_back():
    saved = dicts(trained(plain))
    saved["optim"]["state"]["clock"] = 12
    assert st.restore(plain(), saved)["optim"].state["clock"] == 12


def test_only_torchs_own_optimizers_get_moments_in_their_parameters_dtype():
    class Mixed(torch.optim.Adam):
        pass

    saved = dicts(trained(plain))
    for kind, dtype in [(torch.optim.Adam, torch.bfloat16), (Mixed, torch.float32)]:
        model = mlp().bfloat16()
        state = st.restore({"model": model, "optim": kind(model.parameters())}, saved)
        assert state["optim"].state[model[0].bias]["exp_avg"].dtype == dtype


@pytest.mark.parametrize(
    "keys, names, expected",
    [
        (["module.module.w", "module.w"], {"module.w", "w"}, ["module.w", "w"]),
        (["module.w"], {"module.w"}, ["module.w"]),
        (["a._orig_mod.w", "b.module.w"], {"a.w", "b.w"}, ["a.w", "b.w"]),
        (["module.w", "module.old"], {"w", "new"}, ["w", "old"]),
        (["module.w"], {"module.w", "w"}, ["module.w"]),
        (["module.w", "_orig_mod.w"], {"w"}, ["module.w", "_orig_mod.w"]),
        (["module.w", "w"], {"w"}, ["module.w", "w"]),
        (["w", "a.module.b"], {"module.w", "a.b"}, ["w", "a.b"]),
        (["a.module"], {"a"}, ["a.module"]),
    ],
)
def test_a_wrappers_part_goes_from_a_key_only_where_there_is_no_doubt(keys, names, expected):
    assert list(match_keys(keys, names).values()) == expected


def test_module_versions_are_found_under_a_prefix():
    saved = nn.DataParallel(nn.BatchNorm1d(2)).state_dict()
    del saved["module.num_batches_tracked"]
    with pytest.raises(st.MismatchError, match="num_batches_tracked"):
        st.restore(nn.BatchNorm1d(2), saved)
    saved._metadata["module"]["version"] = 1  # which had no such counter
    saved["module.running_mean"] += 3
    assert_same(st.restore(nn.BatchNorm1d(2), saved).running_mean, torch.full((2,), 3.0))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("lacking", ["0.weight", "2.weight"])
def test_any_one_name_fills_a_tie(lacking, device):
    def tied():
        model = mlp()
        model[2].weight = model[0].weight
        return model

    saved = dict((old := tied()).state_dict())
    del saved[lacking]
    with torch.device(device):
        new = tied()
    assert_same(dict(st.load(saved, like=new)), dict(old.state_dict()))
    assert_same(snapshot({"m": st.restore(new, saved)}), snapshot({"m": old}))
    with pytest.raises(st.MismatchError, match=lacking):
        st.restore(mlp(), saved)


def test_a_leaf_is_extra_if_no_rank_has_a_place_for_it_at_whatever_depth_they_name_it():
    first = {"extra": {"optim/state/a": "", "optim/state/b": ""}}
    second = {"extra": {"optim/state/a/step": "", "optim/state/ab": ""}}
    assert list(Report.join([first, second]).extra) == ["optim/state/a/step"]


def test_a_child_called_module_keeps_its_own_version_under_another_wrapper():
    saved = {"": "wrapper", "_orig_mod": "model", "_orig_mod.module": "child"}
    assert match_versions(saved, ["", "module"]) == {"": "model", "module": "child"}
