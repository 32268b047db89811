"""The plug-ins' set-up on real vLLM: the middleware, token-in and lean replies."""

import json

import pytest

from rollfit.upstream.transport import Transport
from tests.middleware.chats import ask, post
from tests.support import servers
from tests.support.by_heart import CHAT
from tests.support.clients import events
from tests.support.words import user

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
        assert {each["content"] for each in found} == {None}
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
    gateway = serve(reciter.url, transport=spy, token_in=True, lean_replies=True)
    messages = [user("Hi.")]
    sent = []
    for asks_for_logprobs in (False, False, True):
        body = {"model": CHAT["model"], "messages": messages, "max_tokens": 12, "temperature": 0}
        body |= {"stream": stream, "logprobs": asks_for_logprobs}
        answer = gateway.post("/rollouts/r/v1/chat/completions", json=body).raise_for_status()
        assert ('"bytes":[' in answer.text) == asks_for_logprobs
        sent.append(sorted(spy.fields))
        call = gateway.calls(len(sent))[-1]
        (choice,) = call["choices"]
        own = reciter.logprobs(reciter.weights(0), call["prompt_token_ids"], choice["token_ids"])
        assert choice["logprobs"] == pytest.approx(own, abs=EXACT)
        said = {"role": "assistant", "content": choice["text"], "reasoning": choice["reasoning"]}
        messages = [*messages, said, user("Go on.")]
    assert sent == [["bare_logprobs"], ["bare_logprobs", "prompt_ids"], ["prompt_ids"]]
