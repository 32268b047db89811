"""The client against mocks: mapping, retries and errors."""

import asyncio
import inspect
import json
import math
import pickle
import subprocess
import sys
import time
from collections import Counter

import httpx
import msgspec
import numpy as np
import pytest

from rollfit.core.errors import ConfigError
from rollfit.training import AsyncClient, Client, GatewayError
from tests.support.servers import ROOT, free_port
from tests.training.records import healthy

A, B, C = URLS = [f"http://127.0.0.1:{port}" for port in (1, 2, 3)]


@pytest.fixture(autouse=True)
def _mocks_are_of_this_release(monkeypatch):
    monkeypatch.setattr("rollfit.versions.conflict_in_reply", lambda *_: None)


def page(cursor, *rollouts):
    return httpx.Response(200, content=msgspec.json.encode({"rollouts": rollouts, "next": cursor}))


def test_the_mapping_is_even_and_depends_on_neither_order_nor_spelling():
    names = [f"rollout-{index}" for index in range(900)]
    client, other = Client(URLS), Client([f"{C}/v1/", B, f"{A}/", A])
    placed = list(map(client.gateway, names))
    assert placed == list(map(other.gateway, names))
    assert min(Counter(placed)[url] for url in URLS) > 250
    smaller = Client([A, B])
    assert all(url in (C, smaller.gateway(name)) for name, url in zip(names, placed, strict=True))


def test_it_imports_without_the_server_and_maps_alike_in_another_process():
    code = (
        "import pickle, sys; client = pickle.load(sys.stdin.buffer);"
        "print(*(client.gateway(str(n)) for n in range(20)), client.admin_key);"
        "assert not {'fastapi', 'transformers', 'rollfit.store', 'pydantic'} & set(sys.modules)"
    )
    client = Client(URLS, admin_key="key")
    command = [sys.executable, "-c", code]
    found = subprocess.check_output(command, input=pickle.dumps(client), cwd=ROOT / "proxy")
    assert found.decode().split() == [client.gateway(str(n)) for n in range(20)] + ["key"]


def test_a_read_rides_out_a_restart_between_two_pages(respx_mock):
    first, second = healthy(finished_at=1), healthy(finished_at=3)
    other = healthy(finished_at=2)
    restart = [httpx.ReadError("reset"), httpx.ConnectError("refused"), httpx.Response(503)]
    route = respx_mock.get(f"{A}/rollfit/rollouts")
    route.side_effect = [page(4, first), *restart, page(9, second), page(9)]
    respx_mock.get(f"{B}/rollfit/rollouts").side_effect = [page(1, other), page(1)]
    assert Client([A, B]).read() == ([first, other, second], {A: 9, B: 1})
    assert [each.request.url.params["after"] for each in route.calls] == list("044449")


def test_a_record_that_the_client_cannot_read_is_an_error(respx_mock):
    sent = msgspec.to_builtins(healthy())
    route = respx_mock.get(f"{A}/rollfit/rollouts")
    for damage in ({"reward": "high"}, {"calls": [{"mode": "critic"}]}, {"calls": [["id"]]}):
        route.side_effect = [page(1, sent | damage)]
        with pytest.raises(GatewayError, match="does not answer like rollfit"):
            Client(A).rollouts()


def test_a_lost_gateway_is_an_error_and_never_a_partial_batch(respx_mock):
    respx_mock.get(f"{A}/rollfit/rollouts").side_effect = [page(1, healthy()), page(1)]
    respx_mock.get(f"{B}/rollfit/rollouts").side_effect = httpx.ConnectError
    with pytest.raises(GatewayError, match=f"{B}.* did not answer within 0.1 s"):
        Client([A, B], retry_seconds=0.1).rollouts(1)


def test_the_time_for_retries_starts_at_the_first_failure(respx_mock):
    def fail_late_and_then_answer(request, route):
        if route.call_count == 0:
            time.sleep(0.3)
            raise httpx.ReadError("reset")
        return httpx.Response(200, json={"drained": True})

    respx_mock.post(f"{A}/rollfit/pause").side_effect = fail_late_and_then_answer
    assert Client(A, retry_seconds=0.2).pause()


def test_retries_back_off_and_name_the_last_cause(respx_mock):
    route = respx_mock.get(f"{A}/rollfit/status").respond(503, text="Restarting.")
    with pytest.raises(GatewayError, match=r"\(503: Restarting.\)"):
        Client(A, retry_seconds=0.5).status()
    assert 2 <= route.call_count <= 5  # at 0, 0.05, 0.15, 0.35 and 0.5 s


