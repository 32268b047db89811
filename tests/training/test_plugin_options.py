"""The options that all plug-ins share."""

import pytest

from rollfit.core.errors import ConfigError
from rollfit.training.plugin import PluginOptions, rendering_as_vllm
from rollfit.training.plugin.plays import load_play

GOOD = {"play": "operator:add", "failure_reward": 0}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"play": "operator:add"}, "Set failure_reward"),
        ({"failure_reward": 0}, "Set play"),
        (GOOD | {"failure_rewrad": 0}, "no option 'failure_rewrad'. It has: play"),
        (GOOD | {"failure_reward": "low"}, "failure_reward"),
        (GOOD | {"failure_reward": float("nan")}, "failure_reward"),
        (GOOD | {"timeout": 0}, "timeout"),
        (GOOD | {"concurrency": 0}, "concurrency"),
        (GOOD | {"play": "no_such_module:play"}, "No module named"),
        (GOOD | {"play": "no/such.py:play"}, "No such file"),
        (GOOD | {"play": "agent.py"}, "file.py:function"),
        (GOOD | {"play": "operator:nothing"}, "nothing"),
        (GOOD | {"play": "operator:neg"}, r"function of \(base_url, task\)"),
        (GOOD | {"play": None}, r"function of \(base_url, task\)"),
        (GOOD | {"batch": {"max_prompt_tokens": 8}}, "cannot set 'max_prompt_tokens'"),
        (GOOD | {"batch": {"cut_tasks": "no"}}, "cut_tasks"),
        (GOOD | {"batch": {"media": "keep"}}, 'media only to "mask"'),
        (GOOD | {"gateways": "http://127.0.0.1:1", "serve": {"truncate": "off"}}, "no effect"),
    ],
)
def test_a_wrong_option_is_named(given, message):
    with pytest.raises(ConfigError, match=message):
        PluginOptions.load(given)


def test_none_is_a_failure_reward_and_keys_are_not_shown():
    options = PluginOptions.load(GOOD | {"failure_reward": None, "serve": {"api_key": "sk-1"}})
    assert options.failure_reward is None
    assert "sk-1" not in repr(options)


def test_a_file_is_run_once_and_can_import_its_neighbours(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # so that the path is restored
    (tmp_path / "the_neighbour.py").write_text("REWARD = 7")
    agent = "from the_neighbour import REWARD\r\nplay = lambda base_url, task: REWARD\r\n"
    (tmp_path / "my agent.py").write_text(agent, encoding="utf-8-sig")
    name = f"{tmp_path}/my agent.py:play"
    assert load_play(name)("url", {}) == 7
    assert load_play(name) is load_play(name)


def test_the_gateway_renders_as_vllm_does_unless_the_user_says_otherwise(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = PluginOptions.load(GOOD | {"serve": {"trust_remote_code": False}})
    vllm = {"chat_template": "own.jinja", "trust_remote_code": True, "tool_call_parser": "hermes"}
    assert rendering_as_vllm(options, vllm | {"default_chat_template_kwargs": {"a": 1}}).serve == {
        "chat_template": str(tmp_path / "own.jinja"),
        "chat_template_kwargs": {"a": 1},
        "trust_remote_code": False,
    }
    assert "chat_template" not in rendering_as_vllm(options, {"chat_template": "{{ x }}"}).serve
