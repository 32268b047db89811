"""What a gateway with no option set keeps shut: control, web pages, its files and the network."""

import os
import pickle
import stat
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from rollfit import __version__, admin_key, versions
from rollfit.cli import main
from rollfit.core.errors import ConfigError
from rollfit.server.app import create_app
from rollfit.settings import Settings
from rollfit.training import Client, GatewayError, keys
from tests.support.clients import CHAT, Agent
from tests.support.servers import free_port

PAGE = {"origin": "http://site.example"}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def command(*arguments):
    with pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return ended.value.code


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def test_a_tool_that_knows_its_base_url_can_use_no_control_route(serve):
    agent = serve()
    routes = create_app(Settings.load(store=agent.gateway.settings.store.with_name("other.db")))
    routes.state.gateway.recorder.writer.close()
    control = {
        (method.upper(), path.replace("{rollout_id}", "mine"))
        for path, methods in routes.openapi()["paths"].items()
        for method in methods
        if path.startswith("/rollfit/")
    }
    assert ("POST", "/rollfit/rollouts/mine/finish") in control
    with Agent(agent.url, auth=None) as tool:
        assert tool.chat(rollout="mine").status_code == 200
        for method, path in control:
            refusal = tool.request(method, path, json={"reward": 1})
            assert refusal.status_code == 401, path
            assert "rollfit key" in refusal.text
    assert agent.rollouts() == []


