"""A trainer and its sidecars are upgraded apart, so this client meets the released gateway."""

import pytest

from rollfit.training import BatchOptions, Client, GatewayError
from tests.support import released
from tests.support.clients import Agent
from tests.training.records import rewards

pytestmark = pytest.mark.slow
OPTIONS = BatchOptions(max_prompt_tokens=128, max_response_tokens=128)


@pytest.fixture(scope="module")
def old(upstream, tmp_path_factory):
    store = tmp_path_factory.mktemp("released") / "rollfit.db"
    with released.rollfit(upstream, store) as server, Agent(server.url) as agent:
        agent.chat(rollout="r")
        agent.chat(rollout="v", headers={"x-rollout-mode": "val"})
        with Client(server.url) as client:
            client.finish("r", 0.5, group_id="task", step=1, scores={}, metadata={})
            client.finish("v", 1.0, step=1)
        yield agent


def test_all_that_the_release_could_do_works(old, upstream):
    with Client(old.url) as client:
        assert rewards(client.batch(1, OPTIONS, expected=1)) == [0.5]
        assert client.validation(1)["rollfit/val/reward/mean"] == 1
        assert client.rollouts(1)[0].calls == client.calls("r")
        client.set_upstreams(upstream)
        assert client.pause()
        with pytest.warns(RuntimeWarning, match="too old to give calls a cache salt"):
            client.resume(2)
        status = client.status()[old.url]
        assert (status["paused"], status["weight_version"]) == (False, 2)


def test_one_batch_takes_an_old_gateways_rollouts_and_a_new_ones(old, gateway):
    with Client(gateway.url) as new, Agent(gateway.url) as agent:
        agent.chat(rollout="later")
        new.finish("later", 1.0, group_id="task", step=1)
    with Client([gateway.url, old.url]) as both:
        assert both.batch(1, OPTIONS, expected=2)["rollout_id"].tolist() == ["r", "later"]


@pytest.mark.parametrize(
    "ask",
    [
        lambda client: client.open(),
        lambda client: client.finish("other", 1.0),
        lambda client: client.discard(from_step=0),
        lambda client: client.rollouts(1),
        lambda client: client.batch(1, OPTIONS),
        lambda client: client.validation(1),
    ],
)
def test_a_run_is_never_mixed_with_what_it_holds(old, ask):
    with Client(old.url, run="exp") as client, pytest.raises(GatewayError, match="Upgrade"):
        ask(client)
