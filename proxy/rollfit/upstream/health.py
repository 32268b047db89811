"""Whether a replica generates. Only calls show it: one whose engine hangs still lists models."""

import logging
import math
import time

from rollfit.upstream.patience import Backoff

_logger = logging.getLogger("rollfit")

_STRIKES = 2  # one error alone is no reason to give up a prefix cache
_TRIAL_SECONDS = (1, 60)
_SHORTEST_WAIT = 1  # a client that leaves sooner says nothing of the replica
_QUIET_SECONDS = 60  # between two warnings of one replica


class Health:
    """Two failed calls in a row make a replica *failing*. A sample makes it well again.

    While it is failing, the gateway now and then asks it for one token of its own: a *trial*.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._strikes = 0  # failures in a row
        self._last_output = -math.inf
        self._call_seconds = 0.0  # how long its latest sample took
        self._last_warning = -math.inf
        self._has_warned = False
        self._trials = Backoff(*_TRIAL_SECONDS)
        self._is_on_trial = False
        self.is_hung = False  # it gave no token to a trial, and has given none since
        self.waiting: list[str | None] = []  # the rollout of each call that is on it

    @property
    def is_failing(self) -> bool:
        return self._strikes >= _STRIKES

    def gave_output_since(self, moment: float) -> bool:
        return self._last_output >= moment

    def gave_output(self) -> None:
        self._last_output = time.monotonic()
        self.is_hung = False

    def served(self, seconds: float) -> None:
        self.gave_output()
        self._call_seconds = seconds
        if self._strikes:
            self._strikes = 0
            self._trials.reset()
            self._say_recovered()

    def failed(self, how: str, strikes: int = 1) -> None:
        was_failing = self.is_failing
        self._strikes += strikes
        if self.is_failing and not was_failing:
            self._trials.put_off()
            self._say_failing(how)

    def timed_out(self, waited: float) -> None:
        """One timeout is enough to fail it, since a second would cost another rollout as long."""
        if self._was_silent(waited):
            self.failed("timed out", strikes=_STRIKES)

    def was_given_up(self, waited: float) -> None:
        """A client left. That counts only if an answer was overdue.

        A trainer that cancels its last rollouts also ends calls that have only just begun.
        """
        is_overdue = not self.gave_output_since(time.monotonic() - self._call_seconds)
        if is_overdue and waited >= _SHORTEST_WAIT and self._was_silent(waited):
            self.failed("had no answer when its client left")

    def begin_trial_if_silent(self, seconds: float) -> bool:
        """A long reply and a hung engine look the same, until another call is tried."""
        if self._is_on_trial or self.gave_output_since(time.monotonic() - seconds):
            return False
        self._is_on_trial = True
        return True

    def end_trial_of_silence(self, *, is_hung: bool) -> None:
        self._is_on_trial = False
        self.is_hung = is_hung

    def begin_trial(self) -> bool:
        """False if no trial is due."""
        if not self.is_failing or self._is_on_trial or not self._trials.is_due:
            return False
        self._is_on_trial = True
        return True

    def end_trial(self, *, passed: bool) -> None:
        self._is_on_trial = False
        if not self.is_failing:
            return
        if passed:  # one token proves little, so the next failure sends it back, and for longer
            self._strikes = _STRIKES - 1
            self._say_recovered()
        else:
            self._trials.put_off()

    def _was_silent(self, waited: float) -> bool:
        """On a replica that answers others meanwhile, a long wait is only a long reply."""
        return not self.gave_output_since(time.monotonic() - waited / 2)

    def _say_failing(self, how: str) -> None:
        if time.monotonic() - self._last_warning < _QUIET_SECONDS:
            return
        self._last_warning = time.monotonic()
        self._has_warned = True
        _logger.warning(
            "Upstream %s is failing: its latest call %s. Other replicas of its models, if there "
            "are any, get its calls until it generates again. See its log.",
            *(self._url, how),
        )

    def _say_recovered(self) -> None:
        if self._has_warned:
            self._has_warned = False
            _logger.info("Upstream %s generates again.", self._url)
