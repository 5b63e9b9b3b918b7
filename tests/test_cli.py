import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest

import statetree as st
from statetree.cli import main

W = np.arange(12, dtype="float32").reshape(4, 3)


def state(step):
    model = {"fc.weight": W * step, "ids": np.arange(3)}
    return {"model": model, "count": np.array(1003.0, "float32"), "step": step}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with st.Run("run") as run:
        for step in (1, 2):
            run.save(step, state(step), metric=1 / step, metadata={"job": "a"})
    return tmp_path / "run"


@pytest.fixture
def shell(capsys):
    def call(command, status=0):
        found = main(shlex.split(command))
        out, err = capsys.readouterr()
        assert found == status, err
        if status == 2 or err:
            assert err.count("\n") == 1 and err.startswith("statetree: ")
            return err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in command else out

    return call


def damage(checkpoint):
    file = next(f for f in (checkpoint / "arrays/model/fc.weight/c").rglob("*") if f.is_file())
    file.write_bytes(b"\1" + file.read_bytes()[1:])


def test_ls_lists_a_runs_steps_and_a_checkpoints_leaves(run, shell):
    assert [(row["step"], row["metric"]) for row in shell("ls run --json")] == [(1, 1), (2, 0.5)]
    assert shell("ls run/1").splitlines()[1].split() == "model/fc.weight float32[4, 3] 48 B".split()
    weight, step = shell("ls run '*.weight' step --step 1 --json")
    assert (weight["shape"], weight["bytes"], step["value"]) == ([4, 3], 48, 1)
    assert len(shell("ls run --skip model --csv").splitlines()) == 3


def test_show_prints_the_tree_or_values(run, shell):
    assert shell("show run") == repr(st.open("run/2")) + "\n"
    assert "step" not in shell("show run/1 model")
    assert shell("show run --json")["metadata"] == {"job": "a"}
    assert str(W) in shell("show run/1 model/fc.weight")
    assert shell("show run '*.weight' --index=-1,::2 --json")[0]["value"] == [18, 22]


def test_stats_prints_a_row_for_each_array(run, shell):
    rows = shell("stats run --sort max --json")
    assert [row["max"] for row in rows] == [1003, 22, 2] and rows[1]["mean"] == 11
    assert (
        shell("stats run/1 model/ids --csv")
        .splitlines()[1]
        .startswith('model/ids,int64,"(3,)",0,2')
    )


def test_diff_exits_with_1_if_anything_differs(run, shell):
    assert shell("diff run/2 run") == "No differences\n"
    assert shell("diff run --json", 1) == shell("diff run/1 run/2 --json", 1)
    assert shell("diff run", 1).splitlines()[1].split()[:4] == [
        "model/fc.weight",
        "changed",
        "11",
        "1",
    ]
    assert shell("diff run --skip step --atol 11 --json") == []


def test_verify_names_each_damaged_step_and_leaf(run, shell):
    assert shell("verify run").count("is sound") == 2
    damage(run / "1")
    assert "model/fc.weight" in shell("verify run/1", 1)
    assert [row["damaged"] for row in shell("verify run --json", 1)] == [["model/fc.weight"], []]
    assert "is sound" in shell("verify run --step 2")
    assert "model/fc.weight" in shell("stats run/1", 1)
    (run / "2/statetree.json").write_text("{}")
    assert [row["ok"] for row in shell("verify run --json", 1)] == [False, False]
    assert "Step 2 is passed over" in shell("show run")


def test_convert_selects_casts_and_changes_layout(run, shell):
    shell("convert run out --skip step --dtype bfloat16 --layout packed")
    out = st.open("out")
    dtypes = {path: leaf.dtype.name for path, leaf in st.tree.glob(out).items()}
    assert dtypes == {"model/fc.weight": "bfloat16", "model/ids": "int64", "count": "float32"}
    assert np.array_equal(out["model"]["fc.weight"], W * 2) and out.metadata == {"job": "a"}
    assert not os.path.exists("out/arrays/model")
    assert "--overwrite" in shell("convert run/1 out", 2)
    shell("convert run/1 out --overwrite")
    shell("convert out out --overwrite --layout packed")
    shell("diff run/1 out")


@pytest.mark.parametrize("to, name", [("safetensors", "hub"), ("torch", "a.pt"), ("dcp", "dcp")])
def test_every_command_works_on_other_formats(run, shell, to, name):
    shell(f"convert run {name} --only model --to {to}")
    assert "float32[4, 3]" in shell(f"ls {name}") and "float32[4, 3]" in shell(f"show {name}")
    assert shell(f"stats {name} '*.weight' --json")[0]["max"] == 22
    shell(f"verify {name}")
    shell(f"convert {name} back")
    shell(f"diff {name} back")


@pytest.mark.parametrize("layout", ["directory", "packed"])
def test_every_command_works_on_s3(s3_url, shell, layout):
    with st.Run(s3_url, layout=layout) as run:
        for step in (1, 2):
            run.save(step, state(step))
    assert run.history("*.weight", "max").column("value") == [11, 22]
    assert [row["step"] for row in shell(f"ls {s3_url} --json")] == [1, 2]
    assert str(W) in shell(f"show {s3_url}/1 '*.weight'")
    assert shell(f"stats {s3_url} --json")[0]["max"] == 22
    shell(f"verify {s3_url}")
    shell(f"diff {s3_url}", 1)
    shell(f"convert {s3_url} {s3_url}-copy")
    shell(f"diff {s3_url}/2 {s3_url}-copy")


