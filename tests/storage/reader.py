"""A reader of formats 1 and 2 that follows docs/format.md and uses nothing of statetree.

It gives dicts, lists and NumPy arrays, and leaves other tagged values as they are written.
"""

import base64
import json
import struct
from hashlib import blake2b
from math import prod

import ml_dtypes
import numpy as np
from google_crc32c import value as crc32c
from xxhash import xxh3_128_hexdigest


def ceil(a, b):
    return -(-a // b)


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def rank_set(pairs):
    return {rank for pair in pairs for rank in range(*pair)}


def checked(file):
    """The JSON in a file that holds its own checksum."""
    data = file.read_bytes()
    doc = json.loads(data)
    blank = data.replace(f'"crc32c":"{doc["crc32c"]}"'.encode(), b'"crc32c":"00000000"', 1)
    assert crc32c(blank) == int(doc["crc32c"], 16)
    return doc


def read(path):
    manifest = checked(path / "statetree.json")
    assert (manifest["format"], manifest["version"]) in [("statetree", 1), ("statetree", 2)]
    arrays = [Array(path, manifest, entry).read() for entry in manifest["arrays"]]

    def tree(doc):
        if isinstance(doc, list):
            return [tree(item) for item in doc]
        if not isinstance(doc, dict) or "value" in doc:
            return doc
        if doc["type"] == "array":
            return arrays[doc["number"]]
        items = tree(doc["items"])
        if doc["type"] == "ranks":
            return [None if i is None else items[i] for i in doc["which"]]
        if "keys" not in doc:
            return items
        keys = [json.dumps(key) if isinstance(key, dict) else key for key in doc["keys"]]
        return dict(zip(keys, items, strict=True))

    return tree(manifest["tree"])


def places(mesh):
    """Each rank with its coordinates."""
    for n, place in enumerate(np.ndindex(*mesh["shape"])):
        rank = (
            mesh["ranks"][n] if "ranks" in mesh else mesh["first"] + np.dot(place, mesh["strides"])
        )
        yield int(rank), place


def shards(sharding, shape):
    """Each rank with an offset and a shape that it holds."""
    if sharding["type"] == "boxes":
        yield from ((rank, *box) for rank, boxes in sharding["boxes"] for box in boxes)
        return
    mesh = sharding["mesh"]
    for rank, place in places(mesh):
        if sharding["type"] == "flat":
            at = place[-1] * sharding["length"] - sharding["start"]
            start, stop = np.clip([at, at + sharding["length"]], 0, prod(shape)).tolist()
            yield rank, [start], [stop - start]
            continue
        offset, size = [0] * len(shape), list(shape)
        for axis, names in enumerate(sharding["partition"]):
            for by in map(mesh["axes"].index, names):
                step = ceil(size[axis], mesh["shape"][by])
                skip = min(place[by] * step, size[axis])
                offset[axis], size[axis] = offset[axis] + skip, min(step, size[axis] - skip)
        yield rank, offset, size


def fitted(shape, object, chunk):
    counts = ceil(np.array(shape), np.array(chunk))
    even = ceil(np.array(shape), counts)
    return np.minimum(np.array(object) // chunk, counts) * even, even


def span(offset, shape):
    return tuple(slice(at, at + n) for at, n in zip(offset, shape, strict=True))


class Array:
    def __init__(self, path, manifest, entry):
        self.folder, self.manifest, self.entry = path / manifest["folder"], manifest, entry
        self.form = manifest["forms"][entry["form"]]

    def read(self):
        form, shape, dtype = self.form, self.form["shape"], dtype_of(self.form["dtype"])
        if "data" in self.entry:
            return np.frombuffer(base64.b64decode(self.entry["data"]), dtype).reshape(shape)
        ranks, regions = rank_set(form["ranks"]), {}
        sharding = form["sharding"] if form["split"] else None
        held = (
            shards(sharding, shape) if sharding else ((r, [0] * len(shape), shape) for r in ranks)
        )
        for rank, offset, size in sorted(held):
            if prod(size) and rank in ranks:
                regions.setdefault((tuple(offset), tuple(size)), []).append(rank)
        flat = sharding and (sharding["type"] == "flat" or sharding.get("flat"))
        values = np.empty(prod(shape) if flat else shape, dtype)
        for (offset, size), holders in regions.items():
            if form["pieces"]:
                values[span(offset, size)] = self.piece(offset, size, holders)
            else:
                self.fill(values, "", form["object"], form["chunk"], offset, size, holders)
        return values.reshape(shape)

    def piece(self, offset, size, holders):
        form, name = self.form, "/" + "_".join(map(str, offset))

        def part(name, shape, dtype, object, chunk):
            values = np.empty(shape, dtype_of(dtype))
            self.fill(values, name, *fitted(shape, object, chunk), [0] * len(shape), shape, holders)
            return values

        coded = holders[0] in rank_set(form.get("coded", []))
        if not coded or list(offset) in form.get("plain", []):
            return part(name, size, form["dtype"], form["object"], form["chunk"])
        bits, block, table = (form["coding"][field] for field in ("bits", "block", "table"))
        blocks, grid = ceil(prod(size), block), ([prod(form["object"])], [prod(form["chunk"])])
        dtype = "uint8" if table else "float8_e4m3fn"
        codes = part(f"{name}/codes", [blocks * block * bits // 8], dtype, *grid)
        scales = part(f"{name}/scales", [blocks], "float32", *grid)
        if bits == 4:
            codes = np.column_stack([codes // 16, codes % 16]).ravel()
        numbers = np.frombuffer(base64.b64decode(table), "<f4")[codes] if table else codes
        return (numbers.astype("float32") * scales.repeat(block))[: prod(size)].reshape(size)

    def fill(self, values, name, object, chunk, offset, size, holders):
        """Read the objects of one region into `values`, which is the whole Zarr array."""
        first = np.array(offset) // object
        for n, step in enumerate(np.ndindex(*ceil(np.add(offset, size), object) - first)):
            key = f"{self.entry['key']}{name}/c/" + "/".join(map(str, first + step))
            writer = holders[(self.entry.get("first", 0) + n) % len(holders)]
            data, origin = self.object(key, writer)
            digest = blake2b(f"{origin}/{key}".encode(), digest_size=8).digest()
            held = values[span((first + step) * object, object)]
            length = int(prod(chunk)) * values.itemsize
            for number, cell in enumerate(np.ndindex(*ceil(np.array(held.shape), chunk))):
                body, crc, stamp = struct.unpack_from(f"<{length}sIQ", data, number * (length + 12))
                assert crc == crc32c(body)
                assert stamp == (int.from_bytes(digest, "little") + number * 2**32 + crc) % 2**64
                target = held[span(np.multiply(cell, chunk), chunk)]
                stored = np.frombuffer(body, values.dtype).reshape(chunk)
                target[...] = stored[tuple(map(slice, target.shape))]
            if self.manifest["version"] == 2:
                shapes = (list(map(int, shape)) for shape in (held.shape, object, chunk))
                heading = json.dumps([values.dtype.name, *shapes], separators=(",", ":"))
                assert origin == xxh3_128_hexdigest(heading.encode() + held.tobytes())

    def object(self, key, writer):
        """The object's bytes, in a pack with whatever follows them, and its stamps' origin."""
        origin = self.manifest["id"]
        if self.manifest["version"] == 2:
            index = checked(self.folder / f"__index/{writer}")
            assert index["id"] == origin
            origin, *place = index["objects"][key]
        if self.manifest["layout"] == "directory":
            return (self.folder / key).read_bytes(), origin
        if self.manifest["version"] == 1:
            place = json.loads((self.folder / f"packs/{writer}/index").read_bytes())[key]
        return (self.folder / f"packs/{writer}/{place[0]}").read_bytes()[place[1] :], origin
