"""Routed experts, from the fake to a row. tests/peers/experts has real vLLM and its router."""

import base64
import io
import itertools
import json
import pickle
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from rollfit.episode.experts import RoutedCall
from rollfit.training import BatchOptions, Client, UntrainableError
from tests.gateway.test_going_on import TEXT, Trainer
from tests.support import fake_experts
from tests.support.clients import events
from tests.support.replies import APIS, ask
from tests.support.screens import screenshot
from tests.support.servers import MODEL
from tests.support.words import assistant, user, w

OPTIONS = BatchOptions(max_prompt_tokens=4096, max_response_tokens=4096)
TOKEN_BYTES = fake_experts.LAYERS * fake_experts.TOP_K
both = pytest.mark.parametrize("stream", [False, True])
# The fake's configuration, and whether the gateway sends ids.
SERVERS = {
    "middleware, token-in": ({"middleware": True, "version": "0.24.0"}, True),
    "middleware, rendered": ({"middleware": True, "version": "0.24.0"}, False),
    "0.32, token-in": ({"version": "0.32.0"}, True),
    "0.24, rendered": ({"version": "0.24.0"}, False),
}


@pytest.fixture
def fake(fake):
    fake.configure(experts=128, max_model_len=4096, reply={"text": "Go on"})
    return fake


def play(agent, turns, rollout="r", api="chat", *, stream=False, messages=None):
    """Gives the history, so that a later play can go on from it."""
    messages = messages or []
    for _ in range(turns):
        messages = [*messages, user(w(40))]
        seen = ask(api, f"{agent.url}/rollouts/{rollout}", MODEL, messages, stream=stream)
        messages = [*messages, assistant(seen.text)]
    return messages


def samples_of(agent, *rollouts):
    for number, name in enumerate(rollouts or ["r"]):
        agent.finish(name, reward=number, group_id="g", step=0).raise_for_status()
    with Client(agent.url) as client:
        return client.samples(0, OPTIONS)


def rows_of(agent):
    return [sample.row for sample in samples_of(agent)]


def true_routes(row, weights=0, experts=128):
    return fake_experts.routes([*row.prompt, *row.response], weights, experts)


def assert_true_routes(rows):
    for row in rows:
        np.testing.assert_array_equal(row.routed_experts, true_routes(row), strict=True)


def stored_bytes(agent):
    with closing(sqlite3.connect(agent.gateway.settings.store)) as db:
        return db.execute("SELECT total(length(data)) FROM files").fetchone()[0]


@both
@pytest.mark.parametrize("server", SERVERS)
def test_each_tokens_route_is_sent_and_stored_once(serve, fake, server, stream):
    config, token_in = SERVERS[server]
    fake.configure(**config)
    agent = serve(routed_experts=True, token_in=token_in)
    play(agent, 12, stream=stream)
    (row,) = rows_of(agent)
    assert_true_routes([row])
    once = row.routed_experts.nbytes + 12 * 128  # each file has a header
    assert stored_bytes(agent) == once
    if token_in or config.get("middleware"):
        assert fake.state["route_bytes"] < 1.4 * once  # as base64


@pytest.mark.parametrize("middleware", [False, True])
def test_every_api_gets_routes_plain_and_streamed(serve, fake, middleware):
    fake.configure(middleware=middleware)
    agent = serve(routed_experts=True)
    history = []
    for api, stream in itertools.product(APIS, [False, True]):
        history = play(agent, 1, api=api, stream=stream, messages=history)
        assert history[-1] == assistant("Go on")
    (row,) = rows_of(agent)
    assert len(row.entries) == 2 * len(APIS)
    assert_true_routes([row])


@pytest.mark.parametrize("middleware", [False, True])
@pytest.mark.parametrize("flag", [False, True])
def test_no_agent_gets_the_array(serve, fake, flag, middleware):
    fake.configure(middleware=middleware)
    agent = serve(routed_experts=flag)
    bodies = {
        "chat/completions": {"messages": [user("Hi.")], "n": 2},
        "completions": {"prompt": "Hi."},
        "responses": {"input": "Hi."},
        "messages": {"messages": [user("Hi.")], "max_tokens": 9},
    }
    assert len(bodies) == len(APIS) + 1
    magic = base64.b64encode(b"\x93NUMPY")
    for path, stream, root in itertools.product(bodies, [False, True], ["", "/rollouts/r"]):
        body = bodies[path] | {"model": MODEL, "stream": stream}
        reply = agent.post(f"{root}/v1/{path}", json=body).raise_for_status()
        assert b"Go" in reply.content
        assert magic not in reply.content
    assert fake.state["route_bytes"]
    assert magic not in json.dumps(agent.calls()).encode()
    assert bool(stored_bytes(agent)) == flag


def test_without_the_flag_no_call_is_changed_and_a_row_has_no_routes(serve, fake):
    fake.configure(middleware=True)
    agent = serve(token_in=False)
    play(agent, 2)
    assert not any(body.keys() & {"rollfit", "routed_experts_prompt_start"} for body in fake.bodies)
    assert [row.routed_experts for row in rows_of(agent)] == [None]