def test_a_gateway_that_lost_its_store_is_caught_by_the_expected_number(respx_mock):
    respx_mock.get(f"{A}/rollfit/rollouts").side_effect = [page(1, healthy()), page(1)]
    with pytest.raises(GatewayError, match="1 of the 2 rollouts"):
        Client(A).rollouts(1, expected=2)


def test_lost_gateways_are_all_named_and_leave_no_other_paused(respx_mock):
    respx_mock.post(f"{A}/rollfit/resume").side_effect = httpx.ConnectError
    respx_mock.post(f"{B}/rollfit/resume").side_effect = httpx.ConnectError
    alive = respx_mock.post(f"{C}/rollfit/resume").respond(json={})
    with pytest.raises(GatewayError, match=f"(?s){A}.*{B}"):
        Client(URLS, retry_seconds=0).resume(np.int64(3))
    assert json.loads(alive.calls.last.request.content)["weight_version"] == 3


def test_a_pause_is_drained_only_if_all_are_and_may_outlast_the_timeout(respx_mock):
    route = respx_mock.post(f"{A}/rollfit/pause").respond(json={"drained": True})
    respx_mock.post(f"{B}/rollfit/pause").respond(json={"drained": False})
    assert Client([A, B]).pause(600) is False
    assert route.calls.last.request.extensions["timeout"]["read"] > 600


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (httpx.Response(401, json={"error": {"message": "Wrong key."}}), "ROLLFIT_ADMIN_KEY"),
        (httpx.Response(200, text="<html>"), "does not answer like rollfit"),
        (httpx.Response(200, json=[]), "does not answer like rollfit"),
    ],
)
def test_a_refusal_names_its_remedy_and_is_not_retried(respx_mock, monkeypatch, reply, message):
    monkeypatch.setenv("ROLLFIT_ADMIN_KEY", "canary")
    route = respx_mock.get(f"{A}/rollfit/rollouts").mock(reply)
    with pytest.raises(GatewayError, match=message) as raised:
        Client(A).rollouts()
    assert [each.request.headers["authorization"] for each in route.calls] == ["Bearer canary"]
    assert "canary" not in str(raised.value)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: Client([]),
        lambda: Client("ftp://127.0.0.1:1"),
        lambda: Client("http://user:canary@127.0.0.1:1"),
        lambda: Client(A, admin_key="canary\nx"),
        lambda: Client(A, timeout=0),
        lambda: Client(A).base_url(""),
        lambda: Client(A).base_url(None),
        lambda: Client(A).base_url("r", "a" * 257),
        lambda: Client(A).finish("r", math.nan),  # JSON would turn it into "no reward"
        lambda: Client(A).finish("r", 1, step=1.5),
        lambda: Client(A).read({B: 3}),
        lambda: Client(A, run=""),  # a query would take it for no run
        lambda: Client(A).base_url("r", mode="validation"),
        lambda: Client(A).open(""),
        lambda: Client(A).open(sampling={"temperature": math.nan}),  # null would pin it to 1
        lambda: Client(A).open(metadata=["task"]),
        lambda: Client(A).finish("r", 1, scores=[1.0]),
        lambda: Client(A).finish("r", 1, turn_rewards=[0, math.nan]),
        lambda: Client(A).finish("r", 1, turn_rewards=1.0),
        lambda: Client(A).discard(from_step=1.5),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(respx_mock, misuse):
    with pytest.raises(ConfigError) as raised:
        misuse()
    assert "canary" not in str(raised.value)


def test_the_async_client_has_every_method():
    public = {name for name in vars(Client) if not name.startswith("_")}
    client = AsyncClient(A)
    awaited = {name for name in public if inspect.iscoroutinefunction(getattr(client, name, None))}
    assert public - awaited == {"gateway", "base_url", "rollout", "close"}


def test_the_async_client_leaves_the_loop_free_and_closing_ends_its_retries(respx_mock):
    route = respx_mock.get(f"{A}/rollfit/status").mock(side_effect=httpx.ConnectError)

    async def main():
        async with AsyncClient(A, retry_seconds=600) as client:
            waiting = asyncio.create_task(client.status())
            while route.call_count < 2:
                await asyncio.sleep(0.01)
        with pytest.raises(GatewayError, match="closed"):
            await waiting

    asyncio.run(main())


@pytest.mark.slow
def test_a_proxy_in_the_environment_is_not_sent_the_admin_key(gateway, monkeypatch):
    for name in ("HTTP_PROXY", "http_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    with Client(gateway.url, retry_seconds=0) as client:
        assert client.calls("none") == []
