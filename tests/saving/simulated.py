"""Many ranks in one process: the planner by itself, and whole calls on a thread for each rank."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from statetree.ranks import world
from statetree.ranks.world import World
from statetree.saving import delta
from statetree.saving.describe import describe
from statetree.saving.merge import merge
from statetree.saving.writes import deal
from statetree.tree.values import dumps


def messages(trees):
    """Rank 0's description, and what each rank sends to it."""
    described = [describe(tree, rank, compare=True) for rank, tree in enumerate(trees)]
    base, sent = described[0], []
    for mine in described:
        nodes, leaves = delta.diff(base.tree, mine.tree)
        forms = {name: form for name, form in mine.forms.items() if name not in base.forms}
        sent.append(json.loads(dumps([[nodes, forms], leaves])))
    return base, sent


def plan(trees, memory=1 << 27):
    """The checkpoint's tree and its arrays, dealt out to the ranks."""
    (base, sent), ranks = messages(trees), range(len(trees))
    tree, entries = merge(*delta.variants(base.tree, base.forms, sent, ranks), ranks)
    deal(entries, memory)
    return tree, entries


class Store:
    def __init__(self):
        self.values, self.lock = {}, threading.Lock()
        self.put, self.peek = self.values.__setitem__, self.values.get
        self.claim = self.values.setdefault

    def get(self, keys):
        return [self.values[key] for key in keys]

    def add(self, key, amount):
        with self.lock:
            self.values[key] = total = self.values.get(key, 0) + amount
            return total

    def delete(self, key):
        self.values.pop(key, None)


def on_threads(count, fn):
    """The results of `fn(rank)` on `count` ranks that are threads; raises the first error."""
    store, mine = Store(), threading.local()

    def run(rank):
        mine.world = World(rank, tuple(range(count)), store)
        return fn(rank)

    with mock.patch.object(world, "distributed", lambda group=None: mine.world):
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(run, range(count)))
