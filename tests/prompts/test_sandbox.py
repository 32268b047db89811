"""The short cuts must change neither what a template prints nor what it may touch."""

import copy
import json

import pytest
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rollfit.prompts.template import Sandbox

VALUES = {
    "d": {"role": "user", "items": 1, "pop": 2, "_x": 3, "none": None, "__class__": 4, "d": {}},
    "empty": {},
    "text": " a{0.__class__} ",
    "rows": [1, {"role": "tool"}],
    "nothing": None,
}
OWNERS = [*VALUES, "d.d", "rows[1]", "missing", "ns", "loop", "show", "{'role': 1}"]
NAMES = ["role", "none", "_x", "absent", "items", "get", "pop", "update", "append", "strip"]
NAMES += ["format", "first", "index0", "nextitem", "previtem", "__class__", "_Namespace__attrs"]
SETTING = """
{%- set ns = namespace(role='ns', _x=1, none=none, format=text.format) %}
{%- macro show(a, b=d.role) %}<{{ a }}{{ b }}>{% endmacro %}
{%- for row in rows %}BODY{% endfor %}
"""


def outcome(environment, body):
    values = copy.deepcopy(VALUES)
    try:
        return environment.from_string(SETTING.replace("BODY", body)).render(values)
    except Exception as error:
        return type(error)
    finally:
        assert values == VALUES


@pytest.mark.parametrize("owner", OWNERS)
def test_lookups_and_calls_give_what_jinjas_own_sandbox_gives(owner):
    ours, plain = Sandbox(), ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    for name in NAMES:
        for found in (f"{owner}.{name}", f"{owner}['{name}']"):
            body = f"{{{{ {found}('role') if {found} is defined and {found} is callable"
            body += f" else [{found}, {found} is defined] }}}}"
            assert outcome(ours, body) == outcome(plain, body), body


@pytest.mark.parametrize(
    "body",
    [
        "{{ rows[loop.index0] }}{{ rows[loop.index0 + 1] }}{{ rows[-1] }}{{ rows[-9] }}",
        "{{ rows[true] }}{{ rows[0.0] }}{{ rows[:1] }}",
        "{% macro m(loop) %}{{ loop.first }}{{ loop.index }}{% endmacro %}{{ m({'first': 1}) }}",
        "{% macro m(loop) %}{{ loop.index is callable }}{% endmacro %}{{ m(text) }}",
    ],
)
def test_so_do_positions_and_another_value_that_is_called_loop(body):
    found = outcome(Sandbox(), body)
    plain = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    assert isinstance(found, str)
    assert found == outcome(plain, body)


def test_macros_take_arguments_by_position_and_by_name():
    assert outcome(Sandbox(), "{{ show(loop.index) }}{{ show(b=2, a=d.role) }}") == (
        "<1user><user2><2user><user2>"
    )


@pytest.mark.parametrize(
    "expression",
    [
        "empty.__class__.__mro__",
        "empty['__class__'].__mro__",
        "d.get.__self__.clear()",
        "d.update(a=1)",
        "rows.append(1)",
        "ns._Namespace__attrs.clear()",
        "loop._iterator.x",
        "show._func.x",
        "raise_exception.__globals__.x",
        "'{0.__class__.__mro__}'.format(d)",
    ],
)
def test_templates_reach_no_internals_and_change_no_data(expression):
    assert outcome(Sandbox(), f"{{{{ {expression} }}}}") is SecurityError


def test_a_key_stays_text_in_the_compiled_template():
    key = "'] + 1 / 0 + ['\n\\"
    assert Sandbox().from_string(f"{{{{ d[{json.dumps(key)}] }}}}").render(d={key: "ok"}) == "ok"


@pytest.mark.parametrize(
    "options",
    [{}, {"indent": 4}, {"indent": 0}, {"sort_keys": True}, {"separators": (",", ":")}],
)
@pytest.mark.parametrize("length", [1, 10_000])
def test_tojson_is_json_dumps_without_escapes(options, length):
    value = {"z": ["<é>" * length, 1.0, 10**30, float("nan")], "a": {}}
    printed = Sandbox().from_string("{{ v | tojson(**options) }}").render(v=value, options=options)
    assert printed == json.dumps(value, ensure_ascii=False, **options)
