"""Replies that outlive weight updates. test_going_on_real.py has the real parsers and weights."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollfit.core.record import Segment
from rollfit.core.reply import Generation
from rollfit.gateway.reply import outbox
from rollfit.gateway.runs.gate import Gate, GateState
from rollfit.gateway.runs.weights import Weights
from rollfit.gateway.send.samplers import Samplers
from rollfit.gateway.send.segments import Timeline
from rollfit.training import BatchOptions, Client
from tests.support.clients import CHAT, events
from tests.support.replies import APIS, ask
from tests.support.servers import MODEL, fetch, wait_for
from tests.support.words import assistant, user

TEXT = "One two three four five six seven eight nine"  # with the end token, ten tokens
both = pytest.mark.parametrize("stream", [False, True])


class Trainer:
    """Each version of its weights lowers a fake's logprobs by its own number."""

    def __init__(self, serve, *fakes, middleware=True, **flags):
        self.fakes = fakes
        for fake in fakes:
            fake.configure(middleware=middleware)
        self.agent = serve([fake.url for fake in fakes], **flags)
        wait_for(lambda: not self.agent.gateway.upstream.replicas.down)
        self.version = 0
        self.control("resume", weight_version=0)

    def control(self, route, **body):
        return self.agent.post(f"/rollfit/{route}", json=body).raise_for_status().json()

    def sampled(self):
        return sum(fake.state["tokens"] for fake in self.fakes)

    def stop(self, at, mode="abort"):
        """Once so many tokens have been sampled in all."""
        wait_for(lambda: self.sampled() == at and any(each.state["running"] for each in self.fakes))
        self.control("pause", timeout=0)
        for fake in self.fakes:
            fetch(f"{fake.url}/pause?mode={mode}", {})
        if mode == "abort":
            assert self.control("pause")["drained"]

    def start(self):
        self.version += 1
        for fake in self.fakes:
            fake.configure(weights=self.version)
            fetch(f"{fake.url}/resume", {})
        self.control("resume", weight_version=self.version)

    def update(self, at):
        self.stop(at)
        self.start()

    def chat(self, *cuts, **fields):
        fields.setdefault("fake", {"text": TEXT, "wait_at": cuts})
        return ThreadPoolExecutor(1).submit(self.agent.chat, **fields)

    def ask(self, api, *cuts, **options):
        arguments = (api, self.agent.url, MODEL, [user("Count.")])
        self.fakes[0].configure(reply={"text": TEXT, "wait_at": cuts})
        return ThreadPoolExecutor(1).submit(ask, *arguments, **options)


def segments(call):
    return [(each["tokens"], each["weight_version"]) for each in call["choices"][0]["segments"]]


def weights_by_token(call):
    """Those that the fake really sampled with."""
    return [int(-logprob) for logprob in call["choices"][0]["logprobs"]]


def text_of(response):
    if not response.content.startswith((b"data: ", b": ")):
        return response.json()["choices"][0]["message"]["content"]
    choices = [event["choices"][0] for event in events(response)[:-1]]
    return "".join(choice["delta"].get("content") or "" for choice in choices)


@both
@pytest.mark.parametrize("api", APIS)
def test_a_reply_goes_on_through_three_aborts(serve, fake, api, stream):
    trainer = Trainer(serve, fake)
    running = trainer.ask(api, 1, 4, 9, stream=stream)
    for cut in (1, 4, 9):
        trainer.update(at=cut)
    seen, call = running.result(), trainer.agent.call()
    assert (seen.text, seen.usage) == (TEXT, (call["prompt_tokens"], 10))
    assert (call["choices"][0]["text"], call["notes"]) == (TEXT, ["continued", "spans_update"])
    assert segments(call) == [(1, 0), (3, 1), (5, 2), (1, 3)]
    assert weights_by_token(call) == [0, 1, 1, 1, 2, 2, 2, 2, 2, 3]
    assert (call["weight_version"], call["weight_version_at_end"]) == (0, 3)
    assert (call["reply_tokens"], call["wasted_tokens"], trainer.sampled()) == (10, 0, 10)
    assert len({body["cache_salt"] for body in fake.bodies}) == 4


