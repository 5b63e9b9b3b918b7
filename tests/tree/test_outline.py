import shutil

import numpy as np
import pytest

import statetree as st


def lines(thing):
    return [" ".join(line.split()) for line in repr(thing).splitlines()]


def test_a_checkpoint_shows_itself_without_reading_an_array(path):
    embed = np.zeros((100, 10), "float32")
    layers = {f"h.{i}.fc.{name}": np.zeros(5, "int8") for i in range(4) for name in ("w", "b")}
    tree = {"model": {"embed": embed, **layers, "head": embed}, "n": np.array(3), "lr": [0.1, 0.2]}
    st.save(tree, path, metadata={"job": "a"})
    shutil.rmtree(path / "arrays")
    assert lines(st.open(path)) == [
        f"Checkpoint '{path}': 10 arrays, 4.05 kB, 1,040 parameters",
        "(metadata)",
        "job 'a'",
        "model 4.04 kB 1.04K params",
        "embed float32[100, 10] 4 kB 1K params",
        "h.{0-3} 4 alike 40 B 40 params",
        "h.0.fc.w int8[5] 5 B 5 params",
        "h.0.fc.b int8[5] 5 B 5 params",
        "head float32[100, 10] same as model/embed",
        "n int64[] 3 8 B",
        "lr [0.1, 0.2]",
    ]
    assert "float32[100, 10]" in st.open(path)._repr_html_()


def test_only_layers_that_are_alike_are_folded():
    state = st.ModelState({f"{i}.w": np.zeros(2 if i == 2 else 1, "int8") for i in range(6)})
    assert lines(state)[1:] == [
        "{0-1,3-5} 5 alike 5 B 5 params",
        "0.w int8[1] 1 B 1 param",
        "2.w int8[2] 2 B 2 params",
    ]
    rates = st.ModelState({"groups": [{"lr": lr} for lr in (1, 2, 3)]})
    assert [line for line in lines(rates) if "lr" in line] == ["lr 1", "lr 2", "lr 3"]


def test_the_sharding_is_shown():
    sharding = st.NamedSharding(st.Mesh({"dp": 2}), st.P("dp"))
    state = st.ModelState({"w": st.Spec((4,), "int8", sharding)})
    assert lines(state)[1] == "w int8[4] 4 B 4 params P('dp') over dp=2"


def test_a_large_tree_shows_every_top_key_and_counts_what_it_leaves_out():
    wide = {f"k{i}_": {"w": np.zeros(1)} for i in range(500)}
    shown = lines(st.ModelState({"a": wide, "b": dict(wide), "step": 1}))
    assert len(shown) <= 82 and shown[-1] == "step 1"
    listed = sum(line.startswith("k") for line in shown) // 2
    assert shown.count(f"... and {500 - listed} more") == 2


@pytest.mark.parametrize(
    "tree",
    [
        {},
        [],
        3,
        np.ones(2),
        {"\x1b[2J\n\u202e": "\x1b[2J", "": 1, "..": 2, "a." * 5000: 1 << 20000},
    ],
)
def test_odd_trees_are_shown_briefly_and_cannot_steer_a_terminal(tree, path):
    st.save(tree, path)
    for text in (repr(st.open(path)), st.open(path)._repr_html_()):
        assert text.replace("\n", "").isprintable() and len(text) < 3000
    assert "\\x1b[2J\\n" in repr(st.open(path)) or not isinstance(tree, dict) or not tree


def test_keys_complete_with_tab_and_a_wrong_one_suggests_near_ones(path):
    from IPython.core.completer import IPCompleter, provisionalcompleter

    st.save({"model": {"fc.weight": np.ones(1), "norm": np.ones(1)}}, path)
    completer = IPCompleter(namespace={"ckpt": st.open(path), "model": st.open(path)["model"]})
    completer.use_jedi = False
    for typed, expected in (('ckpt["mo', "model"), ('model["fc', "fc.weight")):
        with provisionalcompleter():
            assert expected in [c.text for c in completer.completions(typed, len(typed))]
    with pytest.raises(KeyError, match="did you mean 'fc.weight'"):
        st.open(path)["model"]["fc.wieght"]


def test_parameters_are_counted_as_torch_counts_them(path):
    import torch

    net = torch.nn.Sequential(torch.nn.Embedding(999, 1000), torch.nn.BatchNorm1d(400))
    net.append(torch.nn.Linear(1000, 999, bias=False))
    net[2].weight = net[0].weight
    optimizer = torch.optim.Adam(net.parameters())
    sum(p.sum() for p in net.parameters()).backward()
    optimizer.step()
    st.save({"net": net, "optim": optimizer, "rng": st.RNG(), "seen": np.ones(5)}, path)
    shown = lines(st.open(path))
    assert shown[0].endswith(f", {sum(p.numel() for p in net.parameters()):,} parameters")
    counted = [line.split()[0] for line in shown[1:] if line.endswith(" params")]
    assert counted == ["net", "0.weight", "1.weight", "1.bias"] and "1M params" in shown[1]
    for part in (st.open(path)["optim"], st.open(path)["optim/state"]):
        assert "parameters" not in lines(part)[0]


def test_a_path_works_as_one_key_unless_a_key_has_that_name(path):
    w = np.arange(3)
    tree = {"model": {"fc.weight": w, "a/b": {"c": 1}}, "groups": [{"lr": 2}], 7: {8: 3}}
    st.save(tree | {"x": {"y": "path"}, "x/y": "key", "x/z": {"k": 4}}, path)
    ckpt = st.open(path)
    assert ckpt["model/fc.weight"] is ckpt["model"]["fc.weight"]
    found = {"model/a/b/c": 1, "groups/0/lr": 2, "7/8": 3, "x/y": "key", "x/z/k": 4}
    assert all(key in ckpt and ckpt[key] == ckpt.get(key) == found[key] for key in found)
    assert all(ckpt[key] is leaf for key, leaf in st.tree.glob(ckpt, "model").items())
    for key, hint in {
        "model/fc.wieght": "model has no key 'fc.wieght'; did you mean 'fc.weight'",
        "modle/fc.weight": "did you mean 'model'",
        "model/fc.weight/0": "model/fc.weight has no keys",
        "groups/1/lr": "groups has no key '1'",
        "model/": "model has no key ''",
    }.items():
        assert key not in ckpt and ckpt.get(key) is None
        with pytest.raises(KeyError, match=hint):
            ckpt[key]
