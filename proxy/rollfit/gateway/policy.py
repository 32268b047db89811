"""Whether a refused call gets a placeholder or the real error, given how the run is going."""

import logging
import zlib
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import cast

from rollfit.core import refusal
from rollfit.core.errors import HttpError
from rollfit.core.wire import dumps
from rollfit.fitting.budget import UNBOUNDED
from rollfit.fitting.fit import Fit
from rollfit.gateway.breaker import Breaker, Loss
from rollfit.gateway.draft import Draft, DropError
from rollfit.settings import Settings
from rollfit.telemetry.log import Warnings, logger

MOST_PLACEHOLDERS = 3
_MOST_ROLLOUTS = 32_768
_MOST_PROMPTS = 16
_LOOPING = (
    f"This rollout has had its {MOST_PLACEHOLDERS} placeholders. End it when a reply's id "
    "contains 'drop-'."
)


@dataclass(slots=True)
class _Rollout:
    has_turn: bool = False
    placeholders: int = 0
    refusals: int = 0
    loss: Loss | None = None
    prompts: tuple[tuple[int, int], ...] = ()  # digests of the latest, as forwarded and as asked


class Policy:
    def __init__(self, settings: Settings, warnings: Warnings) -> None:
        self._settings, self._warnings = settings, warnings
        self.breaker = Breaker(settings.max_drop_rate)
        self._was_open = False
        self._rollouts: OrderedDict[Hashable, _Rollout] = OrderedDict()

    def arrive(self, draft: Draft) -> None:
        if draft.mode == "train":
            self.breaker.arrive(draft.rollout)
            if loss := self._rollout(draft).loss:  # it may have left the breaker's view
                self.breaker.lose(draft.rollout, loss, None)
            self._announce()

    def served(self, draft: Draft, fit: Fit) -> None:
        rollout = self._rollout(draft)
        rollout.has_turn = True
        if fit.task_cut:
            self._lose(draft, "task_cut")
        if draft.profile == "agl-1":
            sent = zlib.crc32(dumps([fit.body.get(key) for key in ("messages", "prompt", "tools")]))
            same = (asked for other, asked in rollout.prompts if other == sent)
            if fit.cut and any(asked != draft.digest for asked in same):
                draft.notes.add("repeated_prompt")
            rollout.prompts = (*rollout.prompts, (sent, draft.digest))[-_MOST_PROMPTS:]

    def answer(self, draft: Draft, drop: DropError) -> HttpError | None:
        """The error for a refused call, or None for a placeholder."""
        rollout, settings = self._rollout(draft), self._settings
        if draft.rollout_id and not rollout.has_turn and not rollout.refusals:
            draft.notes.add("first_call_dropped")
        rollout.refusals += 1
        overflow = drop.reason == "prompt_too_long"
        if (settings.on_overflow if overflow else settings.on_bad_request) == "error":
            return _real_error(draft, drop, "")
        self._lose(draft, cast(Loss, drop.reason))
        if draft.profile != "agl-0":  # a 400 is what crashes that trainer
            if self.breaker.is_open and settings.on_breaker == "error":
                return _real_error(draft, drop, self.breaker.explain())
            if rollout.placeholders >= MOST_PLACEHOLDERS:
                return _real_error(draft, drop, _LOOPING)
        rollout.placeholders += 1
        return None

    def reset(self) -> None:
        self.breaker.reset()
        for rollout in self._rollouts.values():
            rollout.loss = None
        self._announce()

    def remind(self) -> None:
        if self.breaker.is_open:
            logger.error(self.breaker.explain())

    def _lose(self, draft: Draft, loss: Loss) -> None:
        if draft.mode == "train":
            self._rollout(draft).loss = loss
            self.breaker.lose(draft.rollout, loss, draft.original_tokens)
            self._announce()

    def _announce(self) -> None:
        if self.breaker.is_open != self._was_open:
            self._was_open = self.breaker.is_open
            if self._was_open:
                self._warnings.warn("breaker", self.breaker.explain(), logging.ERROR)
            else:
                logger.info("The breaker has closed.")

    def _rollout(self, draft: Draft) -> _Rollout:
        if draft.rollout_id is None:
            return _Rollout()
        rollout = self._rollouts.setdefault(draft.rollout, _Rollout())
        self._rollouts.move_to_end(draft.rollout)
        if len(self._rollouts) > _MOST_ROLLOUTS:
            self._rollouts.popitem(last=False)
        return rollout


def _real_error(draft: Draft, drop: DropError, remedy: str) -> HttpError:
    budget, error = draft.budget, drop.error
    if drop.reason != "prompt_too_long":
        return HttpError(400, f"{error.message} {remedy}".rstrip(), param=error.param)
    if budget is None or budget.window == UNBOUNDED:
        message = f"{error.message} (context_length_exceeded) {remedy}".rstrip()
        return HttpError(400, message, code="context_length_exceeded", param="messages")
    tokens = draft.original_tokens or budget.window + 1
    # To an agent that compacts its history, the prompt cap is the context length when it binds.
    capped = budget.prompt_cap and budget.prompt_cap < tokens < budget.window
    return refusal.overflow(budget.prompt_limit(0) if capped else budget.window, tokens, remedy)
