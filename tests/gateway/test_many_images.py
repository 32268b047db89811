"""What ends or shortens a history of more images than a server or the gateway takes."""

import re

import pytest

from rollfit.training import BatchOptions, Client
from tests.images.screen_agent import PATHS, ask, history
from tests.support.servers import MODEL
from tests.support.tiny_vision import picture

FILES = [picture(seed) for seed in range(4)]


@pytest.mark.parametrize("api", PATHS)
def test_an_agent_that_compacts_is_told_of_an_overflow(serve, api):
    agent = serve(on_overflow="compact", max_images=3)
    response = ask(agent, history(FILES, api), api, model=MODEL)
    assert response.status_code == 400
    message = response.json()["error"]["message"]
    assert "context_length_exceeded" in message and "has 4 images, at most 3" in message
    limit, tokens = map(int, re.search(r"length is (\d+) .* resulted in (\d+)", message).groups())
    assert limit == tokens * 3 // 4
    assert agent.call()["drop_reason"] == "prompt_too_long"
    ask(agent, history(FILES[:3], api), api, model=MODEL).raise_for_status()


def test_a_history_over_the_size_of_a_body_is_dropped_and_stays_in_its_group(serve):
    agent = serve(max_body_bytes=sum(map(len, FILES)))
    for name in ("short", "long"):
        ask(agent, history(FILES[:1]), rollout=name, model=MODEL).raise_for_status()
    response = ask(agent, history(FILES), rollout="long", model=MODEL)
    assert response.status_code == 413
    assert "Raise --max-body-bytes, or leave old images out" in response.text
    agent.finish("short", reward=1, group_id="g", step=1).raise_for_status()
    agent.finish("long", group_id="g", step=1).raise_for_status()
    widths = {"max_prompt_tokens": 500, "max_response_tokens": 500}
    options = BatchOptions(**widths, media="keep", failure_reward=-1, max_drop_rate=1)
    with Client(agent.url) as client:
        found = client.samples(1, options)
    (long,) = [each for each in found.rollouts if each.rollout.rollout_id == "long"]
    assert (long.reward, long.reason, len(long.rows)) == (-1, "bad_request", 1)
    assert found.metrics["rollfit/drop_rate"] == 0.5
