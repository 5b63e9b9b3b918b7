"""Modules in one process: wrappers, ties, extra state, loading code, the meta device."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations
from torch.optim.swa_utils import AveragedModel

import statetree as st
from tests.ranks import on_ranks
from tests.training import (
    adam,
    assert_resumes,
    batch,
    build,
    loss_of,
    mlp,
    snapshot,
    train,
    trained,
)
from tests.trees import assert_same
from tests.versions import needs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def weights(state):
    return list(state["model"].parameters()), snapshot(state)["optim"]


def inside(wrap):
    def wrap_first(model):
        model[0] = wrap(model[0])
        return model

    return wrap_first


def compiled(model):
    return torch.compile(model, backend="eager")


def test_a_run_resumes_from_any_wrapper_bare_and_the_reverse(tmp_path):
    def run(rank):
        import os

        del os.environ["TORCHDYNAMO_DISABLE"]  # or torch.compile wraps nothing
        torch.compiler.set_stance("force_eager")
        ddp = nn.parallel.DistributedDataParallel
        assert type(compiled(mlp())).__name__ == "OptimizedModule"
        wrappers = [compiled, ddp, checkpoint_wrapper, nn.DataParallel]
        wrappers += [inside(compiled), inside(checkpoint_wrapper)]
        wrappers += [lambda m: compiled(ddp(inside(lambda x: checkpoint_wrapper(compiled(x)))(m)))]
        for i, wrap in enumerate(wrappers):
            bare, wrapped = (lambda: adam(mlp())), (lambda wrap=wrap: adam(wrap(mlp())))
            assert_resumes(wrapped, tmp_path / f"from{i}", into=bare, view=weights)
            assert_resumes(bare, tmp_path / f"to{i}", into=wrapped, view=weights)
            saved = st.open(tmp_path / f"from{i}")
            assert list(saved["model"]) == list(saved["optim"]["state"]) == list(mlp().state_dict())

    on_ranks(1, run)


def test_a_child_that_is_really_named_module_keeps_its_name(path):
    def make():
        return nn.ModuleDict({"module": nn.ModuleDict({"_orig_mod": nn.Linear(2, 2)})})

    st.save(nn.DataParallel(old := make()), path)
    assert list(st.open(path)) == ["module._orig_mod.weight", "module._orig_mod.bias"]
    assert_same(st.restore(make(), path).state_dict(), old.state_dict())
    with pytest.raises(st.MismatchError):
        st.restore(nn.Linear(2, 2), path)


def tied():
    model = mlp()
    model[2].weight = model[0].weight
    return model


def stored_bytes(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def test_tied_weights_are_stored_once_and_stay_tied(path):
    model = assert_resumes(lambda: adam(tied()), path)["model"]
    assert model[0].weight is model[2].weight
    loaded = st.load(path)["model"]
    assert loaded["0.weight"] is loaded["2.weight"]
    big = nn.Sequential(nn.Embedding(1000, 100), nn.Linear(100, 1000, bias=False))
    big[1].weight = big[0].weight
    st.save(big, path, overwrite=True)
    assert 400_000 < stored_bytes(path) < 450_000


def test_tied_weights_restore_into_an_untied_model(path):
    st.save(old := tied(), path)
    new = st.restore(mlp(), path)
    assert_same(new.state_dict(), old.state_dict())
    assert new[0].weight.data_ptr() != new[2].weight.data_ptr()


def test_two_different_weights_do_not_restore_into_a_tied_model_but_equal_ones_do(path):
    st.save(old := mlp(), path)
    new = tied()
    before = new[0].weight.clone()
    with pytest.raises(st.MismatchError, match="2.weight +is tied to 0.weight"):
        st.restore(new, path)
    with pytest.warns(UserWarning, match="is tied"):
        st.restore(new, path, strict=False)
    assert_same([new[0].weight, new[0].bias], [before, old[0].bias])
    assert_same(st.restore(new, path, skip="0.weight")[0].weight, old[2].weight)
    old[0].weight.data.copy_(old[2].weight)
    assert_same(st.restore(tied(), old).state_dict(), old.state_dict())


class Extra(nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


@pytest.mark.parametrize(
    "saved, built",
    [
        ({"seen": [1, (2,)], 3: torch.ones(2)}, {"other": 0}),
        (b"\0\xff", b""),
        (torch.arange(5, dtype=torch.uint8), torch.empty(0)),
        (None, torch.ones(1)),
        ({}, {"a": torch.ones(1)}),
    ],
    ids=["dict", "bytes", "tensor", "none", "empty"],
)
def test_extra_state_comes_back_as_saved(saved, built, path):
    st.save(nn.Sequential(Extra(saved)), path)
    assert_same(st.restore(nn.Sequential(Extra(built)), path)[0].extra, saved)


def test_batchnorm_and_parametrizations_resume_and_a_non_persistent_buffer_is_not_saved(path):
    def make():
        model = nn.Sequential(
            parametrizations.weight_norm(nn.Linear(4, 4)),
            nn.BatchNorm1d(4, momentum=None),
            parametrizations.spectral_norm(nn.Linear(4, 4)),
            parametrizations.orthogonal(nn.Linear(4, 4)),
            nn.utils.spectral_norm(nn.Linear(4, 4)),
        )
        model.register_buffer("scratch", torch.randn(2), persistent=False)
        return adam(model)

    model = assert_resumes(make, path)["model"]
    assert list(st.open(path)["model"]) == list(model.state_dict())
    assert_same(model.scratch, build(make, 1)["model"].scratch)


def test_state_dict_hooks_run_as_with_load_state_dict(path):
    def on_save(module, state, prefix, _):
        state[prefix + "doubled"] = state.pop(prefix + "weight") * 2

    def on_load(module, state, prefix, *_):
        state[prefix + "weight"] = state.pop(prefix + "doubled") / 2

    def make():
        model = mlp()
        model[0].register_state_dict_post_hook(on_save)
        model[0].register_load_state_dict_pre_hook(on_load)
        model[2].register_load_state_dict_post_hook(lambda _, keys: seen.append(keys.missing_keys))
        return adam(model)

    seen = []
    assert_resumes(make, path, view=lambda state: list(state["model"].parameters()))
    assert "0.doubled" in st.open(path)["model"] and len(seen) == 1


def test_an_entry_that_the_module_cannot_load_is_named(path):
    model = nn.Linear(2, 2)
    model.register_state_dict_post_hook(lambda m, state, *_: state.update(total=m.bias.sum()))
    with pytest.warns(UserWarning, match="does not take them: total"):
        st.restore(model, st.capture(model))


class Old(nn.Module):
    def __init__(self):
        super().__init__()
        for name, shape in {"a": (2,), "b": (2,), "gamma": (3,), "w": (2, 3)}.items():
            self.register_buffer(name, torch.randn(shape))


class New(nn.Module):
    """Version 2 swapped two entries, renamed one, and transposed another."""

    _version = 2

    def __init__(self):
        super().__init__()
        for name, shape in {"a": (2,), "b": (2,), "scale": (3,), "w": (3, 2)}.items():
            self.register_buffer(name, torch.randn(shape))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            a, b, gamma, w = (state.pop(prefix + name) for name in ("a", "b", "gamma", "w"))
            new = {"a": b, "b": a, "scale": gamma, "w": w.t()}
            state.update({prefix + name: value for name, value in new.items()})
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("wrap", [lambda m: m, checkpoint_wrapper], ids=["bare", "wrapped"])
def test_a_module_upgrades_what_an_older_version_saved_as_with_load_state_dict(wrap, path):
    old, expected = nn.Sequential(Old()), nn.Sequential(New())
    expected.load_state_dict(old.state_dict())
    st.save(old, path)
    sources = [path, dict(old.state_dict()), st.capture(expected), dict(expected.state_dict())]
    for source in (*sources, nn.Sequential(checkpoint_wrapper(expected[0])).state_dict()):
        new = st.restore(nn.Sequential(wrap(New())), source)
        assert_same(new.state_dict(), expected.state_dict())


def test_a_loaded_model_state_carries_its_versions_to_load_state_dict(path):
    st.save(old := New(), path)
    (new := New()).load_state_dict(st.load(path))
    assert_same(new.state_dict(), old.state_dict())


def test_a_module_that_overrides_both_methods_is_asked_through_them(path):
    class Own(nn.Linear):
        epoch = 0

        def state_dict(self):
            return {"net": super().state_dict(), "epoch": self.epoch}

        def load_state_dict(self, state):
            self.epoch = state["epoch"]
            super().load_state_dict(state["net"])

    (old := Own(2, 2)).epoch = 7
    st.save(old, path)
    assert_same(st.restore(Own(2, 2), path).state_dict(), old.state_dict())


def test_a_long_list_of_plain_modules_is_not_passed_to_load_state_dict(monkeypatch):
    old, new = (nn.ModuleList(nn.Linear(1, 1) for _ in range(3)) for _ in range(2))
    monkeypatch.setattr(nn.Module, "_load_from_state_dict", None)  # quadratic in the list's length
    assert_same(st.restore(new, old).state_dict(), old.state_dict())


def test_a_lazy_module_restores(path):
    st.save(old := nn.Linear(3, 2), path)
    assert_same(dict(st.restore(nn.LazyLinear(2), path).state_dict()), dict(old.state_dict()))


@needs(hasattr(torch.jit, "script"), "torch.jit.script")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_module_restores(path):
    st.save(old := nn.Linear(3, 2), path)
    new = torch.jit.script(nn.Linear(3, 2))
    assert_same(dict(st.restore(new, path).state_dict()), dict(old.state_dict()))


def on_meta(make):
    def made():
        with torch.device("meta"):
            return make()

    return made


def test_a_model_on_the_meta_device_is_materialized_under_its_optimizer_and_resumes(path):
    def make():
        return adam(tied().append(nn.BatchNorm1d(4)))

    model = assert_resumes(make, path, into=on_meta(make))["model"]
    assert model[0].weight is model[2].weight and type(model[0].weight) is nn.Parameter


def test_an_rnn_and_an_optimizer_that_starts_with_state_resume_from_the_meta_device(path):
    def make():
        model = nn.LSTM(4, 3)
        return {"model": model, "optim": torch.optim.Adagrad(model.parameters())}

    def loss(state, step):
        return state["model"](batch(step))[0].square().mean()

    assert_resumes(make, path, into=on_meta(make), loss=loss)


def test_a_materialized_parameter_keeps_its_class_attributes_and_hooks(path):
    class Tagged(nn.Parameter):
        pass

    st.save(nn.Linear(4, 4), path)
    model, fired = nn.Linear(4, 4, device="meta"), []
    weight = model.weight = Tagged(model.weight)
    weight.tag = "kept"
    weight.register_hook(lambda grad: fired.append("before"))
    weight.register_post_accumulate_grad_hook(lambda p: fired.append("after"))
    model.bias.requires_grad_(False)
    loss_of({"model": st.restore(model, path)}, 0).backward()
    assert model.weight is weight and type(weight) is Tagged and weight.tag == "kept"
    assert fired == ["before", "after"] and not model.bias.requires_grad


def test_a_meta_tensor_that_nothing_fills_stays_meta_and_is_named(path):
    def make():
        model = mlp()
        model.register_buffer("rope", torch.ones(2), persistent=False)
        model.mask = torch.ones(2)
        return {"model": model, "bare": torch.ones(2), "other": torch.ones(2)}

    st.save(make(), path)
    with pytest.warns(UserWarning, match="still on the meta device") as caught:
        state = st.restore(on_meta(make)(), path, skip=["model/2.bias", "other"])
    assert str(caught[0].message).endswith(": model/rope, model/2.bias, model/mask, other.")
    model = state["model"]
    assert all(t.is_meta for t in (model.rope, model.mask, model[2].bias, state["other"]))
    assert_same(state["bare"], torch.ones(2))


def test_a_meta_tie_in_conflict_is_not_left_as_garbage(path):
    st.save(mlp(), path)
    with pytest.warns(UserWarning) as caught:
        model = st.restore(on_meta(tied)(), path, strict=False)
    assert model[0].weight.is_meta and "meta device: 0.weight, 2.weight" in str(caught[1].message)


def test_a_mismatch_leaves_a_meta_model_as_it_was_and_saving_one_is_an_error(path):
    with pytest.raises(ValueError, match="0.weight .* on the meta device"):
        st.save(model := on_meta(mlp)(), path)
    st.save(mlp()[:1], path)
    with pytest.raises(st.MismatchError):
        st.restore(model, path)
    assert all(p.is_meta for p in model.parameters())


def test_an_ema_copy_beside_the_model_resumes_and_renames_nothing(path):
    def make():
        state = adam(mlp())
        state["model"].scale = nn.Parameter(torch.randn(()))
        state["optim"].add_param_group({"params": [state["model"].scale]})
        return {
            "a_copy": copy.deepcopy(state["model"]),
            "ema": AveragedModel(state["model"]),
        } | state

    def loss(state, step):
        state["ema"].update_parameters(state["model"])
        return loss_of(state, step) * state["model"].scale + state["a_copy"](batch(step)).mean()

    assert_resumes(make, path, loss=loss)
    saved = st.open(path)
    assert set(saved["optim"]["state"]) == set(saved["model"]) and "module.scale" in saved["ema"]


def test_lora_resumes_with_only_the_trainable_parameters_saved(path):
    def make():
        with torch.random.fork_rng():
            base = build(mlp, 5).requires_grad_(False)
        model = nn.Sequential(base, nn.Linear(4, 4))
        return {"model": model, "optim": torch.optim.AdamW(model[1].parameters())}

    def adapter(state):
        return {"model": st.capture(state["model"]).trainable(), "optim": state["optim"]}

    st.save(adapter(trained(make)), path)
    assert list(st.open(path)["model"]) == list(st.open(path)["optim"]["state"])
    assert list(st.open(path)["model"]) == ["1.weight", "1.bias"]
    st.restore(adapter(one := build(make, 1)), path)
    st.restore(other := build(make, 2), path, skip="model/0.*")
    for state in (one, other):
        assert_same(snapshot(train(state, range(3, 6))), snapshot(trained(make, 6)))
