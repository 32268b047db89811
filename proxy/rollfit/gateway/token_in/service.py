"""Prepare a call by extending its parent's ids, or else by rendering it, and say which and why."""

from msgspec.structs import replace

from rollfit.core.record import RenderReason
from rollfit.episode.history import reasoning_shown
from rollfit.fitting.exchanges import is_message_list
from rollfit.gateway.episode import Episode
from rollfit.gateway.episodes import Episodes
from rollfit.gateway.fit.fitter import Fitter
from rollfit.gateway.heavy import in_thread_if_heavy
from rollfit.gateway.record.unseen import filtered_tools
from rollfit.gateway.stages import Asked, CallState, Counted, Prepared, Send, Source
from rollfit.gateway.token_in import joining
from rollfit.gateway.token_in.extendable import Extendable
from rollfit.gateway.token_in.joining import Chat, Joined
from rollfit.gateway.token_in.probes import Probes, does_not_apply
from rollfit.gateway.token_in.sampled import as_rendered, sampled
from rollfit.models.model import Model
from rollfit.telemetry.log import Warnings
from rollfit.upstream.client import Upstream
from rollfit.upstream.replicas import Replica


class TokenIn:
    def __init__(
        self,
        upstream: Upstream,
        fitter: Fitter,
        episodes: Episodes,
        warnings: Warnings,
        *,
        only_opened: bool,
        keep_reasoning: bool,
    ) -> None:
        self._only_opened = only_opened
        self._fitter = fitter
        self._warnings = warnings
        self._keep_reasoning = keep_reasoning
        self._episodes = episodes
        self.probes = Probes(upstream)

    def obstacle(self, model: Model) -> str | None:
        """Why this model's prompts are not extended, on some replica or on all, as a clause."""
        faults = [self.probes.known_fault(each, model) for each in model.replicas]
        return plain_obstacle(model) or next(filter(None, faults), None)

    async def prepare(
        self, call: CallState, asked: Asked, model: Model, replica: Replica, *, ids_refused: bool
    ) -> Prepared:
        """`replica` is the one that the call will be sent to. Raises DropError."""
        is_left_alone = self._only_opened and asked.arrival.opening is None
        if is_left_alone or asked.request.form != "chat":
            return await self._fitter.fit(asked, model)
        if reason := await self._ruled_out(asked, model, replica):
            return rendered(await self._fitter.fit(asked, model), reason)

        size = asked.received.weight
        chat, joined = await in_thread_if_heavy(size, self._join, asked, model, call.episode)
        if isinstance(joined, Joined) and ids_refused:
            joined = "ids_refused"
        if isinstance(joined, Joined) and await self.probes.fault(replica, asked, model):
            joined = "unsupported_server"
        if isinstance(joined, str):
            return await self._render(asked, model, chat, joined)

        if joined.parent not in call.recalled:
            texts = await self._episodes.texts_of(call.episode, joined.parent)
            call.recalled[joined.parent] = texts
        parents = call.recalled[joined.parent].ids
        if parents is None:  # its record could not be written, or was lost
            return await self._render(asked, model, chat, "unknown_history")
        assert chat
        ids = joined.ids(parents)
        source = Source(None, chat.history, prompt=joined.prompt, ids=ids, replica=replica)
        budget = model.budget_for(asked.arrival.identity.mode)
        return Counted(model, budget, joined.fit, "local", chat.asked.adaptations, source)

    def served(self, send: Send) -> Extendable | None:
        """What a later turn needs of this sample, if one may extend it."""
        model, source = send.prepared.model, send.prepared.source
        if send.ignored_ids:
            self.probes.found_ignoring(send.replica, model)
            return None
        ids, fit = send.reply.prompt_ids, send.prepared.fit
        if not (source and source.history and ids):
            return None
        prompt = source.prompt or as_rendered(ids, fit, source.history, source.reasons)
        if prompt.tokens != send.prepared.forwarded_tokens[0]:
            return None  # the template here is not the server's
        filtered = filtered_tools(fit.body)
        replies = tuple(sampled(each, ids, model, filtered) for each in send.reply.generations)
        return Extendable(source.history.whole, prompt, replies, source.prompt is not None)

    async def _ruled_out(self, asked: Asked, model: Model, replica: Replica) -> RenderReason | None:
        """Any reason not to extend this call that can be seen without reading its history."""
        identity = asked.arrival.identity
        if identity.mode == "judge":
            return "judge"
        if identity.rollout_id is None:
            return "no_rollout"
        if fault := model.lacks_token_in(replica):
            self._say_once(fault)
            return "unsupported_server"
        if lack := _lack_of_template(model):
            self._say_once(lack)
            return "no_template"
        probes = self.probes
        if probes.known_fault(replica, model) and await probes.fault(replica, asked, model):
            return "unsupported_server"
        if not _asks_for_a_new_turn(asked) or not _may_have_ids(asked, model):
            return "unsupported_request"
        return None

    def _join(
        self, asked: Asked, model: Model, episode: Episode
    ) -> tuple[Chat | None, Joined | RenderReason]:
        chat = joining.read(asked, model)
        if chat is None:
            return None, "unsupported_request"
        candidates = episode.extendable_with(chat.history.before_reply)
        return chat, joining.join(chat, model, candidates, keep_reasoning=self._keep_reasoning)

    async def _render(
        self, asked: Asked, model: Model, chat: Chat | None, reason: RenderReason
    ) -> Prepared:
        prepared = await self._fitter.fit(asked, model)
        if not chat or prepared.adaptations != chat.asked.adaptations:
            return rendered(prepared, reason)
        messages = chat.asked.request.body["messages"]
        if reason == "too_long":
            new_messages = len(messages) - (chat.history.reply_at or 0) - 1
            prepared = await self._fitter.with_room(chat.asked, prepared, new_messages)
        if not prepared.forwarded_tokens:
            return rendered(prepared, reason)
        reasons = reasoning_shown(messages, chat.rendered)
        return replace(prepared, source=Source(reason, chat.history, reasons))

    def _say_once(self, obstacle: str) -> None:
        self._warnings.once(("token_in", obstacle), does_not_apply(obstacle))


def plain_obstacle(model: Model) -> str | None:
    """Why this model's prompts cannot be extended, if that is known without probing a replica."""
    lacks = map(model.lacks_token_in, model.replicas)
    return next(filter(None, lacks), None) or _lack_of_template(model)


def rendered(prepared: Prepared, reason: RenderReason) -> Prepared:
    """Mark a prompt as rendered for this reason. No later call will extend it."""
    return replace(prepared, source=Source(reason))


def _lack_of_template(model: Model) -> str | None:
    if model.prefer_server:
        return f"rollfit's tokenizer or chat template for {model.label} is not the server's"
    if not (model.counter and model.counter.has_template):
        return f"rollfit has no tokenizer with a chat template for {model.label}"
    return None


def _asks_for_a_new_turn(asked: Asked) -> bool:
    body = asked.request.body
    messages = body.get("messages")
    if not is_message_list(messages) or messages[-1].get("role") == "assistant":
        return False
    has_cue = body.get("add_generation_prompt", True) is True
    return has_cue and not body.get("continue_final_message")


def _may_have_ids(asked: Asked, model: Model) -> bool:
    body = asked.request.body
    return model.engine.takes_prompt_ids(body) and not model.engine.makes_own_prompt(body)