@pytest.mark.usefixtures("open_umask")
def test_the_key_is_private_outlives_a_restart_and_is_found(serve, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    port = free_port()
    with Client(f"http://localhost:{port}") as early, ThreadPoolExecutor(1) as pool:
        asked = pool.submit(early.status)
        agent = serve(port=port)
        assert asked.result()
    file = tmp_path / f".local/state/rollfit/{port}.key"
    assert (mode(file), mode(file.parent)) == (0o600, 0o700)
    key = file.read_text()

    file.chmod(0o644)
    agent = serve.restart(agent, port=port)
    assert (file.read_text(), mode(file)) == (key, 0o600)
    monkeypatch.chdir("/")
    assert command("key", "--url", f"{agent.url}/v1") == 0
    assert capsys.readouterr().out == key
    assert "no key" in command("key", "--url", f"http://127.0.0.1:{free_port()}")


def test_a_pickled_client_takes_its_keys_to_a_machine_without_the_files(serve, monkeypatch):
    with Client([serve().url, serve().url]) as client:
        sent = pickle.dumps(client)
    monkeypatch.setenv("XDG_STATE_HOME", "/nonexistent")
    with pickle.loads(sent) as arrived, Client(arrived.urls, admin_key=arrived.admin_key) as copy:
        assert len(arrived.status()) == len(copy.status()) == 2
    with Client(client.urls) as stranger, pytest.raises(GatewayError, match="ROLLFIT_ADMIN_KEY"):
        stranger.status()


def test_a_stated_key_wins_over_the_file(serve, monkeypatch):
    port = free_port()
    admin_key.make(port)
    agent = serve(port=port, admin_key="stated")
    assert agent.get("/rollfit/status").status_code == 401
    monkeypatch.setenv("ROLLFIT_ADMIN_KEY", "stated")
    with Client(agent.url) as client:
        assert client.status()


def test_a_key_that_a_plug_in_has_hidden_is_tried_first_and_then_the_file(serve, monkeypatch):
    port = free_port()
    admin_key.make(port)  # of an earlier gateway
    urls = [serve(port=port, admin_key="exported").url, serve().url]
    monkeypatch.setenv("ROLLFIT_ADMIN_KEY", "exported")
    monkeypatch.setattr(keys, "_hidden", {})
    keys.hide_from_tools()
    with Client(urls, retry_seconds=0) as client:
        assert len(client.status()) == 2


def test_a_key_goes_only_to_its_own_port_of_this_machine(respx_mock):
    port = free_port()
    key = admin_key.make(port)
    route = respx_mock.get(path="/rollfit/status").respond(
        json={}, headers={versions.HEADER: __version__}
    )
    for address, is_sent in [
        (f"127.0.0.1:{port}", True),
        (f"127.0.0.1:{free_port()}", False),
        (f"192.0.2.1:{port}", False),  # mocked, like the others
    ]:
        with Client(address) as client:
            client.status()
        assert (key in route.calls.last.request.headers.get("authorization", "")) == is_sent


def test_gateways_that_start_at_once_agree_on_a_key_and_mend_a_spoilt_file():
    with ThreadPoolExecutor(8) as pool:
        for port in range(1, 21):
            if port > 10:
                admin_key.file(port).write_bytes(b"\0\xff")
            made = set(pool.map(admin_key.make, [port] * 8))
            assert made == {admin_key.find(f"http://127.0.0.1:{port}")}


def test_with_nowhere_to_keep_a_key_control_is_shut_and_calls_are_served(
    serve, tmp_path, monkeypatch, caplog
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    agent = serve()
    assert agent.chat().status_code == 200
    for headers in ({}, {"authorization": "Bearer"}, {"x-api-key": ""}):
        assert agent.get("/rollfit/calls", headers=headers).status_code == 403
    assert "ROLLFIT_ADMIN_KEY" in agent.get("/rollfit/calls").text
    assert "ROLLFIT_ADMIN_KEY" in caplog.text


def test_a_web_page_is_refused_on_every_route(serve, fake):
    agent = serve()
    rebound = f"site.example:{httpx.URL(agent.url).port}"
    pages = [
        PAGE,
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        PAGE | {"authorization": "Bearer guessed", "x-rollout-id": "never-opened"},
        {"origin": f"http://{rebound}", "host": rebound},
        {"user-agent": "Mozilla/5.0", "host": rebound},
        {"origin": "http://[", "host": "["},
    ]
    routes = [("GET", path) for path in ("/health", "/ready", "/metrics", "/v1/models", "/none")]
    routes += [("POST", path) for path in (CHAT, "/rollouts/r/v1/messages", "/rollfit/discard")]
    with Agent(agent.url, auth=None) as browser:
        for headers in pages:
            for method, path in [*routes, ("OPTIONS", CHAT)]:
                refusal = browser.request(method, path, headers=headers, json={})
                assert refusal.status_code == 403, (headers, path)
    assert (agent.calls(), fake.state["calls"]) == ([], 0)

    for headers in ({"user-agent": "Mozilla/5.0"}, {"origin": agent.url}, {"host": "rollfit"}):
        assert agent.get("/metrics", headers=headers).status_code == 200
    agent.open("opened").raise_for_status()
    assert agent.chat(rollout="opened", headers=PAGE).status_code == 200
    assert agent.chat(headers=PAGE | {"x-rollout-id": "opened"}).status_code == 200
    assert agent.get("/rollfit/status", headers=PAGE).status_code == 200  # with the admin key


def test_a_page_with_the_api_key_is_served(serve):
    agent = serve(api_key="agent-key")
    assert agent.chat(headers=PAGE | {"x-api-key": "agent-key"}).status_code == 200
    assert agent.chat(headers=PAGE | {"x-api-key": "wrong"}).status_code == 403


@pytest.mark.usefixtures("open_umask")
def test_a_store_and_what_is_made_from_it_are_private(serve, tmp_path):
    store = tmp_path / "s.db"
    agent = serve(store=store)
    agent.chat(rollout="r")
    agent.finish("r", reward=1, step=0)

    def modes():
        return {file.name: mode(file) for file in tmp_path.iterdir()}

    private = {f"s.db{suffix}": 0o600 for suffix in ("", "-wal", "-shm", "-lock")}
    assert modes() == private

    left = {file: file.read_bytes() for file in tmp_path.glob("s.db-*")}
    agent.stop_gateway()
    for file, content in left.items():  # as after a kill of an earlier release
        file.write_bytes(content)
    for file in tmp_path.iterdir():
        file.chmod(0o644)
    serve(store=store)
    assert modes() == private

    (tmp_path / "old.jsonl").touch()
    caps = "--max-prompt-tokens", 64, "--max-response-tokens", 64
    assert command("export", "--store", store, "--out", tmp_path / "old.jsonl") == 0
    assert command("batch", "--store", store, "--out", tmp_path / "b.npz", *caps) == 0
    assert command("report", "--store", store, "--html", tmp_path / "r.html") == 0
    assert modes() == private | dict.fromkeys(["old.jsonl", "b.npz", "r.html"], 0o600)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "gpu-host"])
def test_off_loopback_a_gateway_must_be_told_whom_to_serve(host):
    for flags in ({}, {"admin_key": "key"}, {"upstream_key": "key"}):
        with pytest.raises(ConfigError, match=r"--api-key.*--require-open.*--allow-anyone"):
            Settings.load(host=host, **flags)
    for flags in ({"api_key": "key"}, {"require_open": True}, {"allow_anyone": True}):
        assert not Settings.load(host=host, **flags).on_loopback


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_on_loopback_it_need_not(host):
    assert Settings.load(host=host).on_loopback
