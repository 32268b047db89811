"""The pieces of a chat request, in the form that a chat client would send them."""

import json
from collections.abc import Callable, Collection
from typing import NamedTuple

from rollfit.apis.translation.fields import Fields
from rollfit.core.messages import Message
from rollfit.core.record import Note
from rollfit.core.wire import Json

_COMMON: dict[str, type] = {"model": str, "stream": bool, "temperature": float, "top_p": float}
_LEFT_OUT = " A tool that only a provider can run does not count: run it in your agent."


def present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def sampling(request: Fields, limit_name: str, engine_fields: Collection[str]) -> Json:
    """The fields that need no translation, and the reply's limit."""
    limit = request.get(limit_name, int)
    if limit is not None and limit < 1:
        raise request.invalid(limit_name, "must be at least 1.")
    body = {name: request.get(name, kind) for name, kind in _COMMON.items()}
    body |= {name: request.any(name) for name in engine_fields}  # upstream checks these
    return present({**body, "max_tokens": limit})


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def function(name: str, tool: Fields, parameters: Json | None) -> Json:
    fields: Json = {
        "name": name,
        "description": tool.get("description", str),
        "parameters": parameters,
        # Templates print `strict` when it is there, and false is what its absence means.
        "strict": tool.get("strict", bool) or None,
    }
    return present(fields)


def as_json(value: Json) -> str:
    """Spaced as templates print arguments, and so as models write them."""
    return json.dumps(value, ensure_ascii=False)


def arguments(call: Fields, name: str) -> str:
    """Chat's text for arguments that an API holds as an object."""
    try:
        return as_json(call.need(name, dict))
    except RecursionError:
        raise call.invalid(name, "is nested too deeply. Flatten it.") from None


def tools_found(names: list[str]) -> Json:
    """What a tool search says to the model, whose prompt has the tools themselves."""
    if not names:
        return text_part("No tool was found.")
    return text_part(f"Now available: {', '.join(names)}.")


def tool_fields(request: Fields, tools: list[Json], choice: Json | str | None) -> Json:
    """`choice` is as in chat. vLLM refuses an empty list of tools, and any choice among none."""
    names = [tool["function"]["name"] for tool in tools]
    why = _LEFT_OUT if "tools_left_out" in request.notes else ""
    if isinstance(choice, dict) and choice["function"]["name"] not in names:
        problem = f"names a tool that is not in `tools`. Add it there.{why}"
        raise request.invalid("tool_choice", problem)
    if choice == "required" and not tools:
        raise request.invalid("tool_choice", f"requires a call, but offers no tool. Add one.{why}")
    return present({"tools": tools, "tool_choice": choice}) if tools else {}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def schema_format(spec: Fields) -> Json:
    schema = {
        "name": spec.get("name", str) or "output",
        "description": spec.get("description", str),
        "schema": spec.need("schema", dict),
        "strict": spec.get("strict", bool),
    }
    return {"type": "json_schema", "json_schema": present(schema)}


def _content(parts: list[Json]) -> str | list[Json]:
    if len(parts) == 1 and parts[0]["type"] == "text":
        return str(parts[0]["text"])
    return parts or ""


class _Translated(NamedTuple):
    """What became of a request's items, from the previous one that has such a value to this one."""

    messages: list[Json]
    notes: frozenset[Note]  # of all items so far
    context: int


class History:
    """Chat messages. The pieces of one assistant turn, sent apart, become one message again."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def add_items(
        self, request: Fields, name: str, add: Callable[[Fields], None], context: int = 0
    ) -> None:
        """`add` each item of a list, or take what became of it on an earlier turn.

        `context` is a digest of all that `add` depends on, beside the items.
        """
        items = request.get(name, list) or []
        start, notes = self._resume(items, context)
        done = len(self.messages)
        for position in range(start, len(items)):
            add(request.child_at(name, position, notes))
            is_open = self.messages and self.messages[-1]["role"] == "assistant"
            if type(items[position]) is Message and not is_open:
                closed = self.messages[done:] = list(map(Message, self.messages[done:]))
                items[position].derived[History] = _Translated(closed, frozenset(notes), context)
                done = len(self.messages)
        request.notes |= notes

    def _resume(self, items: list[object], context: int) -> tuple[int, set[Note]]:
        """Returns the position of the first item that is left, and the notes of those before."""
        start, notes = 0, frozenset[Note]()
        for position, item in enumerate(items):
            if type(item) is not Message:
                break
            if earlier := item.derived.get(History):
                if earlier.context != context:
                    break
                self.messages += earlier.messages
                start, notes = position + 1, earlier.notes
        return start, set(notes)

    def say(self, role: str, parts: list[Json]) -> None:
        if role != "assistant":
            self.messages.append({"role": role, "content": _content(parts)})
            return
        message = self._assistant()
        earlier = message["content"] or []
        if isinstance(earlier, str):
            earlier = [text_part(earlier)]
        message["content"] = _content(earlier + parts)

    def reason(self, text: str) -> None:
        # `reasoning` is the one name that every vLLM from 0.12 reads.
        message = self._assistant()
        message["reasoning"] = message.get("reasoning", "") + text

    def call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        calls = self._assistant(after_text=True).setdefault("tool_calls", [])
        calls.append({"id": call_id, "type": "function", "function": function})

    def result(self, call_id: str, parts: list[Json]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(parts)})

    def _assistant(self, after_text: bool = False) -> Json:
        """The turn under way. Its text ends it, unless it has calls: their results come next."""
        if self.messages and (last := self.messages[-1])["role"] == "assistant":
            is_open = after_text or last["content"] is None or "tool_calls" in last
            if is_open:
                return last
        self.messages.append({"role": "assistant", "content": None})
        return self.messages[-1]