@pytest.mark.parametrize("lean", [False, True])
def test_a_stream_has_each_id_and_logprob_once(serve, fake, lean):
    trainer = Trainer(serve, fake, lean_replies=lean)
    running = trainer.chat(4, stream=True, return_token_ids=True, logprobs=True)
    trainer.update(at=4)
    *chunks, done = events(running.result())
    choices, call = [chunk["choices"][0] for chunk in chunks], trainer.agent.call()
    prompts = [chunk["prompt_token_ids"] for chunk in chunks if "prompt_token_ids" in chunk]
    assert (prompts, done) == ([call["prompt_token_ids"]], "[DONE]")
    assert {chunk["id"] for chunk in chunks} == {call["response_id"]}
    assert [each for one in choices[1:] for each in one["token_ids"]] == call["choices"][0][
        "token_ids"
    ]
    logprobs = [each["logprob"] for one in choices[1:] for each in one["logprobs"]["content"]]
    assert logprobs == call["choices"][0]["logprobs"]
    assert [one["finish_reason"] for one in choices if one["finish_reason"]] == ["stop"]


def test_a_rollout_whose_reply_went_on_is_one_row_with_a_version_for_each_token(serve, fake):
    fake.configure(version="0.24.0")
    trainer = Trainer(serve, fake, token_in=True)
    with Client(trainer.agent.url) as client:
        trainer.agent.open("r", step=0, sampling={})
        messages = [user("Count.")]
        for cut in (3, 16):
            running = trainer.chat(cut % 10, messages=messages, rollout="r", stream=True)
            trainer.update(at=cut)
            messages = [*messages, assistant(text_of(running.result())), user("Again.")]
        trainer.agent.finish("r", reward=1)
        batch = client.batch(0, BatchOptions(max_prompt_tokens=64, max_response_tokens=64))
    assert (
        batch["weight_versions"][batch["response_mask"] == 1].tolist()
        == [0] * 3 + [1] * 13 + [2] * 4
    )
    assert (len(batch), batch.metrics["rollfit/calls_continued"]) == (1, 2)
    assert trainer.agent.calls()[1]["prompt_source"] == "extended"


@both
def test_it_goes_on_with_another_replica_if_its_own_has_gone(serve, fake, other_fake, stream):
    trainer = Trainer(serve, fake, other_fake)
    running = trainer.chat(4, rollout="r", stream=stream)
    trainer.stop(at=4)
    home, other = (fake, other_fake) if fake.state["calls"] else (other_fake, fake)
    trainer.fakes = [other]
    home.configure(down=True)
    trainer.start()
    assert text_of(running.result()) == TEXT
    call = trainer.agent.call()
    assert (call["upstream"], segments(call)) == (other.url, [(4, 0), (6, 1)])
    assert "rerun" not in call["notes"]


def test_it_goes_on_with_the_replica_that_has_the_middleware(serve, fake, other_fake):
    trainer = Trainer(serve, fake, other_fake)
    running = trainer.chat(4, rollout="r", stream=True)
    trainer.stop(at=4)
    other = other_fake if fake.state["calls"] else fake
    for replica in trainer.agent.gateway.upstream.replicas.all:
        replica.has_middleware = replica.url == other.url
    trainer.start()
    assert (text_of(running.result()), trainer.agent.call()["upstream"]) == (TEXT, other.url)


def test_it_keeps_its_record_if_a_whole_resend_was_prepared_and_never_sent(
    serve, fake, monkeypatch
):
    trainer = Trainer(serve, fake)
    gateway = trainer.agent.gateway
    (replica,) = gateway.upstream.replicas.all
    running = trainer.chat(4)
    trainer.stop(at=4)
    study = Samplers.study

    async def meeting_a_pause(*arguments):
        if gateway.gates.of(None).pauses == 1:
            await gateway.pause(None, 0)
        return await study(*arguments)

    monkeypatch.setattr(Samplers, "study", meeting_a_pause)
    fake.configure(middleware=False)
    replica.has_middleware = False
    trainer.start()
    wait_for(lambda: gateway.gates.of(None).pauses == 2)
    fake.configure(middleware=True)
    replica.has_middleware = True
    trainer.start()
    assert text_of(running.result()) == TEXT
    assert segments(trainer.agent.call()) == [(4, 0), (6, 2)]


