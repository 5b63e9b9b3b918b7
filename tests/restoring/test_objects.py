"""Objects with loaders, modules that upgrade their entries, and what a restore warns of."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import statetree as st
from statetree.bridges import plain
from tests.ranks import on_ranks


class Keeps:
    """Keeps whatever it is given."""

    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = state


class Copies(Keeps):
    """Copies into the tensors that it has, as a module does."""

    def load_state_dict(self, state):
        for key, tensor in self.state.items():
            tensor.copy_(state[key])


def test_an_objects_arrays_are_filled_in_place_where_shape_and_dtype_are_the_saved_ones(path):
    saved = Keeps(same=torch.ones(4), array=np.ones(2), grows=torch.ones(5), cast=torch.ones(2))
    st.save([saved], path)
    old = dict(
        same=torch.zeros(4), array=np.zeros(2), grows=torch.zeros(1), cast=torch.zeros(2).half()
    )
    (found,) = st.restore([Keeps(**old)], path)
    assert [key for key in old if found.state[key] is old[key]] == ["same", "array"]
    assert not st.diff(found.state, saved.state) and not old["grows"].any()


def test_memory_that_an_object_shares_is_filled_in_place_only_if_no_value_is_lost(path):
    model, values = nn.Linear(2, 2), torch.arange(12.0).reshape(6, 2)
    parts = dict(zip(["a", "b", "left", "right", "whole", "first"], values, strict=True))
    parts |= {"first": torch.ones(1), "best": torch.ones(2), "now": model.bias.detach()}
    st.save({"model": model, "obj": Keeps(**parts)}, path)
    for skip in None, "model":
        new, one, flat, whole = nn.Linear(2, 2), torch.zeros(2), torch.zeros(4), torch.zeros(2)
        bias, before = new.bias.detach(), new.bias.detach().clone()
        obj = Keeps(
            a=one,
            b=one,
            left=flat[:2],
            right=flat[2:],
            whole=whole,
            first=whole[:1],
            best=bias,
            now=bias,
        )
        st.restore({"obj": obj, "model": new}, path, skip=skip)
        assert all(torch.equal(obj.state[key], parts[key]) for key in parts)
        assert torch.equal(new.bias, before if skip else model.bias)
        assert flat.tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize(
    "saved", [{"w": torch.ones(3)}, {"v": torch.ones(2)}], ids=["shape", "key"]
)
def test_a_loader_that_refuses_its_state_does_so_before_anything_else_changes(saved, path):
    def build(n, obj):
        return {"w": torch.full((2,), n), "other": Keeps(w=torch.full((2,), n)), "n": n, "obj": obj}

    st.save(build(1.0, Copies(**saved)), path)
    tree = build(0.0, Copies(w=torch.zeros(2)))
    with pytest.raises((RuntimeError, KeyError), match="changed, except perhaps obj"):
        st.restore(tree, path)
    assert not (tree["w"].any() or tree["other"].state["w"].any() or tree["n"])


def test_a_loader_that_refuses_on_one_rank_stops_all_before_they_change(path):
    st.save({"w": torch.ones(2), "obj": Copies(w=torch.ones(2))}, path)

    def run(rank):
        tree = {"w": torch.zeros(2), "obj": Copies(w=torch.zeros(2 + rank))}
        with pytest.raises(Exception, match="except perhaps obj"):
            st.restore(tree, path)
        assert not tree["w"].any()

    on_ranks(2, run)


def test_an_object_that_does_not_fit_stays_whole_without_strict(path):
    st.save({"n": 1, "obj": Keeps(w=torch.ones(2), model=nn.Linear(1, 1, bias=False))}, path)
    obj = Keeps(w=torch.zeros(2), model=nn.Linear(1, 2, bias=False))
    with pytest.warns(UserWarning, match="obj/model/weight"):
        st.restore({"n": 0, "obj": obj}, path, strict=False)
    assert not obj.state["w"].any()


@pytest.fixture
def old_norm(tmp_path):
    with pytest.warns(FutureWarning):
        model = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2)))
    torch.save(model.state_dict(), tmp_path / "old.pt")
    return model, tmp_path / "old.pt"


def normed(width=3, **options):
    return nn.Sequential(parametrizations.weight_norm(nn.Linear(width, 2, **options)))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_names_that_a_module_upgrades_are_loaded_on_any_device(device, old_norm):
    old, file = old_norm
    new = st.restore(normed(device=device), file)
    assert torch.equal(new(torch.ones(3)), old(torch.ones(3)))


def test_names_that_a_module_upgrades_are_checked_and_can_be_skipped(old_norm):
    old, file = old_norm
    with pytest.raises(st.MismatchError) as caught:
        st.restore(normed(4), file)
    assert caught.value.misshapen == ["0.weight_v"] and not caught.value.missing
    weights = (new := normed())[0].parametrizations.weight
    before = weights.original0.detach().clone()
    st.restore(new, file, skip="*.original0")
    assert torch.equal(weights.original0, before) and torch.equal(
        weights.original1, old[0].weight_v
    )


def test_names_that_a_module_upgrades_are_sharded_as_it_is(old_norm):
    old, file = old_norm
    wanted = old[0].weight_v.detach().numpy()

    def run(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        new = fully_shard(normed(device="meta"), mesh=init_device_mesh("cpu", (2,)))
        st.restore(new, file)
        found = new[0].parametrizations.weight.original1.full_tensor()
        np.testing.assert_array_equal(found.detach(), wanted)

    on_ranks(2, run)


class Split(nn.Module):
    """Once had one weight in place of two, and no scale."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.scale = (nn.Parameter(torch.ones(1)) for _ in range(3))
        self.norm = nn.BatchNorm1d(1, affine=False)

    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "a"], state[prefix + "b"] = state.pop(prefix + "ab").chunk(2)
        state.setdefault(prefix + "scale", self.scale.data)
        super()._load_from_state_dict(state, prefix, *rest)


