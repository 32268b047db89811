"""Shorten messages by a cap on each of their texts, so that the largest lose the most."""

from collections.abc import Iterable
from itertools import pairwise

from rollfit.core.wire import Json
from rollfit.fitting import texts
from rollfit.fitting.exchanges import INSTRUCTION_ROLES, RESULT_ROLES, Outline
from rollfit.fitting.texts import FLOOR, Measure


def text_sizes(messages: Iterable[Json], measure: Measure) -> list[int]:
    """The size of each text that a cap would apply to."""
    sizes: list[int] = []
    for message in messages:
        if message.get("role") not in INSTRUCTION_ROLES:
            sizes.extend(map(measure, texts.texts(message)))
    return sizes


def cap_to_shed(sizes: list[int], excess: float) -> int:
    """The highest cap that takes `excess` off the sizes, though never one below the floor.

    To shed 500 from 600, 300 and 50, the cap is 200: the two largest lose 400 and 100.
    """
    largest_first = sorted(sizes, reverse=True)
    total = 0
    for capped, (size, next_size) in enumerate(pairwise([*largest_first, 0]), 1):
        total += size
        cap = int((total - excess) // capped)
        if cap >= next_size:
            return max(cap, FLOOR)
    return FLOOR


def cap_texts(message: Json, cap: int, measure: Measure) -> Json:
    """The message with no text over `cap` tokens. Instructions are never cut."""
    if message.get("role") in INSTRUCTION_ROLES:
        return message
    return texts.rewrite(message, lambda text: texts.shorten(text, cap, measure))


def cap_observations(
    outline: Outline, cap: int, measure: Measure, *, from_user: bool
) -> list[Json]:
    """The messages with each observation cut to `cap` tokens, over all of its texts.

    Those are the tool results. If there are none, `from_user` makes them the later user messages.
    """
    messages = list(outline.messages)
    positions = [at for at, message in enumerate(messages) if message.get("role") in RESULT_ROLES]
    if from_user and not positions:
        positions = outline.later_user_messages()
    for position in positions:
        messages[position] = _cap_observation(messages[position], cap, measure)
    return messages


def _cap_observation(message: Json, cap: int, measure: Measure) -> Json:
    if texts.size(message, measure) <= cap:
        return message
    sizes = text_sizes([message], measure)
    excess = sum(sizes) - cap
    return cap_texts(message, cap_to_shed(sizes, excess), measure)
