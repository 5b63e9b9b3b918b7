"""The public names and signatures. `public.txt` only gains names and optional arguments."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
import typer.main

import statetree as st
from statetree import cli

BRIDGES = ["plain", "fsdp1", "fsdp2", "dcp"]
BRIDGES += ["trainers.lightning", "trainers.fabric", "trainers.accelerate"]
BRIDGES += ["trainers.transformers"]
MEMBERS = {
    "Run": "save restore wait steps latest best open path follow pin unpin history should_stop",
    "ModelState": "trainable",
    "Mesh": "axis_names ranks shape",
    "NamedSharding": "boxes",
    "FlatSharding": "boxes",
    "BoxSharding": "boxes",
}


def line(name, obj):
    # Strategies and trainers take their library's arguments, and only `open` makes the last two.
    if isinstance(obj, property) or name.endswith(
        ("Strategy", "Trainer", "Checkpoint", "LazyArray")
    ):
        return name
    try:
        found = inspect.signature(obj)
    except (TypeError, ValueError):
        return name
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return re.sub(r"<object .*?>", "...", f"{name}{inspect.Signature(bare)}")


def surface():
    modules = {"st": st, "st.tree": st.tree, "st.plot": st.plot}
    modules |= {name: import_module(f"statetree.bridges.{name}") for name in BRIDGES}
    for prefix, module in modules.items():
        yield from (line(f"{prefix}.{name}", getattr(module, name)) for name in module.__all__)
    for owner, names in MEMBERS.items():
        cls = getattr(st, owner)
        yield from (line(f"st.{owner}.{name}", getattr(cls, name)) for name in names.split())
    for name, command in typer.main.get_command(cli.app).commands.items():
        yield " ".join(["statetree", name, *(each.opts[0] for each in command.params)])


def test_the_public_surface_is_the_released_one():
    pinned = Path(__file__).with_name("public.txt").read_text().splitlines()
    assert list(surface()) == pinned


def test_there_are_at_most_31_names_and_the_reference_has_them_all():
    assert len(st.__all__) <= 31
    page = (Path(__file__).parent.parent / "docs/api.md").read_text().splitlines()
    names = [f"statetree.{name}" for name in st.__all__] + [f"bridges.{name}" for name in BRIDGES]
    assert [name for name in names if f"::: {name}" not in page] == []


def test_an_editor_completes_an_opened_checkpoint():
    jedi = pytest.importorskip("jedi")
    project = jedi.Project(Path(st.__file__).parent.parent)
    script = jedi.Script("import statetree as st\nst.open('p').", project=project)
    assert {"metadata", "path", "zarr", "keys"} <= {found.name for found in script.complete()}
