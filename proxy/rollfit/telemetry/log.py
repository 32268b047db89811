"""Warnings for a person. The first of a kind is logged at once, and its repeats are summarised."""

import logging
from collections.abc import Hashable

from rollfit.core.record import Call, Note

logger = logging.getLogger("rollfit")

SUMMARY_SECONDS = 60
_MOST_KINDS = 256

_NOTES: dict[Note, str] = {
    "first_turn_too_long": "The first turn is too long: {tokens} tokens before any history, "
    "against {limit}. The fault is in the data or the agent: filter such tasks out, or shorten "
    "the system prompt and the tools.",
    "uncounted": "A prompt could not be counted, so it was not fitted and upstream's verdict "
    "decides. If the request is well formed, give --tokenizer and --max-model-len.",
    "repeated_prompt": "Two turns were cut to the same prompt, and Agent Lightning 1.0 keeps only "
    "the last of them. Raise the window or the prompt cap, or stop an agent that repeats itself.",
    "prompt_ids_missing": "A reply had no prompt token ids, so its record cannot be trained on. "
    "Use vLLM 0.10.2 or later, with no gateway between that strips them.",
    "reply_ids_missing": "A reply had no token ids, so its record cannot be trained on. "
    "Use vLLM 0.10.2 or later, with no gateway between that strips them.",
}
_TASK_CUT = (
    "The task itself was cut, so its rollout is graded on a task that the model never saw whole, "
    "and by default carries no loss. --truncate history drops such calls instead."
)


def printable(text: str) -> str:
    """One line with no control characters, whatever a client or upstream put in it."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class Warnings:
    def __init__(self) -> None:
        self._repeats: dict[Hashable, tuple[int, int, str]] = {}
        self._said: set[Hashable] = set()

    def once(self, kind: Hashable, message: str, level: int = logging.WARNING) -> None:
        """`kind` must come from a bounded set, never from a client."""
        if kind not in self._said:
            self._said.add(kind)
            logger.log(level, printable(message))

    def warn(self, kind: Hashable, message: str, level: int = logging.WARNING) -> None:
        if kind not in self._repeats and len(self._repeats) >= _MOST_KINDS:
            kind = "other"
        repeats = self._repeats[kind][0] + 1 if kind in self._repeats else 0
        self._repeats[kind] = repeats, level, message
        if not repeats:
            logger.log(level, printable(message))

    def summarise(self) -> None:
        """A kind that stayed quiet since the last summary is logged at once when it returns."""
        repeated = {kind: entry for kind, entry in self._repeats.items() if entry[0]}
        for repeats, level, message in repeated.values():
            logger.log(level, "%d more like this, the latest: %s", repeats, printable(message))
        self._repeats = {kind: (0, level, text) for kind, (_, level, text) in repeated.items()}

    def observe(self, call: Call) -> None:
        if not (call.is_drop or call.task_cut or call.notes):
            return
        where = f"[call {call.id}" + (f", rollout {call.rollout_id!r}]" if call.rollout_id else "]")
        tokens = call.prompt_tokens_original or "too many"
        limits = {"a window": call.window, "a prompt cap": call.prompt_cap}
        limit = " and ".join(f"{name} of {size}" for name, size in limits.items() if size)
        for note in call.notes:
            if note in _NOTES:
                self.warn(note, f"{_NOTES[note].format(tokens=tokens, limit=limit)} {where}")
        if call.task_cut:
            self.warn("task_cut", f"{_TASK_CUT} {where}")
        message = f"Dropped a call ({call.drop_reason}): {call.message} {where}"
        if call.drop_reason == "misconfigured":
            self.warn(call.message, message, logging.ERROR)
        elif call.drop_reason:
            self.warn((call.drop_reason, call.status), message)
