"""Warnings for a person. The first of a kind is logged at once, and its repeats are summarised."""

import logging
import unicodedata
from collections.abc import Hashable
from typing import NamedTuple

from rollfit.core.record import Call, Note

logger = logging.getLogger("rollfit")

SUMMARY_SECONDS = 60
_MOST_KINDS = 256

_FOR_IDS = "Use vLLM 0.10.2 or SGLang 0.5.17, or later, with no gateway between that strips them."
_NOTES: dict[Note, str] = {
    "first_turn_too_long": "The first turn is too long: {tokens} tokens before any history, "
    "against {limit}. The fault is in the data or the agent: filter such tasks out, or shorten "
    "the system prompt and the tools.",
    "uncounted": "A prompt could not be counted, so it was not fitted and upstream's verdict "
    "decides. If upstream is up and the request is well formed, give --tokenizer and "
    "--max-model-len.",
    "repeated_prompt": "Two turns were cut to the same prompt, and Agent Lightning 1.0 keeps only "
    "the last of them. Raise the window or the prompt cap, or stop an agent that repeats itself.",
    "prompt_ids_missing": "A reply had no prompt token ids, so its record cannot be trained on. "
    + _FOR_IDS,
    "reply_ids_missing": "A reply had no token ids, so its record cannot be trained on. "
    + _FOR_IDS,
    "routes_missing": "A reply had no routed experts, so it cannot be trained on. If its model is "
    "the policy, start vLLM with --enable-return-routed-experts.",
}
_JOINERS = "\u200c\u200d"
_TASK_CUT = (
    "The task itself was cut, so its rollout is graded on a task that the model never saw whole, "
    "and by default carries no loss. --truncate history drops such calls instead."
)


def printable(text: str) -> str:
    """One line with no control characters, whatever a client or upstream put in it."""
    return "".join(map(_escaped, text))


def _escaped(character: str) -> str:
    # Python also calls unprintable the wide and no-break spaces, the characters that are newer
    # than itself, and the joiners of Persian and of emoji. None of those can steer anything.
    is_plain = character.isprintable() or unicodedata.category(character) in ("Zs", "Cn")
    if is_plain or character in _JOINERS:
        return character
    return character.encode("unicode_escape").decode()


class _Latest(NamedTuple):
    """The latest warning of a kind."""

    message: str
    level: int
    repeats: int  # since this kind was last logged


class Warnings:
    def __init__(self) -> None:
        self._latest: dict[Hashable, _Latest] = {}
        self._said: set[Hashable] = set()

    def once(self, kind: Hashable, message: str, level: int = logging.WARNING) -> None:
        """Log only the first of its kind. `kind` must come from a bounded set, never a client."""
        if kind not in self._said:
            self._said.add(kind)
            logger.log(level, printable(message))

    def warn(self, kind: Hashable, message: str, level: int = logging.WARNING) -> None:
        """Log the first of its kind, and count the rest for `summarise`."""
        if kind not in self._latest and len(self._latest) >= _MOST_KINDS:
            kind = "other"
        repeats = 0
        if kind in self._latest:
            repeats = self._latest[kind].repeats + 1
        else:
            logger.log(level, printable(message))
        self._latest[kind] = _Latest(message, level, repeats)

    def summarise(self) -> None:
        """Log how often each kind was repeated. One that was not is logged at once next time."""
        repeated = {}
        for kind, (message, level, repeats) in self._latest.items():
            if repeats:
                logger.log(level, "%d more like this, the latest: %s", repeats, printable(message))
                repeated[kind] = _Latest(message, level, repeats=0)
        self._latest = repeated

    def observe(self, call: Call) -> None:
        """Warn of whatever in a call's record needs a person's attention."""
        if not (call.is_drop or call.task_cut or call.notes):
            return
        where = _where(call)
        for note in call.notes:
            if note in _NOTES:
                self.warn(note, f"{_explained(note, call)} {where}")
        if call.task_cut:
            self.warn("task_cut", f"{_TASK_CUT} {where}")
        message = f"Dropped a call ({call.drop_reason}): {call.message} {where}"
        if call.drop_reason == "misconfigured":
            self.warn(call.message, message, logging.ERROR)
        elif call.drop_reason:
            self.warn((call.drop_reason, call.status), message)


def _where(call: Call) -> str:
    if call.rollout_id:
        return f"[call {call.id}, rollout {call.rollout_id!r}]"
    return f"[call {call.id}]"


def _explained(note: Note, call: Call) -> str:
    limits = []
    if call.window:
        limits.append(f"a window of {call.window}")
    if call.prompt_cap:
        limits.append(f"a prompt cap of {call.prompt_cap}")
    tokens = call.prompt_tokens_original or "too many"
    if "count_is_lower_bound" in call.notes and call.prompt_tokens_original:
        tokens = f"at least {tokens}"
    return _NOTES[note].format(tokens=tokens, limit=" and ".join(limits))
