"""Imports point one way, and every package is installed."""

import ast
import tomllib
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parent.parent
LAYERS = ["sharding", "tree", "arrays", "plan", "store", "checkpoint", "view", "cli"]


def imports(file, statements):
    package = ".".join(file.relative_to(ROOT).parent.parts)
    for node in statements:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_each_layer_imports_only_those_before_it():
    wrong = []
    for at, layer in enumerate(LAYERS):
        for file in (ROOT / "statetree" / layer).glob("*.py"):
            later = tuple(f"statetree.{name}" for name in LAYERS[at + 1 :])
            found = imports(file, ast.parse(file.read_text()).body)
            wrong += [(f"{layer}/{file.name}", name) for name in found if name.startswith(later)]
    assert wrong == []


def test_the_core_imports_no_framework_and_no_bridge():
    for file in ROOT.glob("statetree/**/*.py"):
        for name in imports(file, ast.walk(ast.parse(file.read_text()))):
            assert not name.startswith(("torch.", "statetree.bridges")) and name != "torch", file


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = [*ROOT.glob("statetree/**/__init__.py"), *ROOT.glob("bridges/**/__init__.py")]
    found = [".".join(file.relative_to(ROOT).parent.parts) for file in folders]
    assert set(listed) == {name if "statetree" in name else f"statetree.{name}" for name in found}
