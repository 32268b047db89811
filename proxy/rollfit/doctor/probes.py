"""Checks that make calls. Upstream sees a few hundred tokens in all, whatever its window."""

from dataclasses import dataclass
from typing import Any

from rollfit.core.record import Call
from rollfit.core.wire import Json
from rollfit.doctor.session import FailedCheckError, Finding, ModelStatus, Session, Status
from rollfit.engines.base import Wording

_TASK = {"role": "user", "content": "What is 17 + 25?"}
_TOOL = {
    "name": "add",
    "description": "Add numbers.",
    "parameters": {"type": "object", "properties": {"terms": {"type": "array"}}},
}
_TOOLS = [{"type": "function", "function": _TOOL}]
# Nine characters, because Mistral's templates accept no other id.
_TOOL_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "add", "arguments": '{"terms": [17, 25]}'},
}
_EXCHANGE = [
    {"role": "assistant", "content": None, "tool_calls": [_TOOL_CALL]},
    {"role": "tool", "tool_call_id": _TOOL_CALL["id"], "content": "42"},
]

_TOKENIZER = "Give `rollfit serve` the server's --tokenizer and --chat-template."
_COST_OF_RENDERING = "Turns are rendered again, so a rollout may take more than one row."
_SEE_TOKEN_IN = "See docs/token-in.md for what it needs."
_IDS = (
    "Use {title} {whole_ids_since} or later, and let anything between it and rollfit pass ids and "
    "logprobs on."
)
# By drop reason. The fields in braces are those of the engine's Wording.
_REMEDIES: dict[str | None, str] = {
    "misconfigured": "Start {title} with the flags that it names. If agents use no tools, "
    "pass --no-tools.",
    "prompt_too_long": "Even this short prompt is over the budget: raise the prompt cap or window.",
    "bad_request": "Give {title} a --chat-template that accepts this conversation.",
    "bad_output": _IDS,
    "aborted": "Wait for the weight update to end, or resume {title}.",
    "timeout": "See whether {title} is paused, asleep or busy, or raise `rollfit serve --timeout`.",
    "gateway_full": "Wait for other calls to end, or raise `rollfit serve --max-in-flight`.",
    "gateway_fault": "The fault is rollfit's own: read its log for the cause, and report it.",
}


@dataclass(frozen=True)
class FittingChecks:
    session: Session
    model: str
    window: int
    wording: Wording

    def counts(self, tools: bool) -> Finding:
        messages: list[Any] = [_TASK]
        fields: Json = {}
        if tools:
            messages += _EXCHANGE
            fields["tools"] = _TOOLS
        call = self._served(messages, **fields)
        if "uncounted" in call.notes:
            return Finding("FAIL", "Neither rollfit nor the server could count it.", _TOKENIZER)
        if "count_mismatch" in call.notes:
            return Finding("FAIL", "rollfit's count differs from the server's usage.", _TOKENIZER)
        agreed = f"rollfit and the server agree on {call.prompt_tokens} tokens"
        if tools:
            agreed += ", with tools"
        if call.counted_by == "server":
            return Finding("warn", f"{agreed}, but each count is a call to /tokenize.", _TOKENIZER)
        return Finding("ok", f"{agreed}.")

    def ids(self, stream: bool) -> Finding:
        call = self._served([_TASK], stream=stream)
        if missing := _missing_ids(call):
            message = f"The record has no {' and no '.join(missing)}."
            return Finding("FAIL", message, self._worded(_IDS))
        prompt_ids = len(call.prompt_token_ids or ())
        recorded = f"{prompt_ids} prompt ids and {call.reply_tokens} reply ids"
        return Finding("ok", f"{recorded} are recorded, with logprobs.")

    def overflow(self) -> Finding:
        """The long text is a system message, which cannot be cut, so upstream never gets it."""
        system = {"role": "system", "content": "word " * (self.window + 1)}
        call = self.session.chat(self._body([system, _TASK]))
        asked = f"{call.prompt_tokens_original or 'Too many'} tokens in a window of {self.window}"
        if call.drop_reason != "prompt_too_long":
            self._require_served(call)
            remedy = "Stop the upstream from cutting prompts itself, or correct --max-model-len."
            return Finding("FAIL", f"{asked} were served.", remedy)
        if not call.placeholder:
            remedy = (
                "Unless agents handle that, use --on-overflow placeholder and a closed breaker."
            )
            return Finding("warn", f"{asked} got status {call.status}.", remedy)
        return Finding("ok", f"{asked} got a placeholder, flagged prompt_too_long.")

    def _body(self, messages: list[Any], **fields: Any) -> Json:
        return {"model": self.model, "messages": messages, "max_tokens": 4, **fields}

    def _served(self, messages: list[Any], **fields: Any) -> Call:
        call = self.session.chat(self._body(messages, **fields))
        self._require_served(call)
        return call

    def _require_served(self, call: Call) -> None:
        if call.is_drop:
            raise FailedCheckError(
                f"The call was dropped as {call.drop_reason}: {(call.message or '')[:300]}",
                self._worded(_REMEDIES.get(call.drop_reason, "Read {title}'s log for the cause.")),
            )

    def _worded(self, remedy: str) -> str:
        return remedy.format_map(self.wording._asdict())


def _missing_ids(call: Call) -> list[str]:
    missing = []
    if not call.prompt_token_ids:
        missing.append("prompt ids")
    if not call.choices or not all(choice.token_ids for choice in call.choices):
        missing.append("reply ids")
    if not call.choices or not all(choice.logprobs for choice in call.choices):
        missing.append("logprobs")
    return missing


def token_in(session: Session, status: Status, model: ModelStatus) -> Finding:
    """Whether the server allows token-in, which a second turn shows."""
    if status.token_in is False:
        return Finding("ok", "Off, by --no-token-in.")
    if model.token_in_obstacle:
        return _not_allowed(model.token_in_obstacle)

    with session.rollout(opened=True) as rollout_id:
        first = session.chat_in(rollout_id, _turn(model, [_TASK]))
        if first.is_drop or not first.choices:
            return Finding("warn", f"Not known: the first turn was dropped as {first.drop_reason}.")
        second = session.chat_in(rollout_id, _turn(model, _next_turn(first)))
    if second.prompt_source == "extended" and not second.is_drop:
        scope = "all" if status.token_in else "opened"
        return Finding("ok", f"On for {scope} rollouts: a second turn ran on the first one's ids.")
    # The gateway has probed the server by now.
    probed = session.status().model(model.name)
    if probed and probed.token_in_obstacle:
        return _not_allowed(probed.token_in_obstacle)
    reason = second.drop_reason or second.rendered_because
    if reason in ("reply_unusable", "template_drops_reasoning"):  # the limit fell in its reasoning
        return Finding("ok", f"On, and nothing is known against it. This turn had {reason}.")
    return Finding(
        "warn", f"A second turn was not extended: {reason}. {_COST_OF_RENDERING}", _SEE_TOKEN_IN
    )


def _not_allowed(obstacle: str) -> Finding:
    return Finding("warn", f"Not allowed: {obstacle}. {_COST_OF_RENDERING}", _SEE_TOKEN_IN)


def _turn(model: ModelStatus, messages: list[Json]) -> Json:
    body = {"model": model.name, "messages": messages, "max_tokens": 4}
    return body | {"chat_template_kwargs": {"enable_thinking": False}}


def _next_turn(first: Call) -> list[Json]:
    reply = {"role": "assistant", "content": first.choices[0].text or ""}
    return [_TASK, reply, {"role": "user", "content": "Go on."}]
