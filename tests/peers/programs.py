"""Programs that are not Python packages: use the machine's, else install Debian's."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.servers import environment


def cache():
    return environment("dev").parent


def uv():
    """The one that built the environments."""
    return max(cache().glob("uv-*/bin/uv"), key=os.path.getmtime)


def _apt(*arguments):
    sudo = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
    command = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    with open(cache() / "apt.lock", "w") as lock:  # another suite may be installing
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run([*command, "-o", "DPkg::Lock::Timeout=300", *arguments], check=True)


def installed(program, *packages):
    """For packages that bring no service, and many libraries."""
    if not shutil.which(program):
        _apt("update")
        _apt("install", "--yes", "--no-install-recommends", *packages)
    return shutil.which(program)


def unpacked(program, package):
    """For a package that would start a service if it were installed."""
    if found := shutil.which(program):
        return found
    folder = cache() / f"debian-{package}"
    if not folder.exists():
        _apt("update")
        with tempfile.TemporaryDirectory(dir=cache()) as scratch:
            subprocess.run(["apt-get", "-qq", "download", package], cwd=scratch, check=True)
            (deb,) = Path(scratch).glob("*.deb")
            subprocess.run(["dpkg", "--extract", deb, Path(scratch, "files")], check=True)
            Path(scratch, "files").rename(folder)
    return str(folder / "usr/bin" / program)
