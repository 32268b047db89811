"""The sizes from which a cut is chosen.

An estimate may be a little wrong, since every cut is then counted exactly. What it must not do is
change from turn to turn, because that would move the cut.
"""

import math
from functools import cache
from typing import NamedTuple

from rollfit.fitting import texts
from rollfit.fitting.caps import text_sizes
from rollfit.fitting.counts import Count, about
from rollfit.fitting.exchanges import RESULT_ROLES, Outline
from rollfit.fitting.images import MeasureImage, image_sizes
from rollfit.fitting.plan import ExchangeSize
from rollfit.fitting.texts import FLOOR, OMITTED, Measure

# A measured ratio is rounded up to a power of this. Wider steps are crossed less often, but
# overstate sizes by more, and so leave more of the window unused.
_RATIO_STEP = 1.15
# Each step reaches this far past its power. A good estimate has a ratio of about 1, which would
# otherwise lie on the edge of two steps and flip between them.
_RATIO_SLACK = 1.03
# A ratio of zero has no logarithm.
_LEAST_RATIO = 0.01

# Tokens per character, where there is no count to divide. Prose has about a quarter; this leans
# toward code and JSON, which are denser.
_ASSUMED_DENSITY = 1 / 3

# The overhead is what a template puts around each message: a role, an end mark and line breaks.
USUAL_OVERHEAD = 8
# More than this is something that only the first exchange has, such as a sound.
_MOST_OVERHEAD = 64

# A guess for a sound or a video. Were they free, old ones would be spared for ever.
_MEDIA_SIZE = 256


def steady_ratio(ratio: float) -> float:
    """Round a ratio to a step, so that one which drifts from turn to turn stays put."""
    ratio = max(ratio, _LEAST_RATIO)
    steps = math.ceil(math.log(ratio / _RATIO_SLACK, _RATIO_STEP))
    return float(_RATIO_STEP**steps)


def tokens_per_unit(count: Count, length: int) -> float:
    """The density of a prompt of `length` characters or ids."""
    tokens = about(count)
    if tokens is None:
        return _ASSUMED_DENSITY
    return steady_ratio(tokens / max(length, 1))


def measure_by_characters(count: Count, characters: int) -> Measure:
    """Stands in for a tokenizer, given the count of a prompt with this many characters."""
    density = tokens_per_unit(count, characters)
    return lambda text: math.ceil(len(text) * density)


class Calibration(NamedTuple):
    """The counts of three prompts, from which the template's own tokens are learnt.

    The first two are exact and the same on every turn, so what is learnt from them never moves a
    cut. Each is None if it could not be counted.
    """

    opening: int | None
    with_first_exchange: int | None
    whole: int | None


class Estimates:
    """The sizes of the parts of one conversation, as its template would render them."""

    def __init__(
        self,
        outline: Outline,
        measure: Measure,
        measure_image: MeasureImage,
        calibration: Calibration,
    ) -> None:
        self._outline = outline
        self._measure = measure
        self._measure_image = measure_image
        self._marker_size = measure(OMITTED)
        # Cached: the exchange with the latest user message may be asked about at every cut.
        self._over_floor = cache(self._measure_over_floor)

        # The measured size of each message's own text.
        self.message_sizes = [texts.size(message, measure) for message in outline.messages]
        self._overhead = self._learn_overhead(calibration)
        opening = self._with_overhead(outline.opening) + sum(self._images(outline.opening))
        self.opening_size = calibration.opening or opening
        # Prompt tokens for each measured token of the history.
        self.scale = self._learn_scale(calibration)

    def exchange_size(self, exchange: range) -> ExchangeSize:
        result_saving = 0
        for position in exchange:
            if self._outline.messages[position].get("role") in RESULT_ROLES:
                result_saving += self.saving_if_omitted(position)
        images = self._images(exchange)
        image_savings = [max(0, size - self._marker_size) for size in images]
        markers = sum(images) - sum(image_savings)
        return ExchangeSize(
            total=self._with_overhead(exchange) * self.scale + markers,
            result_saving=result_saving * self.scale,
            # The scale is below 1 if the template hides reasoning. None hides a user's text.
            user_turns=self._user_turns_size(exchange) * max(1, self.scale),
            images=image_savings,
        )

    def demonstration_size(self, demonstration: range) -> int:
        """Not scaled, since the scale is learnt from the history, and this must not move."""
        size = self._text_size(demonstration) + sum(self._images(demonstration))
        return size + USUAL_OVERHEAD * len(demonstration)

    def saving_if_omitted(self, position: int) -> int:
        """The measured tokens saved by replacing this message's text with the marker."""
        return max(0, self.message_sizes[position] - self._marker_size)

    def exchange_text_sizes(self, index: int, with_users: bool) -> list[int]:
        """The measured size of each text of this exchange that may be shortened."""
        exchange = self._outline.exchanges[index]
        messages = self._outline.messages[exchange.start : exchange.stop]
        if not with_users:
            messages = [message for message in messages if message.get("role") != "user"]
        return text_sizes(messages, self._measure)

    def cuttable(self, indices: frozenset[int], with_users: bool) -> float:
        """The most that can come out of the texts of these exchanges."""
        return self.scale * sum(self._over_floor(index, with_users) for index in indices)

    def _measure_over_floor(self, index: int, with_users: bool) -> int:
        return sum(max(0, size - FLOOR) for size in self.exchange_text_sizes(index, with_users))

    def _user_turns_size(self, exchange: range) -> int:
        size = 0
        for position in self._outline.user_turns(exchange):
            message = self._outline.messages[position]
            size += self._overhead
            if message.get("role") == "user":
                size += self.message_sizes[position] + _MEDIA_SIZE * texts.other_media(message)
                # Its images would be gone, but without them a screenshot would pass for a note.
                size += sum(image_sizes([message], self._measure_image))
            else:
                size += self._marker_size
        return size

    def _images(self, positions: range) -> list[int]:
        messages = self._outline.messages[positions.start : positions.stop]
        return image_sizes(messages, self._measure_image)

    def _text_size(self, positions: range) -> int:
        return sum(self.message_sizes[positions.start : positions.stop])

    def _with_overhead(self, positions: range) -> int:
        return self._text_size(positions) + self._overhead * len(positions)

    def _learn_overhead(self, calibration: Calibration) -> int:
        """What the first exchange adds to the prompt beyond its text, per message."""
        if not calibration.opening or not calibration.with_first_exchange:
            return USUAL_OVERHEAD
        first = self._outline.exchanges[0]
        rendered = calibration.with_first_exchange - calibration.opening - sum(self._images(first))
        per_message = math.ceil((rendered - self._text_size(first)) / len(first))
        return min(max(per_message, 1), _MOST_OVERHEAD)

    def _learn_scale(self, calibration: Calibration) -> float:
        """Some templates leave out old reasoning or tool calls, and a sound has no text."""
        if not calibration.opening or not calibration.whole:
            return 1.0
        outline = self._outline
        if not outline.exchanges:
            return 1.0
        history = range(outline.opening.stop, len(outline.messages))
        estimated = self._with_overhead(history)
        rendered = calibration.whole - calibration.opening - sum(self._images(history))
        return steady_ratio(rendered / estimated)
