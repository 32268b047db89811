"""The parts of a call that every engine wants alike."""

import hashlib
from collections.abc import Mapping

from rollfit.core.messages import as_written
from rollfit.core.reply import Reply
from rollfit.core.request import ModelRequest
from rollfit.core.wire import Json, dumps, dumps_as_python, is_true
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
    """Whether one of OpenAI's own fields puts the reply under a grammar."""
    reply_format = body.get("response_format")
    if isinstance(reply_format, dict) and reply_format.get("type") != "text":
        return True
    return body.get("tool_choice") not in (None, "auto", "none")


def offers_tools(body: Json) -> bool:
    return bool(body.get("tools")) and body.get("tool_choice") != "none"


def asks_for_one_call(body: Json) -> bool:
    parallel = body.get("parallel_tool_calls")
    return parallel is not None and not is_true(parallel)


def has_strict_tool(body: Json) -> bool:
    tools = body.get("tools")
    return isinstance(tools, list) and any(map(is_strict, tools))


def is_strict(tool: object) -> bool:
    function = tool.get("function") if isinstance(tool, dict) else None
    return isinstance(function, dict) and is_true(function.get("strict"))


def may_have_begun_a_call(reply: Reply) -> bool:
    """Under `auto`, a grammar takes over once a call begins. A cut call may go unreported."""
    return any(each.tool_calls or each.finish_reason == "length" for each in reply.generations)
