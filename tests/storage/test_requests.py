"""How many requests a bucket gets, and how many bytes, as a proxy counts them."""

import logging
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import statetree as st
from statetree.format import manifest
from statetree.storage import catalog
from tests.ranks import on_ranks
from tests.storage.samples import contents, flip, manifest_of, same, top_level, whole
from tests.storage.test_incremental import FROZEN, frozen_and_head


def cost(proxy, work):
    """The requests that `work` makes, and the bytes of their answers."""
    requests, downloaded = len(proxy.requests), proxy.downloaded
    work()
    return proxy.requests[requests:], proxy.downloaded - downloaded


def upload(s3, folder, url):
    for name, data in contents(folder).items():
        s3.put(f"{url}/{name}", data)


def test_a_restart_does_not_list_the_objects_of_old_steps(s3, proxy):
    tree, costs = {"w": np.arange(4)}, []
    for extra in (0, 60):
        with st.Run(url := s3.url(), background=False) as run:
            for step in range(3):
                run.save(step, tree)
        for number in range(extra):
            s3.put(f"{url}/{number % 2}/arrays/w/c/{number + 1}", b"")
        with st.Run(url, background=False) as run:
            works = run.steps, lambda: run.restore(tree), lambda: run.save(3, tree)
            costs.append([cost(proxy, work) for work in works])
    for (few, small), (many, large) in zip(*costs, strict=True):
        assert len(many) <= len(few) and large < small + 1000
        listings = [r.target for r in many if "list-type" in r.target]
        assert listings and all("delimiter" in target for target in listings)


def test_a_restart_parses_only_the_manifest_that_it_restores_and_reads_the_rest_once(path):
    with st.Run(path) as run:
        for step in range(5):
            run.save(
                step, whole(step), metric=step, metadata={"a": 1, "forms": [2]} if step else {}
            )
    with (
        mock.patch("statetree.storage.folder.decode", wraps=manifest.decode) as parsed,
        mock.patch("statetree.storage.folder.decode_header", wraps=manifest.decode_header) as read,
        st.Run(path) as run,
    ):
        assert same(run.restore(whole(0)), whole(4))
        run.save(5, whole(5))
    assert (parsed.call_count, read.call_count) == (1, 5)
    flip(path / "0/statetree.json", 8 * (path / "0/statetree.json").stat().st_size - 100)
    assert (st.Run(path).steps(), st.Run(path).best) == ([1, 2, 3, 4, 5], 1)


@pytest.mark.parametrize("metadata", [{}, {"a": 1, "forms": [2], "b": ',"forms":['}])
@pytest.mark.parametrize("incremental", [False, True])
def test_a_header_says_what_the_whole_manifest_says(path, metadata, incremental):
    with st.Run(path, incremental=incremental) as run:
        for step in (1, 2):
            run.save(step, whole(0), metric=0.5, metadata=metadata)
    doc, data = manifest_of(path / "2"), (path / "2/statetree.json").read_bytes()
    with mock.patch.object(manifest, "decode", wraps=manifest.decode) as parsed:
        header = manifest.decode_header(data, "here")
    assert header == (doc["id"], doc["time"], doc["run"], doc.get("shared"))
    assert metadata or not parsed.called


@pytest.fixture(scope="module")
def many_writers(tmp_path_factory):
    path = tmp_path_factory.mktemp("writers") / "ckpt"

    def work(rank):
        st.save({"w": st.Shard(np.full(3, rank), (18,), (3 * rank,))}, path, layout="packed")

    on_ranks(6, work)
    return path


def test_the_indexes_of_packs_are_fetched_together(many_writers, s3, s3_url, proxy):
    upload(s3, many_writers, s3_url)
    requests, _ = cost(proxy, lambda: st.open(s3_url)["w"][7])
    assert {r.target.split("/")[-2] for r in requests if r.target.endswith("index")} == {"2"}

    proxy.delay, waves = 0.3, []
    requests, _ = cost(proxy, lambda: waves.append(st.load(s3_url)["w"]))
    assert waves.pop().tolist() == np.repeat(range(6), 3).tolist()
    # No answer comes within the delay, so requests that close together were under way at once.
    times = [r.time for r in requests if r.target.endswith("index")]
    assert len(times) == 12 and (np.diff(times) >= proxy.delay).sum() <= 6


