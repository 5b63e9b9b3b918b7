"""Ways to make a save slow or make it fail, and to damage what it wrote."""

import resource
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from statetree.storage.local import LocalFolder


@contextmanager
def before(owner, name, action, where=True):
    """Run `action()` before each call of `owner.name`, if `where` is true."""
    real = getattr(owner, name)

    def patched(*args, **kwargs):
        if where:
            action()
        return real(*args, **kwargs)

    with mock.patch.object(owner, name, patched):
        yield


@contextmanager
def writes_held(where=True):
    """No file is written until the block ends, or the event that it gives is set."""
    gate = threading.Event()
    with before(LocalFolder, "write", gate.wait, where):
        try:
            yield gate
        finally:
            gate.set()


@contextmanager
def file_size_limit(nbytes, where=True):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes if where else soft, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def flip_a_bit(checkpoint, pattern="arrays*/w/c/*"):
    """Damage the last file that matches."""
    file = max(file for file in Path(checkpoint).glob(pattern) if file.is_file())
    data = bytearray(file.read_bytes())
    data[len(data) // 2 if file.suffix == ".json" else 1] ^= 1
    file.write_bytes(data)


class Hooked:
    """An object with state, which calls a function when that is taken or given."""

    def __init__(self, on_save=None, on_load=None):
        self.on_save, self.on_load, self.value = on_save, on_load, 1

    def state_dict(self):
        if self.on_save:
            self.on_save()
        return {"value": self.value}

    def load_state_dict(self, state):
        if self.on_load:
            self.on_load()
        self.value = state["value"]
