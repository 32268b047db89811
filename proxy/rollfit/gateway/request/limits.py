"""What an opened rollout has used of its limits on calls and sampled tokens.

A cut prompt always fits, so no overflow ends an agent that loops. These limits do.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from rollfit.core.drop import DropError, own_drop
from rollfit.core.errors import HttpError
from rollfit.core.record import AGENT_FAULTS, Call, Mode, Opening

# A call that was dropped for any other reason is a server's fault, and uses nothing up.
_COUNTED_DROPS = AGENT_FAULTS | {"timeout", "disconnected"}


class Usage:
    """The policy's calls in one episode. A judge's do not count, so it can grade any rollout."""

    def __init__(self) -> None:
        self._ended = 0
        self._running: set[str] = set()  # by call id
        self._sampled_tokens = 0

    @property
    def is_calling(self) -> bool:
        return bool(self._running)

    @contextmanager
    def calling(self, call_id: str, mode: Mode, opening: Opening | None) -> Iterator[None]:
        """Count a call from its start, since calls may run in parallel. Raises DropError."""
        if opening and mode != "judge":
            self._check(opening)
            self._running.add(call_id)
        try:
            yield
        finally:
            self._running.discard(call_id)

    def add(self, call: Call) -> None:
        """Count a call that has ended."""
        self._running.discard(call.id)
        if call.mode == "judge" or (call.is_drop and call.drop_reason not in _COUNTED_DROPS):
            return
        self._ended += 1
        if not call.placeholder:
            self._sampled_tokens += call.reply_tokens

    def _check(self, opening: Opening) -> None:
        calls = self._ended + len(self._running)
        if opening.max_calls is not None and calls >= opening.max_calls:
            raise _over("max_calls", opening.max_calls)
        most_tokens = opening.max_sampled_tokens
        if most_tokens is not None and self._sampled_tokens >= most_tokens:
            raise _over("max_sampled_tokens", most_tokens)


def _over(limit: str, value: int) -> DropError:
    """The words must not sound like an overflow, on which a harness would compact and go on."""
    message = (
        f"This rollout has reached its {limit} of {value}, and takes no more calls of its agent. "
        f"End it, or raise {limit}."
    )
    return DropError(own_drop("over_limit", HttpError(400, message, code="rollout_over_limit")))
