"""Ranks that stay up from one test to the next, on a GPU or on the CPU.

They are spawned, since CUDA does not survive a fork. That takes seconds, so it happens once for
each kind of job, and again only after the ranks have hung, died or fallen out of step.
"""

import faulthandler
import multiprocessing
import os
import signal
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

START, TIMEOUT = 120, 40  # seconds for the ranks to start, and for one call
GRACE = 5  # for the others to answer once one rank has failed


class Answer(NamedTuple):
    outcome: str  # "passed", "skipped", "failed", "broken" (of no more use) or "silent"
    value: object  # the result, the reason or the traceback
    where: tuple = ()  # the lines of these tests at which it failed


class RankError(Exception):
    pass


def _attempt(fn, device, args):
    try:
        return Answer("passed", fn(device, *args))
    except pytest.skip.Exception as skipped:
        return Answer("skipped", skipped.msg)
    except BaseException as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = tuple(f.lineno for f in frames if Path(f.filename).parent == Path(__file__).parent)
        return Answer("failed", traceback.format_exc(), where)


def _serve(rank, count, kind, backend, port, stack_file, pipe):
    stacks = open(stack_file, "w")
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    device = torch.device(kind, rank if backend == "nccl" else 0 if kind == "cuda" else None)

    def join(device):
        if kind == "cuda":
            torch.cuda.set_device(device)
        store = dist.TCPStore("127.0.0.1", port)
        # No `device_id`, so that a new NCCL group connects in its first call and not before.
        dist.init_process_group(backend, store=store, rank=rank, world_size=count)

    fn, args = join, ()
    while True:
        answer = _attempt(fn, device, args)
        healthy = _attempt(torch.get_device_module(kind).synchronize, device, ())
        if healthy.outcome == "failed":  # a CUDA error lasts as long as its process
            answer = Answer("broken", (answer if answer.outcome == "failed" else healthy).value)
        pipe.send(answer)
        fn, args = pipe.recv()


class Job:
    """Calls `fn(device, *args)` on every rank. `name` is a device type and a backend."""

    def __init__(self, name, folder):
        self.kind, self.backend = name.split("-")
        self.count = min(torch.cuda.device_count(), 4) if self.backend == "nccl" else 2
        self._folder, self._ranks, self._store, self._references = folder, [], None, {}

    def run(self, fn, *args):
        """Each rank's result. An error on any of them fails the test."""
        try:
            return self._call(fn, args)
        except RankError as error:
            failure = str(error)
        pytest.fail(failure, pytrace=False)

    def reference(self, fn, *args):
        """As `run`, for an `fn` that never calls statetree. It runs once for the same arguments.

        PyTorch supports little over gloo on a GPU, so there its failure skips the test.
        """
        if (fn, args) not in self._references:
            try:
                self._references[fn, args] = self._call(fn, args)
            except RankError as error:
                self._references[fn, args] = str(error)
        if not isinstance(found := self._references[fn, args], str):
            return found
        if (self.kind, self.backend) == ("cuda", "gloo"):
            pytest.skip(f"PyTorch itself fails here, before statetree is called: {_gist(found)}")
        pytest.fail(f"Before statetree was called, {found}", pytrace=False)

    def stop(self):
        for process, pipe in self._ranks:
            process.kill()
            process.join(GRACE)
            pipe.close()
        self._ranks, self._store = [], None

    def _call(self, fn, args):
        try:
            answers = self._start() if not self._ranks else []
            if started := all(answer.outcome == "passed" for answer in answers):
                for _, pipe in self._ranks:
                    pipe.send((fn, args))
                answers = self._answers(TIMEOUT)
        except BaseException:
            self.stop()
            raise
        endings = {(answer.outcome, answer.where) for answer in answers}
        if not started or len(endings) > 1 or answers[0].outcome in ("broken", "silent"):
            self.stop()
        for outcome in ("failed", "broken", "skipped", "silent"):
            for rank, answer in enumerate(answers):
                if answer.outcome == outcome == "skipped":
                    pytest.skip(answer.value)
                if answer.outcome == outcome:
                    raise RankError(f"rank {rank} of {self.count}:\n{answer.value}")
        return [answer.value for answer in answers]

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            args = rank, self.count, self.kind, self.backend, self._store.port, self._stack(rank)
            process = context.Process(target=_serve, args=(*args, theirs), daemon=True)
            process.start()
            theirs.close()
            self._ranks.append((process, ours))
        return self._answers(START)

    def _answers(self, timeout):
        answers, deadline = {}, time.monotonic() + timeout
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._ranks)}
        while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    answers[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    (process := self._ranks[rank][0]).join(GRACE)
                    died = f"Its process died with exit code {process.exitcode}."
                    answers[rank] = Answer("broken", self._last_frames(rank) + died)
                if answers[rank].outcome != "passed":
                    deadline = min(deadline, time.monotonic() + GRACE)
        for rank in waiting.values():
            os.kill(self._ranks[rank][0].pid, signal.SIGUSR1)
            time.sleep(0.2)
            answers[rank] = Answer("silent", self._last_frames(rank) + "It hung.")
        return [answers[rank] for rank in range(self.count)]

    def _stack(self, rank):
        return self._folder / f"stack-{rank}"

    def _last_frames(self, rank):
        """Where a rank was when it crashed or was asked, with the innermost call last."""
        lines = self._stack(rank).read_text().splitlines(True) if self._stack(rank).exists() else []
        return "".join(reversed([line for line in lines if line.startswith("  File")][:12]))


def _gist(failure):
    """The first line of a traceback's last exception."""
    lines = failure.strip().splitlines()
    frames = [at for at, line in enumerate(lines) if line.startswith("  File")] or [0]
    return next((x for x in lines[frames[-1] + 1 :] if x[:1].strip()), lines[-1])[:200]