def test_a_start_from_a_restarted_replica_marks_the_whole_reply(serve, fake):
    trainer = Trainer(serve, fake)
    fake.configure(started_at=time.time() + 100)
    wait_for(lambda: trainer.agent.metric("rollfit_upstreams_restarted"))
    running = trainer.chat(4)
    trainer.update(at=4)
    running.result()
    trainer.agent.chat()
    notes = [call["notes"] for call in trainer.agent.calls()]
    assert notes == [["continued", "restarted_replica", "spans_update"], []]


def test_a_seed_does_not_repeat_its_draws_after_a_cut(serve, fake):
    trainer = Trainer(serve, fake)
    running = trainer.chat(2, 5, seed=7)
    trainer.update(at=2)
    trainer.update(at=5)
    running.result()
    seeds = [body["seed"] for body in fake.bodies]
    assert (seeds[0], len(set(seeds)), trainer.agent.call()["sampling"]["seed"]) == (7, 3, 7)


@pytest.mark.parametrize(
    ("fields", "middleware", "sends"),
    [
        ({}, False, 2),
        ({"response_format": {"type": "json_object"}}, True, 2),
        ({"logprobs": True, "top_logprobs": 2}, True, 2),
        ({"presence_penalty": 1}, True, 3),  # the middleware refuses it
    ],
)
def test_one_that_cannot_go_on_is_sent_again_whole_and_counted(
    serve, fake, fields, middleware, sends
):
    trainer = Trainer(serve, fake, middleware=middleware)
    fake.script({"text": TEXT, "wait_at": [4]})
    running = trainer.chat(**fields)
    trainer.update(at=4)
    assert (text_of(running.result()), fake.state["calls"]) == (TEXT, sends)
    call = trainer.agent.call()
    assert (call["weight_version"], weights_by_token(call), segments(call)) == (1, [1] * 10, [])
    assert (set(call["notes"]) - {"forced_tokens"}, call["wasted_tokens"]) == ({"rerun"}, 4)
    assert trainer.agent.metric("rollfit_wasted_tokens_total") == 4


def test_a_server_that_has_lost_the_middleware_gives_no_spliced_reply(serve, fake):
    trainer = Trainer(serve, fake)
    fake.script(*[{"text": TEXT, "wait_at": [4]}] * 2)
    plain, streamed = trainer.chat(), trainer.chat(stream=True)
    trainer.stop(at=8)
    fake.configure(middleware=False)
    trainer.start()
    assert text_of(plain.result()) == TEXT
    assert "could not go on with it: it began another reply" in streamed.result().text
    whole, broken = sorted(trainer.agent.calls(2), key=lambda call: call["stream"])
    assert (whole["notes"], weights_by_token(whole)) == (["rerun"], [1] * 10)
    assert (broken["drop_reason"], weights_by_token(broken)) == ("aborted", [0] * 4)


def test_a_refusal_to_go_on_is_not_blamed_on_a_streaming_agent(serve, fake):
    trainer = Trainer(serve, fake)
    running = trainer.chat(4, stream=True, presence_penalty=1)
    trainer.update(at=4)
    assert "presence penalty" in events(running.result())[-2]["error"]["message"]
    call = trainer.agent.call()
    assert (call["drop_reason"], call["reply_tokens"], call["wasted_tokens"]) == ("aborted", 4, 0)


def delta(token, finish=None, **fields):
    logprobs = {"content": [{"token": "", "logprob": -0.5}]}
    choice = {"index": 0, "delta": fields, "token_ids": [token], "logprobs": logprobs}
    return {"id": "one", "choices": [choice | {"finish_reason": finish}], "prompt_token_ids": [1]}


@pytest.mark.parametrize(
    ("again", "text"),
    [
        (["a b", "", "c"], "a bc"),
        (["", "a", " bc"], "a bc"),
        (["a\n", "b", "c"], "a bc"),
        (["a", " B", "c"], None),
        (["a", "", ""], None),
    ],
)
def test_a_parser_may_cut_the_text_otherwise_but_not_change_it(serve, fake, again, text):
    trainer = Trainer(serve, fake)
    first = [delta(5, content="a"), delta(6, content=" b"), delta(7, "abort", content="\ufffd")]
    second = [delta(token, content=piece) for token, piece in zip((5, 6, 7), again, strict=True)]
    fake.script(
        {"gather": 2, "events": first}, {"gather": 2}, {"events": [*second, delta(2, "stop")]}
    )
    running = trainer.chat(stream=True)
    wait_for(lambda: fake.state["running"])
    trainer.control("pause", timeout=0)
    fetch(f"{fake.url}/v1/completions", {"prompt": "a"})  # a second call lets the first go
    assert trainer.control("pause")["drained"]
    trainer.start()
    response, call = running.result(), trainer.agent.call()
    if text is None:
        assert (call["drop_reason"], "its parser" in response.text) == ("aborted", True)
    else:
        assert text_of(response) == call["choices"][0]["text"] == text
        assert (call["choices"][0]["token_ids"], segments(call)) == ([5, 6, 7, 2], [(3, 0), (1, 1)])


