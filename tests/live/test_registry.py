import dataclasses
import enum
import random
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import statetree as st
from statetree.live import registry
from tests.ranks import on_ranks


@pytest.fixture(autouse=True)
def nothing_registered(monkeypatch):
    monkeypatch.setattr(registry, "_USERS", {})
    with mock.patch.dict(registry.CLASSES, clear=True):
        yield


class Tally:
    def __init__(self, n):
        self.counts = np.full(3, n)


def set_counts(tally, state):
    tally.counts = state["counts"]


def register_leaf(cls=Tally, **options):
    st.register(cls, get=lambda t: int(t.counts[0]), make=cls, **options)


def test_a_bridge_fills_objects_of_a_class_and_its_subclasses_in_place(path):
    class Child(Tally):
        pass

    with pytest.raises(TypeError, match=r"a is a Tally.*statetree.register\(Tally"):
        st.save({"a": Tally(1)}, path)
    assert st.register(Tally, get=lambda t: {"counts": t.counts}, set=set_counts) is Tally
    st.save({"a": Tally(1), "b": Child(2)}, path)
    a, b = Tally(0), Child(0)
    assert st.restore({"a": a, "b": b}, path) == {"a": a, "b": b}
    assert (a.counts.tolist(), b.counts.tolist()) == ([1] * 3, [2] * 3)
    assert st.open(path)["b"]["counts"][1] == 2


def test_a_leaf_type_is_built_by_load_and_by_restore(path):
    register_leaf()
    st.save({"list": [Tally(1), Tally(2)], "one": Tally(3)}, path)
    old = Tally(0)
    for found in st.load(path), st.restore({"list": [], "one": old}, path):
        assert [t.counts[0] for t in (*found["list"], found["one"])] == [1, 2, 3]
    assert old.counts[0] == 0


def test_a_leaf_type_does_not_turn_a_subclass_into_its_base(path):
    class Child(Tally):
        pass

    register_leaf()
    with pytest.raises(TypeError, match="Child"):
        st.save([Child(1)], path)


def test_a_leaf_type_is_known_by_its_name_and_loads_as_its_state_without_one(path):
    class Renamed(Tally):
        pass

    register_leaf(name="tally")
    st.save([Tally(4)], path)
    register_leaf(Renamed, name="tally")
    assert type(st.load(path)[0]) is Renamed
    registry._USERS.clear()
    with pytest.warns(UserWarning, match="not registered"):
        assert st.load(path)[0]["value"] == 4


def test_a_subclass_of_an_array_can_be_a_leaf_type(path):
    st.register(
        np.ma.MaskedArray,
        get=lambda a: {"data": a.data, "mask": a.mask},
        make=lambda parts: np.ma.MaskedArray(**parts),
    )
    st.save([np.ma.MaskedArray([1, 2], [0, 1])], path)
    assert st.restore([np.ma.MaskedArray([0, 0], [1, 0])], path)[0].tolist() == [1, None]


def test_a_registration_goes_before_state_dict(path):
    class Both(Tally):
        state_dict = load_state_dict = None

    register_leaf(Both)
    st.save([Both(5)], path)
    assert st.load(path)[0].counts[0] == 5


@pytest.mark.parametrize("name", [None, "config"])
def test_dataclasses_and_namedtuples_load_as_dicts_until_registered(path, name):
    class Pair(NamedTuple):
        a: int
        b: int

    @dataclasses.dataclass(frozen=True)
    class Config:
        pair: Pair

    st.save(Config(Pair(1, 2)), path)
    assert st.load(path) == {"pair": {"a": 1, "b": 2}}
    st.register(Pair)
    st.register(Config, name=name)
    loaded = st.load(path)
    assert loaded == Config(Pair(1, 2)) and type(loaded.pair) is Pair


def test_a_dataclass_that_was_renamed_loads_under_its_old_name(path):
    Old, New = (dataclasses.make_dataclass(name, ["x"]) for name in ("Old", "New"))
    st.save(Old(1), path)
    st.register(New, name="Old")
    assert st.load(path) == New(1)


@pytest.mark.parametrize("base", [enum.Enum, enum.IntEnum, enum.StrEnum, enum.Flag])
def test_an_enum_needs_no_functions(path, base):
    Mode = st.register(base("Mode", ["A", "B"]))
    st.save({"mode": Mode.B}, path)
    assert st.load(path)["mode"] is Mode.B
    assert st.restore({"mode": Mode.A}, path)["mode"] is Mode.B


@pytest.mark.parametrize(
    "cls, options, message",
    [
        (Tally(1), {}, "takes a class"),
        (Tally, {}, "get= and either set= or make="),
        (Tally, {"get": vars}, "get= and either set= or make="),
        (Tally, {"make": Tally}, "get= and either set= or make="),
        (Tally, {"get": "counts", "make": Tally}, "get= takes a function"),
        (Tally, {"get": vars, "make": Tally, "name": 3}, "name= takes"),
        (dict, {"get": list, "make": dict}, "stores dict itself"),
    ],
)
def test_a_registration_that_cannot_work_is_refused(cls, options, message):
    with pytest.raises(TypeError, match=message):
        st.register(cls, **options)
    assert not registry._USERS


def test_a_get_that_gives_the_object_back_is_an_error_and_leaves_nothing(path):
    st.register(Tally, get=lambda t: t, make=lambda t: t)
    with pytest.raises(ValueError, match="contains itself"):
        st.save([Tally(1)], path)
    assert not path.exists()


@pytest.mark.parametrize("make", [random.Random, np.random.RandomState, np.random.default_rng])
def test_generators_go_on_where_they_were(path, make):
    generator = make(1)
    generator.random()
    st.save([generator], path)
    assert st.restore([make(2)], path)[0].random() == generator.random()


INTEGRATIONS = ["lightning", "accelerate", "transformers", "jax", "fairscale", "safetensors"]


def test_no_integration_is_imported_by_a_program_without_torch(tmp_path):
    program = f"""
import sys, numpy, statetree as st, statetree.bridges.trainers
st.save({{"a": numpy.ones(3)}}, "ckpt")
st.restore({{"a": numpy.ones(3)}}, "ckpt")
print(sorted(sys.modules.keys() & {INTEGRATIONS + ["torch", "torchao", "pandas", "matplotlib"]}))
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert result.stdout.split() == [b"[]"], result.stderr


def test_a_torch_program_needs_no_integration_and_a_missing_one_is_named(path):
    def run(rank):
        import importlib

        import torch

        assert not sys.modules.keys() & set(INTEGRATIONS)
        model = torch.nn.Linear(2, 2)
        state = {"model": model, "optim": torch.optim.Adam(model.parameters())}
        st.save(state, path)
        st.restore(state, path)
        assert not sys.modules.keys() & set(INTEGRATIONS)
        sys.modules.update(dict.fromkeys(INTEGRATIONS))  # as if they were not installed
        for module in ("lightning", "fabric", "accelerate"):
            extra = module.replace("fabric", "lightning")
            with pytest.raises(
                ImportError, match=rf"needs {extra}, .*install 'statetree\[{extra}]'"
            ):
                importlib.import_module(f"statetree.bridges.trainers.{module}")

    on_ranks(1, run, group=False)


def test_arrays_of_a_framework_that_is_not_installed_load_as_numpy(path, monkeypatch):
    import torch

    st.save([torch.ones(3)], path)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.warns(UserWarning, match="torch is not installed"):
        assert type(st.load(path)[0]) is np.ndarray
