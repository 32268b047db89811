"""Start a job's gateways, or find them and check that they fit it."""

import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rollfit.core.errors import ConfigError
from rollfit.training import keys
from rollfit.training.client import Client
from rollfit.training.client.arguments import roots
from rollfit.training.launching import Flag, command_line, job_folder, prepare
from rollfit.training.plugin import sandboxes
from rollfit.training.plugin.options import Job, PluginOptions
from rollfit.training.supervisor import Launch, Supervisor

_CAPS = ("max_prompt_tokens", "max_response_tokens")
_START_SECONDS = 300.0
_STORE = "rollfit.db"


class LocalGateway(Client):
    """The client of a gateway on this machine that it owns: closing it, or exiting, stops that.

    Sent to another process, it arrives as a plain Client.
    """

    def __init__(
        self,
        upstreams: Sequence[str],
        store: Path | None,
        flags: Mapping[str, Flag],
        run: str | None,
        host: str | None = None,
    ) -> None:
        rest = dict(flags)
        port = int(str(rest.pop("port", 0)))
        arguments, env = command_line(roots(upstreams, "upstream"), rest)
        path = store or job_folder(run) / _STORE
        launch = Launch("127.0.0.1", port, path, arguments, env, _START_SECONDS).listening_on(host)
        launch = prepare(launch, in_node_folder=store is None)
        super().__init__(launch.url, run=run, admin_key=env[keys.ADMIN])
        self.stores = {launch.url: launch.store}
        self._supervisor = Supervisor(launch)
        try:
            self._supervisor.wait_until_up()
            self.set_upstreams(upstreams)  # the run claims them; an old store may name others
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        super().close()
        self._supervisor.stop()


def connect(
    options: PluginOptions, job: Job, *, on_ray: bool = False, store: Path | None = None
) -> Client:
    """A client for the job. Closing it, or exiting, stops any gateways that were started for it.

    `store` is the file for a gateway that is started without Ray and with no `store_dir`.
    """
    with ExitStack() as undo:
        if options.gateways is None:
            client = undo.enter_context(_start(options, job, store, on_ray=on_ray))
        else:
            client = undo.enter_context(Client(options.gateways, run=options.run or job.run))
        statuses = client.status()
        if options.public_url is not None:
            sandboxes.check_gateways(options.public_url, statuses)
        if options.gateways is not None:
            for url, status in statuses.items():
                _check_fit(status, job, f"The gateway at {url}")
            if job.upstreams:
                client.set_upstreams(job.upstreams)
        undo.pop_all()
    return client


def _start(options: PluginOptions, job: Job, store: Path | None, *, on_ray: bool) -> Client:
    run = options.run or job.run
    flags = _flags(options, job)
    _check_fit(flags, job, "The option serve")
    if "host" in flags:
        raise ConfigError("Leave host out of serve, and give it as rollfit's own option host.")
    folder = None
    if options.store_dir is not None:
        folder = Path(options.store_dir, quote(run, safe="")).expanduser().absolute()
        store = folder / _STORE
    if on_ray:
        from rollfit.training.ray import start_gateways

        gateways = start_gateways(job.upstreams, folder, run=run, host=options.host, **flags)
        _announce(gateways.stores)
        return gateways
    gateway = LocalGateway(job.upstreams, store, flags, run, options.host)
    _announce(gateway.stores)
    return gateway


def start_from(client: Client, step: int, weight_version: int) -> None:
    """Clear what an earlier trainer left, before a job's first rollout. `step` is its first."""
    client.discard(from_step=step)
    client.resume(weight_version)  # a trainer may have died during a pause


def _announce(stores: Mapping[str, Path]) -> None:
    """Printed, since trainers show no library's INFO lines, and a user needs these paths."""
    for url, store in stores.items():
        print(
            f"rollfit: the gateway at {url} records to a store on its machine, with its log "
            f"beside it. To watch: rollfit view --store {shlex.quote(str(store))}",
            file=sys.stderr,
        )


def _flags(options: PluginOptions, job: Job) -> dict[str, Any]:
    own = {
        "tokenizer": job.tokenizer,
        "max_model_len": job.window,
        "max_prompt_tokens": job.max_prompt_tokens,
        "max_response_tokens": job.max_response_tokens,
        "max_drop_rate": options.batch_options(job).max_drop_rate,
        "require_open": True,
        "lean_replies": True,
    }
    if job.replays_routes:
        own["routed_experts"] = True
    if options.host is not None or options.public_url is not None:
        own |= sandboxes.flags_for(options.public_url, options.serve)
    return own | options.serve


def _check_fit(settings: dict[str, Any], job: Job, whose: str) -> None:
    if job.replays_routes and not settings.get("routed_experts"):
        raise ConfigError(
            f"{whose} does not record routed experts, and the trainer replays them. Give it "
            "--routed-experts."
        )
    for name in _CAPS:
        needed = getattr(job, name)
        allowed = settings[name]
        if needed is not None and (allowed is None or int(allowed) > needed):
            raise ConfigError(
                f"{whose} has {name} {allowed}, and the trainer takes at most {needed}, so longer "
                f"turns would be lost. Give it --{name.replace('_', '-')} {needed} or less."
            )
