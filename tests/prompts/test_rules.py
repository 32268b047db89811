"""Rules of releases that cannot be run without a GPU. The oracle suite checks the others."""

import json

import pytest

from rollfit.core.errors import UncountableError
from rollfit.engines.vllm.conversation import message_for_template
from rollfit.engines.vllm.rendering import takes_parts, template_variables
from rollfit.engines.vllm.rules import rules_for
from rollfit.prompts.template import Sandbox


def normalised(version, message, as_parts=False):
    return message_for_template(message, rules_for(version), as_parts=as_parts)


def calling(arguments):
    call = {"type": "function", "id": "1", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


@pytest.mark.parametrize(
    ("given", "same_as"),
    [
        ("0.20.2+cu129", "0.20.0"),
        ("0.24.0rc1.dev5+gabcdef", "0.24.0"),
        ("v0.12.0", "0.12.0"),
        ("0.1.dev1+gabcdef", "0.35.0"),
        ("dev", "0.35.0"),
        (None, "0.35.0"),
        ("1.0", "0.35.0"),
    ],
)
def test_versions_are_read_without_their_suffixes(given, same_as):
    assert rules_for(given) == rules_for(same_as) != rules_for("0.8.5")


@pytest.mark.parametrize(
    ("version", "read"),
    [
        ("0.10.2", []),
        ("0.12.0", ["reasoning", "reasoning_content"]),
        ("0.16.0", ["reasoning"]),
        ("0.24.0", ["reasoning", "reasoning_content"]),
    ],
)
def test_which_field_holds_reasoning(version, read):
    for field in ("reasoning", "reasoning_content"):
        entry = normalised(version, {"role": "assistant", "content": "a", field: "why"})
        assert entry.get("reasoning_content") == ("why" if field in read else None)


def test_0_12_keeps_empty_tool_calls_and_tool_results_in_parts():
    assert normalised("0.12.0", {"role": "assistant", "tool_calls": []})["tool_calls"] == []
    result = normalised("0.12.0", {"role": "tool", "content": "a"}, as_parts=True)
    assert result["content"] == [{"type": "text", "text": "a"}]


def test_arguments_that_a_release_refuses_are_uncountable():
    for version, arguments in [("0.8.5", ""), ("0.28.0", "{")]:
        with pytest.raises(UncountableError, match="not JSON"):
            normalised(version, calling(arguments))


def test_arguments_are_parsed_as_pythons_json_parses_them():
    text = '{"big": 123456789012345678901234567890, "e": 1e400, "z": -0, "f": 1.10, "n": NaN}'
    for part in (text, text.replace(', "n": NaN', ""), '{"big": 18446744073709551616, "z": -0.0}'):
        arguments = normalised(None, calling(part))["tool_calls"][0]["function"]["arguments"]
        assert repr(arguments) == repr(json.loads(part))


@pytest.mark.parametrize(("version", "prompt"), [("0.12.0", False), ("0.16.0", True)])
def test_kwargs_used_to_beat_the_requests_fields(version, prompt):
    body = {"chat_template_kwargs": {"add_generation_prompt": False}}
    assert template_variables(body, None, {}, rules_for(version))["add_generation_prompt"] is prompt


def loop(over, body=""):
    return f"{{% for m in {over} %}}{body}{{% endfor %}}"


@pytest.mark.parametrize(
    ("since", "source"),
    [
        (12, "{% set rest = messages[1:] %}" + loop("rest", loop("m['content'] | list"))),
        (24, loop("content")),
        (
            30,
            f"{{% macro f(x) %}}{loop('x')}{{% endmacro %}}" + loop("messages", "{{f(m.content)}}"),
        ),
        (35, "{% set ns = namespace(all=messages) %}" + loop("ns.all", loop("m.content"))),
    ],
)
def test_which_loops_each_release_takes_for_a_loop_over_parts(since, source):
    for minor in (12, 20, 24, 28, 30, 32, 35):
        assert takes_parts(Sandbox().parse(source), rules_for(f"0.{minor}")) == (minor >= since)
