"""A very large call costs work in proportion to its use, and holds up no other."""

import random
import string
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from rollfit.gateway import heavy
from tests.support import servers
from tests.support.clients import Agent, padded, unread_request
from tests.support.servers import MODEL, wait_for
from tests.support.words import assistant, user, w

MB = 1 << 20


def word(length, seed=0):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=length))


class Tokenised:
    """Watches what a gateway's tokenizer is given."""

    def __init__(self, agent, monkeypatch):
        counter = agent.gateway.models.known[0].counter
        self.lengths = []
        self.before = lambda texts: None
        count_each, encode = counter._pieces._count_each, counter.vocabulary.encode

        def counting(texts):
            self.before(texts)
            self.lengths += map(len, texts)
            return count_each(texts)

        def encoding(text):
            self.lengths.append(len(text))
            return encode(text)

        monkeypatch.setattr(counter._pieces, "_count_each", counting)
        monkeypatch.setattr(counter.vocabulary, "encode", encoding)


PLACES = {
    "task": lambda text: {"messages": [user(text)]},
    "observation": lambda text: {"messages": [user("Go."), assistant("Yes."), user(text)]},
    "old reply": lambda text: {"messages": [user("Go."), assistant(text), user("More.")]},
    "completion": lambda text: {"prompt": text},
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "text", [word(MB), " " * 2 * MB + "a", "漢" * MB], ids=["a-z", "gap", "漢"]
)
def test_a_huge_word_is_cut_though_little_of_it_is_tokenised(serve, monkeypatch, place, text):
    agent = serve()
    tokenised = Tokenised(agent, monkeypatch)
    path = "/v1/completions" if place == "completion" else "/v1/chat/completions"
    reply = agent.post(path, json={"model": MODEL, **PLACES[place](text)})
    call = agent.call()
    assert (reply.status_code, call["outcome"]) == (200, "truncated")
    window = call["window"]
    assert window / 2 < call["prompt_tokens"] == reply.json()["usage"]["prompt_tokens"] < window
    assert "count_is_lower_bound" in call["notes"]
    assert 8 * window < call["prompt_tokens_original"] < len(text) / 32
    assert max(tokenised.lengths) <= 1 << 16
    assert sum(tokenised.lengths) < len(text) / 4


def test_a_prompt_within_eight_windows_is_counted_to_its_end(serve, fake):
    fake.configure(max_model_len=16384)
    agent = serve()
    agent.chat(padded(8 * 16384))
    call = agent.call()
    assert call["prompt_tokens_original"] == 8 * 16384
    assert "count_is_lower_bound" not in call["notes"]


def test_a_refusal_says_that_its_count_is_a_lower_bound(serve, caplog):
    agent = serve(truncate="off")
    agent.chat([user(word(MB))])
    call = agent.call()
    assert f"has at least {call['prompt_tokens_original']} tokens" in call["message"]
    assert f"first turn is too long: at least {call['prompt_tokens_original']}" in caplog.text


def test_counting_tokens_gives_an_estimate_for_the_whole(serve):
    body = {"model": MODEL, "messages": [user(w(500_000))]}
    counted = serve().post("/v1/messages/count_tokens", json=body).json()
    assert counted["input_tokens"] == pytest.approx(500_000, rel=0.02)


def test_token_in_does_not_tokenise_a_huge_observation(serve, fake, monkeypatch):
    fake.configure(version="0.32.0")
    agent = serve(token_in=True)
    messages = [user("Go.")]
    for observation in ("Short.", word(MB, seed=1)):
        reply = agent.chat(messages, rollout="r").json()["choices"][0]["message"]
        messages += [assistant(reply["content"]), user(observation)]
    tokenised = Tokenised(agent, monkeypatch)
    agent.chat(messages, rollout="r")
    _, short, huge = agent.calls(3)
    assert (short["prompt_source"], huge["rendered_because"]) == ("extended", "too_long")
    assert max(tokenised.lengths) <= 1 << 16


def test_a_word_of_60_mb_takes_a_few_times_its_size(fake, tmp_path):
    with servers.rollfit(fake.url, tmp_path / "s.db") as server, Agent(server.url) as agent:
        before = servers.megabytes(server, "VmHWM")
        assert agent.chat([user("a" * 60 * MB)]).headers["x-rollfit-outcome"] == "truncated"
        assert servers.megabytes(server, "VmHWM") - before < 10 * 60


def many_words(seed):
    """2 MB in messages of which each is short enough to be counted whole."""
    text = word(32_000, seed)
    turns = [(user(f"{turn}{text}"), assistant("Yes.")) for turn in range(64)]
    return {"model": MODEL, "messages": [*(each for turn in turns for each in turn), user("Go.")]}


def test_huge_calls_hold_up_no_others_and_stop_when_their_clients_leave(serve, monkeypatch):
    agent = serve()
    tokenised = Tokenised(agent, monkeypatch)
    held, release = [], threading.Event()

    def hold(texts):
        if any(32_000 < len(text) < 33_000 for text in texts):
            held.append(texts)
            assert release.wait(120)

    tokenised.before = hold
    port = int(agent.url.rpartition(":")[2])
    try:
        with ExitStack() as clients:
            for seed in range(6):
                clients.enter_context(unread_request(port, many_words(seed)))
            wait_for(lambda: len(held) == 2 and agent.gateway.in_flight == 6)
            with ThreadPoolExecutor() as pool:
                small = pool.submit(agent.chat)
                large = pool.submit(agent.chat, [user(w(200_000))])
                assert [small.result(60).status_code, large.result(60).status_code] == [200, 200]
                assert len(pool.submit(agent.calls).result(60)) == 2
        reasons = [call["drop_reason"] for call in agent.calls(8)]
        assert reasons == [None] * 2 + ["disconnected"] * 6
    finally:
        release.set()
    both_idle = threading.Barrier(2)
    list(heavy._HUGE.map(both_idle.wait, [60, 60]))
    assert len(held) == 2  # of the eight batches that each call needs
