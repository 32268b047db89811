"""One supervised gateway on this machine."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rollfit.training import keys
from rollfit.training.client import Client, roots
from rollfit.training.cluster.folders import job_folder
from rollfit.training.cluster.launching import Flag, command_line, prepare
from rollfit.training.cluster.supervisor import Launch, Supervisor

_START_SECONDS = 300.0


class LocalGateway(Client):
    """The client of a gateway on loopback that it owns: closing it, or exiting, stops that.

    Sent to another process, it arrives as a plain Client.
    """

    def __init__(
        self,
        upstreams: Sequence[str],
        store_dir: Path | None,
        flags: Mapping[str, Flag],
        run: str | None,
    ) -> None:
        rest = dict(flags)
        port = int(str(rest.pop("port", 0)))
        arguments, env = command_line(roots(upstreams, "upstream"), rest)
        store = (store_dir or job_folder(run)) / "rollfit.db"
        launch = Launch("127.0.0.1", port, store, arguments, env, _START_SECONDS)
        launch = prepare(launch, in_node_folder=store_dir is None)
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
