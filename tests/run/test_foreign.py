"""Folders that are no new run: other tools' steps, and listings that fail."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import statetree as st
from statetree.cli import main
from tests.faults import flip_a_bit
from tests.ranks import on_ranks
from tests.run.test_run import saved
from tests.storage.samples import contents

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is ")


def state(step=-1):
    return {"w": torch.full((600,), float(step), dtype=torch.float64), "step": step}


def restored(where, **options):
    back = st.Run(where).restore(state(), **options)
    assert (back["w"] == back["step"]).all()
    return back["step"]


def write(path, *names):
    for name in names:
        step = int("".join(filter(str.isdigit, name)))
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            dcp.save(state(step), checkpoint_id=path / name)
        else:
            torch.save(state(step), path / name)


NAMES = "5/", "step-10/", "step_0020.pt", "checkpoint-30/state.pt", "global_step40", "50.ckpt"


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_other_tools_steps_are_resumed_from_and_never_removed(path, store, request):
    write(path, *NAMES)
    (path / "step_60").mkdir()
    for name in ("step_60/sample.png", "step_70.json", "80"):
        (path / name).write_text("no checkpoint")
    where, before = path, contents(path)
    if store == "s3":
        server, where = request.getfixturevalue("s3"), request.getfixturevalue("s3_url")
        for name, data in before.items():
            server.put(f"{where}/{name}", data)
    run, steps = st.Run(where), [5, 10, 20, 30, 40, 50]
    assert (run.steps(), run.latest, run.best, restored(where)) == (steps, 50, None, 50)
    assert run.history("w", "max").column("value") == steps
    assert (restored(where, step=10), st.Run(where).path(20)) == (10, f"{where}/step_0020.pt")

    run = saved(where, 9, 10, keep=1)
    assert (run.steps(), run.latest, run.path(10)) == (steps, 10, f"{where}/10")
    assert restored(where) == 10 and restored(where, step=50) == 50
    left = set(contents(path) if store == "disk" else server.keys(where))
    assert {name for name in left if not name.startswith("10/")} == set(before)


def test_incomplete_steps_are_passed_over_but_never_for_a_fresh_start(path):
    write(path, "step-1/", "step-2/", "step-3.pt")
    (path / "step-2/.metadata").unlink()
    os.truncate(path / "step-3.pt", 1000)
    with pytest.warns(UserWarning, match=r"(?s)Restored step 1 .*truncated.*no \.metadata"):
        assert restored(path) == 1
    shutil.rmtree(path / "step-1")
    with pytest.raises(st.CorruptError, match="Every checkpoint"):
        restored(path)


def test_a_damaged_step_of_ours_does_not_fall_back_to_another_tools(path):
    write(path, "step_1.pt")
    saved(path, 2)
    flip_a_bit(path / "2")
    with pytest.raises(st.CorruptError, match="Every checkpoint"):
        restored(path)


def test_what_cannot_be_told_or_read_is_refused_by_name(tmp_path):
    write(tmp_path / "twice", "step_1.pt", "step-1/")
    with pytest.raises(st.StateTreeError, match="more than once: step-1, step_1.pt"):
        restored(tmp_path / "twice")
    with pytest.raises(st.StateTreeError, match="is a checkpoint"):
        restored(tmp_path / "twice/step-1")
    write(tmp_path / "parts", "step_1/a.pt", "step_1/b.pt")
    with pytest.raises(FileNotFoundError, match="a.pt, b.pt"):
        restored(tmp_path / "parts")
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/5").symlink_to(tmp_path / "unmounted")
    with pytest.raises(st.CorruptError, match="broken link"):
        restored(tmp_path / "linked")


@pytest.mark.parametrize("name", ["epoch=3.ckpt", "iter_7/", "checkpoints/step_5.pt"])
def test_a_fresh_start_beside_checkpoints_of_other_names_warns(path, name):
    write(path, name)
    with pytest.warns(UserWarning, match=f"nothing is restored.* {name.split('/')[0]},"):
        assert restored(path) == -1


def test_the_history_of_no_run_names_the_folder(path):
    with pytest.raises(FileNotFoundError, match=f"{path} has no checkpoint.*does not exist"):
        st.Run(path).history("loss")


@pytest.mark.parametrize("status", [400, 401, 403])
@pytest.mark.parametrize("by", ["obstore", "tensorstore"])
def test_a_listing_with_a_refused_page_is_an_error(gcs, status, by, monkeypatch):
    saved(where := f"gs://bucket/{by}{status}", 1, 2, 3)
    gcs.objects |= {
        f"{by}{status}/.{number}": (0, b"") for number in range(10)
    }  # the steps come last
    if by == "tensorstore":
        monkeypatch.setattr("statetree.storage.catalog._store", None)
    for refused in range(3):
        pages = iter(range(99))
        gcs.fault = lambda _, name: status if not name and next(pages) >= refused else None  # noqa: B023
        with pytest.raises(OSError, match=f"list {where}.*{status}"):
            restored(where)


def test_ranks_resume_from_another_tools_step_and_fall_back_together(path):
    write(path, "step-1/", "step-2.pt")
    os.truncate(path / "step-2.pt", 1000)

    def work(rank):
        with pytest.warns(UserWarning, match="Restored step 1"):
            back = st.Run(path).restore(
                {"w": st.Shard(np.zeros(300), (600,), (300 * rank,)), "step": 0}
            )
        return back["step"], back["w"].data.sum()

    assert on_ranks(2, work) == [(1, 300)] * 2


def test_the_commands_take_other_tools_steps(path, capsys):
    def command(*words, status=0):
        assert main([words[0], str(path), *words[1:], "--json"]) == status
        return json.loads(capsys.readouterr().out)

    write(path, "step-1/", "step_2.pt")
    assert [row["step"] for row in command("ls")] == [1, 2]
    assert [command("stats", *at)[0]["max"] for at in ((), ("--step", "1"))] == [2, 1]
    assert {row["path"] for row in command("diff", status=1)} == {"w", "step"}
    assert [row["path"] for row in command("verify")] == [f"{path}/step-1", f"{path}/step_2.pt"]
    st.export({"w": np.full(2, 7.0)}, path / "model.safetensors", to="safetensors")
    assert command("stats")[0]["max"] == 7  # a finished run's final weights
    assert len(command("verify")) == 3


def test_a_run_shows_its_steps(path):
    assert repr(st.Run(path)) == f"Run('{path}'): no steps"
    write(path, "step_1.pt")
    with st.Run(path, keep_best="min") as run:
        for step, metric in ((2, 0.25), (3, 0.5), (4, None)):
            run.save(step, state(step), metric=metric)
    (path / "4/statetree.json").write_text("{}")
    title, heading, *rows = str(run).splitlines()
    assert (
        title.endswith("3 steps") and heading.split() == "step name time size metric note".split()
    )
    assert [[word for word in row.split() if not {"-", ":"} & set(word)] for row in rows] == [
        ["1", "step_1.pt", "4.8", "kB"],
        ["2", "4.8", "kB", "0.25", "best"],
        ["3", "4.8", "kB", "0.5", "latest"],
        ["4", "damaged"],
    ]
    assert run._repr_html_().count("<tr>") == 5
    assert "cannot be listed" in repr(st.Run(path / "step_1.pt"))
