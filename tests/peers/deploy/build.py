"""Build the Dockerfile with no network and no image registry.

What a build would fetch comes from the cache: a stand-in for the base image, and the wheels.
"""

import runpy
import subprocess
import tomllib

from tests.peers.programs import AS_ROOT, debian_mirror, installed, uv
from tests.support.servers import ROOT

BASE = "python:3.11-slim"
RELEASE = "bookworm"  # the Debian whose own Python is 3.11
# The real image is also Debian's minbase, with a Python added.
CONTENTS = ["--variant=minbase", "--include=ca-certificates,python3-venv,python-is-python3"]

cached = runpy.run_path(str(ROOT / "scripts/env"))["cached"]


def build_image(engine, tag):
    """The Dockerfile as it stands, from the checkout as .dockerignore leaves it."""
    variables = ["PATH=/usr/sbin:/usr/bin:/sbin:/bin", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels"]
    changes = [f"--change=ENV {variable}" for variable in variables]
    engine.podman("import", *changes, root_file_system(), f"localhost/{BASE}")
    offline = ["--pull=never", f"--volume={wheels()}:/wheels:ro"]
    # The OCI format has no health check, and any other isolation would make cgroups.
    options = ["--format=docker", "--isolation=chroot", "--layers=false", f"--tag={tag}"]
    engine.run("unshare", "--net", engine.program, "build", *offline, *options, ROOT)


def root_file_system():
    def build(folder):
        folder.mkdir()
        source = f"deb {debian_mirror()} {RELEASE} main"
        program = installed("mmdebstrap", "mmdebstrap")
        command = [program, "--quiet", *CONTENTS, RELEASE, folder / "root.tar", source]
        # It mounts /proc and /dev for the packages' scripts, which a kill would leave mounted.
        subprocess.run([*AS_ROOT, "unshare", "--mount", *command], check=True)

    return cached("base-image", f"{RELEASE} {CONTENTS}", build) / "root.tar"


def wheels():
    pins = ROOT / "requirements/runtime.txt"
    backend = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]

    def build(folder):
        download = [uv().with_name("pip"), "download", "-qq", "--dest", folder]
        download += ["--python-version=3.11", "--only-binary=:all:"]
        subprocess.run([*download, "--no-deps", "-r", pins], check=True)
        subprocess.run([*download, *backend], check=True)

    return cached("image-wheels", f"{pins.read_text()} {backend}", build)
