"""Which version of the weights sampled which tokens of a reply.

A trainer pauses the gateway, stops its servers, loads weights, starts them, and resumes the
gateway. So the weights change at some unknown moment of the pause. Three things tell which tokens
came before it:

- An abort. All that the aborted send gave is from the old weights.
- The server, if it reports the stretches that its versions sampled.
- A stream's silence, while the server had suspended it:

      gateway    ------[ paused                     ]------
      tokens     o o o o o o                    n n n n n n

Tokens of which none of these tells have no version.
"""

from collections.abc import Sequence
from itertools import accumulate

from rollfit.core.record import Segment
from rollfit.core.reply import Generation
from rollfit.gateway.runs.gate import Gate
from rollfit.gateway.runs.weights import Version

_SILENCE_SECONDS = 0.25  # longer than the wait for a stream's next piece, and shorter than a load


class Timeline:
    """Follows one send. `earlier` are the segments of the reply that it goes on from."""

    def __init__(self, gate: Gate, earlier: Sequence[Segment]) -> None:
        self._gate = gate
        self._has_gone_on = bool(earlier)
        self._first = len(gate.versions) - 1  # the place there of the version that it began under
        self._current = self._first  # and of the one that is known to sample now
        self._pauses = gate.pauses  # when that became known
        self._segments = list(earlier)  # those that are settled
        self._tokens = 0  # that have come
        self._before_update = 0  # how many of them came before the weights could change
        self._silences: list[int] = []  # how many had come at each silence since

    @property
    def has_met_update(self) -> bool:
        return self._gate.left_calls_running or self._first < len(self._gate.versions) - 1

    def heard(self, tokens: int, waited: float) -> None:
        """A stream has grown to so many tokens, by a piece for which it waited so many seconds."""
        if not self._is_updating:
            self._before_update = tokens
        elif waited >= _SILENCE_SECONDS:
            self._silences.append(self._tokens)
        self._tokens = tokens
        if self._has_resumed and not self._gate.paused:
            self._settle_update(self._silences[-1] if self._silences else tokens)

    def segments(self, generation: Generation, *, is_aborted: bool) -> list[Segment]:
        """Those of one choice, when the send has ended."""
        tokens = len(generation.token_ids or ())
        if reported := self._as_reported(generation, is_aborted):
            return reported
        if self._is_updating and (self._has_resumed or not is_aborted):
            return self._through_update(tokens)
        return _extended(self._segments, tokens, self._gate.versions[self._current])

    @property
    def _has_resumed(self) -> bool:
        return self._current < len(self._gate.versions) - 1

    @property
    def _is_updating(self) -> bool:
        return self._gate.left_calls_running or self._has_resumed

    def _settle_update(self, new_from: int) -> None:
        self._segments = self._through_update(new_from)
        self._current = len(self._gate.versions) - 1
        self._pauses = self._gate.pauses
        self._before_update = self._tokens
        self._silences = []

    def _through_update(self, unsure_until: int) -> list[Segment]:
        """The old version's tokens, and then those that either side of the update may have."""
        old, *later = self._gate.versions[self._current :]
        old_until = self._silences[0] if self._silences else self._before_update
        if self._gate.pauses == self._pauses:  # so the weights may have been loaded at any time
            old_until, unsure_until = 0, max(unsure_until, self._tokens)
        kept_its_name = not self._gate.left_calls_running and all(each == old for each in later)
        segments = _extended(self._segments, min(old_until, unsure_until), old)
        return _extended(segments, unsure_until, old if kept_its_name else None)

    def _as_reported(self, generation: Generation, is_aborted: bool) -> list[Segment] | None:
        """A server has names of its own for versions, so its stretches are matched by their order.

        That is safe only if it reports as many as the trainer has had in force.
        """
        versions = self._gate.versions[self._first :]
        if self._gate.left_calls_running and not is_aborted:
            versions.append(None)  # the trainer has yet to name the one that it is loading
        stretches = generation.stretches
        is_whole = sum(stretches) == len(generation.token_ids or ())
        if self._has_gone_on or len(stretches) != len(versions) or not is_whole:
            return None
        segments: list[Segment] = []
        for end, version in zip(accumulate(stretches), versions, strict=True):
            segments = _extended(segments, end, version)
        return segments


def _extended(segments: list[Segment], until: int, version: Version) -> list[Segment]:
    """These segments, and the tokens after them up to `until` as that version's."""
    added = until - sum(segment.tokens for segment in segments)
    if added <= 0:
        return segments
    if segments and segments[-1].weight_version == version:
        return [*segments[:-1], Segment(segments[-1].tokens + added, version)]
    return [*segments, Segment(added, version)]
