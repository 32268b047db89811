"""The oracle's conversation shapes, and those to which only SGLang does something."""

from tests.peers.oracle import corpus
from tests.peers.oracle.corpus import (
    ASK,
    DIALOGUE,
    READ,
    TASK,
    THOUGHT,
    UNUSUAL,
    assistant,
    chat,
    parts,
    round_trip,
    tool,
    user,
)

LOOSE_TYPES = {
    "type": "dict",
    "properties": {
        "type": {"type": "VARCHAR(20)", "description": "Its kind", "default": {"type": "str"}},
        "sizes": {"type": "list[int]", "description": "Bytes", "items": {"type": "uint8"}},
        "ratio": {"type": ["float", "double", "null"], "description": "Of the whole"},
        "flag": {"type": "bool", "description": "On or off", "anyOf": [{"type": "Boolean"}]},
    },
    "$defs": {"day": {"type": "date"}},
}
INNER_DEFINITIONS = {
    "type": "object",
    "properties": {
        "day": {"type": "string", "description": "", "$ref": "#/$defs/d", "$defs": {"d": {}}}
    },
}

SHAPES = corpus.SHAPES | {
    "a named tool": chat(
        TASK,
        tools=[READ, UNUSUAL],
        tool_choice={"type": "function", "function": {"name": "read_file"}},
    ),
    "loose types": chat(TASK, tools=[tool("f", description="F.", parameters=LOOSE_TYPES)]),
    "inner definitions": chat(
        TASK, tools=[tool("f", description="F.", parameters=INNER_DEFINITIONS)]
    ),
    "a final reply": chat(*DIALOGUE[:2]),
    "a final reply in parts": chat(TASK, assistant(parts("It", "subtracts."))),
    "a final reply with reasoning": chat(TASK, assistant("It subtracts.", reasoning=THOUGHT)),
    "a final call": chat(TASK, assistant(None, ASK), tools=[READ]),
    "thinking parts": chat(
        TASK,
        assistant([{"type": "thinking", "thinking": THOUGHT}, *parts("It subtracts.")]),
        user("Fix it."),
    ),
    "a phase": round_trip(assistant("Reading.", ASK, phase="commentary")),
    "two efforts": chat(
        TASK, reasoning_effort="high", chat_template_kwargs={"reasoning_effort": "low"}
    ),
    "thinking as an object": chat(TASK, thinking={"type": "disabled"}),
}
# rollfit leaves these to /tokenize.
FOR_THE_SERVER = {"open final message", "inner definitions", "thinking as an object"}

_MIRROR = (
    "{{ [messages, tools, documents, add_generation_prompt, enable_thinking | default('unset'),"
    " thinking | default('unset'), reasoning_effort | default('unset')] | tojson }}"
)
# These print all that a template is given, so they show differences that no real one reveals.
MIRRORS = {
    "string": _MIRROR,
    "parts, by a word": "{# image #}" + _MIRROR,
    "parts, by a loop": "{% for m in [] %}{% for p in m.content %}{% endfor %}{% endfor %}"
    + _MIRROR,
    "bare tools": "{% if tools and 'name' not in tools[0] %}{{ raise_exception('') }}{% endif %}"
    + _MIRROR,
}
