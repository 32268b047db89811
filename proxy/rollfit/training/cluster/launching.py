"""Settle how a supervised gateway is started, wherever it runs."""

import json
import os
import secrets
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rollfit.core.errors import ConfigError
from rollfit.training.cluster.supervisor import Launch

Flag = str | float | bool | Mapping[str, Any] | None


def default_admin_key() -> str:
    return os.environ.get("ROLLFIT_ADMIN_KEY") or secrets.token_urlsafe(32)


def command_line(flags: Mapping[str, Flag]) -> tuple[list[str], dict[str, str]]:
    """The command line, and the environment for keys, which any user could read from the former."""
    if taken := flags.keys() & {"host", "store"}:
        raise ConfigError(f"Leave out {min(taken)}: each node has its own address and store.")
    arguments = []
    env = {}
    for name, value in flags.items():
        if value is None or value is False:
            continue
        if name in ("admin_key", "api_key", "upstream_key"):
            env[f"ROLLFIT_{name.upper()}"] = str(value)
            continue
        flag = "--" + name.replace("_", "-")
        if value is True:
            arguments.append(flag)
        elif isinstance(value, Mapping):
            arguments.append(f"{flag}={json.dumps(dict(value))}")
        else:
            arguments.append(f"{flag}={value}")
    return arguments, env


def prepare(launch: Launch, upstreams: Sequence[str]) -> Launch:
    """On the node: settle the port and the store once, so that every restart has the same."""
    family = socket.AF_INET
    if launch.is_ipv6:
        family = socket.AF_INET6
    with socket.create_server((launch.host, launch.port), family=family) as probe:
        port = probe.getsockname()[1]
    launch = replace(launch, port=port, store=launch.store.expanduser().absolute())
    launch.store.parent.mkdir(parents=True, exist_ok=True)
    launch.remember(upstreams)
    return launch
