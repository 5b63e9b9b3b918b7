"""Checkpoints that each format's first release wrote, and what is in them. They must open for ever.

`write` made the archives, and `digests.json` from PyTorch's and torchao's own values. Never write
them again: a later format adds its own beside them.
"""

import datetime
import json
import pathlib
import shutil
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from hashlib import sha256

import ml_dtypes
import numpy as np

import statetree as st
from tests.storage.samples import LAYOUTS, share, use_tiny_chunks

HERE = pathlib.Path(__file__).parent
METADATA = {"note": "golden", "loss": 0.25}
DTYPES = ["bool", "float16", "float32", "float64", "complex64", "complex128", "bfloat16"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES += [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
KEYS = [1, "1", "a/b", "..", "", "zarr.json", "W", "w", "x" * 300, "模型", (1, "a")]
Point = namedtuple("Point", "x y")


def values():
    import torch

    return [
        *(None, True, 7, -(1 << 70), 0.1, -0.0, float("nan"), float("-inf"), 1 - 2j),
        *("é", "\ud83d\ude00", b"\0\xff", bytearray(b"a"), range(1, 9, 2)),
        *(Fraction(1, 3), Decimal("1.10"), {1}, frozenset({"a"}), (1, [2]), [], {}),
        *(deque([1], 3), Counter("aab"), OrderedDict(b=1, a=2), defaultdict(list, a=[1])),
        *(pathlib.Path("a/b"), pathlib.PurePosixPath("/a"), pathlib.PureWindowsPath("c:/a")),
        *(datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), datetime.date(2020, 1, 2)),
        *(datetime.time(1, 2, 3), datetime.timedelta(1, 2, 3)),
        *(np.dtype("int16"), np.float32, np.float32(0.1), np.str_("a"), ml_dtypes.bfloat16(1.5)),
        *(torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])),
    ]


def arrays():
    numbers = np.array([[1, 2], [4, 8]])
    return {
        "dtypes": {name: numbers.astype(getattr(ml_dtypes, name, name)) for name in DTYPES},
        "keys": {key: np.full(2, i) for i, key in enumerate(KEYS)},
        "empty": np.zeros((0, 3), "float32"),
        "fsdp1": np.arange(12.0).reshape(3, 4),
    }


def trainer(kind=None, wrap=lambda model: model, sizes=(3, 4)):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(*sizes), torch.nn.Linear(*sizes[::-1]))
    model.register_buffer("count", torch.tensor([3, 4]))
    model = wrap(model)
    optim = (kind or torch.optim.AdamW)(model[0].parameters(), lr=0.01)
    return {"model": model, "optim": optim, "sched": torch.optim.lr_scheduler.StepLR(optim, 2)}


def digest(array):
    return sha256(np.asarray(array).tobytes()).hexdigest()


def write(rank, folder, version):
    """To be run on two ranks. Format 2's checkpoint shares all but one array with its base."""
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torchao.optim import AdamW4bit, AdamW8bit, AdamWFp8

    def whole(tensor):
        local = tensor.detach().to_local()
        parts = [None, None]
        dist.all_gather_object(parts, local if type(local) is torch.Tensor else local.dequantize())
        return digest(torch.cat(parts))

    tree, digests = {"sample": share(0, rank, 2), "values": values(), **arrays()}, {}
    flat = st.FlatSharding(st.Mesh({"dp": 2}), 8, 3)
    start, stop = [(0, 5), (5, 12)][rank]
    tree["fsdp1"] = st.Shard(tree["fsdp1"].ravel()[start:stop], (3, 4), start, sharding=flat)
    tree["tied"], tree["point"] = tree["dtypes"]["int8"], Point(1, np.arange(2))
    tree["own"] = st.PerRank({"position": rank, "array": np.arange(3 + rank)})
    tree["loss"] = rank / 2
    for kind in (torch.optim.AdamW, AdamW8bit, AdamW4bit, AdamWFp8):
        name, sizes = kind.__name__, (3, 4) if kind is torch.optim.AdamW else (64, 128)
        live = trainer(kind, fully_shard, sizes)
        for _ in range(3):
            live["model"](torch.randn(2, sizes[0])).square().sum().backward()
            live["optim"].step()
            live["sched"].step()
        weight = live["model"][0].weight
        for moment in ("exp_avg", "exp_avg_sq"):
            digests[f"{name}/{moment}"] = whole(live["optim"].state[weight][moment])
        if kind is torch.optim.AdamW:
            tree[name], digests["weight"] = live, whole(weight)
        else:
            tree[name] = {"optim": st.capture(live)["optim"]}
    use_tiny_chunks()
    for layout in LAYOUTS:
        base = folder / f"base-{layout}" if version == 2 else None
        if base:
            st.save(tree | {"point": Point(1, np.ones(2, int))}, base, layout=layout, base=base)
        st.save(tree, folder / layout, layout=layout, metadata=METADATA, base=base)
        if rank == 0:
            shutil.make_archive(HERE / f"format{version}-{layout}", "gztar", folder / layout)
            (HERE / "digests.json").write_text(json.dumps(digests, indent=1) + "\n")


def unpack(layout, folder, version=1):
    shutil.unpack_archive(HERE / f"format{version}-{layout}.tar.gz", folder, filter="data")
    return folder
