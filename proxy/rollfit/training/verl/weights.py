"""Keep the gateways up with verl's weights and servers, in each of its three modes.

verl holds back its own calls while the weights change, but not those that come over HTTP. It has no
hook for this, so the trainer's own methods are wrapped.

    sync            No call is in flight at an update, so the gateways only learn the new version.
    colocate_async  They are paused from the end of sampling until the servers have the new weights.
    separate_async  They are paused while the weights are sent. The trainer's own GPUs also serve
                    at times, and their servers are upstreams only then.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from rollfit.training.client import Client
from rollfit.training.errors import GatewayError
from rollfit.training.plugin import start_from
from rollfit.training.verl.manager import Manager

_RENEWAL_SECONDS = 30.0
_ARRIVAL_SECONDS = 1.0  # for a call that a gateway has sent to reach its server's engine


def follow(trainer: Any, manager: Manager) -> None:
    """Call this once the servers have the weights that training starts from."""
    start_from(manager.client, trainer.global_steps + 1, trainer.global_steps)
    updates = _Updates(trainer, manager)
    if trainer.trainer_mode == "separate_async":
        wrap(trainer.standalone_checkpoint_manager, "update_weights", updates.send_weights)
        wrap(trainer, "switch_to_trainer", updates.take_gpus_back)
        wrap(trainer, "switch_to_rollout", updates.lend_gpus)
        return
    if trainer.trainer_mode == "colocate_async":
        wrap(trainer, "on_sample_end", updates.end_sampling)
    wrap(trainer, "on_step_end", updates.end_step)


def wrap(owner: object, method: str, wrapper: Callable[..., Any]) -> None:
    """Put `wrapper` in place of a method. It gets verl's own as its first argument."""
    setattr(owner, method, partial(wrapper, getattr(owner, method)))


class _Renewals:
    """Asks for a pause again and again, or a long step would look like a trainer that has died."""

    def __init__(self, client: Client) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._renew, args=[client], daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """It waits, since a request that came after the resume would begin a new pause."""
        self._stopped.set()
        self._thread.join()

    def _renew(self, client: Client) -> None:
        while not self._stopped.wait(_RENEWAL_SECONDS):
            with suppress(GatewayError):  # the resume raises it, if the gateway is still lost
                client.pause(timeout=0)


class _Updates:
    def __init__(self, trainer: Any, manager: Manager) -> None:
        self._trainer = trainer
        self._manager = manager
        self._client = manager.client
        self._version: int = trainer.global_steps  # of the servers' weights
        self._renewals: _Renewals | None = None

    def end_sampling(self, verls_own: Callable[[], None]) -> None:
        self._pause()
        verls_own()

    def end_step(self, verls_own: Callable[[], None]) -> None:
        verls_own()
        self._resume(self._trainer.global_steps)

    def send_weights(self, verls_own: Callable[[int], Any], version: int) -> Any:
        self._pause()
        metrics = verls_own(version)
        self._resume(version)
        return metrics

    def take_gpus_back(self, verls_own: Callable[[], None]) -> None:
        """Only during a pause does an aborted call go on. It then does so on another server."""
        self._pause()
        staying = self._trainer.standalone_server_manager.server_addresses
        self._client.set_upstreams([f"http://{address}" for address in staying])
        time.sleep(
            _ARRIVAL_SECONDS
        )  # one that came after the abort would wait in a sleeping server
        verls_own()
        self._resume(self._version)

    def lend_gpus(self, verls_own: Callable[..., None], **arguments: Any) -> None:
        verls_own(**arguments)
        self._client.set_upstreams(self._manager.upstreams())

    def _pause(self) -> None:
        """It waits for no call, since verl aborts them next."""
        self._client.pause(timeout=0)
        self._renewals = _Renewals(self._client)

    def _resume(self, version: int) -> None:
        if self._renewals is not None:
            self._renewals.stop()
        self._version = version
        self._client.resume(version)