def test_a_client_that_leaves_during_the_pause_leaves_a_fragment(serve, fake):
    trainer = Trainer(serve, fake)
    body = {"messages": [user("Count.")], "stream": True, "fake": {"text": TEXT, "wait_at": [4]}}
    with trainer.agent.stream("POST", CHAT, json=body):
        trainer.stop(at=4)
    call = trainer.agent.call()
    assert (call["drop_reason"], segments(call), call["wasted_tokens"]) == (
        "disconnected",
        [(4, 0)],
        0,
    )
    assert call["timing"]["paused"] > 0


# Long pauses


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("mode", ["abort", "keep"])
def test_streams_outlast_a_pause_that_is_longer_than_every_timeout(
    serve, fake, monkeypatch, api, mode
):
    monkeypatch.setattr(outbox, "_PING_SECONDS", 0.02)
    trainer = Trainer(serve, fake, timeout=1.5)
    begun = trainer.ask(api, 4, stream=True, timeout=1.5)
    trainer.stop(at=4, mode=mode)
    held = trainer.ask(api, stream=True, timeout=1.5)
    time.sleep(2)
    trainer.start()
    assert begun.result().said == held.result().said
    assert held.result().text == TEXT
    assert all(
        call["timing"]["paused"] > 1.5 > call["timing"]["upstream"]
        for call in trainer.agent.calls(2)
    )


def test_a_stream_that_was_begun_for_a_pause_still_gets_its_placeholder(serve, fake, monkeypatch):
    monkeypatch.setattr(outbox, "_PING_SECONDS", 0.01)
    trainer = Trainer(serve, fake)
    trainer.control("pause")
    body = {"messages": [user("Hi.")], "stream": True, "fake": {"status": 400, "body": "No."}}
    with trainer.agent.stream("POST", CHAT, json=body) as response:
        trainer.start()
        response.read()
    assert response.content.startswith(b": keep-alive")
    assert events(response)[0]["rollfit"]["drop_reason"] == "bad_request"


@pytest.mark.parametrize("is_long", [False, True])
def test_an_agent_that_a_pause_cost_its_400_is_not_to_blame(serve, fake, monkeypatch, is_long):
    """Agents compact their history on that status, and die of an error event."""
    monkeypatch.setattr(outbox, "_PING_SECONDS", 0.01 if is_long else 60)
    trainer = Trainer(serve, fake, on_overflow="compact")
    trainer.agent.open("r", step=0, sampling={})
    trainer.control("pause")
    running = trainer.chat(messages=[user("word " * 300)], rollout="r", stream=True)
    wait_for(lambda: trainer.agent.get("/rollfit/status").json()["held"])
    time.sleep(0.5)
    trainer.start()
    assert running.result().status_code == (200 if is_long else 400)
    assert trainer.agent.call()["drop_reason"] == "prompt_too_long"
    trainer.agent.finish("r", reward=0)
    trainer.agent.open("other", step=0, sampling={})
    trainer.agent.chat(rollout="other")
    trainer.agent.finish("other", reward=1)
    options = BatchOptions(max_prompt_tokens=256, max_response_tokens=64, max_drop_rate=1)
    with Client(trainer.agent.url) as client:
        assert client.batch(0, options).metrics["rollfit/server_faults"] == is_long


def test_a_short_pause_leaves_a_stream_its_status(serve, fake):
    trainer = Trainer(serve, fake)
    trainer.control("pause")
    running = trainer.chat(stream=True, fake={"status": 500})
    wait_for(lambda: trainer.agent.get("/rollfit/status").json()["held"])
    trainer.start()
    assert running.result().status_code == 500


