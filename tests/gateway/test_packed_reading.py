"""Packed reading against the route that builds every prompt whole."""

import itertools
import json
import random
import shutil
import sqlite3
from contextlib import closing

import httpx
import msgspec
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from rollfit.core.record import Call, Choice, Rollout
from rollfit.server.control import reading
from rollfit.store import lifecycle, schema
from rollfit.store.reader import Reader
from rollfit.store.tables import NewCall
from rollfit.training import BatchOptions, Client, GatewayError, build_batch
from rollfit.training.client.reading import stream
from tests.support.filling import Filler
from tests.support.servers import ROOT

OPTIONS = BatchOptions(max_prompt_tokens=4000, max_response_tokens=4000)
_serial = itertools.count()


def limit_pages(monkeypatch, size):
    monkeypatch.setattr(reading, "_PACKED_PAGE_BYTES", size)
    monkeypatch.setattr(reading, "_PACKED_PART_BYTES", size)


def write(store, step, *calls):
    """Each call is its rollout's name, the text of its prompt's ids, and its reply's ids."""
    with closing(sqlite3.connect(store, isolation_level=None)) as db:
        schema.prepare(db, store)
        tables = Filler(db)
        for name, text, reply in calls:
            logprobs = reply and [-(token % 64) / 8 for token in reply]
            choices = [Choice(token_ids=reply, logprobs=logprobs, text="Done.")]
            call = Call(id=str(next(_serial)), rollout_id=f"{step}{name}", choices=choices)
            tables.insert(NewCall(call, text and text.encode(), request=None))
        for reward, name in enumerate(dict.fromkeys(call[0] for call in calls)):
            finished = Rollout(rollout_id=f"{step}{name}", group_id="g", step=step, reward=reward)
            lifecycle.finish(tables, finished)


def growing(name, turns, added=300):
    ids = random.Random(name).choices(range(50_000), k=turns * added + 10)
    ends = range(added, len(ids), added)
    return [(name, json.dumps(ids[:end]), ids[end : end + 10]) for end in ends]


def unpack(packed):
    def values(data, dtype="<i4"):
        return None if data is None else np.frombuffer(data, dtype).tolist()

    calls = []
    for each in packed.calls:
        prompt = each.prompt and values(each.prompt.added)
        if each.prompt and each.prompt.base is not None:
            prompt = calls[each.prompt.base].prompt_token_ids[: each.prompt.kept] + prompt
        choices = [
            replace(
                choice,
                token_ids=values(arrays.token_ids),
                logprobs=values(arrays.logprobs, "<f4"),
                prompt_token_ids=values(arrays.prompt_token_ids),
            )
            for choice, arrays in zip(each.call.choices, each.choices, strict=True)
        ]
        calls.append(replace(each.call, prompt_token_ids=prompt, choices=choices))
    return replace(packed.rollout, calls=calls)


def streamed(client, step):
    return list(map(unpack, stream(client._connection, client.urls, client.run, step)))


@pytest.fixture
def agent(serve):
    return serve()


edits = st.tuples(
    st.sampled_from("ab"),  # the rollout
    st.integers(0, 5),  # which of its earlier prompts, from the latest
    st.just(1) | st.floats(0, 1),  # the share that is kept
    st.none() | st.integers(0, 12) | st.integers(0, 300),  # ids added; None: it has no prompt
)


def test_any_prompts_come_back_as_whole_prompts_do(agent, monkeypatch):
    client = Client(agent.url)

    @settings(max_examples=60, suppress_health_check=[HealthCheck.too_slow])
    @given(
        steps=st.lists(edits, min_size=4, max_size=20),
        least_kept=st.sampled_from([1, 512]),
        separator=st.sampled_from([",", ", ", " ,\n"]),
        page_bytes=st.sampled_from([1, 4000, 1 << 20]),
    )
    def check(steps, least_kept, separator, page_bytes):
        monkeypatch.setattr("rollfit.gateway.episode._LEAST_KEPT_BYTES", least_kept)
        limit_pages(monkeypatch, page_bytes)
        prompts, calls, draw = {"a": [[]], "b": [[]]}, [], random.Random(0)
        for name, back, share, added in steps:
            if added is None:
                calls.append((name, None, None))
                continue
            old = prompts[name][-1 - back % len(prompts[name])]
            new = draw.choices([1, 12, 123, 1234, 7, 151_643], k=added)
            prompts[name].append(ids := old[: int(len(old) * share)] + new)
            calls.append((name, json.dumps(ids, separators=(separator, ":")), new[:3]))
        write(agent.gateway.settings.store, step := next(_serial), *calls)
        assert streamed(client, step) == client.rollouts(step)

    check()


def test_a_store_of_format_1_is_packed_as_it_is(tmp_path):
    store = shutil.copy(ROOT / "tests/data/store-format-1.db", tmp_path)
    with Reader(store) as reader:
        packed = [part.packed for part in reader.packed()]
        whole = [rollout for _, rollout in reader.rollouts()]
    assert any(call.prompt and call.prompt.kept for each in packed for call in each.calls)
    for found, expected in zip(map(unpack, packed), whole, strict=True):
        calls = [in_float32(replace(call, request=None)) for call in expected.calls]
        assert found == replace(expected, calls=calls)


def in_float32(call):
    choices = [
        replace(choice, logprobs=choice.logprobs and np.float32(choice.logprobs).tolist())
        for choice in call.choices
    ]
    return replace(call, choices=choices)


