"""A small checkpoint with every way of storing an array, and ways to compare and damage one."""

import json
import os
from pathlib import Path

import numpy as np

import statetree as st
from statetree.format import form
from statetree.format.objects import crc32c
from statetree.storage.folder import locate

LAYOUTS = ["directory", "packed"]
ARRAYS = ["rows", "twin", "columns", "flat", "shared", "deep/zeros", "deep/mask"]


def whole(seed):
    """The tree that the ranks save together. Each seed gives other values in the same shapes."""
    random = np.random.default_rng(seed)
    return {
        "rows": random.random((37, 12), "float32"),
        "twin": random.random((37, 12), "float32"),
        "columns": random.integers(1 << 40, size=(7, 20)),
        "flat": random.random((9, 23)),
        "shared": random.random((5, 9, 31)).astype("float16"),
        "deep": {"zeros": np.zeros(300, "int32"), "mask": random.random(50) < 0.5},
        "scalar": np.array(seed, "float32"),
        "seed": seed,
    }


def share(seed, rank, count):
    """What `rank` of `count` holds of `whole(seed)`."""
    tree, mesh = whole(seed), st.Mesh({"dp": count})
    for name, partition in {"rows": ["dp"], "twin": ["dp"], "columns": [None, "dp"]}.items():
        array, sharding = tree[name], st.NamedSharding(mesh, st.P(*partition))
        (box,) = sharding.boxes(array.shape, rank)
        data = array[tuple(map(slice, box.offset, box.stop))]
        tree[name] = st.Shard(data, array.shape, box.offset, sharding=sharding)
    array = tree["flat"]
    start, stop = (array.size * r * r // count**2 for r in (rank, rank + 1))
    tree["flat"] = st.Shard(array.ravel()[start:stop], array.shape, start)
    return tree


def use_tiny_chunks():
    """Give small arrays several objects of several chunks. For a process that is about to end."""
    form.CHUNK, form.OBJECT = 300, 1200


def flattened(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {k: v for key in tree for k, v in flattened(tree[key], f"{prefix}{key}/").items()}


def bits(leaf):
    leaf = np.asarray(leaf)
    return leaf.dtype, leaf.shape, leaf.tobytes()


def same(found, expected):
    found, expected = flattened(found), flattened(expected)
    return list(found) == list(expected) and all(bits(found[k]) == bits(expected[k]) for k in found)


def files(folder):
    """The files under `folder`, relative to it."""
    found = (Path(top, name) for top, _, names in os.walk(folder) for name in names)
    return sorted(str(file.relative_to(folder)) for file in found)


def top_level(path):
    """The names in a folder. In a bucket they come from its keys: SeaweedFS lists empty folders."""
    folder = locate(path)
    return folder._names_of_all_keys() if "://" in str(path) else folder.names()


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files(folder)}


def flip(file, bit):
    data = bytearray(file.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    file.write_bytes(data)


def manifest_of(folder):
    return json.loads((folder / "statetree.json").read_bytes())


def sealed(doc):
    """A manifest with a checksum that holds, as anyone can make one. `doc` may be JSON text."""
    if not isinstance(doc, str):
        doc = json.dumps({**doc, "crc32c": "0" * 8}, separators=(",", ":"))
    data = doc.encode()
    return data.replace(b'"crc32c":"00000000"', b'"crc32c":"%08x"' % crc32c(data), 1)