def test_a_meta_module_gets_what_its_upgrade_computes_and_nothing_else():
    with torch.device("meta"):
        model = Split()
    saved = {"ab": torch.tensor([2.0, 3.0])}
    saved |= {"norm.running_mean": torch.ones(1), "norm.running_var": torch.ones(1)}
    with pytest.warns(UserWarning, match="still on the meta device: scale.$"):
        st.restore(model, saved)
    assert (model.a.item(), model.b.item(), model.norm.num_batches_tracked.item()) == (2, 3, 0)


@pytest.mark.parametrize("compiled_target", [False, True])
def test_a_dict_with_one_compiled_child_is_accepted(compiled_target):
    def build(is_compiled):
        first = nn.Linear(2, 2)
        return nn.Sequential(torch.compile(first) if is_compiled else first, nn.Linear(2, 2))

    old, new = build(not compiled_target), build(compiled_target)
    state = plain.from_state_dict(old.state_dict(), new)
    assert not st.diff(dict(state), dict(st.capture(old)))
    optim = torch.optim.SGD(old.named_parameters(), momentum=0.9)
    for p in old.parameters():
        p.grad = torch.ones_like(p)
    optim.step()
    assert list(plain.from_state_dict(optim.state_dict(), new)["state"]) == list(state)


def test_keys_that_a_replaced_container_loses_are_named(path):
    st.save({"progress": {"step": 5, "best": {"loss": 1.0}}, "w": np.ones(1)}, path)
    tree = {"progress": {"step": 0, "tokens": 0, "best": {"loss": 9.0, "at": 0}}, "w": np.ones(1)}
    with pytest.warns(UserWarning, match="replaced: progress/tokens, progress/best/at.$"):
        assert st.restore(tree, path)["progress"] == {"step": 5, "best": {"loss": 1.0}}
    tree["progress"]["tokens"] = 3
    assert st.restore(tree, path, skip="progress/tokens")["progress"]["tokens"] == 3


@pytest.mark.parametrize(
    "saved, wanted, large",
    [
        (torch.float32, torch.float16, 1e6),
        (torch.bfloat16, torch.float16, -1e6),
        (torch.float16, torch.float8_e4m3fn, 1e3),
        (torch.float64, torch.bfloat16, 1e100),
        (torch.complex128, torch.complex64, 1e100),
    ],
)
def test_a_value_too_large_for_its_target_is_named(saved, wanted, large, path):
    values = {"big": [1, large], "one": large, "mask": [1, -np.inf], "fine": [1, 2]}
    st.save({key: torch.tensor(value, dtype=saved) for key, value in values.items()}, path)
    tree = {key: torch.zeros(np.shape(value), dtype=wanted) for key, value in values.items()}
    for call in lambda: st.restore(tree, path), lambda: st.load(path, like=tree):
        with pytest.warns(UserWarning, match="infinite or NaN: big, one.$"):
            call()
