"""Programs that are not Python packages: use the machine's, else install Debian's."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.servers import environment

AS_ROOT = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]


def cache():
    return environment("dev").parent


def uv():
    """The one that built the environments."""
    return max(cache().glob("uv-*/bin/uv"), key=os.path.getmtime)


@contextlib.contextmanager
def _apt():
    """Fresh package lists, which no other suite replaces until the block ends."""
    with open(cache() / "apt.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _apt_get("update")
        yield


def _apt_get(*arguments):
    command = [*AS_ROOT, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    subprocess.run([*command, "-o", "DPkg::Lock::Timeout=300", *arguments], check=True)


def debian_mirror():
    """Where this machine's apt gets Debian."""
    query = ["apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian"]
    with _apt():
        mirrors = subprocess.check_output(query, text=True).split()
    if not mirrors:
        raise RuntimeError("apt has no Debian mirror here. Run this suite on Debian.")
    return mirrors[0]


def installed(program, *packages):
    """For packages that bring no service, and many libraries."""
    if not shutil.which(program):
        with _apt():
            _apt_get("install", "--yes", "--no-install-recommends", *packages)
    return shutil.which(program)


def unpacked(program, package):
    """For a package that would start a service if it were installed."""
    if found := shutil.which(program):
        return found
    folder = cache() / f"debian-{package}"
    if not folder.exists():
        with _apt(), tempfile.TemporaryDirectory(dir=cache()) as scratch:
            subprocess.run(["apt-get", "-qq", "download", package], cwd=scratch, check=True)
            (deb,) = Path(scratch).glob("*.deb")
            subprocess.run(["dpkg", "--extract", deb, Path(scratch, "files")], check=True)
            Path(scratch, "files").rename(folder)
    return str(folder / "usr/bin" / program)
