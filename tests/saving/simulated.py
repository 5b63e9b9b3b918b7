"""Many ranks in one process: the planner by itself, and whole calls on a thread for each rank."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from statetree.ranks import world
from statetree.ranks.call import Call
from statetree.ranks.world import World
from statetree.saving.describe import describe, flatten_state, read_values
from statetree.saving.plan import describe_on_all_ranks, plan_save
from statetree.saving.variants import differences
from statetree.tree.codec import fill_in
from statetree.tree.values import dumps


def described(tree, rank):
    """The JSON of a rank's tree, and its description."""
    description = describe(state := flatten_state(tree, rank), is_alone=False)
    return fill_in(description.structure.template, read_values(description, state)), description


def messages(trees):
    """What each rank sends to rank 0."""
    found = [described(tree, rank) for rank, tree in enumerate(trees)]
    (base, first), sent = found[0], []
    for doc, mine in found:
        nodes, leaves = differences(base, doc)
        forms = {name: form for name, form in mine.forms.items() if name not in first.forms}
        sent.append(json.loads(dumps([[nodes, forms], leaves])))
    return sent


def plan(trees, memory=1 << 27):
    """Each rank's plan. Replicas are not compared."""

    def plan_of(rank):
        with Call(world.find_world(), "plan", 60) as call:
            mine = describe_on_all_ranks(call, trees[rank], memory)
            return plan_save(call, mine, "auto", memory, "check")

    with mock.patch("statetree.saving.plan._compare_replicas", return_value=set()):
        return on_threads(len(trees), plan_of)


class Store:
    def __init__(self):
        self.values, self.changed = {}, threading.Condition()
        self.peek, self.put = self.values.get, self.values.update

    def _update(self, key, change):
        with self.changed:
            self.values[key] = value = change(self.values.get(key, b""))
            self.changed.notify_all()
            return value

    def wait(self, key):
        with self.changed:
            return self.changed.wait_for(lambda: self.values.get(key))

    def append(self, key, value):
        self._update(key, lambda old: old + value)

    def compare_set(self, key, expected, value):
        return self._update(key, lambda old: value if old == expected else old)

    def add(self, key, amount):
        return self._update(key, lambda old: (old or 0) + amount)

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
