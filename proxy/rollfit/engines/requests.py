"""The parts of a call that every engine wants alike."""

import hashlib
from collections.abc import Mapping

from rollfit.core.messages import as_written
from rollfit.core.reply import Reply
from rollfit.core.request import ModelRequest
from rollfit.core.wire import Json, dumps, dumps_as_python
from rollfit.engines.base import Post

_ROUTES = {"chat": "chat/completions", "completions": "completions"}
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "min_tokens")


def post(request: ModelRequest, base_path: str, headers: Mapping[str, str]) -> Post:
    encode = dumps if request.is_strict_json else dumps_as_python
    return Post(f"{base_path}/{_ROUTES[request.form]}", encode(as_written(request.body)), headers)


def asking_for_logprobs(request: ModelRequest) -> Json:
    """The fields that ask for logprobs and usage, and leave whatever more was asked for."""
    body = request.body
    fields: Json = {}
    if request.form == "chat":
        fields["logprobs"] = True
        if body.get("top_logprobs", 0) is None:  # which some versions take for "no logprobs"
            fields["top_logprobs"] = 0
    elif body.get("logprobs") is None or body["logprobs"] is False:
        fields["logprobs"] = 0
    options = body.get("stream_options") or {}
    if request.stream and isinstance(options, dict):
        fields["stream_options"] = options | {"include_usage": True}
    return fields


def salted(body: Json, salt: str) -> Json:
    if own := body.get("cache_salt"):
        # Joined, the two could be longer than the server allows.
        salt = hashlib.sha256(dumps([salt, own])).hexdigest()
    return body | {"cache_salt": salt}


def without_limit(request: ModelRequest) -> Json | None:
    """To SGLang, and to vLLM before 0.32, a limit with no room is an overflow in itself."""
    if request.form != "chat":
        return None  # a completion with no limit gets 16 tokens
    return {name: value for name, value in request.body.items() if name not in _LIMIT_FIELDS}


def asks_for_grammar(body: Json) -> bool:
    """By one of OpenAI's own fields."""
    reply_format = body.get("response_format")
    if isinstance(reply_format, dict) and reply_format.get("type") != "text":
        return True
    return body.get("tool_choice") not in (None, "auto", "none")


def called_with_strict_tools(body: Json, reply: Reply) -> bool:
    """Under `auto`, a strict tool's grammar takes over once the model has begun a call."""
    tools = body.get("tools")
    if not isinstance(tools, list) or not any(each.tool_calls for each in reply.generations):
        return False
    functions = [tool.get("function") for tool in tools if isinstance(tool, dict)]
    return any(isinstance(function, dict) and function.get("strict") for function in functions)
