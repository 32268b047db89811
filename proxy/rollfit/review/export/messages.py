"""`--format messages`: a line is a chat, in the form that a chat template takes.

A turn joins a line if its request has that line's tools and template variables, and begins with all
of its messages. Otherwise it starts one.

A trainer puts loss on every message with the role `assistant`, so only exported replies get that
role, and each only once. Any other assistant message of a history is quoted in a user message:

    asked       user: 2 + 2?   assistant: 4   user: 3 + 3?        sampled: 6
    exported    user: 2 + 2?   Assistant: 4   User: 3 + 3?        assistant: 6
                '----------- one user message -----------'
"""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rollfit.core import placeholder
from rollfit.core.errors import UncountableError
from rollfit.core.images import images_in
from rollfit.core.record import Call, Choice
from rollfit.core.wire import Json, dumps, is_true
from rollfit.engines.vllm.conversation import message_for_template, without_developer_role
from rollfit.engines.vllm.rendering import optional_variables
from rollfit.engines.vllm.rules import rules_for
from rollfit.episode.history import END_OF_REASONING, said
from rollfit.fitting.exchanges import RESULT_ROLES
from rollfit.review.export.replies import OwnReplies, Tally
from rollfit.review.reading.requests import request_of
from rollfit.training.samples.turns import Turn

# Messages are brought into the form in which the newest vLLM hands them to a template.
_FOR_HISTORY = dataclasses.replace(rules_for(None), aliases_thinking=False)
_FOR_REPLY = dataclasses.replace(_FOR_HISTORY, forgives_bad_arguments=False)
# A request may have these among its template variables, but they are for a trainer to set.
_TRAINERS_OWN = ("add_generation_prompt", "continue_final_message")


class _Chat(NamedTuple):
    tools: list[Json]
    variables: Json
    history: list[Json]
    reply: Json


def message_lines(own: OwnReplies, tally: Tally) -> Iterator[Json]:
    lines: list[Json] = []
    # The lines that may go on, by the digest of the messages that their next request begins with.
    ending_at: dict[int, Json] = {}
    for turn in own.turns:
        chat = _chat_of(own, turn)
        if isinstance(chat, str):
            tally.left_out[chat] += 1
            continue
        *starts, end = _digests(chat)
        kept = max((count for count, digest in enumerate(starts) if digest in ending_at), default=0)
        if kept:
            line = ending_at.pop(starts[kept])
        else:
            # Every line has variables, since TRL fails on one that lacks what another has.
            line = {"messages": [], "chat_template_kwargs": chat.variables}
            if chat.tools:
                line["tools"] = chat.tools
            lines.append(line)
        added = chat.history[kept:]
        line["messages"] += [*_with_replies_quoted(added), chat.reply]
        ending_at[end] = line
        tally.replies += 1
        tally.quoted += sum(message["role"] == "assistant" for message in added)
    yield from lines


def _chat_of(own: OwnReplies, turn: Turn) -> _Chat | str:
    """The turn as a chat, or the reason why it cannot be one."""
    if turn.call.api == "completions":
        return "completion"
    body = request_of(own.browser, turn.call)
    if body is None:
        return "text_missing"
    if images_in(body.get("messages")):
        return "images_cut"  # a turn that saw one has been left out already
    if is_true(body.get("continue_final_message")):
        return "prefill"
    try:
        asked = [
            message_for_template(each, _FOR_HISTORY, as_parts=False) for each in body["messages"]
        ]
        reply = message_for_template(_as_message(turn.choice), _FOR_REPLY, as_parts=False)
        variables = _variables(body, turn.call)
    except (UncountableError, LookupError, TypeError):
        return "malformed"
    if not all(isinstance(function["arguments"], dict) for function in _functions(reply)):
        return "malformed"
    history = without_developer_role(asked)
    for message in [*history, reply]:
        message.pop("reasoning", None)  # templates read the same text in `reasoning_content`
    if placeholder.TEXT.encode() in dumps(history):
        return "saw_placeholder"
    return _Chat(body.get("tools") or [], variables, history, reply)


def _variables(body: Json, call: Call) -> Json:
    """What the request gave the template beside its messages, such as `enable_thinking`."""
    variables = (body.get("chat_template_kwargs") or {}) | optional_variables(body, _FOR_HISTORY)
    if "effort_left_out" in call.notes:
        variables.pop("reasoning_effort", None)
    return {name: value for name, value in variables.items() if name not in _TRAINERS_OWN}


def _as_message(choice: Choice) -> Json:
    return {
        "role": "assistant",
        "content": choice.text,
        "reasoning": choice.reasoning,
        "tool_calls": choice.tool_calls,
    }


def _digests(chat: _Chat) -> list[int]:
    """Entry i is of the tools, the variables and the first i messages. The last has the reply."""
    digests = [hash(dumps([chat.tools, chat.variables]))]
    for message in [*chat.history, chat.reply]:
        digests.append(hash((digests[-1], _gist(message))))
    return digests


def _gist(message: Json) -> object:
    """A reply is the same if its agent has only dropped the reasoning, or renamed its calls."""
    if message["role"] != "assistant":
        return message["role"], message["content"]
    answer = message["content"].rpartition(END_OF_REASONING)[2]
    calls = [(None, each["name"], each["arguments"]) for each in _functions(message)]
    return said(answer, "", calls).digest


def _functions(message: Json) -> list[Json]:
    return [call["function"] for call in message.get("tool_calls", ())]


def _with_replies_quoted(messages: Sequence[Json]) -> list[Json]:
    """The results of a quoted tool call are quoted too. User messages on both sides are joined."""
    result: list[Json] = []
    is_quoting = False
    for message in messages:
        role = message["role"]
        is_quoting = role == "assistant" or (is_quoting and role in ("user", *RESULT_ROLES))
        if not is_quoting:
            result.append(message)
        elif result and result[-1]["role"] == "user":
            result[-1]["content"] += f"\n\n{_quote(message)}"
        else:
            result.append({"role": "user", "content": _quote(message)})
    return result


def _quote(message: Json) -> str:
    calls = [
        f"{each['name']}({json.dumps(each['arguments'], ensure_ascii=False)})"
        for each in _functions(message)
    ]
    text = "\n".join(filter(None, [message["content"], *calls]))
    return f"{message['role'].capitalize()}: {text}"
