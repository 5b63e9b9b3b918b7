"""The coordination of a save among thousands of ranks, through a real TCPStore, at 1 ms a request.

The ranks repeat the rounds and messages of a real save of a small tree, and do no other work.
Rank 0 and the last rank are processes that run a whole `Call`. The rest are light: each has its
own connections and runs the real `Exchange`, but many take turns on one thread, with no heartbeat.
All share this machine with the store, so the time includes work that a cluster does side by side.
"""

import os
import resource
import statistics
import time
from collections import defaultdict, deque
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import statetree as st
from statetree.bridges.pytorch.process import TorchStore
from statetree.ranks import failures
from statetree.ranks.call import Call
from statetree.ranks.exchange import Exchange, Message
from statetree.ranks.world import TIMEOUT, World
from statetree.tree.values import Doc, dumps
from tests.ranks import free_port, on_ranks
from tests.saving.simulated import on_threads
from tests.stores import Client, connect, serve

from . import report

DELAY = 0.001
SIZES = (4096,)
LIGHT = 2  # processes that hold the light ranks
TARGET = 2.0


class Round(NamedTuple):
    message: Doc
    result: Doc


class Span(NamedTuple):
    began: float
    ended: float
    processor: float


def record(folder: str) -> dict[str, list[Round]]:
    """The rounds of a first and of a repeated save on two ranks."""
    messages: dict[int, list[Doc]] = defaultdict(list)
    results: dict[int, list[Doc]] = defaultdict(list)

    def gather(call: Call, message: Any = (), real: Any = Call.gather) -> Any:
        messages[call.world.rank].append(list(message))
        return real(call, message)

    def broadcast(call: Call, value: Doc = None, real: Any = Call.broadcast) -> Doc:
        results[call.world.rank].append(result := real(call, value))
        return result

    def save(rank: int) -> None:
        tree = {"w": st.Shard(np.ones(8), (16,), (8 * rank,)), "bias": np.ones(4), "step": 1}
        st.save(tree, f"{folder}/ckpt", overwrite=True)

    found = {}
    with mock.patch.multiple(Call, gather=gather, broadcast=broadcast):
        for name in ("first", "repeated"):
            on_threads(2, save)
            found[name] = list(map(Round, messages.pop(1), results.pop(1)))
    return found


class Distant(TorchStore):
    """Each request takes `DELAY` longer. A wait is two requests."""

    requests = 0

    @property
    def _store(self) -> Any:
        self.delay(1)
        return super()._store

    def wait(self, key: str) -> bytes:
        self.delay(1)
        value = super().wait(key)
        self.delay(1)
        return value

    def delay(self, requests: int) -> None:
        self.requests += requests
        time.sleep(requests * DELAY)


def whole_rank(world: World, rounds: list[Round], fails: bool) -> list[str]:
    """Each of these two gives the errors that its ranks got."""
    try:
        with Call(world, "save", TIMEOUT) as call:
            for each in rounds:
                if fails and each is rounds[-1] and not world.is_coordinator:
                    raise OSError("the disk is full")
                heard = call.gather(each.message)
                if heard is not None and len(heard) != len(world.ranks):
                    raise AssertionError("a message is missing")
                call.broadcast(each.result)
    except OSError as error:
        return [str(error)]
    return []


def light_ranks(worlds: list[World], rounds: list[Round]) -> list[str]:
    """Their delays would overlap, so each is slept once for all of them."""
    exchanges = list(map(Exchange, worlds))

    def enter(exchange: Exchange) -> None:
        exchange.send(Message(["save", f"machine-{exchange.world.rank // 8}", os.getpid()]))

    def result_of(exchange: Exchange) -> Any:
        return exchange.result_from(exchange.store.wait(exchange.awaited))

    time.sleep(5 * DELAY)
    for exchange in exchanges:
        exchange.join()
        enter(exchange)
    time.sleep(4 * DELAY * exchanges[0].is_early)
    waiting = deque(exchanges)
    while waiting:
        result = result_of(exchange := waiting.popleft())
        exchange.go_on(result)
        if result.moved_to:
            enter(exchange)
            waiting.append(exchange)
    errors = []
    for each in rounds:
        time.sleep(3 * DELAY)
        for exchange in exchanges:
            exchange.send(Message(each.message))
        results = list(map(result_of, exchanges))
        time.sleep(DELAY)
        for exchange, result in zip(exchanges, results, strict=True):
            if result.failure:
                errors.append(str(failures.from_json(result.failure)))
            elif result.value != each.result:
                raise AssertionError(f"expected {dumps(each.result)!r}, got {result}")
            else:
                exchange.go_on(result)
    time.sleep(DELAY)
    for exchange in exchanges:
        exchange.delete_own_keys()
        exchange.leave()
    return errors


