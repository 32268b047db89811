"""A program that follows the last release's manual keeps working: see data/released-manual.toml."""

import asyncio
import importlib.util
import inspect
import operator
import re
import tomllib
from pathlib import Path

import httpx
import msgspec
import pytest
from openai import OpenAI

from rollfit import training
from rollfit.cli import main
from rollfit.settings import Settings
from tests.support import servers
from tests.support.clients import Agent

MANUAL = tomllib.loads((servers.ROOT / "tests/data/released-manual.toml").read_text())


def missing(listed, found):
    return [name for name in listed.split() if name not in found]


def printed(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(list(arguments))
    return f"{capsys.readouterr()} {ended.value.code}"


@pytest.mark.parametrize("command", MANUAL["flags"])
def test_flags(command):
    parameters = getattr(importlib.import_module(f"rollfit.cli.{command}"), command).params
    flags = [flag for parameter in parameters for flag in parameter.opts]
    assert not missing(MANUAL["flags"][command], flags)


def test_variables(capsys, monkeypatch, respx_mock, tmp_path):
    """Each flag of `serve` is a field of Settings, so one variable stands for all of those."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROLLFIT_MAX_PROMPT_TOKENS", "7")
    monkeypatch.setenv("ROLLFIT_STORE", "named.db")
    monkeypatch.setenv("ROLLFIT_URL", f"http://127.0.0.1:{servers.free_port()}/named")
    monkeypatch.setenv("ROLLFIT_ADMIN_KEY", "key")
    assert Settings.load().max_prompt_tokens == 7
    assert "named.db" in printed(capsys, "report")
    respx_mock.route().mock(side_effect=httpx.ConnectError)
    printed(capsys, "doctor")
    request = respx_mock.calls.last.request
    assert request.url.path.startswith("/named/")
    assert request.headers["authorization"] == "Bearer key"


@pytest.mark.parametrize("name", MANUAL["arguments"])
def test_arguments(name):
    named = operator.attrgetter(name)(training)
    if listed := MANUAL["arguments"][name]:
        assert not missing(listed, inspect.signature(named).parameters)


@pytest.mark.parametrize("module", MANUAL["modules"])
def test_modules(module):
    source = Path(importlib.util.find_spec(f"rollfit.training.{module}").origin).read_text()
    assert not missing(MANUAL["modules"][module], re.findall(r"\w+", source))


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    store = tmp_path_factory.mktemp("released") / "rollfit.db"
    with (
        servers.fake_vllm("--max-model-len", 256) as upstream,
        servers.rollfit(upstream.url, store, "--max-response-tokens", 16) as server,
        Agent(server.url) as agent,
    ):
        yield agent


def play(base_url, task):
    with OpenAI(base_url=base_url, api_key="none") as model:
        messages = [{"role": "user", "content": str(task)}]
        model.chat.completions.create(model=servers.MODEL, messages=messages)
    return 1.0


@pytest.mark.slow
def test_programs_and_the_keys_of_what_they_get(gateway):
    variables = {
        "gateway_url": gateway.url,
        "step": 1,
        "restored_step": 1,
        "tasks": {"first": "One.", "second": "Two."},
        "task": "One.",
        "held_out": ["Three."],
        "play_async": lambda *arguments: asyncio.to_thread(play, *arguments),
        "send_weights_to_vllm": lambda: None,
        **dict.fromkeys(["play", "solve", "grade"], play),
    }
    for name, program in MANUAL["programs"].items():
        exec(compile(program, name, "exec"), variables)
        if name == "step":
            variables["rollouts"] = variables["client"].rollouts(1)

    batch, keys = variables["batch"], MANUAL["keys"]
    assert len(batch) == 8
    assert batch.metrics["rollfit/tokens/trained"] == batch.metrics["rollfit/tokens/sampled"] > 0
    assert variables["numbers"]["rollfit/val/reward/mean"] == 1
    assert not missing(keys["batch"], batch.arrays)
    batch_metrics = [name.removeprefix("rollfit/") for name in batch.metrics]
    assert not missing(keys["batch_metrics"], batch_metrics)
    operator.attrgetter(*keys["sample"].split())(variables["sample"])

    call = msgspec.to_builtins(variables["rollouts"][0].calls[0])
    assert not missing(keys["call"], call)
    assert not missing(keys["choice"], call["choices"][0])
    assert not missing(keys["timing"], call["timing"])
    assert not missing(keys["status"], gateway.get("/rollfit/status").json())


@pytest.mark.slow
def test_routes(gateway):
    """Most of these refuse an empty body, which shows that they are there."""
    for method, paths in MANUAL["routes"].items():
        for path in paths.split():
            assert gateway.request(method, path, json={}).status_code not in (404, 405), path


@pytest.mark.slow
def test_metrics(gateway):
    text = gateway.get("/metrics").text
    for metric in MANUAL["keys"]["metrics"].split():
        name, *labels = re.findall(r"\w+", metric)
        series = re.search(rf"^{name}(_count)?[ {{].*", text, re.M)
        assert series, name
        assert not [label for label in labels if f'{label}="' not in series[0]], name
    assert not missing(MANUAL["keys"]["notes"], re.findall(r'note="(\w+)"', text))
