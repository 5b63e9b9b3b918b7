"""Real Chromium, driven by Playwright and kept off the network."""

import os
import shutil
import subprocess
from contextlib import contextmanager

from tests.s3 import unavailable

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-proxy-server",
]


def find():
    """The path of Chromium. Debian's is installed on first use where that is allowed."""
    found = shutil.which("chromium") or shutil.which("chromium-browser")
    if not found and shutil.which("apt-get") and os.geteuid() == 0:
        apt = ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=120"]
        environ = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        for command in (["update"], ["install", "-y", "--no-install-recommends", "chromium"]):
            subprocess.run(apt + command, env=environ, capture_output=True)
        found = shutil.which("chromium")
    return found or unavailable("Chromium is not on PATH, and installing it needs apt-get and root")


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    executable = find()
    with sync_playwright() as playwright:
        with playwright.chromium.launch(executable_path=executable, args=_OFFLINE) as browser:
            yield browser
