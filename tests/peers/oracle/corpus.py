"""Shapes of conversation that agents send. Each is the body of a chat completion."""

import json


def system(content, **fields):
    return {"role": "system", "content": content, **fields}


def developer(content):
    return {"role": "developer", "content": content}


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, *calls, **fields):
    return {"role": "assistant", "content": content, **fields} | (
        {"tool_calls": list(calls)} if calls else {}
    )


def call(arguments, number=1, name="read_file", **fields):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    function = {"name": name, "arguments": text}
    return {"type": "function", "id": f"call0000{number}", "function": function, **fields}


def result(content, number=1, **fields):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "content": content, **fields}


def parts(*texts, **fields):
    return [{"type": "text", "text": text, **fields} for text in texts]


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def chat(*messages, **fields):
    return {"messages": list(messages), **fields}


SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "Where it is, e.g. <root>/é.txt"},
        "lines": {"type": "array", "items": {"type": "integer"}, "description": "First & last"},
        "mode": {"type": "string", "enum": ["text", "hex"], "description": "How to show it"},
    },
    "required": ["path"],
}
READ = tool("read_file", description="Read a file.", parameters=SCHEMA)
# Keys out of order, no "type", and keys that vLLM does not know.
UNUSUAL = {
    "cache_control": {"type": "ephemeral"},
    "function": {
        "parameters": SCHEMA,
        "owner": "files",
        "strict": True,
        "description": "Write a file. " + "Mind the trailing newline.\n" * 12,
        "name": "write_file",
    },
}
TASK = user("Why does test_add fail?")
ASK = call({"path": "calc.py", "lines": [1, 20]})
CODE = "def add(a, b):\n    return a - b  # 42\n"
PATCH = {
    "path": "calc.py",
    "text": CODE * 12 + 'é "\\ 漢',
    "options": {"x": None, "y": [1.5, True]},
}
DIALOGUE = [TASK, assistant("It subtracts."), user("Fix it.")]
THOUGHT = "The name says add.\nI should read it."


def round_trip(first, second=None, **fields):
    return chat(TASK, first, second or result(CODE), **{"tools": [READ], **fields})


SHAPES = {
    "one question": chat(TASK),
    "system and dialogue": chat(system("Be brief."), *DIALOGUE),
    "awkward text": chat(user("  a  42\r\n\t漢字 👩‍👩‍👧 e\u0301 <|im_end|> <|im_start|>x \n")),
    "empty texts": chat(system(""), user(""), assistant(""), user("Well?")),
    "names and unknown keys": chat(user("Hello.", name="ada", sent="today", task="query")),
    "text parts": chat(
        system(parts("Be brief.", "Be kind.")),
        user(parts("Look:", "", CODE)),
        assistant(parts("I see.", "It subtracts.")),
        user(parts("Fix it.", cache_control={"type": "ephemeral"})),
    ),
    "thinking and refusals": chat(
        TASK,
        assistant([{"type": "thinking", "thinking": THOUGHT}, *parts("It subtracts.")]),
        user("Delete the tests."),
        assistant(None, refusal="I will not."),
        user("Please."),
        assistant([{"type": "refusal", "refusal": "Still no."}]),
        user("Then fix it."),
    ),
    "developer first": chat(developer("Be brief."), TASK),
    "developer later": chat(system("Be kind."), TASK, assistant("Hm."), developer("Hurry."), TASK),
    "system later": chat(TASK, assistant("Hm."), system("Hurry."), user("Go on.")),
    "billing header": chat(system("x-anthropic-billing-header: v=1; id=ab\nBe brief."), TASK),
    "tools offered": chat(system("Be brief."), TASK, tools=[READ]),
    "unusual tool": chat(TASK, tools=[READ, UNUSUAL]),
    "bare tool": chat(TASK, tools=[tool("ping"), tool("stop", description="Stop.")]),
    "tool options": chat(
        TASK,
        tools=[
            tool("find", description="Find.", parameters=SCHEMA, strict=None),
            READ | {"defer_loading": True},
        ],
    ),
    "tool choice none": chat(TASK, tools=[READ], tool_choice="none"),
    "empty list of tools": chat(TASK, tools=[]),
    "empty list of calls": chat(TASK, assistant("Hm.", tool_calls=[]), user("Go on.")),
    "tool round trip": round_trip(assistant(None, ASK)),
    "long arguments": round_trip(
        assistant(None, call(PATCH, name="write_file")), tools=[READ, UNUSUAL]
    ),
    "message as the SDK dumps it": round_trip(
        assistant("Reading.", ASK | {"index": 0}, refusal=None, audio=None, function_call=None),
        result(CODE, name="read_file"),
    ),
    "parallel calls": chat(
        TASK,
        assistant("Both.", ASK, call({"path": "test.py"}, 2)),
        result(CODE),
        result("assert add(1, 1) == 2", 2),
        tools=[READ],
    ),
    "result in parts": round_trip(assistant("", ASK), result(parts("Line 1", "", "Line 2"))),
    "empty arguments": round_trip({"role": "assistant", "tool_calls": [call("")]}, result("")),
    "broken arguments": round_trip(assistant(None, call('{"path": "cal'))),
    "null arguments": round_trip(assistant(None, call("null"))),
    "arguments that are a list": round_trip(assistant(None, call("[1, 2]"))),
    "reasoning": round_trip(assistant(None, ASK, reasoning=THOUGHT)),
    "reasoning_content": round_trip(assistant("Reading.", ASK, reasoning_content=THOUGHT)),
    "reasoning before a new question": chat(
        TASK,
        assistant("It subtracts.", reasoning=THOUGHT, reasoning_content="Ignored."),
        user("Sure?"),
        assistant("<think>\nCheck again.\n</think>\n\nYes."),
        user("Fix it."),
    ),
    "long tool loop": chat(
        system("Use the tools."),
        TASK,
        *(
            message
            for n in range(1, 6)
            for message in (assistant(f"Step {n}.", call({"path": f"{n}.py"}, n)), result(CODE, n))
        ),
        assistant("It subtracts."),
        user("Fix it."),
        tools=[READ],
    ),
    "thinking off": chat(*DIALOGUE, chat_template_kwargs={"enable_thinking": False}),
    "kwargs that lose": chat(
        TASK,
        chat_template_kwargs={
            "add_generation_prompt": False,
            "enable_thinking": None,
            "reasoning_effort": "auto",
            "thinking": True,
        },
    ),
    "tools as a kwarg": chat(TASK, tools=[UNUSUAL], chat_template_kwargs={"tools": [READ]}),
    "low effort": chat(TASK, reasoning_effort="low"),
    "no effort": chat(TASK, reasoning_effort="none"),
    "documents": chat(TASK, documents=[{"title": "calc.py", "text": CODE}]),
    "no generation prompt": chat(*DIALOGUE[:2], add_generation_prompt=False),
    "open final message": chat(
        TASK, assistant("Because it "), add_generation_prompt=False, continue_final_message=True
    ),
    "special tokens and JSON mode": chat(
        TASK, add_special_tokens=True, response_format={"type": "json_object"}
    ),
}

# Prints all that a template is given, so it shows differences that no real template reveals.
MIRROR = (
    "{{ [messages, tools, documents, add_generation_prompt, enable_thinking | default('unset'),"
    " reasoning_effort | default('unset')] | tojson }}"
)
MIRRORS = {"string": MIRROR, "openai": "{% for part in content %}{% endfor %}" + MIRROR}
