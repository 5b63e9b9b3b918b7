"""Configs, enums and the plain objects that live objects keep in their state."""

import dataclasses
import enum
import threading
from argparse import Namespace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch

import statetree as st


class Mode(enum.Enum):
    TRAIN = "train"
    EVAL = (1, print)


class Level(enum.IntEnum):
    NONE = 0
    HIGH = 7


class Parts(enum.Flag):
    A = 1
    B = 2


class Size(NamedTuple("Size", [("width", int)]), enum.Enum):
    WIDE = (8,)


@pytest.mark.parametrize(
    "member", [*Mode, *Level, *Size, Parts.A, Parts.A | Parts.B, Parts(0)], ids=repr
)
def test_an_enum_round_trips_as_a_value_a_key_and_in_a_set(member, path):
    tree = {"x": member, "in": [{member: 1}, {member}]}
    st.save(tree, path, metadata={"x": member})
    for found in st.load(path), st.restore({"x": None, "in": []}, path):
        assert found == tree and found["x"] is member
        assert [type(key) for part in found["in"] for key in part] == [type(member)] * 2
    assert st.open(path).metadata["x"] is member


def test_an_enum_goes_by_its_name_and_the_target_supplies_its_class(path):
    Old = enum.Enum("Phase", ["WARM", "MAIN"], module="gone")
    New = enum.Enum("Phase", ["START", "MAIN", "WARM"], module="other")
    st.save({"phase": Old.WARM, "by": {Old.MAIN: np.ones(1)}}, path)
    found = st.restore({"phase": New.START, "by": {New.MAIN: np.zeros(1)}}, path)
    assert found["phase"] is New.WARM and found["by"][New.MAIN] == 1
    Fewer = enum.Enum("Phase", ["MAIN"], module="third")
    with pytest.raises(st.MismatchError, match="Phase.WARM of gone, which is not defined"):
        st.restore({"phase": Fewer.MAIN}, path, only="phase")


def test_an_enum_that_is_not_defined_loads_as_a_stand_in_and_can_be_saved_again(tmp_path):
    Gone = enum.Enum("Gone", {"A": 3}, module="nowhere")
    st.save([Gone.A], tmp_path / "a")
    Gone.__name__ = "Hidden"
    with pytest.warns(UserWarning, match="not defined"):
        (found,) = st.load(tmp_path / "a")
    assert (found.name, found.value) == ("A", 3)
    st.save(st.open(tmp_path / "a"), tmp_path / "b")
    Gone.__name__ = "Gone"
    assert st.load(tmp_path / "b")[0] is Gone.A


@pytest.mark.parametrize("kind", [Namespace, SimpleNamespace])
def test_a_namespace_round_trips_and_is_filled_in_place(kind, tmp_path):
    args = kind(lr=0.1, betas=(0.9, 0.99), inner=kind(mode=Mode.EVAL))
    st.save({"args": args}, tmp_path / "a")
    assert st.load(tmp_path / "a") == st.restore({"args": None}, tmp_path / "a") == {"args": args}
    for target in kind(), kind(lr=1.0):
        assert st.restore({"args": target}, tmp_path / "a")["args"] is target and target == args
    st.save(kind(w=torch.ones(2), step=3), tmp_path / "b")
    target = kind(w=(w := torch.zeros(2)), step=0)
    st.restore(target, tmp_path / "b")
    assert target.step == 3 and w.all()


def test_an_omegaconf_config_keeps_its_interpolations_missing_values_and_flags(tmp_path):
    OmegaConf = pytest.importorskip("omegaconf").OmegaConf
    plain = {"lr": 0.1, "net": {"lr": "${lr}", "dims": [1, {"a": 2}]}, "out": "???"}
    config = OmegaConf.create(plain)
    st.save({"cfg": config, "net": config.net, "dims": config.net.dims}, tmp_path / "a")
    loaded = st.load(tmp_path / "a")
    assert OmegaConf.to_container(loaded["cfg"]) == plain and loaded["net"].lr == 0.1
    assert OmegaConf.is_list(loaded["dims"]) and loaded["dims"][1].a == 2

    target = OmegaConf.create({"lr": 5.0, "net": {"lr": 1.0, "dims": []}, "out": "x"})
    OmegaConf.set_struct(target, True)
    OmegaConf.set_readonly(target, True)
    dims = OmegaConf.create([])
    st.restore({"cfg": target, "net": None, "dims": dims}, tmp_path / "a")
    assert OmegaConf.to_container(target) == plain and dims == [1, {"a": 2}]
    assert OmegaConf.is_readonly(target) and OmegaConf.is_struct(target)


