"""Wrapper tensor subclasses go through `__tensor_flatten__`, or are refused by name."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_map_only

import statetree as st
from tests.bridges.wrapped import mesh
from tests.ranks import on_ranks


class Opaque(torch.Tensor):
    """Stands for `codes * scales * gain`."""

    def __new__(cls, codes, scales, gain):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scales, gain):
        self.codes, self.scales, self.gain = codes, scales, gain

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs):
        x = args[0]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.view.default):
            return cls(x.codes, x.scales, x.gain)
        if func is torch.ops.aten.copy_.default and isinstance(x, cls):
            vars(x).update(vars(args[1]))
            return x
        args = tree_map_only(cls, lambda x: x.codes * x.scales * x.gain, args)
        return func(*args, **(kwargs or {}))


class Scaled(Opaque):
    def __tensor_flatten__(self):
        return ["codes", "scales"], {"gain": self.gain}

    @staticmethod
    def __tensor_unflatten__(tensors, attributes, shape, stride):
        return Scaled(tensors["codes"], tensors["scales"], attributes["gain"])


def scaled(seed, rows=4, kind=Scaled):
    torch.manual_seed(seed)
    return kind(torch.randint(9, (rows, 3), dtype=torch.int8), torch.rand(rows, 1), seed + 0.5)


def step(tree):
    loss = tree["model"](torch.ones(16, 16)).square().sum()
    loss.backward()
    tree["optim"].step()
    tree["optim"].zero_grad()
    return loss.item()


def test_a_wrapper_comes_back_with_its_inner_tensors_and_attributes(path):
    st.save({"x": scaled(1)}, path)
    target = scaled(2)
    assert st.restore({"x": target}, path)["x"] is target
    for found in (target, st.load(path)["x"]):
        assert type(found) is Scaled and found.codes.dtype is torch.int8 and found.gain == 1.5
        assert torch.equal(found + 0, scaled(1) + 0)


def test_a_wrapper_of_another_shape_or_class_is_a_mismatch_and_nothing_changes(path):
    st.save({"x": scaled(1), "y": scaled(1), "z": torch.ones(4, 3)}, path)
    tree = {"x": scaled(2, rows=5), "y": torch.zeros(4, 3), "z": scaled(2)}
    with pytest.raises(st.MismatchError, match=r"Scaled\[4, 3\].*Scaled\[5, 3\]") as caught:
        st.restore(tree, path)
    assert sorted(caught.value.misshapen) == ["x", "y", "z"]
    assert tree["x"].gain == 2.5


def test_a_wrapper_in_optimizer_state_reaches_a_fresh_optimizer(path):
    def build():
        model = nn.Linear(3, 4)
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    tree = build()
    tree["optim"].state[tree["model"].weight] = {"step": torch.ones(()), "exp_avg": scaled(1)}
    st.save(tree, path)
    fresh = st.restore(build(), path)
    moment = fresh["optim"].state[fresh["model"].weight]["exp_avg"]
    assert type(moment) is Scaled and torch.equal(moment + 0, scaled(1) + 0)


def test_a_model_that_torchao_quantized_resumes_beside_its_trained_head(path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(16, 8, bias=False), nn.Linear(8, 2))
        quantize_(model[0], Int8WeightOnlyConfig())
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    tree, fresh = build(0), build(1)
    weight = fresh["model"][0].weight
    if type(weight).__name__ == "AffineQuantizedTensor":
        pytest.skip("needs torchao's Int8Tensor: AffineQuantizedTensor holds unregistered classes")
    step(tree)
    st.save(tree, path)
    st.restore(fresh, path)
    assert fresh["model"][0].weight is weight and type(weight) is not nn.Parameter
    assert [step(fresh), step(fresh)] == [step(tree), step(tree)]


def test_a_wrapper_whose_class_is_not_imported_loads_as_its_parts(path):
    st.save({"x": scaled(1)}, path)
    edited = st.tree.map(lambda x: "absent.Scaled" if "Scaled" in str(x) else x, st.open(path))
    with pytest.warns(UserWarning, match="absent.Scaled has not been imported"):
        assert st.load(edited)["x"]["attributes"] == {"gain": 1.5}


def test_wrappers_that_cannot_be_taken_apart_are_refused_by_name(path):
    with pytest.raises(TypeError, match="x.*Opaque"):
        st.save({"x": scaled(1, kind=Opaque)}, path)
    odd = scaled(1)
    odd.gain = print
    with pytest.raises(TypeError, match="Scaled keeps a builtin_function"):
        st.save({"x": odd}, path)
    assert not path.exists()


def test_a_wrapper_inside_a_dtensor_is_refused_by_name(path):
    def run(rank):
        with pytest.raises(TypeError, match="x.*Scaled"):
            st.save({"x": DTensor.from_local(scaled(1), mesh(dp=1), [Shard(0)])}, path)

    on_ranks(1, run)


def test_float8_training_under_fsdp2_stores_its_plain_weights_and_resumes(path):
    def build(seed, device="cpu"):
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        torch.manual_seed(seed)
        with torch.device(device):
            model = nn.Sequential(nn.Linear(16, 16))
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        fully_shard(convert_to_float8_training(model, config=config), mesh=mesh(dp=2))
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    def run(rank):
        tree = build(0)
        step(tree)
        st.save(tree, path)
        weight = tree["model"][0].weight.to_local()
        assert torch.equal(st.load(path)["model"]["0.weight"].chunk(2)[rank], weight._tensor)
        losses = [step(tree) for _ in range(2)]
        for fresh in (build(1), build(1, "meta")):
            st.restore(fresh, path)
            assert type(fresh["model"][0].weight.to_local()) is type(weight)
            assert [step(fresh) for _ in range(2)] == losses

    on_ranks(2, run)
