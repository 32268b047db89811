"""Where gateways keep their stores when the user names no folder.

A home is often on NFS, which SQLite cannot use. The working folder is where an agent's tools look
first, and under Ray it is a copy that is deleted with the job.
"""

import hashlib
import os
import stat
from pathlib import Path
from urllib.parse import quote

from rollfit import environment, private
from rollfit.core.errors import ConfigError


def node_folder() -> Path:
    """This user's folder on this machine's own disk. /var/tmp, unlike /tmp, outlasts a reboot."""
    shared = environment.variable("TMPDIR")
    if not shared:
        shared = "/var/tmp" if os.access("/var/tmp", os.W_OK) else "/tmp"
    folder = Path(shared, f"rollfit-{os.getuid()}").absolute()
    private.make_folder(folder)
    found = folder.lstat()
    # Any user could have taken the name first, and could then swap the files in it.
    if found.st_uid != os.getuid() or stat.S_ISLNK(found.st_mode):
        raise ConfigError(f"{folder} is a link, or another user's. Remove it, or set store_dir.")
    folder.chmod(0o700)
    return folder


def job_folder(run: str | None) -> Path:
    """Within a node's folder. Two projects that give their runs one name still get two folders."""
    project = hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()[:8]
    return Path(f"{quote(run or 'run', safe='')}-{project}")
