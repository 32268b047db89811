"""Whether a refused call gets a placeholder or the real error, given how the run is going."""

import logging
import zlib
from collections.abc import Hashable
from typing import NamedTuple, cast

from rollfit.core.drop import Drop
from rollfit.core.errors import HttpError
from rollfit.core.placeholder import Placeholder
from rollfit.core.record import Note
from rollfit.core.wire import dumps
from rollfit.fitting.budget import Budget
from rollfit.fitting.fit import Fitted
from rollfit.gateway.episode import Loss
from rollfit.gateway.reply import overflow
from rollfit.gateway.reply.breaker import Breaker
from rollfit.gateway.stages import Arrival, Asked, CallState, Prepared, Sendable
from rollfit.models.model import Model
from rollfit.settings import Settings
from rollfit.telemetry.log import Warnings, logger

MOST_PLACEHOLDERS = 3
_MOST_PROMPTS = 16
# An agent that compacts is refused now and then. One that loops is refused in most of its calls,
# though not in all, since it may ask for a summary in between.
_REFUSALS_IN_A_LOOP = 6
_LOOP_REMEDIES = {
    "prompt_too_long": "Tell the agent the model's context length, so that it compacts in time "
    "(`model_info` in Terminus-2), or let rollfit cut with --truncate all",
    "bad_request": "Fix the request that upstream refuses",
    "misconfigured": "Start the server with the flag that its error names",
}
_LOOPING = (
    f"This rollout has had its {MOST_PLACEHOLDERS} placeholders. End it when a reply's id "
    "contains 'drop-'."
)


class Decision(NamedTuple):
    error: HttpError | None  # None: a placeholder stands in
    notes: list[Note]


class Refusals:
    def __init__(self, settings: Settings, warnings: Warnings) -> None:
        self._settings = settings
        self._resets = 0
        self._warnings = warnings
        self.breaker = Breaker(settings.max_drop_rate)
        self._was_open = False

    def arrive(self, call: CallState) -> None:
        if call.arrival.identity.mode != "train":
            return
        self.breaker.arrive(_rollout_of(call))
        if lost := call.episode.refusals.loss:  # the rollout may have left the breaker's view
            loss, resets = lost
            if resets == self._resets:
                self.breaker.lose(_rollout_of(call), loss, None)
        self._announce()

    def served(self, call: CallState, asked: Asked, prepared: Sendable) -> list[Note]:
        if call.arrival.identity.mode == "judge":
            return []
        history = call.episode.refusals
        history.has_turn = True
        history.latest.append(False)
        if prepared.fit.task_cut:
            self._lose(call, "task_cut", prepared)
        if call.arrival.profile.loses_repeated_prompts and _repeats(call, asked, prepared.fit):
            return ["repeated_prompt"]
        return []

    def decide(self, call: CallState, prepared: Prepared, budget: Budget, drop: Drop) -> Decision:
        arrival, history = call.arrival, call.episode.refusals
        tokens = prepared.least_asked_tokens
        if arrival.identity.mode == "judge":  # it would take a placeholder's text for a verdict
            return Decision(_real_error(drop, tokens, budget, ""), [])
        notes: list[Note] = []
        if arrival.identity.rollout_id and not history.has_turn and not history.total:
            notes.append("first_call_dropped")
        history.total += 1
        history.latest.append(True)
        if sum(history.latest) == _REFUSALS_IN_A_LOOP:
            self._warn_of_loop(arrival, drop, history.total)
        if self._asks_for_errors(drop):
            return Decision(_real_error(drop, tokens, budget, ""), notes)

        self._lose(call, cast(Loss, drop.reason), prepared)
        if arrival.profile.survives_errors:
            if self.breaker.is_open and self._settings.on_breaker == "error":
                return Decision(_real_error(drop, tokens, budget, self.breaker.explain()), notes)
            if history.placeholders >= MOST_PLACEHOLDERS:
                return Decision(_real_error(drop, tokens, budget, _LOOPING), notes)
        history.placeholders += 1
        return Decision(None, notes)

    def reset(self) -> None:
        self.breaker.reset()
        self._resets += 1
        self._announce()

    def remind(self) -> None:
        if self.breaker.is_open:
            logger.error(self.breaker.explain())

    def _asks_for_errors(self, drop: Drop) -> bool:
        if drop.reason == "prompt_too_long":
            return self._settings.on_overflow != "placeholder"
        return self._settings.on_bad_request == "error"

    def _warn_of_loop(self, arrival: Arrival, drop: Drop, refusals: int) -> None:
        self._warnings.warn(
            "refusal_loop",
            f"The agent of rollout {arrival.identity.rollout_id!r} is looping on refusals: "
            f"{refusals} so far, the latest {drop.reason}. {_LOOP_REMEDIES[drop.reason]}, and give "
            "it a limit on turns.",
        )

    def _lose(self, call: CallState, loss: Loss, prepared: Prepared) -> None:
        if call.arrival.identity.mode == "train":
            call.episode.refusals.loss = (loss, self._resets)
            self.breaker.lose(_rollout_of(call), loss, prepared.least_asked_tokens)
            self._announce()

    def _announce(self) -> None:
        if self.breaker.is_open == self._was_open:
            return
        self._was_open = self.breaker.is_open
        if self._was_open:
            self._warnings.warn("breaker", self.breaker.explain(), logging.ERROR)
        else:
            logger.info("The breaker has closed.")


def _rollout_of(call: CallState) -> Hashable:
    """A call with no rollout id is its own rollout."""
    return call.episode.key or call.arrival.id


def _repeats(call: CallState, asked: Asked, fit: Fitted) -> bool:
    """Whether a cut made this prompt equal to that of another request of its episode."""
    history = call.episode.refusals
    prompt = [fit.body.get(name) for name in ("messages", "prompt", "tools")]
    as_forwarded = zlib.crc32(dumps(prompt))
    as_asked = asked.received.digest
    repeats = any(
        earlier_forwarded == as_forwarded and earlier_asked != as_asked
        for earlier_forwarded, earlier_asked in history.prompts
    )
    history.prompts = (*history.prompts, (as_forwarded, as_asked))[-_MOST_PROMPTS:]
    return repeats and fit.cut is not None


def _real_error(drop: Drop, tokens: int | None, budget: Budget, remedy: str) -> HttpError:
    if drop.reason == "prompt_too_long":
        return overflow.for_agent(drop, tokens, budget, remedy)
    return HttpError(400, f"{drop.error.message} {remedy}".rstrip(), param=drop.error.param)


def placeholder_for(asked: Asked, model: Model, drop: Drop) -> Placeholder:
    """With filler ids, which its trainer will not train on."""
    arrival = asked.arrival
    filler = end = 0  # with no tokenizer, this is the one id that every vocabulary has
    if model.counter:
        filler = model.counter.filler_id
        end = model.counter.eos_id or 0
    longest_prompt = model.budget.window  # the trainer's own cap may be above the gateway's
    if longest_prompt and model.budget.prompt_cap:
        longest_prompt = max(longest_prompt, model.budget.prompt_cap)
    prompt_ids, reply_ids = arrival.profile.placeholder_ids(longest_prompt, filler, end)
    return Placeholder(
        request=asked.request,
        profile=arrival.profile,
        drop=drop,
        call_id=arrival.id,
        created=int(arrival.started_at),
        model=asked.model_name or model.name,
        prompt_ids=prompt_ids,
        reply_ids=reply_ids,
    )