def test_a_silent_server_is_not_covered_up_outside_a_pause(serve, fake, monkeypatch):
    monkeypatch.setattr(outbox, "_PING_SECONDS", 0.02)
    running = Trainer(serve, fake).ask("chat", 4, stream=True, timeout=0.5)
    assert "Timeout" in type(running.exception(30)).__name__


def test_the_timeout_covers_all_the_parts_of_a_reply(serve, fake):
    trainer = Trainer(serve, fake, timeout=2)
    running = trainer.chat(1, 2)
    wait_for(lambda: trainer.sampled())
    time.sleep(1)
    trainer.update(at=1)
    assert running.result().status_code == 504
    assert 2 <= trainer.agent.call()["timing"]["upstream"] < 2.9


def test_the_timeout_runs_while_a_pause_waits_for_the_call(serve, fake):
    trainer = Trainer(serve, fake, timeout=1)
    running = trainer.chat(1)
    wait_for(lambda: trainer.sampled())
    assert not trainer.control("pause", timeout=0)["drained"]
    assert trainer.control("pause", timeout=30)["drained"]
    assert running.result().status_code == 504


# Replies that a server suspends


@pytest.mark.parametrize(
    ("version", "stream", "expected"),
    [
        ("0.32.0", True, [(3, 0), (4, 1), (3, 2)]),
        ("0.32.0", False, [(10, None)]),
        ("0.35.0", False, [(3, 0), (4, 1), (3, 2)]),
    ],
)
def test_a_suspended_reply_has_its_versions_where_they_show(serve, fake, version, stream, expected):
    fake.configure(version=version)
    trainer = Trainer(serve, fake, middleware=False)
    running = trainer.chat(3, 7, stream=stream)
    for cut in (3, 7):
        trainer.stop(at=cut, mode="keep")
        time.sleep(0.4)
        trainer.control("resume", weight_version=trainer.version + 1)  # or it might end unnamed
        trainer.start()
        time.sleep(0.2)
    assert (text_of(running.result()), fake.state["calls"]) == (TEXT, 1)
    call = trainer.agent.call()
    assert weights_by_token(call) == [0] * 3 + [1] * 4 + [2] * 3
    assert (segments(call), call["notes"]) == (expected, ["spans_update"])


@pytest.mark.parametrize(
    ("pauses", "heard", "expected"),
    [
        # Tokens come until the server stops, and again before the gateway resumes.
        (True, [(4, 0.05), (6, 2), "resume", (10, 0.05)], [(4, 0), (6, 1)]),
        (True, [(4, 0.05), "resume", (10, 2)], [(4, 0), (6, 1)]),
        # Either silence may have been the suspension.
        (True, [(4, 1), (6, 2), "resume", (10, 0.05)], [(2, 0), (2, None), (6, 1)]),
        (True, [(4, 0.05), "resume", (6, 0.05), (10, 0.05)], [(2, 0), (4, None), (4, 1)]),
        (True, [(4, 0.05), (10, 2)], [(4, 0), (6, None)]),
        (False, [(4, 2), "resume", (6, 2), (10, 0.05)], [(6, None), (4, 1)]),
    ],
)
def test_a_streams_silence_shows_where_the_weights_changed(pauses, heard, expected):
    gate = Gate(GateState(Weights(0, "old")))
    timeline = Timeline(gate, ())
    timeline.heard(2, waited=5)
    if pauses:
        gate.change(GateState(gate.weights, paused_at=time.time()))
        with gate.passage():
            asyncio.run(gate.drain(0))
    for piece in heard:
        if piece == "resume":
            gate.change(GateState(Weights(1, "new")))
        else:
            timeline.heard(*piece)
    found = timeline.segments(Generation(token_ids=[5] * 10), is_aborted=False)
    assert found == [Segment(*each) for each in expected]


def test_tokens_that_flow_through_an_update_have_no_version(serve, fake):
    trainer = Trainer(serve, fake)
    running = trainer.chat(stream=True, fake={"tokens": 150, "token_delay": 0.01})
    wait_for(lambda: trainer.sampled() > 20)
    trainer.control("pause", timeout=0)
    time.sleep(0.2)
    trainer.start()
    running.result()
    call = trainer.agent.call()
    stated = [version for tokens, version in segments(call) for _ in range(tokens)]
    assert set(zip(stated, weights_by_token(call), strict=True)) - {(None, 1)} == {
        (0, 0),
        (None, 0),
        (1, 1),
    }
