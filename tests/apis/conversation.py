"""One conversation, written as a client of each API would write it."""

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Today's weather.", "parameters": SCHEMA}
OSLO, ZURICH = '{"city": "Oslo"}', '{"city": "Zürich"}'


def chat_call(call_id, arguments):
    function = {"name": "weather", "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


def texts(kind, *words):
    return [{"type": kind, "text": word} for word in words]


CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": texts("text", "Two cities.", "Which is warmer?")},
        {
            "role": "assistant",
            "content": "Checking.",
            "reasoning": "Ask for both.",
            "tool_calls": [chat_call("a", OSLO), chat_call("b", ZURICH)],
        },
        {"role": "tool", "tool_call_id": "a", "content": "3 °C"},
        {"role": "tool", "tool_call_id": "b", "content": "9 °C"},
        {"role": "assistant", "content": None, "tool_calls": [chat_call("c", OSLO)]},
        {"role": "tool", "tool_call_id": "c", "content": "4 °C"},
        {"role": "assistant", "content": "Zürich."},
        {"role": "user", "content": "Thanks."},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": "auto",
    "max_tokens": 2,
}

RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": texts("input_text", "Two cities.", "Which is warmer?")},
        {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [],
            "content": texts("reasoning_text", "Ask for both."),
        },
        {
            "type": "message",
            "id": "msg_1",
            "role": "assistant",
            "status": "completed",
            "content": [{"type": "output_text", "text": "Checking.", "annotations": []}],
        },
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": OSLO},
        {"type": "function_call", "call_id": "b", "name": "weather", "arguments": ZURICH},
        {"type": "function_call_output", "call_id": "a", "output": "3 °C"},
        {"type": "function_call_output", "call_id": "b", "output": texts("input_text", "9 °C")},
        {"type": "function_call", "call_id": "c", "name": "weather", "arguments": OSLO},
        {"type": "function_call_output", "call_id": "c", "output": "4 °C"},
        {"role": "assistant", "content": "Zürich."},
        {"role": "user", "content": "Thanks."},
    ],
    "tools": [{"type": "function", **FUNCTION, "strict": False}],
    "max_output_tokens": 2,
}


def tool_use(call_id, city):
    return {"type": "tool_use", "id": call_id, "name": "weather", "input": {"city": city}}


def tool_result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


MESSAGES = {
    "system": "Be brief.",
    "messages": [
        {"role": "user", "content": texts("text", "Two cities.", "Which is warmer?")},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Ask for both.", "signature": "s"},
                {"type": "text", "text": "Checking."},
                tool_use("a", "Oslo"),
                tool_use("b", "Zürich"),
            ],
        },
        {
            "role": "user",
            "content": [tool_result("a", "3 °C"), tool_result("b", texts("text", "9 °C"))],
        },
        {"role": "assistant", "content": [tool_use("c", "Oslo")]},
        {"role": "user", "content": [tool_result("c", "4 °C", is_error=False)]},
        {"role": "assistant", "content": "Zürich."},
        {"role": "user", "content": "Thanks."},
    ],
    "tools": [{"name": "weather", "description": "Today's weather.", "input_schema": SCHEMA}],
    "max_tokens": 2,
}