@pytest.mark.parametrize(
    "command, word",
    [
        ("", "Name a command"),
        ("list run", "No such command"),
        ("ls", "Missing argument"),
        ("ls run --bogus", "--bogus"),
        ("ls nowhere", "does not exist"),
        ("verify nowhere", "does not exist"),
        ("ls http://host/x", "looks like a URL"),
        ("ls run --step 9", "no step 9"),
        ("stats run nope", "'nope' matches no path"),
        ("stats run --sort size", "no column 'size'"),
        ("show run model --index 9", "out of bounds"),
        ("show run model --index x", "--index is such as"),
        ("diff run/1", "two checkpoints"),
        ("diff run --atol -1", "negative"),
        ("convert run out --dtype int8", "float type"),
        ("convert run out --dtype nonsense", "float type"),
        ("convert run out --to hdf5", "hdf5"),
    ],
)
def test_misuse_exits_with_2_and_one_line(run, shell, command, word):
    assert word in shell(command, 2) and not os.path.exists("out")


def test_help_has_examples_and_the_version_is_the_librarys(shell):
    for command in ("", "ls", "show", "stats", "diff", "verify", "convert"):
        assert f"statetree {command}" in shell(f"{command} --help").partition("Examples:")[2]
    assert shell("--version") == f"statetree {st.__version__}\n"


def test_names_cannot_steer_a_terminal_and_json_is_strict(run, shell):
    name = "\x1b[2J[red]\n\u202e"
    st.save({name: np.full(2, np.nan), "v": [name, float("inf"), 1 << 20000]}, "odd")
    for command, status in (("ls", 0), ("show", 0), ("stats", 0), ("diff run", 1)):
        out = shell(f"{command} odd", status)
        assert "\\x1b[2J[red]\\n\\u202e" in out and out.replace("\n", "").isprintable()
        assert json.dumps(name) in json.dumps(shell(f"{command} odd --json", status))


def test_a_closed_pipe_is_quiet_and_keeps_the_exit_status(run):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "statetree", "diff", "run"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_a_checkpoint_from_torch_is_inspected_and_edited_without_importing_torch(tmp_path):
    import torch

    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    tree = {"model": model, "optim": optimizer, "rng": st.RNG(), "dtype": torch.float16}
    st.save(tree, tmp_path / "run/1")
    script = """if True:
        import sys
        import statetree as st
        from statetree.cli import main

        assert main(["ls", "run/1"]) == 0
        assert not {"tensorstore", "zarr", "ml_dtypes", "pandas"} & sys.modules.keys()
        for command in "show run", "stats run", "verify run", "convert run b", "diff run b":
            assert main(command.split()) == 0, command
        assert st.stats("b")["model/weight"]["update"] and st.open("b")._repr_html_()
        assert st.Run("run").history("model/*")
        st.save(st.tree.map(lambda x: x[:1] * 2, st.open("b")["model"]), "c")
        assert "torch" not in sys.modules
    """
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_convert_takes_the_format_from_the_suffix_unless_told(run, shell):
    for name, to in (("a.safetensors", "safetensors"), ("a.pt", "torch"), ("a.ckpt", "statetree")):
        assert shell(f"convert run {name} --only model --json")["format"] == to
    assert shell("convert run b.pt --to statetree --json")["format"] == "statetree"


def test_convert_never_writes_our_format_under_the_name_of_another(run, shell):
    for name, to in (("m.SAFETENSORS", "safetensors"), ("m.bin", "torch"), ("m.pth.tar", "torch")):
        assert shell(f"convert run {name} --only model --json")["format"] == to
        assert os.path.isfile(name) and st.open(name).metadata["job"] == "a"
    for name in ("m.npz", "m.GGUF", "m.h5", "m.onnx", "m.pt.gz", "m.pkl"):
        assert "does not write" in shell(f"convert run {name}", 2) and not os.path.exists(name)
    assert shell("convert run llama-3.1-8b --json")["format"] == "statetree"


def test_convert_keeps_the_header_of_safetensors(tmp_path, shell):
    from safetensors import safe_open
    from safetensors.numpy import save_file

    header, out = {"lora_alpha": "16", "format": "np"}, tmp_path / "b.safetensors"
    save_file({"a": W, "b": W}, tmp_path / "a.safetensors", header)
    for options in ("--dtype bfloat16", "--only a --overwrite"):
        assert not shell(f"convert {tmp_path}/a.safetensors {out} {options}")
        assert safe_open(out, "np").metadata() == header


def test_convert_warns_of_a_dtype_that_loses_adams_moments(path, shell):
    st.save({"w": W, "state": {"exp_avg_sq": W / 1e12}}, path)
    assert "moments to 0" in shell(f"convert {path} {path}1 --dtype float16")
    assert not shell(f"convert {path} {path}2 --dtype bfloat16")
    assert not shell(f"convert {path} {path}3 --dtype float16 --only w")


def test_none_is_listed_and_takes_no_index(path, shell):
    st.save({"w": W, "best": None}, path)
    assert shell(f"ls {path} best").split()[-2:] == ["best", "None"]
    assert "for arrays" in shell(f"show {path} best --index 0", 2)


def test_diff_takes_globs_as_the_other_commands_do(run, shell):
    assert [row["path"] for row in shell("diff run/1 run/2 step --json", 1)] == ["step"]
