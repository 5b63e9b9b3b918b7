"""Two jobs in one run: the known races one by one, then seeded histories against a model."""

import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

import statetree as st
from statetree.run import retention
from statetree.storage import commit, markers
from statetree.storage.folder import locate
from statetree.storage.local import LocalFolder
from statetree.storage.remote import RemoteFolder
from tests.run import rivals
from tests.run.test_run import restored, saved, state


@pytest.fixture(params=["disk", "s3"])
def where(request, path, monkeypatch):
    """A place without locks."""
    monkeypatch.setattr(LocalFolder, "marker_owner", lambda *_: "unknown")
    return request.getfixturevalue("s3_url") if request.param == "s3" else str(path)


def another_job(where, *numbers, keep=1):
    retention._locks.clear()  # as in another process
    return saved(where, *numbers, keep=keep, background=False)


def once_before(where, name, action):
    """Run `action` before the next call of a folder's method, or of `os.replace`."""
    is_rename = name == "swap" and "://" not in where
    kind = RemoteFolder if "://" in where else LocalFolder
    owner, name = (os, "replace") if is_rename else (kind, name)
    real, actions = getattr(owner, name), [action]

    def call(*args):
        if actions:
            actions.pop()()
        return real(*args)

    return mock.patch.object(owner, name, call)


def test_an_old_job_is_refused_after_a_new_one_has_come_and_gone(where):
    old = st.Run(where, keep=1, background=False)
    old.save(10, state(10))
    another_job(where, 1000)
    for step in (11, 2000):
        with pytest.raises(FileExistsError, match="Another job .* saved step 1000"):
            old.save(step, state(step))
    assert (old.steps(), restored(where)) == ([1000], 1000)
    assert old.restore(state())["step"] == 1000
    old.save(1001, state(1001))
    assert old.steps() == [1001]


def test_a_job_goes_on_if_its_folder_was_removed(path):
    run = st.Run(path, keep=1, background=False)
    run.save(1, state(1))
    shutil.rmtree(path)
    run.save(2, state(2))
    assert run.steps() == [2]


@pytest.mark.parametrize("look", [lambda run: run.restore(state()), lambda run: run.latest])
def test_a_step_that_came_after_the_restore_stays_and_stays_the_latest(where, look):
    saved(where, 10)
    with st.Run(where, keep=1, background=False) as new:
        look(new)
        another_job(where, 1000)
        with pytest.warns(UserWarning, match="saved step 1000"):
            new.save(11, state(11))
        new.save(12, state(12))
        assert (new.steps(), restored(where)) == ([12, 1000], 1000)
        with pytest.raises(FileExistsError, match="saved step 1000"):
            new.save(1000, state(-5))
        new.save(1001, state(1001))
    assert (restored(where), restored(where, step=1000)) == (1001, 1000)
    assert another_job(where, 1002).steps() == [1002]


@pytest.mark.parametrize("theirs", [11, 20])
def test_a_save_that_is_cleared_as_it_commits_fails_and_leaves_no_step(where, theirs):
    old = st.Run(where, keep=1, background=False)
    old.save(10, state(10))
    with once_before(where, "swap", lambda: another_job(where, theirs)):
        with pytest.raises(FileExistsError, match="Another"):
            old.save(11, state(-5))
    assert (old.steps(), restored(where)) == ([theirs], theirs)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_job_that_wakes_in_its_writes_does_not_damage_the_same_step_of_a_later_one(where):
    old = st.Run(where, keep=1, background=False)
    old.save(10, state(10))
    with mock.patch.object(commit.Transaction, "commit", side_effect=ZeroDivisionError):
        with mock.patch.object(commit.Transaction, "abort"), pytest.raises(ZeroDivisionError):
            old.save(12, state(-5))
    another_job(where, 11)
    late = locate(f"{where}/12")
    late.write("arrays/w/c/0", b"late")
    assert restored(where) == 11
    another_job(where, 12)
    late.write("arrays/w/c/0", b"later")
    assert restored(where) == 12


def test_a_free_lock_proves_no_death_on_another_machine(path):
    with mock.patch.object(markers, "_machine", lambda: "00000000"):
        theirs = markers.new_marker([0])
    path.mkdir()
    for marker, owner in ((theirs, "unknown"), (markers.new_marker([0]), "dead")):
        (path / marker).touch()
        assert markers.owner_of(locate(path), marker) == owner


@pytest.mark.parametrize("how", ["saved", "copied"])
def test_a_step_that_no_run_wrote_goes_before_higher_ones(tmp_path, how):
    path = tmp_path / "run"
    saved(path, 10, 20)
    saved(tmp_path / "other", 7)
    for step in (15, 1):
        if how == "saved":
            st.save(state(step), path / str(step))
        else:
            shutil.copytree(tmp_path / "other/7", path / str(step))
    assert (st.Run(path).latest, restored(path)) == (20, 20)
    assert saved(path, 21, keep=3).steps() == [15, 20, 21]
    st.save(state(30), path / "30")
    assert restored(path) == 30


def histories(store, request, count):
    where = request.getfixturevalue("s3_url" if store == "s3" else "path")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(rivals.play_all, store, str(where), range(count)).result()


@pytest.mark.parametrize("store", rivals.STORES)
def test_rival_jobs_lose_nothing(store, request):
    counts = histories(store, request, {"no locks": 12, "s3": 2}.get(store, 4))
    assert counts["saves"] and counts["restores"]


@pytest.mark.soak
@pytest.mark.parametrize("store", rivals.STORES)
def test_rival_jobs_lose_nothing_in_many_histories(store, request):
    counts = histories(store, request, {"no locks": 200, "s3": 50}.get(store, 75))
    print(f"\n{store}: {dict(counts)}")
    assert counts["kills"] and counts["refusals"]