@pytest.mark.parametrize("with_usage", [False, True])
def test_a_stream_that_is_made_of_a_plain_reply_has_usage_only_if_asked(serve, fake, with_usage):
    agent = serve(routed_experts=True)
    options = {"stream_options": {"include_usage": True}} if with_usage else {}
    *chunks, done = events(agent.chat(rollout="r", stream=True, **options))
    assert (fake.bodies[-1]["stream"], agent.call()["stream"], done) == (False, True, "[DONE]")
    assert [not chunk["choices"] for chunk in chunks] == [False, False] + [True] * with_usage


@pytest.mark.parametrize("server", SERVERS)
def test_a_token_keeps_the_route_of_the_call_that_first_ran_it(serve, fake, server):
    config, token_in = SERVERS[server]
    fake.configure(**config)
    agent = serve(routed_experts=True, token_in=token_in)
    history = play(agent, 1)
    fake.configure(weights=1)
    play(agent, 1, messages=history)
    first = agent.calls(2)[0]
    ran = first["prompt_tokens"] + first["reply_tokens"] - 1
    (row,) = rows_of(agent)
    expected = np.concatenate([true_routes(row, 0)[:ran], true_routes(row, 1)[ran:]])
    np.testing.assert_array_equal(row.routed_experts, expected)


@both
def test_a_reply_that_goes_on_keeps_the_routes_from_before_each_abort(serve, fake, stream):
    trainer = Trainer(serve, fake, routed_experts=True)
    running = trainer.chat(1, 4, 9, rollout="r", stream=stream)
    for cut in (1, 4, 9):
        trainer.update(at=cut)
    running.result().raise_for_status()
    assert trainer.agent.call()["choices"][0]["text"] == TEXT
    (row,) = rows_of(trainer.agent)
    # The pass over a token draws the next, so its route is of that one's weights.
    weights = [0] * (len(row.prompt) - 1) + [0, 1, 1, 1, 2, 2, 2, 2, 2, 3]
    expected = [true_routes(row, each)[token] for token, each in enumerate(weights)]
    np.testing.assert_array_equal(row.routed_experts, expected)


@both
@pytest.mark.parametrize("middleware", [False, True])
def test_branches_choices_and_rewritten_histories_have_their_own_routes(
    serve, fake, middleware, stream
):
    fake.configure(middleware=middleware)
    agent = serve(routed_experts=True, token_in=False)
    history = play(agent, 2, stream=stream)
    agent.chat([*history, user("Left.")], rollout="r", n=3, stream=stream)
    agent.chat([*history, user("Right.")], rollout="r", stream=stream)
    agent.chat([history[0], assistant("Go back"), user("Why?")], rollout="r", stream=stream)
    agent.chat(history[:1], rollout="r", stream=stream)
    body = {"model": MODEL, "prompt": [[5, 6, 7], [5, 6, 8, 9]], "stream": stream}
    agent.post("/rollouts/r/v1/completions", json=body).raise_for_status()
    rows = rows_of(agent)
    assert sum(len(row.entries) for row in rows) == 10
    assert_true_routes(rows)


def test_a_restarted_gateway_builds_on_the_stored_routes(serve, fake):
    fake.configure(middleware=True)
    agent = serve(routed_experts=True, token_in=False)
    history = play(agent, 2)
    agent = serve.restart(agent, routed_experts=True, token_in=False)
    play(agent, 1, messages=history)
    (row,) = rows_of(agent)
    assert_true_routes([row])
    assert stored_bytes(agent) == row.routed_experts.nbytes + 3 * 128


def looking_at(seed):
    url = f"data:image/png;base64,{base64.b64encode(screenshot(seed)).decode()}"
    return user([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "?"}])


@pytest.mark.parametrize(("seed", "restarts"), [(1, False), (2, False), (2, True)])
def test_routes_are_shared_only_behind_the_same_image(serve, fake, seed, restarts):
    fake.configure(middleware=True)
    agent = serve(routed_experts=True)
    agent.chat([looking_at(1)], rollout="r")
    if restarts:
        agent = serve.restart(agent, routed_experts=True)
    agent.chat([looking_at(seed), assistant("Go on"), user("More.")], rollout="r")
    first, second = agent.calls(2)
    assert second["prompt_token_ids"][: first["prompt_tokens"]] == first["prompt_token_ids"]
    shared = second["choices"][0]["routes"]["start"]
    if seed == 1:
        assert shared == first["prompt_tokens"] + first["reply_tokens"] - 1
    else:
        assert shared <= (first["images"][0]["start"] or 0)


def test_a_changed_image_ends_the_shared_routes_at_its_first_token():
    earlier = RoutedCall("a", MODEL, media=[(11, 1), (12, 4)], replies={0: b",8,9"})
    prompt, later = b"[1,7,7,2,7,7,3]", b"[1,7,7,2,7,7,3,8,9,10,5]"
    cases = {(11, 12, 13): 9, (11, 99): 4, (11,): 4, (99, 12): 1}
    for media, shared in cases.items():
        assert [each.tokens_of(later) for each in earlier.known(prompt, MODEL, media)] == [shared]
    assert not earlier.known(prompt, "another-adapter", [11, 12])