def test_a_structured_omegaconf_config_keeps_its_types(path):
    OmegaConf = pytest.importorskip("omegaconf").OmegaConf
    Schema = dataclasses.make_dataclass("Schema", [("level", Level), ("n", int)])
    st.save([OmegaConf.structured(Schema(Level.HIGH, 2))], path)
    (found,) = st.restore([OmegaConf.structured(Schema(Level.NONE, 0))], path)
    assert OmegaConf.to_object(found) == Schema(Level.HIGH, 2)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_pydantic_model_round_trips_with_the_models_that_it_holds(frozen, path):
    pydantic = pytest.importorskip("pydantic")

    class Layer(pydantic.BaseModel):
        width: int = pydantic.Field(alias="w")

    class Settings(pydantic.BaseModel, frozen=frozen, extra="allow"):
        mode: Mode = Mode.TRAIN
        layers: list[Layer] = []
        best: Layer | None = None
        _seen: int = 0

    class Top(pydantic.BaseModel, frozen=frozen):
        settings: Settings = Settings()
        more: list[Layer] = []

    saved = Settings(mode=Mode.EVAL, layers=[Layer(w=3)], best=Layer(w=4), note="x")
    saved._seen = 5
    st.save({"cfg": (top := Top(settings=saved, more=[Layer(w=1)]))}, path)
    found = st.restore({"cfg": (target := Top())}, path)["cfg"]
    assert found == top and (found is target) != frozen
    assert st.load(path, like={"cfg": Top()})["cfg"].more == top.more
    assert st.load(path)["cfg"]["settings"]["layers"] == [{"width": 3}]


class Projector:
    def __init__(self, grad):
        self.basis, self.uses, self.limits = torch.randn_like(grad), 0, Limits(Level.HIGH)


class Limits:
    __slots__ = ("level",)

    def __init__(self, level):
        self.level = level


@dataclasses.dataclass
class Count:
    n: int = 0


class Projected(torch.optim.Optimizer):
    """Makes its objects at the first step. All parameters share one of them."""

    def __init__(self, params):
        super().__init__(params, {"level": Level.HIGH})

    def step(self):
        params = self.param_groups[0]["params"]
        if not self.state:
            shared = Limits(0)
            for p in params:
                self.state[p].update(projector=Projector(p), shared=shared, count=Count())
        for p in params:
            projector, shared, count = self.state[p].values()
            projector.uses += 1
            shared.level += 1
            count.n += 1
            p.data += projector.basis * projector.uses * shared.level * count.n
            p.data /= projector.limits.level.value


def build(steps):
    model = torch.nn.Linear(3, 2)
    state = {"model": model, "optim": Projected(model.parameters())}
    for _ in range(steps):
        state["optim"].step()
    return state


@pytest.mark.parametrize("steps", [0, 1])
def test_an_optimizer_with_plain_objects_in_its_state_resumes(steps, path):
    old = build(2)
    st.save(old, path)
    new = st.restore(build(steps), path)
    for state in (old, new) * 2:
        state["optim"].step()
    assert torch.equal(old["model"].bias, new["model"].bias)


def test_plain_objects_of_a_source_in_memory_are_copied():
    old = build(2)
    new = st.restore(build(0), st.capture(old))
    for state in (old, new) * 2:
        state["optim"].step()
    assert torch.equal(old["model"].bias, new["model"].bias)


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_a_class_that_the_tree_does_not_supply_is_never_built(path):
    Stranger = type("Stranger", (), {"__module__": "elsewhere"})
    stranger = Stranger()
    stranger.x = 1
    st.save([Holder(stranger)], path)
    with pytest.raises(st.MismatchError, match="elsewhere.Stranger, a class that the tree does"):
        st.restore([Holder()], path)
    with pytest.warns(UserWarning, match="not registered"):
        assert st.load(path)[0]["value"] == {"x": 1}
    assert st.restore([Holder(Stranger())], path)[0].value.x == 1


class Pickled:
    def __getstate__(self):
        return {}


@pytest.mark.parametrize(
    "value", [threading.Event(), Pickled(), Limits([torch.nn.ReLU()]), Limits(print)]
)
def test_an_object_that_is_more_than_its_attributes_is_refused(value, path):
    with pytest.raises(TypeError, match="0/value.* cannot be stored"):
        st.save([Holder(value)], path)
