"""Debian's podman, kept apart from the machine and from any podman that it has.

Every command runs in one pair of mount and process namespaces, with its files on a tmpfs there.
The namespaces end when the tests do, even by SIGKILL, and take every container and mount along.
"""

import contextlib
import json
import subprocess
import tempfile
import uuid
from pathlib import Path

from tests.peers.programs import AS_ROOT, installed, unpacked
from tests.support.servers import wait_for

# Prints its process id as the machine sees it, and lives until its input is closed.
FIRST_PROCESS = """
read pid rest < /proc/self/stat
mount -t proc proc /proc
for folder in "$0" /var/lib/containers /var/cache/containers /run/runc; do
    mount --mkdir -t tmpfs -o mode=755 scratch "$folder"
done
echo $pid
cat
exit
"""
CONFIGURATION = """
[containers]
# podman's defaults are above the hard limits, which not every root may raise.
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
log_driver = "k8s-file"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
runtime = "runc"  # Debian's crun does not support machines with both versions of cgroups
tmp_dir = "{scratch}/libpod"
[network]
network_config_dir = "{scratch}/networks"
"""
STORAGE = """
[storage]
driver = "overlay"
graphroot = "{scratch}/storage"
runroot = "{scratch}/run"
"""


def podman_program():
    # buildah's package brings podman's libraries and policies, and not its services.
    for package in ("buildah", "conmon", "runc"):
        installed(package, "buildah", "conmon", "runc")
    return unpacked("podman", "podman")


@contextlib.contextmanager
def running_engine():
    program = podman_program()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder, "scratch")
        scratch.mkdir()
        Path(folder, "containers.conf").write_text(CONFIGURATION.format(scratch=scratch))
        Path(folder, "storage.conf").write_text(STORAGE.format(scratch=scratch))
        unshare = [*AS_ROOT, "unshare", "--mount", "--pid", "--kill-child"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
        with subprocess.Popen([*unshare, "sh", "-ec", FIRST_PROCESS, scratch], **pipes) as first:
            pid = first.stdout.readline().decode().strip()
            assert pid, "Containers need root, or sudo with no password, and new namespaces."
            engine = Engine(program, pid, scratch)
            try:
                yield engine
            finally:
                engine.remove_cgroup()


class Engine:
    def __init__(self, program, pid, scratch):
        self.program, self.scratch = program, scratch
        self.cgroup = f"rollfit-{uuid.uuid4().hex}"
        self._enter = [*AS_ROOT, "nsenter", f"--target={pid}", "--mount", "--pid", "env", "-i"]
        self._enter += [
            "PATH=/usr/sbin:/usr/bin:/sbin:/bin",
            f"HOME={scratch}",
            f"TMPDIR={scratch}",
            f"CONTAINERS_CONF={scratch.parent}/containers.conf",
            f"CONTAINERS_STORAGE_CONF={scratch.parent}/storage.conf",
            "DISABLE_HC_SYSTEMD=true",  # the tests run the health check, and no timer does
        ]

    def run(self, *command, check=True):
        ended = subprocess.run([*self._enter, *command], capture_output=True, text=True)
        assert not (check and ended.returncode), f"{command}\n{ended.stdout}{ended.stderr}"
        return ended

    def podman(self, *arguments, check=True):
        return self.run(self.program, *arguments, check=check)

    def remove_cgroup(self):
        """runc makes the containers' parent, once in each hierarchy, and leaves it there."""
        for pattern in (self.cgroup, f"*/{self.cgroup}"):
            for folder in Path("/sys/fs/cgroup").glob(pattern):
                self.run("rmdir", folder)

    def folder(self, mode, group=0):
        """A new folder that root owns, to mount in a container."""
        path = self.scratch / uuid.uuid4().hex
        self.run("install", "--directory", f"--mode={mode}", f"--group={group}", path)
        return path

    @contextlib.contextmanager
    def container(self, image, flags):
        """A running container. Its memory is bounded, unless `flags` have a bound of their own."""
        cgroups = ["--cgroups=no-conmon", f"--cgroup-parent=/{self.cgroup}", "--memory=4g"]
        started = self.podman("run", "--detach", "--pull=never", *cgroups, *flags, image)
        container = Container(self, started.stdout.strip())
        try:
            yield container
        finally:
            print(container.log)
            self.podman("rm", "--force", "--time=0", container.id)


class Container:
    def __init__(self, engine, id):
        self.podman, self.id = engine.podman, id

    @property
    def log(self):
        logged = self.podman("logs", self.id)
        return logged.stdout + logged.stderr

    @property
    def state(self):
        return json.loads(self.podman("inspect", "--format={{json .State}}", self.id).stdout)

    def exec(self, *command, check=True):
        return self.podman("exec", self.id, *command, check=check)

    def is_healthy(self):
        return self.podman("healthcheck", "run", self.id, check=False).returncode == 0

    def wait_until(self, condition):
        def holds():
            assert self.state["Running"], f"it exited with {self.state['ExitCode']}"
            return condition()

        wait_for(holds, timeout=240)

    def stop(self):
        """As an engine does: its stop signal, and SIGKILL if it outlasts its time."""
        self.podman("stop", self.id)
        return self.state["ExitCode"]