def test_more_than_256_experts_take_two_bytes(serve, fake):
    fake.configure(experts=384)
    agent = serve(routed_experts=True)
    play(agent, 2)
    (row,) = rows_of(agent)
    np.testing.assert_array_equal(row.routed_experts, true_routes(row, 0, 384), strict=True)


def _archive():
    np.savez(file := io.BytesIO(), np.ones(3))
    return base64.b64encode(file.getvalue()).decode()


def _header_alone(shape):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return base64.b64encode(file.getvalue()).decode()


FLAWED = {
    "none": lambda _: None,
    "no-base64": lambda _: "!" * 100,
    "no-array": lambda _: "A" * 100,
    "a-list": lambda array: array.tolist(),
    "an-archive": lambda _: _archive(),
    "vast": lambda _: _header_alone((1 << 50, 6, 4)),
    "short": lambda array: fake_experts.encoded(array[1:]),
    "long": lambda array: fake_experts.encoded(np.concatenate([array, array[:1]])),
    "flat": lambda array: fake_experts.encoded(array[:, 0]),
    "floats": lambda array: fake_experts.encoded(array / 2),
    "zeros": lambda array: fake_experts.encoded(array * 0),
}


def test_a_turn_without_whole_routes_is_served_left_out_and_counted(serve, fake):
    agent = serve(routed_experts=True, token_in=False)
    play(agent, 3, rollout="whole")
    second = agent.calls(3)[1]
    array = fake_experts.routes(second["prompt_token_ids"] + second["choices"][0]["token_ids"])
    for name, spoil in FLAWED.items():
        fake.script({"text": "Go on"}, {"text": "Go on", "routes": spoil(array)})
        play(agent, 3, rollout=name)
        notes = [call["notes"] for call in agent.calls(3, rollout_id=name)]
        assert notes == [[], ["routes_missing"], []], name
    found = samples_of(agent, "whole", *FLAWED)
    assert [len(sample.row.entries) for sample in found] == [3] + [2] * len(FLAWED)
    assert_true_routes(sample.row for sample in found)
    left_out = found.metrics["rollfit/tokens/untrained/routes_missing"]
    assert left_out == len(FLAWED) * second["reply_tokens"]


def test_routes_that_litellm_has_moved_are_found_and_kept_from_the_agent(serve, fake):
    array = fake_experts.routes([5, 6, 7, 8])
    moved = {"token_ids": [7, 8], "routed_experts": fake_experts.encoded(array)}
    choice = {"message": {"content": "a"}, "finish_reason": "stop"}
    body = {"choices": [choice | {"provider_specific_fields": moved}], "prompt_token_ids": [5, 6]}
    fake.script({"status": 200, "body": body})
    agent = serve(routed_experts=True)
    assert moved["routed_experts"] not in agent.chat(rollout="r").raise_for_status().text
    name = agent.call()["choices"][0]["routes"]["file"]
    stored = agent.get(f"/rollfit/files/{name}").content
    np.testing.assert_array_equal(np.load(io.BytesIO(stored)), array)


def test_a_server_that_gives_no_routes_fails_the_batch_with_the_remedy(serve, fake, caplog):
    fake.configure(experts=None)
    agent = serve(routed_experts=True)
    play(agent, 1)
    assert "--enable-return-routed-experts" in caplog.text
    with pytest.raises(UntrainableError, match="--enable-return-routed-experts"):
        samples_of(agent)


def test_a_lost_file_takes_out_the_turns_that_build_on_it(serve, fake):
    agent = serve(routed_experts=True)
    play(agent, 4)
    third = agent.calls(4)[2]["choices"][0]["routes"]["file"]
    with closing(sqlite3.connect(agent.gateway.settings.store)) as db, db:
        db.execute("DELETE FROM files WHERE digest = ?", [bytes.fromhex(third)])
    with pytest.warns(RuntimeWarning, match="lost to damage"):
        (row,) = rows_of(agent)
    assert len(row.entries) == 2
    assert_true_routes([row])


def test_neither_a_row_nor_a_batch_holds_the_array(serve, fake):
    agent = serve(routed_experts=True)
    play(agent, 3)
    (row,) = rows_of(agent)
    with Client(agent.url) as client:
        batch = client.batch(0, OPTIONS)
    assert row.routed_experts[5:9].tobytes() not in pickle.dumps((row, batch))
    assert_true_routes([pickle.loads(pickle.dumps(row))])


@pytest.mark.parametrize("mode", ["val", "judge"])
def test_a_call_that_is_not_for_training_gets_no_prompts_routes_and_stores_none(serve, fake, mode):
    fake.configure(middleware=True)
    agent = serve(routed_experts=True)
    with Client(agent.url) as client, client.rollout(mode="val") as rollout:
        url = rollout.judge_url if mode == "judge" else rollout.base_url
        agent.chat([user(w(400))], path=f"{url}/chat/completions").raise_for_status()
    assert (agent.call()["notes"], stored_bytes(agent)) == ([], 0)
    assert fake.state["route_bytes"] < 20 * TOKEN_BYTES
