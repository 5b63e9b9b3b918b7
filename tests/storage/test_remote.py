"""Object storage: S3 against a real server, and gs:// against a stand-in."""

import os
import pickle
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import statetree as st
from statetree.storage.commit import Transaction
from statetree.storage.folder import locate
from tests.ranks import on_ranks
from tests.s3 import KEY, SECRET
from tests.storage.samples import LAYOUTS, contents, same, share, top_level, whole


@pytest.fixture(params=["s3", "gs"])
def url(request):
    request.getfixturevalue("s3" if request.param == "s3" else "gcs")
    return f"{request.param}://bucket/{os.urandom(4).hex()}/a b+%41#?é"


def test_every_function_takes_a_url_and_leaves_nothing_on_disk(url, layout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    odd = {"a/b": np.arange(3), "": np.arange(4), "..": np.arange(5)}
    st.save(odd, url, layout=layout)
    assert same(st.load(url), odd)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        st.save(whole(0), url)
    st.save(whole(0), url + "/", layout=layout, overwrite=True, metadata={"lr": 0.1})
    assert top_level(url) == ["arrays.1", "statetree.json"]
    assert st.verify(url) is None
    assert same(st.restore(whole(1), url), whole(0))
    opened = st.open(url)
    assert opened.metadata == {"lr": 0.1}
    assert (pickle.loads(pickle.dumps(opened["rows"]))[3:9] == whole(0)["rows"][3:9]).all()
    assert (opened.zarr()["flat"][2] == whole(0)["flat"][2]).all()
    st.save_async(opened, url + "2", layout=layout).result()
    assert not st.diff(url, url + "2")
    assert os.listdir() == []


def test_a_run_keeps_and_clears_its_steps(url):
    with st.Run(url, keep=2) as run:
        for step in (1, 2, 10):
            run.save(step, whole(step))
    assert [name for name in top_level(url) if name.isdigit()] == ["10", "2"]
    with st.Run(url) as run:
        assert same(run.restore(whole(0)), whole(10))
    with pytest.raises(FileNotFoundError, match="run folder"):
        st.open(url)


def test_ranks_save_to_s3_and_read_back_their_shares(s3_url):
    def work(rank):
        for layout in LAYOUTS:
            st.save(share(0, rank, 2), f"{s3_url}/{layout}", layout=layout)
            restored = st.restore(share(1, rank, 2), f"{s3_url}/{layout}")
            for name in ("rows", "columns", "flat"):
                assert (restored[name].data == share(0, rank, 2)[name].data).all()

    on_ranks(2, work)
    assert all(same(st.load(f"{s3_url}/{layout}"), whole(0)) for layout in LAYOUTS)


def test_a_checkpoint_copied_to_a_bucket_opens_and_shows_its_damage(saved, other, s3, s3_url):
    for name, data in contents(saved).items():
        s3.put(f"{s3_url}/{name}", data)
    assert same(st.load(s3_url), whole(0))
    name = next(name for name in contents(saved) if name.endswith(("flat/0/c/0", "packs/0/0")))
    sound = (saved / name).read_bytes()
    for data in (None, b"", sound[:-1], bytes(len(sound)), (other / name).read_bytes()):
        s3.put(f"{s3_url}/{name}", data)
        with pytest.raises(st.CorruptError, match=name):
            st.verify(s3_url)
        with pytest.raises(st.CorruptError, match=name):
            st.load(s3_url)


def test_a_slice_downloads_only_its_chunks(s3_url, proxy, layout):
    array = np.arange(3 << 20, dtype="float32").reshape(-1, 256)
    st.save({"w": array}, s3_url, layout=layout)
    before = proxy.downloaded
    assert (st.open(s3_url)["w"][5000:5010] == array[5000:5010]).all()
    assert proxy.downloaded - before < 2.2 * 2**20


@pytest.mark.parametrize("fault", [503, "drop", "lose", "cut"])
def test_passing_faults_are_retried(s3, s3_url, proxy, layout, fault):
    struck = set()

    def first_try_of_each_kind(request):
        target = request.target
        kind = request.method, "?" in target, "statetree.json" in target, "/unfinished" in target
        if kind not in struck:
            struck.add(kind)
            return fault

    st.save(whole(0), s3_url, layout=layout)
    proxy.fault = first_try_of_each_kind
    st.save(whole(1), s3_url, layout=layout, overwrite=True)
    assert same(st.load(s3_url), whole(1))
    assert {method for method, *_ in struck} == {"GET", "HEAD", "PUT", "DELETE"}
    assert {key.partition("/")[0] for key in s3.keys(s3_url)} == {"arrays.1", "statetree.json"}


def test_passing_faults_of_gs_are_retried(gcs):
    dice = random.Random(0)
    gcs.fault = lambda method, name: 503 if dice.random() < 0.1 else None
    st.save(whole(0), "gs://bucket/ckpt")
    assert same(st.load("gs://bucket/ckpt"), whole(0))


def test_a_bucket_that_may_not_be_listed_is_not_taken_for_empty(gcs):
    st.save(whole(0), "gs://bucket/ckpt")
    before, gcs.fault = dict(gcs.objects), lambda method, name: None if name else 403
    with pytest.raises(OSError, match="list"):
        st.save(whole(1), "gs://bucket/ckpt")
    assert gcs.objects == before


@pytest.mark.parametrize(("fault", "kind"), [(503, OSError), (403, PermissionError)])
def test_a_lasting_fault_names_the_object_and_loses_nothing(
    s3, s3_url, proxy, layout, fault, kind, monkeypatch
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    st.save(whole(0), s3_url, layout=layout)
    before, name = s3.keys(s3_url), {"directory": "rows/c/0/0", "packed": "packs/0/0"}[layout]
    proxy.fault = lambda r: fault if r.target.endswith(name) and r.method != "DELETE" else None
    with pytest.raises(kind, match=f"write {s3_url}/arrays.1/{name}.*{fault}"):
        st.save(whole(1), s3_url, layout=layout, overwrite=True)
    for read in (st.load, st.verify):  # an outage is not damage
        with pytest.raises(kind, match=f"read {s3_url}/arrays/{name}"):
            read(s3_url)
    proxy.fault = lambda request: None
    assert s3.keys(s3_url) == before
    assert same(st.load(s3_url), whole(0))


def test_a_server_that_is_down_or_lacks_the_bucket_or_refuses_the_key_says_so(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    for call in (st.open, lambda url: st.save(whole(0), url)):
        with pytest.raises(FileNotFoundError, match="s3://absent/ckpt.*NoSuchBucket"):
            call("s3://absent/ckpt")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(PermissionError, match=f"{s3_url}/statetree.json"):
        st.open(s3_url)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(OSError, match=f"{s3_url}/statetree.json"):
            st.open(s3_url)


def test_a_server_that_never_answers_is_a_timeout(s3_url, proxy):
    st.save({"step": 1}, s3_url, timeout=float("inf"))
    proxy.delay = 30
    for call in (
        lambda: st.save({"step": 2}, s3_url, overwrite=True, timeout=0.2),
        lambda: st.save_async({"step": 2}, s3_url, overwrite=True, timeout=0.2).result(),
        lambda: st.restore({"step": 0}, s3_url, timeout=0.2),
        lambda: st.Run(s3_url, timeout=0.2).restore({"step": 0}),
    ):
        with pytest.raises(TimeoutError, match=f"{s3_url}.*no answer"):
            call()
    assert "TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS" in os.environ


@pytest.mark.parametrize("status", [501, 400, 412])  # Ceph has given the last two
def test_a_store_without_conditional_writes_still_commits(s3_url, proxy, status):
    proxy.fault = lambda r: status if {"if-match", "if-none-match"} & r.headers.keys() else None
    st.save(whole(0), s3_url, layout="packed")
    st.save(whole(1), s3_url, layout="packed", overwrite=True)
    assert same(st.load(s3_url), whole(1))
    assert any(map(proxy.fault, proxy.requests))


def test_listings_past_one_page_are_whole(s3, s3_url, proxy):
    folder, keys = locate(s3_url), sorted(f"arrays/{n}" for n in range(1005))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: folder.write(key, b""), [*keys, "arrays.1/0", "arrays0"]))
    assert folder.keys("arrays") == keys
    assert any("continuation-token" in request.target for request in proxy.requests)


def test_the_commit_is_one_conditional_write_between_the_data_and_the_clearing(s3_url, proxy):
    st.save(whole(0), s3_url)
    proxy.requests.clear()
    st.save(whole(1), s3_url, overwrite=True)
    changes = [r for r in proxy.requests if r.method not in ("GET", "HEAD")]
    (at,) = [i for i, r in enumerate(changes) if r.target.endswith("/statetree.json")]
    assert "if-match" in changes[at].headers
    assert {r.method for r in changes[:at]} == {"PUT"}
    assert {r.method for r in changes[at + 1 :]} == {"DELETE"}
    assert not any("x-amz-copy-source" in r.headers for r in changes)


def test_of_two_writers_the_first_to_commit_wins(url, layout):
    st.save(whole(0), url, layout=layout)
    slow = Transaction(locate(url), overwrite=True)
    slow.folder.write(f"arrays.{slow.generation}/rows/c/0/0", b"half")
    st.save(whole(1), url, layout=layout, overwrite=True)
    with pytest.raises(FileExistsError, match="Another save"):
        slow.commit(b"{}")
    slow.abort()
    assert same(st.load(url), whole(1))
    assert top_level(url) == ["arrays.2", "statetree.json"]


def test_a_writer_that_is_overtaken_during_its_commit_loses(s3, s3_url, proxy):
    def overtake(request):
        if request.method == "PUT" and request.target.endswith("/statetree.json"):
            s3.put(f"{s3_url}/statetree.json", b"the other writer's")

    proxy.fault = overtake
    with pytest.raises(FileExistsError, match="Another save"):
        st.save(whole(0), s3_url, layout="packed")
    assert s3.get(f"{s3_url}/statetree.json") == b"the other writer's"


def test_other_objects_are_refused_and_neighbours_are_left_alone(s3, s3_url):
    s3.put(f"{s3_url}/5/notes.txt", b"mine")
    with pytest.raises(FileExistsError, match="notes.txt"):
        st.save(whole(0), f"{s3_url}/5", overwrite=True)
    for name in ("10", "1", "1"):
        st.save(whole(int(name)), f"{s3_url}/{name}", overwrite=True, layout="packed")
    assert same(st.load(f"{s3_url}/10"), whole(10))
    assert s3.get(f"{s3_url}/5/notes.txt") == b"mine"


def test_a_manifest_past_the_limit_is_not_downloaded(s3, s3_url, proxy, monkeypatch):
    monkeypatch.setattr("statetree.storage.folder.MAX_BYTES", 100_000)
    s3.put(f"{s3_url}/statetree.json", bytes(100_001))
    with pytest.raises(st.CorruptError, match="limit"):
        st.open(s3_url)
    assert proxy.downloaded < 5000


def test_a_profile_gives_credentials_region_and_endpoint(s3, s3_url, proxy, tmp_path):
    st.save(whole(3), s3_url, layout="packed")
    (tmp_path / "config").write_text(
        f"[profile work]\nregion = eu-west-1\nendpoint_url = {proxy.endpoint}\n"
    )
    (tmp_path / "credentials").write_text(
        f"[work]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    environ = {k: v for k, v in os.environ.items() if not k.startswith("AWS_") or "METADATA" in k}
    environ |= {
        "AWS_PROFILE": "work",
        "AWS_CONFIG_FILE": str(tmp_path / "config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"),
    }
    # The spec is checked first, so that a fault here cannot send a request anywhere else.
    code = (
        "import statetree as st; from statetree.storage.settings import find_bucket\n"
        f"assert find_bucket('s3', 'bucket').endpoint == {proxy.endpoint!r}\n"
        f"print(st.open({s3_url!r})['seed'])"
    )
    done = subprocess.run([sys.executable, "-c", code], env=environ, capture_output=True, text=True)
    assert done.stdout == "3\n", done.stderr
    assert f"{KEY}/" in (signed := proxy.requests[-1].headers["authorization"])
    assert "/eu-west-1/" in signed


MANGLED = ["s3:/bucket/x", "s3:bucket/x", "s3//bucket/x", "S3://bucket/x", " s3://bucket/x"]
MANGLED += ["s3://", "s3:///x", "s3://bucket//x", "s3://bucket/../x", "s3:\\\\bucket\\x"]
MANGLED += ["gs:/bucket/x", "gcs://bucket/x", "s3a://bucket/x", "az:/box/x", "./s3://bucket/x"]
MANGLED += [Path("s3://bucket/x"), "file:/x", "", "a\0b"]


def test_a_mangled_url_is_refused_and_never_becomes_a_folder(proxy, gcs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for mangled in [*MANGLED, Path("gs://bucket/x").absolute()]:
        for call in (st.open, st.verify, st.Run, lambda url: st.save(whole(0), url)):
            with pytest.raises(ValueError, match="URL|not a path"):
                call(mangled)
    assert (os.listdir(), proxy.requests, gcs.objects) == ([], [], {})