@pytest.mark.parametrize("page_bytes", [1, 1 << 20])
def test_a_prompt_that_is_no_list_of_ids_spoils_no_other(agent, monkeypatch, page_bytes):
    limit_pages(monkeypatch, page_bytes)
    ids = list(range(400))
    texts = [json.dumps(ids)[:-1] + ",,1]", json.dumps(ids), json.dumps([*ids, 2**31, 5])]
    write(agent.gateway.settings.store, 1, *[("r", text, [2**40]) for text in texts])
    (rollout,) = streamed(Client(agent.url), 1)
    assert [call.prompt_token_ids for call in rollout.calls] == [None, ids, [*ids, -1, 5]]
    assert rollout.calls[0].choices[0].token_ids == [-1]


def test_no_whole_prompt_is_built_and_size_grows_linearly(tmp_path, monkeypatch):
    monkeypatch.setattr(Reader, "_whole", lambda *_: pytest.fail("built whole"))
    sizes = []
    for turns in (10, 100):
        interleaved = zip(growing("a", turns), growing("b", turns), strict=True)
        calls = [("r", *call[1:]) for pair in interleaved for call in pair]
        write(tmp_path / "s.db", turns, *calls)
        with Reader(tmp_path / "s.db") as reader:
            (part,) = reader.packed(turns)
        sizes.append(len(msgspec.msgpack.encode(part.packed)))
    assert sizes[1] < 11 * sizes[0]


def test_a_rollout_of_several_pages_size_is_read_in_one_pass(agent, monkeypatch):
    monkeypatch.setattr(reading, "_PACKED_PAGE_BYTES", 10_000)
    monkeypatch.setattr(Reader, "_whole", lambda *_: pytest.fail("built whole"))
    write(agent.gateway.settings.store, 1, *growing("r", 100))
    (rollout,) = streamed(Client(agent.url), 1)
    assert len(rollout.calls) == 100


def test_pages_are_bounded_even_inside_a_rollout_whose_prompts_share_nothing(agent, monkeypatch):
    limit_pages(monkeypatch, 10_000)
    calls = [("r", *growing(turn, 1)[0][1:]) for turn in range(50)]
    write(agent.gateway.settings.store, 1, *calls)
    client, sizes = Client(agent.url), []
    hooks = client._connection._http.event_hooks["response"]
    hooks.append(lambda response: sizes.append(len(response.read())))
    (rollout,) = streamed(client, 1)
    assert (len(rollout.calls), sum(sizes) > 80_000, max(sizes) < 15_000) == (50, True, True)


@pytest.fixture
def fleet(serve, monkeypatch):
    """Two gateways, whose rollouts finished in turn, and each take several pages."""
    limit_pages(monkeypatch, 3000)
    agents = [serve(), serve()]
    for name, agent in zip("abcde", itertools.cycle(agents)):
        write(agent.gateway.settings.store, 1, *growing(name, 4))
    return agents


def intercept(client, url, action):
    """Run `action` once, as the client asks that gateway for the rest of a rollout."""
    pending = [action]

    def hook(request):
        if (
            pending
            and str(request.url).startswith(url)
            and request.url.params.get("from_call", "0") != "0"
        ):
            pending.pop()()

    client._connection._http.event_hooks["request"].append(hook)
    return pending


def test_batch_and_samples_are_those_of_whole_rollouts_through_a_lost_connection(fleet):
    def reset():
        raise httpx.ReadError("reset")

    client = Client([agent.url for agent in fleet])
    expected = build_batch(client.rollouts(1), OPTIONS)
    pending = intercept(client, fleet[1].url, reset)
    batch = client.batch(1, OPTIONS, expected=5)
    assert batch["rollout_id"].tolist() == ["1a", "1b", "1c", "1d", "1e"]
    np.testing.assert_equal(batch.arrays, expected.arrays)
    assert (batch.metrics, pending) == (expected.metrics, [])
    found = client.samples(1, OPTIONS, expected=5)
    assert [list(sample.row.response) for sample in found] == batch["responses"][:, :910].tolist()
    with pytest.raises(GatewayError, match="5 of the 6"):
        client.samples(1, OPTIONS, expected=6)


def test_a_gateway_that_is_lost_in_mid_read_gives_no_partial_batch(fleet):
    client = Client([agent.url for agent in fleet], retry_seconds=0)
    intercept(client, fleet[1].url, fleet[1].stop_gateway)
    with pytest.raises(GatewayError, match=f"{fleet[1].url}.* did not answer"):
        client.batch(1, OPTIONS)
    fleet[0].stop_gateway()
    with pytest.raises(GatewayError, match=f"(?s){fleet[0].url}.*{fleet[1].url}"):
        client.batch(1, OPTIONS)


def test_a_rollout_that_goes_in_mid_read_never_gets_anothers_calls(fleet):
    def replay():
        fleet[0].discard(from_step=1)
        fleet[0].chat(rollout="1a")
        fleet[0].finish("1a", reward=1, step=1)

    client = Client(fleet[0].url)
    intercept(client, fleet[0].url, replay)
    with pytest.raises(GatewayError, match="'1a' left the store"):
        client.batch(1, OPTIONS)


def test_the_route_needs_the_admin_key(serve):
    agent = serve(admin_key="key")
    assert agent.get("/rollfit/packed").status_code == 401
    assert agent.get("/rollfit/packed", headers={"authorization": "Bearer key"}).is_success
