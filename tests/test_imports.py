"""Imports point one way, inside functions too, and every package is installed."""

import ast
import tomllib
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parent.parent
ORDER = "errors interrupts late progress sharding tree arrays live ranks format storage"
ORDER = [
    *ORDER.split(),
    "saving",
    "restoring",
    "run",
    "view",
    "extend",
    "cli",
    "__main__",
    "__init__",
]


def imports(file):
    parts = file.relative_to(ROOT).parent.parts
    package = ".".join(parts if parts[0] == "statetree" else ("statetree", *parts))
    module = ast.parse(file.read_text())
    # What only annotations use is never imported.
    run = [n for n in module.body if not ast.unparse(n).startswith("if TYPE_CHECKING")]
    for node in (inner for statement in run for inner in ast.walk(statement)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_each_package_imports_only_those_before_it():
    wrong = []
    for file in ROOT.glob("statetree/**/*.py"):
        place = ORDER.index(file.relative_to(ROOT).parts[1].removesuffix(".py"))
        ours = (name for name in imports(file) if name.startswith("statetree."))
        wrong += [
            (file.name, name)
            for name in ours
            if name != "statetree.__version__" and ORDER.index(name.split(".")[1]) > place
        ]
    assert wrong == []


def test_only_the_late_lookup_imports_our_modules_by_name():
    users = [f for f in ROOT.glob("statetree/**/*.py") if "import_module" in f.read_text()]
    assert [file.name for file in users] == ["late.py"]


def test_the_core_imports_no_framework():
    for file in ROOT.glob("statetree/**/*.py"):
        assert not {"torch", "jax"} & {name.split(".")[0] for name in imports(file)}, file


def test_the_bridges_import_one_module_of_the_core():
    allowed = "statetree.extend.", "statetree.bridges."
    for file in ROOT.glob("bridges/**/*.py"):
        ours = [name for name in imports(file) if name.startswith("statetree.")]
        assert [name for name in ours if not name.startswith(allowed)] == [], file


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = [*ROOT.glob("statetree/**/__init__.py"), *ROOT.glob("bridges/**/__init__.py")]
    found = [".".join(file.relative_to(ROOT).parent.parts) for file in folders]
    assert set(listed) == {name if "statetree" in name else f"statetree.{name}" for name in found}
