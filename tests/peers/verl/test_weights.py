"""The pause that lasts a whole training step, on a real gateway."""

import time
from types import SimpleNamespace

from rollfit.training import Client
from rollfit.training.verl import weights
from tests.support import servers
from tests.support.clients import Agent


def test_a_long_step_is_no_long_pause_and_its_end_lifts_the_pause(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_RENEWAL_SECONDS", 0.05)
    nowhere = f"http://127.0.0.1:{servers.free_port()}"
    trainer = SimpleNamespace(trainer_mode="colocate_async", global_steps=0)
    trainer.on_sample_end = trainer.on_step_end = lambda: None
    with (
        servers.rollfit(nowhere, tmp_path / "s.db", "--long-pause", 2, ready="/health") as server,
        Client(server.url, run="job") as client,
    ):
        metric = Agent(server.url).metric
        weights.follow(trainer, SimpleNamespace(client=client))
        trainer.global_steps = 1
        trainer.on_sample_end()
        servers.wait_for(lambda: metric("rollfit_paused_seconds") > 3)
        assert metric("rollfit_paused_seconds") < metric("rollfit_long_pause_seconds")
        trainer.on_step_end()
        time.sleep(0.2)  # in which a renewal that was left running would pause it again
        (status,) = client.status().values()
        assert (status["paused"], status["weight_version"]) == (False, 1)
