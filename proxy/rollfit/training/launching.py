"""Settle the flags, the port and the store of a supervised gateway, wherever it runs."""

import hashlib
import json
import os
import secrets
import socket
import stat
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rollfit import environment, private
from rollfit.core.errors import ConfigError
from rollfit.training import keys
from rollfit.training.supervisor import Launch

Flag = str | float | bool | Mapping[str, Any] | None


def command_line(
    upstreams: Sequence[str], flags: Mapping[str, Flag]
) -> tuple[list[str], dict[str, str]]:
    """The flags of `rollfit serve`, and its keys by their variables' names.

    The keys are kept apart, since any user can read a command line. A key that is not among the
    flags is the exported one. With neither, the admin key is random.
    """
    if "store" in flags:
        raise ConfigError("Leave out store: each node has its own, in store_dir.")
    if "upstream" in flags:
        raise ConfigError("Leave out upstream: the gateways are given the trainer's servers.")
    arguments = [f"--upstream={url}" for url in upstreams]
    env = {keys.ADMIN: secrets.token_urlsafe(32)} | keys.exported()
    for name, value in flags.items():
        if value is False and name == "token_in":  # every other switch is off unless it is given
            arguments.append("--no-token-in")
        if value is None or value is False:
            continue
        if (variable := f"ROLLFIT_{name.upper()}") in keys.VARIABLES:
            env[variable] = str(value)
            continue
        flag = "--" + name.replace("_", "-")
        if value is True:
            arguments.append(flag)
        elif isinstance(value, Mapping):
            arguments.append(f"{flag}={json.dumps(dict(value))}")
        else:
            arguments.append(f"{flag}={value}")
    return arguments, env


def prepare(launch: Launch, *, in_node_folder: bool) -> Launch:
    """On the node: settle the port and the store once, so that every restart has the same.

    With `in_node_folder`, the store's path is within the node's default folder.
    """
    family = socket.AF_INET
    if launch.is_ipv6:
        family = socket.AF_INET6
    try:
        with socket.create_server((launch.listens_on, launch.port), family=family) as probe:
            port = probe.getsockname()[1]
    except OSError as error:
        raise ConfigError(
            f"A gateway cannot listen on {launch.listens_on}: {error.strerror}. Set host to an "
            "address that each of the gateways' machines has, or to 0.0.0.0, and use a free port."
        ) from None
    store = launch.store.expanduser().absolute()
    try:
        if in_node_folder:
            store = node_folder() / launch.store
        private.make_folder(store.parent)
    except OSError as error:
        raise ConfigError(
            f"Cannot make the folder {error.filename} for a store ({error.strerror}). Set "
            "store_dir to a folder on a local disk."
        ) from None
    return replace(launch, port=port, store=store)


def node_folder() -> Path:
    """This user's folder on this machine's own disk, for stores when the user names no folder.

    A home is often on NFS, which SQLite cannot use. The working folder is where an agent's tools
    look first, and under Ray it is a copy that is deleted with the job. /var/tmp, unlike /tmp,
    outlasts a reboot.
    """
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
    """A job's folder within `node_folder`. Two projects whose runs have one name get two."""
    project = hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()[:8]
    return Path(f"{quote(run or 'run', safe='')}-{project}")
