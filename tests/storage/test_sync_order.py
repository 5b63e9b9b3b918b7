"""What a power cut could undo at each commit and removal, from a trace of the system calls."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from statetree.storage.disk import is_plain_disk
from tests.s3 import unavailable

JOB = """
import os, sys
import numpy as np, torch.distributed as dist, statetree as st
from statetree.storage import disk
from tests.storage.samples import LAYOUTS, share

disk.MANY = int(sys.argv[2])
rank = int(os.fork() == 0)
dist.init_process_group("gloo", f"file://{sys.argv[1]}.ranks", rank=rank, world_size=2)
tree = share(0, rank, 2) | {"large": np.ones(1 << 18)}
for layout in LAYOUTS:
    for _ in range(2):
        st.save(tree, f"{sys.argv[1]}/{layout}/one", layout=layout, overwrite=True)
    with st.Run(f"{sys.argv[1]}/{layout}/run", keep=1, layout=layout) as run:
        run.save(1, tree)
        run.save(2, tree)
os._exit(0 if rank else os.waitstatus_to_exitcode(os.wait()[1]))
"""
CALLS = "/^(open|creat|mkdir|p?write|f(data)?sync|syncfs|rename|unlink|rmdir)"


def events(trace, root):
    """`(thread, "start" | "end", call, paths)` under `root`. A call that failed has no end."""
    running = {}
    for line in trace.splitlines():
        thread, text = line.split(maxsplit=1)
        if not text.startswith("<..."):
            call = re.sub(r"^p(?=write)|data|(at2?|v2?|64)$", "", text.partition("(")[0])
            paths = re.findall(rf'[<"]({re.escape(root)}(?:/[^>"]*)?)[>"]', text)
            if not paths or (call == "open" and "O_CREAT" not in text):
                continue
            running[thread] = call, [os.path.normpath(path) for path in paths]
            yield thread, "start", *running[thread]
        if thread in running and not text.endswith("<unfinished ...>"):
            found = running.pop(thread)
            if " = -1 " not in text:
                yield thread, "end", *found


def check_order(events):
    """Follow what is not yet durable: `(file, None)` for data, `(folder, name)` for an entry."""
    volatile, syncing, seen = set(), {}, Counter()
    for thread, moment, call, paths in events:
        entry = folder, name = os.path.split(paths[-1])
        pending = {n for _, n in volatile if n and not n.startswith(".writer")}
        if call == "fsync" and moment == "start":
            syncing[thread] = {each for each in volatile if each[0] == paths[0]}
        elif call == "syncfs" and moment == "start":
            syncing[thread] = set(volatile)
        elif call in ("fsync", "syncfs"):
            volatile -= syncing.pop(thread)
        elif moment == "start" and call == "rename":
            assert name == "statetree.json"
            rest = {each for each in volatile if not (each[1] or "").startswith(".writer")}
            assert rest <= {os.path.split(paths[0])}, "committed before this was durable"
            seen["commits"] += 1
        elif moment == "start" and call in ("unlink", "rmdir"):
            assert "statetree.json" not in pending, f"removed {paths[0]} before a manifest's sync"
            seen["removals"] += 1
        elif moment == "start" and call == "mkdir" and name.startswith("arrays"):
            assert not any(n.startswith("unfinished") for n in pending), "wrote before the mark"
        elif moment == "end" and call == "write":
            volatile.add((paths[0], None))
            seen["writes"] += 1
        elif moment == "end" and (call in ("open", "mkdir") or name == "statetree.json"):
            volatile.add(entry)
    assert not any(name == "statetree.json" for _, name in volatile)
    return seen


def trace(tmp_path_factory, many):
    root = str(tmp_path_factory.mktemp("trace").resolve() / "checkpoints")
    os.mkdir(root)
    strace = ["strace", "-f", "-qq", "-y", "-s", "0", "--seccomp-bpf", "-e", f"trace={CALLS}"]
    strace += ["-e", "signal=none", "-o", f"{root}.trace"]
    if not shutil.which("strace") or subprocess.run([*strace, "true"]).returncode:
        unavailable("strace is not installed, or may not trace here")
    job = [*strace, sys.executable, "-c", JOB, root, str(many)]
    subprocess.run(job, cwd=Path(__file__).parents[2], check=True)
    return list(events(Path(f"{root}.trace").read_text(), root))


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    return trace(tmp_path_factory, many=1 << 30)


def test_data_is_durable_before_the_commit_and_the_commit_before_any_removal(traced):
    seen = check_order(traced)
    assert seen["commits"] == 8 and seen["writes"] > 100 and seen["removals"] > 50


@pytest.mark.parametrize("skipped", [r"/c/0/0", r"/rows", r"/packs/1/0", r"/one", r"-0\.json"])
def test_the_check_notices_a_missing_sync(traced, skipped):
    rest = [e for e in traced if not (e[2] == "fsync" and re.search(f"{skipped}$", e[3][0]))]
    with pytest.raises(AssertionError, match="before"):
        check_order(rest)


def test_the_same_holds_where_many_files_are_synced_with_their_file_system(tmp_path_factory):
    if not is_plain_disk(tmp_path_factory.getbasetemp().stat().st_dev):
        pytest.skip("syncfs is used only on ext4 and XFS")
    found = trace(tmp_path_factory, many=0)
    assert check_order(found)["commits"] == 8
    with pytest.raises(AssertionError, match="before"):
        check_order(event for event in found if event[2] != "syncfs")