def play(process: int, port: int, size: int, saves: list[tuple[list[Round], bool]]) -> Any:
    """Process 0 is the store, 1 is rank 0, 2 is the last rank, and the rest hold light ranks."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if most < 2 * size + 100:
        raise OSError(f"The store needs {2 * size + 100} open files, and `ulimit -Hn` is {most}.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * size + 100, most))
    # Kept on the function, since the store must outlast the others' last request.
    play.server = process == 0 and serve(port)  # type: ignore[attr-defined]
    shared, ranks = connect(port), tuple(range(size))
    mine = [(), ranks[:1], ranks[-1:], *(ranks[1 + i : -1 : LIGHT] for i in range(LIGHT))][process]
    clients = [Client(shared, rank, ranks, Distant if process < 3 else TorchStore) for rank in mine]
    worlds: list[Any] = [client.world for client in clients]

    def meet(name: str) -> None:
        if shared.add(f"{name}/count", 1) == 3 + LIGHT:
            shared.set(name, "all")
        shared.get(name)

    def act(rounds: list[Round], fails: bool) -> list[str]:
        if process < 3:
            return whole_rank(worlds[0], rounds, fails) if worlds else []
        return light_ranks(worlds, rounds)

    found = []
    for number, save in enumerate(saves):
        meet(f"start/{number}")
        requests = worlds[0].store.requests if process == 1 else 0
        began, processor = time.monotonic(), time.process_time()
        errors = act(*save)
        ended = time.monotonic()
        meet(f"end/{number}")
        requests = worlds[0].store.requests - requests if process == 1 else 0
        found.append((Span(began, ended, time.process_time() - processor), requests, errors))
    return found


def measure(size: int, recorded: dict[str, list[Round]], repeats: int) -> dict[str, list[float]]:
    """By case: seconds; the processor seconds of the store, rank 0 and the rest; its requests."""
    cases = {
        "A job's first save, which connects": [(recorded["first"], False)],
        "A repeated save": [(recorded["repeated"], False)] * repeats,
        "One rank fails, and all are told": [(recorded["repeated"], True)] * repeats,
    }
    saves = sum(cases.values(), [])
    by_process = on_ranks(3 + LIGHT, play, free_port(), size, saves, group=False, timeout=900)
    figures = []
    for (_, fails), outcomes in zip(saves, zip(*by_process, strict=True), strict=True):
        spans, requests, errors = zip(*outcomes, strict=True)
        if sum(errors, []) != [f"On rank {size - 1}: the disk is full"] * size * fails:
            raise AssertionError(f"the ranks got {set(sum(errors, []))}")
        seconds = max(x.ended for x in spans) - min(x.began for x in spans)
        store, first, *rest = (x.processor for x in spans)
        figures.append([seconds, store, first, sum(rest), requests[1]])
    rows = iter(figures)
    return {
        name: list(map(statistics.median, zip(*(next(rows) for _ in some), strict=True)))
        for name, some in cases.items()
    }


def run(folder: str, repeats: int) -> str:
    recorded, rows = record(folder), []
    for size in SIZES:
        found = measure(size, recorded, repeats)
        for name, (*seconds, requests) in found.items():
            rows.append([name, f"{size:,}", *(f"{x:.2f} s" for x in seconds), f"{requests:.0f}"])
    head = [
        "Coordination",
        "Ranks",
        "Time",
        "Processor: store",
        "Rank 0",
        "Other ranks",
        "Rank 0's requests",
    ]
    target = f"a save among {SIZES[-1]:,} ranks in under {TARGET:g} s"
    return report.table(head, rows) + report.missed_targets(
        [(target, found["A repeated save"][0] < TARGET)]
    )