def test_a_missing_index_among_those_fetched_ahead_is_damage(many_writers, s3, s3_url):
    upload(s3, many_writers, s3_url)
    s3.put(f"{s3_url}/arrays/packs/4/index", None)
    assert st.open(s3_url)["w"][:12].tolist() == np.repeat(range(4), 3).tolist()
    with pytest.raises(st.CorruptError, match="packs/4/index is missing"):
        st.load(s3_url)


WRITERS = {
    "safetensors": (save_file, 5),
    "torch": (torch.save, 25),
    "old torch": (lambda *a: torch.save(*a, _use_new_zipfile_serialization=False), 25),
}


@pytest.mark.parametrize("count", [1, 3000])
@pytest.mark.parametrize("kind", WRITERS)
def test_opening_a_file_takes_few_requests(kind, count, s3, s3_url, proxy, path):
    (write, most), opened = WRITERS[kind], []
    tensors = {f"{'layer.' * 40}{i}": torch.full((3_000_000 // count,), i) for i in range(count)}
    write(tensors, path)
    s3.put(s3_url, path.read_bytes())
    requests, downloaded = cost(proxy, lambda: opened.append(st.open(s3_url)))
    assert len(requests) <= most and downloaded < path.stat().st_size / 4
    name = list(tensors)[-1]
    assert (opened[0][name][-5:] == count - 1).all()
    s3.put(s3_url, path.read_bytes()[:-1] + b"!")
    with pytest.raises(st.CorruptError, match="changed or removed"):
        opened[0][name][:5]


def uploaded(requests):
    return sum(int(r.headers.get("content-length", 0)) for r in requests)


def test_unchanged_bytes_are_copied_by_the_server(s3, s3_url, proxy, layout):
    with st.Run(f"{s3_url}/a b+%41#?é", keep=1, incremental=True, layout=layout) as run:
        for step in range(3):
            requests, downloaded = cost(
                proxy,
                lambda: (run.save(step, frozen_and_head(step)), run.wait()),  # noqa: B023
            )
    assert uploaded(requests) + downloaded < 0.04 * FROZEN
    assert top_level(run.dir) == ["2"] and same(st.load(run.path(2)), frozen_and_head(2))


def test_google_cloud_storage_copies_too(gcs, layout):
    for step in range(2):
        url = f"gs://bucket/{step}"
        st.save(frozen_and_head(step), url, base="gs://bucket/0", layout=layout)
    assert manifest.decode(gcs.objects["1/statetree.json"][1], url).shared == FROZEN
    assert same(st.load(url), frozen_and_head(1))


@pytest.mark.parametrize("harm", ["refused", "missing", "cut short", "swapped"])
def test_what_the_server_cannot_copy_is_uploaded(s3, s3_url, proxy, harm, caplog):
    st.save(frozen_and_head(0, 2), base := f"{s3_url}/0", base=base, layout="directory")
    sound = s3.get(file := f"{base}/arrays/frozen0/c/0")
    if harm == "refused":
        proxy.fault = lambda request: 501 if "x-amz-copy-source" in request.headers else None
    else:
        other = s3.get(file.replace("frozen0", "frozen1"))
        s3.put(file, {"missing": None, "cut short": sound[:-1], "swapped": other}[harm])
    with caplog.at_level(logging.INFO, "statetree"):
        st.save(frozen_and_head(1, 2), f"{s3_url}/1", base=base, layout="directory")
    assert "(arrays/frozen" in caplog.text
    assert same(st.load(f"{s3_url}/1"), frozen_and_head(1, 2))


def test_without_obstore_all_still_works_and_the_log_says_that_it_is_slow(
    s3, s3_url, proxy, path, monkeypatch, caplog
):
    monkeypatch.setattr(catalog, "_store", mock.Mock(side_effect=ImportError("no obstore")))
    with st.Run(s3_url, keep=1, incremental=True) as run:
        for step in (1, 2):
            run.save(step, whole(0))
    assert run.steps() == [2] and same(run.restore(whole(1)), whole(0))
    assert caplog.text.count("Listing every object") == 1 and "no obstore" in caplog.text
    torch.save({"w": torch.arange(5)}, path)
    s3.put(f"{s3_url}.pt", path.read_bytes())
    assert st.load(f"{s3_url}.pt")["w"].tolist() == [0, 1, 2, 3, 4]
