"""Whatever an id holds, its calls, its opening and its finish all work, or are all refused."""

from urllib.parse import quote

import pytest

from rollfit.core.errors import ConfigError
from rollfit.training import Client
from tests.support.clients import Agent

ODD = [
    "a\nb",
    "a\n",
    "\r\n",
    "a\0b",
    "\x1b[0m\x7f",
    "a\tb c",
    "a/b",
    "/",
    "a/finish",
    "..",
    "a%2Fb",
]
ODD += ["100%", "a?b#c", 'a\\"<b>`', "é中😀", "a\u2028b", " ", "😀" * 256]


@pytest.mark.parametrize("opens", [True, False])
def test_any_id_works_through_the_client(serve, opens):
    with Client(serve().url) as client:
        for name in ODD:
            if opens:
                assert client.open(name) == name
            with Agent(client.base_url(name).removesuffix("/v1")) as agent:
                agent.chat().raise_for_status()
            assert client.finish(name, 1.0) == 1
            assert [call.rollout_id for call in client.calls(name)] == [name]
        assert [(each.rollout_id, len(each.calls)) for each in client.rollouts()] == [
            (name, 1) for name in ODD
        ]


def test_an_id_in_a_header_is_the_same_id_in_a_path(serve):
    agent = serve()
    for name in ["a\tb c", "a/b", "a%2Fb", "100%", "a?b#c", "é中😀"]:
        agent.open(name).raise_for_status()
        agent.chat(headers={"x-rollout-id": name.encode()}).raise_for_status()
        assert agent.finish(quote(name, safe=""), reward=1).json()["calls"] == 1


def test_an_id_that_is_too_long_gets_one_message_everywhere(serve):
    agent, name = serve(), "x" * 257
    responses = [agent.chat(rollout=name), agent.chat(headers={"x-rollout-id": name})]
    responses += [agent.open(name), agent.finish(name)]
    assert {(each.status_code, each.json()["error"]["message"]) for each in responses} == {
        (400, "The rollout id is over 256 characters long. Shorten it.")
    }
    with Client(agent.url) as client:
        for use in (client.open, client.base_url, lambda name: client.finish(name, 1.0)):
            with pytest.raises(ConfigError, match="1 to 256 characters"):
                use(name)
