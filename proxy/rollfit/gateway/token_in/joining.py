"""Find the call that a request goes on from, and join the new messages to its ids."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from rollfit.core.errors import UncountableError
from rollfit.core.record import RenderReason
from rollfit.core.wire import Json, dumps
from rollfit.episode.history import History, history_of
from rollfit.fitting import texts
from rollfit.fitting.counts import Count, is_within
from rollfit.fitting.extension import fit_extension
from rollfit.fitting.result import Counts, Fitted
from rollfit.gateway.fit import adapting
from rollfit.gateway.stages import Asked
from rollfit.gateway.token_in.extendable import Extendable, PromptFacts, Sampled
from rollfit.gateway.token_in.sampled import as_piece
from rollfit.models.counting import window_of
from rollfit.models.model import Model
from rollfit.prompts.pieces import longest_unsurveyed
from rollfit.prompts.suffix import Joint


class Chat(NamedTuple):
    """A request in the version that the template accepts."""

    asked: Asked
    rendered: str
    history: History


class Joined(NamedTuple):
    parent: int  # the position of the turn whose prompt it begins with
    added: bytes  # the ids that follow that prompt, as JSON with no brackets
    prompt: PromptFacts
    fit: Fitted

    def ids(self, parents: bytes) -> bytes:
        """The whole prompt, given the parent's."""
        return b"".join([memoryview(parents)[:-1], b",", self.added, b"]"])


class _Parent(NamedTuple):
    position: int
    prompt: PromptFacts
    reply: Sampled


def read(asked: Asked, model: Model) -> Chat | None:
    """Render a request and digest its history. None if it cannot be rendered, as with media."""
    assert model.counter
    for version in adapting.versions(asked):
        body = version.request.body
        try:
            rendered = model.counter.render_chat(body)
        except UncountableError:
            continue
        # Aliases and adapters have their base's tokenizer, so a rollout may go from one to another.
        name = model.card.base_model or asked.model_name
        fields = dumps([body.get(field) or None for field in model.engine.prompt_fields])
        frame = hash((name, model.engine, fields))
        try:
            return Chat(version, rendered, history_of(body["messages"], frame))
        except (AttributeError, TypeError, LookupError):  # malformed where the template never looks
            return None
    return None


def join(
    chat: Chat, model: Model, candidates: Mapping[int, Extendable], *, keep_reasoning: bool
) -> Joined | RenderReason:
    """`candidates` were asked exactly what precedes the chat's last reply. The latest is first."""
    asked, history = chat.asked, chat.history
    assert model.counter
    if history.reply_at is None:
        return "first_turn"
    if not candidates:
        return "unknown_history"
    parent = _parent(candidates, history)
    if parent is None:
        return "reply_changed"
    if parent.reply.ids is None:
        return "reply_unusable"
    if parent.prompt.task_cut:
        return "task_cut"  # this turn may have room for all of the task

    counter = model.counter
    budget = model.budget_for(asked.arrival.identity.mode)
    body = asked.request.body
    messages = body["messages"]
    measure = partial(counter.count_text, window=window_of(model))
    omissions = parent.prompt.omissions.with_observations_capped(
        messages, history.reply_at + 1, budget, measure, asked.task
    )
    rendered = chat.rendered
    if omissions.cut:
        # The messages go with the same cut, so the record holds even if the ids are ignored.
        body = body | {"messages": omissions.apply(messages)}
        try:
            rendered = counter.render_chat(body)
        except UncountableError:
            return "template_differs"

    reply_at = history.reply_at - len(messages) + len(body["messages"])
    if _is_far_too_long(body["messages"][reply_at + 1 :], rendered, body, model):
        return "too_long"
    joint = _joint(parent, reply_at, history.setup, keep_reasoning=keep_reasoning)
    suffix = counter.suffixes.find(body, rendered, joint)
    if isinstance(suffix, str):
        return suffix

    tokens = parent.prompt.tokens + parent.reply.tokens + len(suffix)
    asked_tokens: Count | None = tokens
    if omissions.cut:
        asked_tokens = _count(chat.rendered, body, model)
    if asked_tokens is None:
        return "unsupported_request"
    fit = fit_extension(body, budget, Counts((asked_tokens,), (tokens,)), omissions)
    if fit is None:
        return "too_long"
    prompt = parent.prompt._replace(
        tokens=tokens,
        omissions=omissions,
        reasons=parent.reply.said.reasons or parent.prompt.reasons,
        reasonings=_reasonings(parent),
    )
    added = b",".join(filter(None, [parent.reply.ids, as_piece(suffix)]))
    return Joined(parent.position, added, prompt, fit)


def _is_far_too_long(new: list[Json], rendered: str, body: Json, model: Model) -> bool:
    """The new messages are about to be tokenised in one piece, which cannot be interrupted."""
    characters = sum(texts.size(message, len) for message in new)
    if characters <= longest_unsurveyed(window_of(model)):
        return False
    return not is_within(_count(rendered, body, model), window_of(model))


def _count(rendered: str, body: Json, model: Model) -> Count | None:
    assert model.counter
    try:
        return model.counter.count_rendered(rendered, body, window_of(model))
    except UncountableError:
        return None


def _parent(calls: Mapping[int, Extendable], history: History) -> _Parent | None:
    """The sampled reply that the agent has sent back. If several fit, the latest call's wins."""
    sent = history.reply
    assert sent
    alike = [
        _Parent(position, call.prompt, reply)
        for position, call in calls.items()
        for reply in call.replies
        if reply.said.digest == sent.digest and sent.reasoning in (None, reply.said.reasoning)
    ]
    unedited = [parent for parent in alike if history.reasonings <= _reasonings(parent)]
    same_calls = [parent for parent in unedited if parent.reply.said.call_ids == sent.call_ids]
    return next(iter(same_calls or unedited), None)


def _reasonings(parent: _Parent) -> frozenset[int]:
    own = parent.reply.said.reasoning
    if own is None:
        return parent.prompt.reasonings
    return parent.prompt.reasonings | {own}


def _joint(parent: _Parent, reply_at: int, setup: int, *, keep_reasoning: bool) -> Joint:
    reply = parent.reply
    joint = Joint(reply_at, reply.stop_id, reply.last_ids, None, None, setup, reply.last_id)
    if keep_reasoning:
        return joint
    return joint._replace(reasons=reply.said.reasons, earlier_reasons=parent.prompt.reasons)
