"""Whether the server allows token-in. Under `--token-in`, a second turn shows it."""

from rollfit.core.record import Call
from rollfit.core.wire import Json
from rollfit.doctor.finding import Finding
from rollfit.doctor.session import ModelStatus, Session, Status

_COST = "Turns are rendered again, so a rollout may take more than one row."
_REMEDY = "See docs/token-in.md for what it needs."
_QUESTION = {"role": "user", "content": "What is 17 + 25?"}


def token_in(session: Session, status: Status, model: ModelStatus) -> Finding:
    if status.token_in is None:
        return Finding("ok", "Off: this gateway is too old to have it.")
    if not status.token_in:
        return _by_version(model)
    if model.token_in_obstacle:
        return _not_allowed(model.token_in_obstacle)

    with session.rollout() as rollout_id:
        first = session.chat_in(rollout_id, _body(model, [_QUESTION]))
        if first.is_drop or not first.choices:
            return Finding("warn", f"Not known: the first turn was dropped as {first.drop_reason}.")
        second = session.chat_in(rollout_id, _body(model, _next_turn(first)))
    if second.prompt_source == "extended" and not second.is_drop:
        return Finding("ok", "Allowed and on: a second turn ran on the first one's ids.")
    # The gateway has probed the server by now.
    obstacles = {each.name: each.token_in_obstacle for each in session.status().models}
    if obstacle := obstacles.get(model.name):
        return _not_allowed(obstacle)
    reason = second.drop_reason or second.rendered_because
    if reason in ("reply_unusable", "template_drops_reasoning"):  # the limit fell in its reasoning
        return Finding("ok", f"On, and nothing is known against it. This turn had {reason}.")
    return Finding("warn", f"A second turn was not extended: {reason}. {_COST}", _REMEDY)


def _by_version(model: ModelStatus) -> Finding:
    if model.token_in_obstacle:
        return Finding("ok", f"Off, and not allowed: {model.token_in_obstacle}.")
    to_test = "With `rollfit serve --token-in`, this check tries it."
    if model.server_version is None:
        return Finding("ok", f"Off, and the server's version is not known. {to_test}")
    return Finding("ok", f"Off, but the server's version allows it. {to_test}")


def _not_allowed(obstacle: str) -> Finding:
    return Finding("warn", f"Not allowed: {obstacle}. {_COST}", _REMEDY)


def _body(model: ModelStatus, messages: list[Json]) -> Json:
    body = {"model": model.name, "messages": messages, "max_tokens": 4}
    return body | {"chat_template_kwargs": {"enable_thinking": False}}


def _next_turn(first: Call) -> list[Json]:
    reply = {"role": "assistant", "content": first.choices[0].text or ""}
    return [_QUESTION, reply, {"role": "user", "content": "Go on."}]
