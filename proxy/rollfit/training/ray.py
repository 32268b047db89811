"""Ray: a supervised gateway on each node."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollfit.core.errors import ConfigError
from rollfit.settings import is_loopback
from rollfit.training import keys
from rollfit.training.client import Client
from rollfit.training.client.arguments import roots
from rollfit.training.errors import GatewayError
from rollfit.training.launching import Flag, command_line, job_folder, prepare
from rollfit.training.supervisor import Launch, Supervisor

_STOP_SECONDS = 60


class Gateways(Client):
    """The client of the gateways that it owns: closing it, or losing it, stops them.

    Passed to a task or an actor, it arrives as a plain Client.
    """

    def __init__(self, launches: dict[str, Launch], admin_key: str, run: str | None = None) -> None:
        urls = [launch.url for launch in launches.values()]
        super().__init__(urls, run=run, admin_key=admin_key)
        self.stores = {launch.url: launch.store for launch in launches.values()}
        actor = ray.remote(Supervisor)
        self._supervisors: list[Any] = [
            actor.options(max_restarts=-1, **_on(node_id)).remote(launch)
            for node_id, launch in launches.items()
        ]

    def close(self) -> None:
        super().close()
        supervisors = self._supervisors
        self._supervisors = []
        if supervisors and ray.is_initialized():
            stops = [supervisor.stop.remote() for supervisor in supervisors]
            ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
            for supervisor in supervisors:
                ray.kill(supervisor)


def start_gateways(
    upstream: str | Sequence[str],
    store_dir: str | os.PathLike[str] | None = None,
    *,
    run: str | None = None,
    nodes: Sequence[str] | None = None,
    host: str | None = None,
    port: int = 0,
    admin_key: str | None = None,
    start_seconds: float = 300.0,
    **flags: Flag,
) -> Gateways:
    """Start `rollfit serve` on every live node, or on the node ids `nodes`, and wait for them.

    Each listens on `host` or its node's address, on `port` or a free one, and keeps its store and
    log in `store_dir` there. `flags` are those of `rollfit serve`, as in `max_prompt_tokens=4096`.
    The admin key defaults to $ROLLFIT_ADMIN_KEY, else to a random one. `run` is the client's.

    Off loopback, gateways with no `api_key` serve only opened rollouts, unless `allow_anyone`.
    """
    hosts = _hosts(nodes)
    is_decided = flags.get("api_key") or keys.API in keys.exported() or flags.get("allow_anyone")
    listened_on = [host] if host else hosts.values()
    if not (is_decided or all(map(is_loopback, listened_on))):
        flags.setdefault("require_open", True)
    upstreams = roots(upstream, "upstream")
    arguments, env = command_line(upstreams, {**flags, "admin_key": admin_key or None})
    folder = job_folder(run) if store_dir is None else Path(store_dir)
    prepare_there = ray.remote(prepare)
    with contextlib.ExitStack() as undo:
        try:
            pending = []
            for node_id, address in hosts.items():
                store = folder / f"rollfit-{node_id[:12]}.db"
                launch = Launch(address, port, store, arguments, env, start_seconds)
                launch = launch.listening_on(host)
                there = prepare_there.options(**_on(node_id))
                pending.append(there.remote(launch, in_node_folder=store_dir is None))
            prepared = ray.get(pending, timeout=start_seconds)
            urls = {launch.url for launch in prepared}
            if len(urls) < len(prepared):
                raise ConfigError("Two nodes share an address, so leave `port` out.")
            launches = dict(zip(hosts, prepared, strict=True))
            gateways = undo.enter_context(Gateways(launches, env[keys.ADMIN], run))
            started = [supervisor.wait_until_up.remote() for supervisor in gateways._supervisors]
            ray.get(started, timeout=start_seconds + _STOP_SECONDS)
        except RayError as error:
            cause = getattr(error, "cause", None) or error
            raise GatewayError(f"Ray could not start the gateways: {cause}") from None
        gateways.set_upstreams(upstreams)  # the run claims them; an old store may name others
        undo.pop_all()
    return gateways


def _hosts(nodes: Sequence[str] | None) -> dict[str, str]:
    if not ray.is_initialized():
        raise ConfigError("Call ray.init() before start_gateways().")
    hosts = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    if nodes is None:
        return hosts
    if not nodes or not hosts.keys() >= set(nodes):
        raise ConfigError(f"`nodes` must list ids of live nodes, which are {sorted(hosts)}.")
    return {node_id: hosts[node_id] for node_id in nodes}


def _on(node_id: str) -> dict[str, Any]:
    # No CPU is reserved: trainers' placement groups often claim them all. The store is on the
    # node's disk, so a gateway cannot move.
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return {"num_cpus": 0, "scheduling_strategy": strategy}
