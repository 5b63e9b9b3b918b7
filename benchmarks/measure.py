"""The method: time, peak memory and bytes read of one piece of work, on all ranks together."""

import ctypes
import gc
import os
import shutil
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch.distributed as dist

from tests.s3 import BUCKET


class Sample(NamedTuple):
    seconds: float  # until the last rank is done
    memory: int  # the most that a rank's resident memory rose
    read: int  # through system calls, by all ranks
    files: int = 0


Trial = Callable[[], Mapping[str, Sample]]  # one contender's samples, by phase
Samples = dict[str, dict[str, list[Sample]]]  # by contender, then by phase


def _proc(file: str, field: str) -> int:
    text = Path("/proc/self", file).read_text()
    return int(text.partition(f"{field}:")[2].split()[0])


def sample(work: Callable[[], object]) -> Sample:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or what an earlier contender freed would hide this one's use
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident, read = _proc("status", "VmRSS"), _proc("io", "rchar")
    dist.barrier()
    started = time.perf_counter()
    work()
    mine = Sample(
        time.perf_counter() - started,
        (_proc("status", "VmHWM") - resident) * 1024,
        _proc("io", "rchar") - read,
    )
    everyone = [mine] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    seconds, memory, reads, _ = zip(*everyone, strict=True)
    return Sample(max(seconds), max(memory), sum(reads))


def touch_memory(nbytes: int) -> None:
    """Make the next 2 * `nbytes` that this rank allocates quick to touch, as on a real machine.

    A virtual machine may return free memory to its host every 2 s, and writing to the page cache
    then takes several times as long. Left alone, that hits the same contender in every round.
    """
    if nbytes >= 32 << 20:
        time.sleep(2.2)  # so that the next return is a whole period away
        np.ones(min(2 * nbytes, 3 << 29), np.uint8)


def interleave(
    trials: Mapping[str, Trial], repeats: int, limits: Mapping[str, int] | None = None
) -> Samples:
    """Run the contenders in turn, starting each round with the next one.

    `limits` gives slow contenders fewer rounds.
    """
    names = list(trials)
    found: Samples = {name: {} for name in names}
    for turn in range(repeats):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            if turn >= (limits or {}).get(name, repeats):
                continue
            for phase, result in trials[name]().items():
                found[name].setdefault(phase, []).append(result)
    return found


def median(samples: list[Sample], field: str = "seconds") -> float:
    return float(statistics.median(getattr(each, field) for each in samples))


def files(path: str) -> list[str]:
    if path.startswith("s3:"):
        import s3fs

        return list(s3fs.S3FileSystem(skip_instance_cache=True).find(path))
    return sorted(f"{top}/{name}" for top, _, names in os.walk(path) for name in names)


def _share(paths: list[str], action: Callable[[int], object]) -> None:
    for path in paths[dist.get_rank() :: dist.get_world_size()]:
        fd = os.open(path, os.O_RDONLY)
        action(fd)
        os.close(fd)


def make_durable(path: str) -> None:
    """Sync what a peer wrote, files and folders, as statetree does by itself."""
    dist.barrier()
    if not path.startswith("s3:"):
        _share(files(path) + sorted(top for top, _, _ in os.walk(path)), os.fsync)


def evict(path: str) -> None:
    """Drop a checkpoint from the page cache."""
    _share(files(path), lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED))
    dist.barrier()


def cache(path: str) -> None:
    """Bring a checkpoint into the page cache."""

    def read(fd: int) -> None:
        while os.read(fd, 1 << 20):
            pass

    _share(files(path), read)
    dist.barrier()


def _renew_bucket() -> None:
    """SeaweedFS frees its disk when a bucket goes, but not when objects do."""
    import boto3

    client = boto3.client("s3")
    client.delete_bucket(Bucket=BUCKET)
    client.create_bucket(Bucket=BUCKET)
    client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(4096))  # which makes its first volume


def remove(path: str) -> None:
    dist.barrier()
    if dist.get_rank() == 0 and path.startswith("s3:"):
        _renew_bucket()
        os.sync()
    elif dist.get_rank() == 0:
        shutil.rmtree(path)
        os.sync()
    dist.barrier()
