"""Compare rollfit's counts with the server's, and decide whose to trust."""

from rollfit.core.record import CountedBy, Note
from rollfit.gateway.models import Model
from rollfit.gateway.stages import Asked, Prepared, Send
from rollfit.telemetry.log import Warnings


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
        if is_ours and model.server_counts and not model.prefer_server:
            effect = "From now on the server's /tokenize counts for this model, if it has one."
        else:
            effect = "Prompts close to the limit may be dropped."
        model.prefer_server |= is_ours
        cause = model.engine.explain_mismatch(asked.request.body, ours, theirs)
        self._warnings.once(
            ("count_mismatch", model.label, model.prefer_server),
            f"Count mismatch on {model.label}: rollfit counted {ours} prompt tokens and the server "
            f"{theirs}. {cause} {effect}",
        )
        return ["count_mismatch"]
