"""Downloads the wheels that `make test-gpu` may need on a machine without a network.

This file uses only the standard library, since it runs before anything is installed.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
NEEDS = [*PYPROJECT["project"]["dependencies"], "hypothesis", "pytest", "pytest-timeout", "torchao"]


def platform_tags(platform):
    """pip takes a tag literally, but a wheel for an older glibc serves as well."""
    if not (match := re.fullmatch(r"manylinux_2_(\d+)_(\w+)", platform)):
        return [platform]
    older = [f"manylinux_2_{n}_{match[2]}" for n in range(int(match[1]), 4, -1)]
    return [*older, f"manylinux2014_{match[2]}"]


def install_missing(wheels, target, environ):
    """Installs into `target` what this Python lacks or has too old, and gives the names.

    A plain `pip install --target` would ignore what is installed, so pip is asked first.
    """
    # A pip that runs from its wheel also serves an environment that has none.
    pip = [f"{wheel}/pip" for wheel in wheels.glob("pip-*.whl")][:1] or ["-m", "pip"]
    install = [sys.executable, *pip, "--isolated", "install", "--quiet", "--no-index"]
    install += ["--no-cache-dir", "--disable-pip-version-check", "--find-links", str(wheels)]

    def run(*arguments):
        done = subprocess.run(
            [*install, *arguments],
            env=environ | {"PIP_CONFIG_FILE": os.devnull},
            capture_output=True,
            text=True,
            timeout=45,
        )
        if done.returncode:
            version = "{}.{}".format(*sys.version_info)
            sys.exit(
                f"{done.stderr}\nThis Python lacks a package, and {wheels} does not supply it. "
                f"Where there is a network, run `make gpu-wheels GPU_PYTHON_VERSION={version}`."
            )

    run("--dry-run", "--report", plan := str(target.parent / "plan.json"), *NEEDS)
    missing = [item["metadata"] for item in json.loads(Path(plan).read_text())["install"]]
    names = sorted(f"{item['name']}=={item['version']}" for item in missing)
    if names:
        run("--no-deps", "--no-compile", "--target", str(target), *names)
    return names


def main():
    parser = argparse.ArgumentParser("make gpu-wheels", description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    for option in ("--python-version", "--platform", "--pins"):
        parser.add_argument(option, required=True)
    options = parser.parse_args()
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    download += ["--python-version", options.python_version]
    download += [f"--platform={tag}" for tag in platform_tags(options.platform)]
    download += ["--constraint", options.pins] if options.pins else []
    # pip would judge a marker by this Python, not by the one that the wheels are for.
    needs = [need.partition(";")[0] for need in NEEDS]
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as new:
        if subprocess.run([*download, "--dest", new, *needs, "pip"]).returncode:
            sys.exit("pip could not download the wheels.")
        for wheel in options.folder.glob("*.whl"):
            wheel.unlink()
        for wheel in Path(new).glob("*.whl"):
            if not wheel.name.startswith(("numpy-", "torch-")):  # the machine's own are under test
                wheel.rename(options.folder / wheel.name)
    sizes = [wheel.stat().st_size for wheel in options.folder.glob("*.whl")]
    print(f"{options.folder}: {len(sizes)} wheels, {sum(sizes) / (1 << 20):.0f} MiB")


if __name__ == "__main__":
    main()
