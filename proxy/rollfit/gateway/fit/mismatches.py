"""Compare rollfit's counts with the server's, and decide whose to trust."""

import asyncio

from rollfit.core.images import images_in
from rollfit.core.record import Note
from rollfit.core.request import Form
from rollfit.core.wire import Json
from rollfit.gateway.heavy import in_thread_if_heavy
from rollfit.gateway.send import resends
from rollfit.gateway.stages import Asked, Prepared, Send, Sendable
from rollfit.models.counting import count_locally
from rollfit.models.model import Model
from rollfit.models.vision import ImageTokens
from rollfit.telemetry.log import Warnings, logger, printable


class Mismatches:
    def __init__(self, warnings: Warnings) -> None:
        self._warnings = warnings

    def check_recount(self, asked: Asked, first: Prepared, second: Prepared) -> list[Note]:
        if (first.counted_by, second.counted_by) != ("local", "server"):
            return []
        return self._check(asked, second.model, first, first.asked_tokens, second.asked_tokens)

    def check_reply(self, asked: Asked, send: Send) -> list[Note]:
        model = send.prepared.model
        stated = model.engine.stated_prompt_tokens(asked.request, send.reply)
        if stated and model.trust.is_due_for_a_test:
            model.trust.test = asyncio.create_task(_test_trust(asked, send.prepared, stated))
        counted = sum(send.prepared.forwarded_tokens)
        return self._check(asked, model, send.prepared, counted, stated)

    def check_refusal(self, send: Send) -> None:
        """A server states its limit on images only when it refuses a prompt."""
        if limit := resends.image_limit(send):
            model = send.prepared.model
            model.vision.learn_limit(limit)
            message = f"The server takes at most {limit} images in a prompt for {model.label}."
            remedy = "To show the model more, raise the server's limit."
            self._warnings.once(("images", model.label, limit), f"{message} {remedy}")

    def _check(
        self,
        asked: Asked,
        model: Model,
        prepared: Prepared,
        ours: int | None,
        theirs: int | None,
    ) -> list[Note]:
        """Compare a count with the server's, and stop trusting the tokenizer if they differ."""
        if not ours or not theirs or ours == theirs:
            return []
        # What /tokenize miscounts says nothing of the tokenizer.
        is_ours = prepared.counted_by == "local"
        if is_ours and (images := images_in(asked.request.body.get("messages"))):
            if links := [image for image in images if not image.is_file]:
                # Nor does a link, behind which there may be another image by now.
                model.vision.forget_links(links, prepared.images.fields)
                return ["count_mismatch"]
            model.vision.forget()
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


async def _test_trust(asked: Asked, prepared: Sendable, stated: int) -> None:
    """Count a prompt that has been served, beside its call and with no effect on it."""
    model, fit = prepared.model, prepared.fit
    engine = model.engine
    if prepared.prompt_ids or engine.makes_own_prompt(fit.body):
        return
    if engine.prompt_tokens_kept(fit.body):
        return
    ours = await in_thread_if_heavy(
        asked.received.weight, _count, model, asked.request.form, prepared.images, fit.body
    )
    if ours is None:
        return
    if ours != stated:
        model.trust.lose()
        return
    model.trust.agreed()
    if not model.trust.is_lost:
        label = printable(model.label)
        logger.info("The counts of %s agree again, so rollfit counts its prompts itself.", label)


def _count(model: Model, form: Form, images: ImageTokens, body: Json) -> int | None:
    """Of all its prompts together. None unless each is a chat or a text that is counted here."""
    bodies = [body]
    if form == "completions":
        prompt = body.get("prompt")
        prompts = prompt if isinstance(prompt, list) else [prompt]
        if not all(isinstance(each, str) for each in prompts):
            return None
        bodies = [body | {"prompt": each} for each in prompts]
    counts = [count_locally(model, form, images, each) for each in bodies]
    exact = [count for count in counts if isinstance(count, int)]
    return sum(exact) if len(exact) == len(counts) else None
