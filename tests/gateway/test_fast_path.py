"""The plug-ins' set-up on real vLLM: the middleware, token-in and lean replies."""

import json

import pytest

from rollfit.upstream.transport import Transport
from tests.middleware.chats import ask, post
from tests.support import servers
from tests.support.by_heart import CHAT
from tests.support.clients import events

EXACT = 1e-3


@pytest.mark.parametrize("stream", [False, True])
def test_bare_logprobs_are_the_numbers_of_whole_ones(fake, reciter, stream):
    fake.configure(middleware=True)
    for server, model in ((fake, servers.MODEL), (reciter, CHAT["model"])):
        asked = {"model": model, "stream": stream, "max_tokens": 12}
        answer = post(server, **asked, rollfit={"bare_logprobs": True})
        chunks = events(answer)[:-1] if stream else [answer.json()]
        found = [each.get("logprobs") for chunk in chunks for each in chunk["choices"]]
        found = [each for each in found if each]
        assert {each.get("content") for each in found} == {None}
        numbers = [number for each in found for number in each["token_logprobs"]]
        assert numbers == pytest.approx(ask(server, **asked)["logprobs"], abs=EXACT)


class Spy(Transport):
    fields = None  # for the middleware, of the last chat

    async def handle_async_request(self, request):
        if request.url.path == "/v1/chat/completions":
            self.fields = json.loads(await request.aread()).get("rollfit", {})
        return await super().handle_async_request(request)


@pytest.mark.parametrize("stream", [False, True])
def test_the_fast_path_records_the_models_own_logprobs(serve, reciter, stream):
    spy = Spy(reuses_connections=False)
    flags = {"token_in": True, "lean_replies": True, "keep_reasoning": True}
    gateway = serve(reciter.url, transport=spy, **flags)

    def take_turn(**fields):
        body = CHAT | {"stream": stream} | fields
        answer = gateway.post("/rollouts/r/v1/chat/completions", json=body).raise_for_status()
        assert ('"bytes":[' in answer.text) == ("logprobs" in fields)
        call = gateway.calls(1)[-1]
        (choice,) = call["choices"]
        ids = call["prompt_token_ids"], choice["token_ids"]
        own = reciter.logprobs(reciter.weights(0), *ids)
        assert choice["logprobs"] == pytest.approx(own, abs=EXACT)
        return choice

    first = take_turn()
    assert spy.fields.keys() == {"bare_logprobs"}
    said = {"role": "assistant", "content": first["text"], "tool_calls": first["tool_calls"]}
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "Sunny."}
        for call in first["tool_calls"]
    ]
    follow_up = {"messages": [*CHAT["messages"], said, *results], "max_tokens": 12}
    take_turn(**follow_up)
    assert spy.fields.keys() == {"bare_logprobs", "prompt_ids"}
    take_turn(**follow_up, logprobs=True)
    assert spy.fields.keys() == {"prompt_ids"}
