"""All that the release offered is still there. Adding is allowed."""

import importlib
import json

import httpx
import pytest

from tests.released import surface
from tests.support.clients import Agent
from tests.support.servers import MODEL, fetch, free_port

RELEASED = json.loads(surface.FROZEN.read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_flags_and_their_choices(command):
    entries = surface.flags(command)
    assert not RELEASED["flags"][command].keys() - entries.keys()
    for flag, choices in RELEASED["flags"][command].items():
        assert not [choice for choice in choices if choice not in entries[flag]], flag


def test_the_variables_of_serve():
    variables = RELEASED["variables"].items()
    assert not [name for name, value in variables if not surface.changes_settings(name, value)]


@pytest.mark.parametrize(
    "line",
    ["export --out e", "report", "batch --out b --max-prompt-tokens 1 --max-response-tokens 1"],
)
def test_the_variable_for_the_store(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROLLFIT_STORE", "named.db")
    assert "named.db" in surface.run_command(*line.split())


def test_the_variables_of_doctor(respx_mock, monkeypatch):
    url = f"http://127.0.0.1:{free_port()}"
    respx_mock.route().mock(side_effect=httpx.ConnectError)
    monkeypatch.setenv("ROLLFIT_URL", url)
    surface.run_command("doctor")
    assert str(respx_mock.calls.last.request.url).startswith(url)
    for variable in ("ROLLFIT_ADMIN_KEY", "ROLLFIT_API_KEY"):
        with monkeypatch.context() as patch:
            patch.setenv(variable, "ü")
            assert variable in surface.run_command("doctor")


@pytest.mark.parametrize("module", RELEASED["imports"])
def test_import_paths_and_signatures(module):
    for name, callables in RELEASED["imports"][module].items():
        current = surface.signatures(module, name)
        undocumented = {"Launch.remember", "Launch.upstreams"}
        assert not callables.keys() - current.keys() - undocumented
        for function in callables.keys() - undocumented:
            old = callables[function]
            new = current[function]
            names = [parameter[:2] for parameter in new]  # the changelog has the new defaults
            by_position = [parameter[:2] for parameter in old if parameter[1] in POSITIONAL]
            assert names[: len(by_position)] == by_position, function
            assert not [parameter for parameter in old if parameter[:2] not in names], function
            required = [each for each in new if each[2] is None and not each[1].startswith("VAR")]
            assert not [parameter for parameter in required if parameter not in old], function


def test_a_name_is_one_object_by_every_path():
    first_seen = {}
    for module, names in RELEASED["imports"].items():
        if module not in surface.NEED_A_PEER:
            for name in names:
                thing = getattr(importlib.import_module(module), name)
                assert first_seen.setdefault(name, thing) is thing, f"{module}.{name}"


@pytest.mark.slow
def test_routes(gateway, upstream):
    messages = [{"role": "user", "content": "Hello."}]
    bodies = {
        "/chat/completions": {"model": MODEL, "messages": messages},
        "/completions": {"model": MODEL, "prompt": "Hello."},
        "/responses": {"model": MODEL, "input": "Hello."},
        "/messages": {"model": MODEL, "messages": messages, "max_tokens": 8},
        "/count_tokens": {"model": MODEL, "messages": messages},
        "/upstreams": {"upstreams": [upstream]},
    }
    lost = {}
    with Agent(gateway) as http:
        for route in RELEASED["routes"]:
            method, path = route.split()
            body = next((body for end, body in bodies.items() if path.endswith(end)), {})
            reply = http.request(method, path, json=None if method == "GET" else body)
            # Under Agent Lightning's paths the list is relayed, and the fake has none there.
            relayed = path.endswith("/models") and reply.json() == {"detail": "Not Found"}
            if not reply.is_success and not (relayed and "/attempt/" in path):
                lost[route] = reply.text
            if path == "/rollfit/pause":
                fetch(f"{gateway}/rollfit/resume", {})
    assert not lost


@pytest.mark.slow
def test_metrics_with_their_types_and_labels(gateway):
    current = surface.metrics(gateway)
    assert not RELEASED["metrics"].keys() - current.keys()
    for name, family in RELEASED["metrics"].items():
        assert current[name]["type"] == family["type"], name
        for label, values in family["labels"].items():
            assert not set(values) - set(current[name]["labels"].get(label, ())), (name, label)


@pytest.mark.slow
def test_the_keys_of_records_replies_and_batches(gateway):
    current = surface.keys(gateway)
    for holder, keys in RELEASED["keys"].items():
        assert not set(keys) - set(current[holder]), holder
