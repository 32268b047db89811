"""Settle how a supervised gateway is started, wherever it runs."""

import json
import secrets
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rollfit import private
from rollfit.core.errors import ConfigError
from rollfit.training import keys
from rollfit.training.cluster.folders import node_folder
from rollfit.training.cluster.supervisor import Launch

Flag = str | float | bool | Mapping[str, Any] | None


def command_line(
    upstreams: Sequence[str], flags: Mapping[str, Flag]
) -> tuple[list[str], dict[str, str]]:
    """The flags, and apart from them the keys, since any user can read a command line.

    A key that is not among the flags is the exported one. With neither, the admin key is random.
    """
    if taken := flags.keys() & {"host", "store"}:
        raise ConfigError(f"Leave out {min(taken)}: each node has its own address and store.")
    if "upstream" in flags:
        raise ConfigError("Leave out upstream: the gateways are given the trainer's servers.")
    arguments = [f"--upstream={url}" for url in upstreams]
    env = {keys.ADMIN: secrets.token_urlsafe(32)} | keys.exported()
    for name, value in flags.items():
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
    with socket.create_server((launch.host, launch.port), family=family) as probe:
        port = probe.getsockname()[1]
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
