"""Compare rollfit's counts with the server's, and decide whose to trust."""

import asyncio
from contextlib import suppress
from functools import partial

from rollfit.core.errors import UncountableError
from rollfit.core.record import CountedBy, Note
from rollfit.core.request import ModelRequest
from rollfit.fitting.fit import Fitted
from rollfit.gateway.models import Model
from rollfit.gateway.stages import Asked, Prepared, Send
from rollfit.prompts.local import LocalCounter
from rollfit.telemetry.log import Warnings, logger, printable


class Mismatches:
    def __init__(self, warnings: Warnings) -> None:
        self._warnings = warnings

    def check_recount(self, asked: Asked, first: Prepared, second: Prepared) -> list[Note]:
        if (first.counted_by, second.counted_by) != ("local", "server"):
            return []
        return self._check(asked, second.model, "local", first.asked_tokens, second.asked_tokens)

    def check_reply(self, asked: Asked, send: Send) -> list[Note]:
        model = send.prepared.model
        stated = model.engine.stated_prompt_tokens(asked.request, send.reply)
        if stated and model.trust.is_due_for_a_test:
            _test_trust(asked, send.prepared, stated)
        counted = sum(send.prepared.forwarded_tokens)
        return self._check(asked, model, send.prepared.counted_by, counted, stated)

    def _check(
        self,
        asked: Asked,
        model: Model,
        counted_by: CountedBy | None,
        ours: int | None,
        theirs: int | None,
    ) -> list[Note]:
        """Compare a count with the server's, and stop trusting the tokenizer if they differ."""
        if not ours or not theirs or ours == theirs:
            return []
        is_ours = counted_by == "local"  # what /tokenize miscounts says nothing of the tokenizer
        if is_ours and model.prefer_server:
            return ["count_mismatch"]  # it has been said
        effect = "Prompts close to the limit may be dropped."
        if is_ours and model.server_counts:
            effect = "Until they agree, the server's /tokenize counts for this model."
        cause = model.engine.explain_mismatch(asked.request.body, ours, theirs)
        message = (
            f"Count mismatch on {model.label}: rollfit counted {ours} prompt tokens and the server "
            f"{theirs}. {cause} {effect}"
        )
        if is_ours:
            model.trust.lose()
            logger.warning("%s", printable(message))
        else:
            self._warnings.once(("count_mismatch", model.label), message)
        return ["count_mismatch"]


def _test_trust(asked: Asked, prepared: Prepared, stated: int) -> None:
    """Count a prompt that has been served, beside the call and with no effect on it."""
    model, fit = prepared.model, prepared.fit
    assert isinstance(fit, Fitted)
    engine = model.engine
    if not model.counter or prepared.prompt_ids:
        return
    if engine.makes_own_prompt(fit.body) or engine.prompt_tokens_kept(fit.body):
        return
    model.trust.is_being_tested = True
    count = partial(_count, model.counter, asked.request.with_body(fit.body))
    counting = asyncio.get_running_loop().run_in_executor(None, count)
    counting.add_done_callback(partial(_judge_trust, model, stated))


def _count(counter: LocalCounter, request: ModelRequest) -> int | None:
    with suppress(UncountableError):
        if request.form == "chat":
            return counter.count_chat(request.body)
        if isinstance(prompt := request.body.get("prompt"), str):
            return counter.count_prompt(prompt, request.body)
    return None


def _judge_trust(model: Model, stated: int, counting: "asyncio.Future[int | None]") -> None:
    trust = model.trust
    trust.is_being_tested = False
    if counting.cancelled() or (ours := counting.result()) is None:
        return
    if ours != stated:
        trust.lose()
        return
    trust.agreed()
    if not trust.is_lost:
        label = printable(model.label)
        logger.info("The counts of %s agree again, so rollfit counts its prompts itself.", label)
