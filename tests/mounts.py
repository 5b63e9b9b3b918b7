"""Real FUSE mounts of the S3 server, by rclone. Each has its own caches, as a machine would."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.s3 import KEY, REGION, SECRET, Unavailable, install, unavailable


@contextmanager
def mounted(endpoint, url, folder, *flags):
    """Show the objects under `url` at `folder`. The test is skipped where FUSE is not allowed."""
    if not (shutil.which("fusermount3") and os.access("/dev/fuse", os.R_OK | os.W_OK)):
        pytest.skip("a mount needs /dev/fuse and fusermount3")
    try:
        rclone = install("rclone", "rclone")
    except Unavailable as reason:
        unavailable(reason)
    folder.mkdir()
    command = [rclone, "mount", f":s3:{url.removeprefix('s3://')}", folder, "--config", os.devnull]
    command += ["--s3-provider=SeaweedFS", f"--s3-endpoint={endpoint}", f"--s3-region={REGION}"]
    command += [f"--s3-access-key-id={KEY}", f"--s3-secret-access-key={SECRET}"]
    command += ["--s3-env-auth=false", "--s3-no-check-bucket", f"--cache-dir={folder}.cache"]
    if setpriv := shutil.which("setpriv"):  # so that it unmounts even if this process is killed
        command = [setpriv, "--pdeathsig", "TERM", *command]
    environ = {"PATH": os.environ["PATH"], "HOME": str(folder.parent)}
    with open(f"{folder}.log", "w+") as log:
        process = subprocess.Popen([*command, *flags], env=environ, stderr=log)
        try:
            deadline = time.monotonic() + 60
            while not os.path.ismount(folder):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    assert "fusermount" in (said := log.read()), said
                    pytest.skip(f"this machine refuses a FUSE mount: {said[-300:]}")
                time.sleep(0.05)
            yield folder
        finally:
            subprocess.run(["fusermount3", "-uz", folder], capture_output=True)
            process.kill()
            process.wait()
