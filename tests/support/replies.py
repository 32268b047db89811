"""A reply as each API's stock SDK gives it to an agent, plain or streamed, in one shape."""

import json
from typing import NamedTuple

import anthropic
import openai

APIS = ("chat", "responses", "messages")


class Seen(NamedTuple):
    reasoning: str
    text: str
    calls: list[tuple[str, dict]]  # each one's name and arguments
    usage: tuple[int, int]  # the prompt's tokens, and the reply's
    call_ids: list[str]

    @property
    def said(self):
        """All but the ids, which no two replies share."""
        return self[:-1]


def ask(api, root, model, messages, *, stream, tools=(), timeout=300, **extra_body):
    """`root` is a base URL less its /v1, and `tools` are chat's. The SDK adds a stream up."""
    options = {"api_key": "EMPTY", "max_retries": 0, "timeout": timeout}
    request = {"model": model, "extra_body": extra_body}
    functions = [tool["function"] for tool in tools]
    # With no certificates, which take longer to load than a call takes.
    if api == "messages":
        http = anthropic.DefaultHttpxClient(verify=False)
        with anthropic.Anthropic(base_url=root, http_client=http, **options) as sdk:
            return _messages(sdk, request, messages, functions, stream)
    http = openai.DefaultHttpxClient(verify=False)
    with openai.OpenAI(base_url=f"{root}/v1", http_client=http, **options) as sdk:
        return (_chat if api == "chat" else _responses)(sdk, request, messages, functions, stream)


def _chat(sdk, request, messages, functions, stream):
    request["messages"] = messages
    if functions:
        request["tools"] = [{"type": "function", "function": each} for each in functions]
    if stream:
        options = {"include_usage": True}
        with sdk.chat.completions.stream(**request, stream_options=options) as events:
            chunks = [event.chunk for event in events if event.type == "chunk"]
            reply = events.current_completion_snapshot
        assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    else:
        reply = sdk.chat.completions.create(**request)
    message = reply.choices[0].message
    assert message.role == "assistant"
    calls = message.tool_calls or []
    return Seen(
        getattr(message, "reasoning", None) or "",
        message.content or "",
        [(call.function.name, json.loads(call.function.arguments)) for call in calls],
        (reply.usage.prompt_tokens, reply.usage.completion_tokens),
        [call.id for call in calls],
    )


def _responses(sdk, request, messages, functions, stream):
    request |= {"input": messages, "tools": [{"type": "function", **each} for each in functions]}
    if stream:
        with sdk.responses.stream(**request) as running:
            events = list(running)
        reply = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].response.id, reply.status) == (reply.id, "completed")
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == reply.output_text
    else:
        reply = sdk.responses.create(**request)
    thoughts = [
        part.text for item in reply.output if item.type == "reasoning" for part in item.content
    ]
    calls = [item for item in reply.output if item.type == "function_call"]
    return Seen(
        "".join(thoughts),
        reply.output_text,
        [(call.name, json.loads(call.arguments)) for call in calls],
        (reply.usage.input_tokens, reply.usage.output_tokens),
        [call.call_id for call in calls],
    )


def _messages(sdk, request, messages, functions, stream):
    tools = [
        {"name": each["name"], "description": each.get("description", "")}
        | {"input_schema": each["parameters"]}
        for each in functions
    ]
    request |= {"messages": messages, "tools": tools, "max_tokens": 128}
    if stream:
        with sdk.messages.stream(**request) as running:
            reply = running.get_final_message()
    else:
        reply = sdk.messages.create(**request)
    calls = [block for block in reply.content if block.type == "tool_use"]
    usage = reply.usage
    return Seen(
        "".join(block.thinking for block in reply.content if block.type == "thinking"),
        "".join(block.text for block in reply.content if block.type == "text"),
        [(call.name, call.input) for call in calls],
        (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens),
        [call.id for call in calls],
    )
