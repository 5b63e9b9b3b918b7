"""A real TCPStore, ranks of it that are only threads, and a relay that records their requests."""

import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from statetree.bridges.pytorch.process import TorchStore
from statetree.ranks.world import World

# The requests of TCPStore's protocol, in the order of their codes, with their fields: a number of
# 4 or 8 bytes, a string (s), or a count and that many strings (*) or pairs of strings (&).
REQUESTS = [
    *[("validate", "4"), ("set", "ss"), ("compare_set", "sss"), ("get", "s"), ("add", "s8")],
    *[("check", "*"), ("wait", "*"), ("num_keys", ""), ("delete", "s"), ("append", "ss")],
    *[("multi_get", "*"), ("multi_set", "&"), ("cancel_wait", ""), ("ping", "4")],
]


def serve(port=0, **options):
    return dist.TCPStore("127.0.0.1", port, None, True, wait_for_workers=False, **options)


def connect(port):
    return dist.TCPStore("127.0.0.1", port, None, False, timedelta(seconds=600), False)


class Client:
    """A rank with its own connections to the server of `shared`. They last as long as this does."""

    def __init__(self, shared, rank, ranks, kind=TorchStore):
        self.world = World(rank, ranks, kind(shared, self, "test/"))


def in_threads(clients, fn):
    """For each client, the result of `fn(world)`, or the exception that it raised."""
    with ThreadPoolExecutor(len(clients)) as pool:
        futures = [pool.submit(fn, client.world) for client in clients]
    return [future.exception() or future.result() for future in futures]


class Request(NamedTuple):
    name: str
    nbytes: int
    time: float


class Relay:
    """Passes the connections to its `port` on to the store's, and lists what they ask."""

    def __init__(self, store_port):
        self.requests, self._store_port = [], store_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port, self._sockets = self._listener.getsockname()[1], [self._listener]
        self._threads = []
        self._start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
        for thread in self._threads:
            thread.join()

    def _start(self, target, *args):
        def run():
            with suppress(OSError, EOFError):
                target(*args)

        (thread := threading.Thread(target=run, daemon=True)).start()
        self._threads.append(thread)

    def _accept(self):
        while True:
            client = self._listener.accept()[0]
            store = socket.create_connection(("127.0.0.1", self._store_port))
            for each in (client, store):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.append(each)
            self._start(self._pass_requests, client, store)
            self._start(self._pass_replies, store, client)

    def _pass_replies(self, store, client):
        while data := store.recv(1 << 16):
            client.sendall(data)
        client.shutdown(socket.SHUT_RDWR)

    def _pass_requests(self, client, store):
        request = bytearray()

        def take(size):
            if len(data := client.recv(size, socket.MSG_WAITALL) if size else b"") < size:
                raise EOFError
            request.extend(data)
            return data

        def number():
            return struct.unpack("Q", take(8))[0]

        while True:
            name, fields = REQUESTS[take(1)[0]]
            for field in fields:
                if field.isdigit():
                    take(int(field))
                    continue
                for _ in range(1 if field == "s" else number() * (1 + (field == "&"))):
                    take(number())
            self.requests.append(Request(name, len(request), time.monotonic()))
            store.sendall(request)
            request.clear()
