"""Fit a request to its budget: lower the reply's limit first, cut the prompt second, drop last.

Fitting needs exact counts but does no I/O. It yields each request that it wants counted, and is
sent the count, or TooMany if it is only known to be huge, or None if there is none to be had.
"""

from collections.abc import Callable

from rollfit.core.record import Task
from rollfit.core.request import Form
from rollfit.core.wire import Json
from rollfit.fitting.budget import Budget, ReplyLimit, Terms, Truncate
from rollfit.fitting.chat import fit_chat, fit_uncounted_chat
from rollfit.fitting.completions import fit_completions
from rollfit.fitting.counts import Count
from rollfit.fitting.images import MeasureImage, unmeasured
from rollfit.fitting.result import Counts, Fit, Fitted, Fitting, Unfit, clamp_reply
from rollfit.fitting.texts import Measure

__all__ = [
    "Counts",
    "Fit",
    "Fitted",
    "Fitting",
    "Truncate",
    "Unfit",
    "fit",
    "fit_uncounted",
    "run",
    "step",
]


def fit(
    body: Json,
    form: Form,
    budget: Budget,
    truncate: Truncate,
    measure: Measure | None,
    *,
    server_keeps: int | None = None,
    task: Task | None = None,
    measure_image: MeasureImage = unmeasured,
) -> Fitting:
    """Begin a fitting, for `step` or `run` to drive.

    `measure` estimates the tokens of a bare text; without it, characters choose the cut.
    `server_keeps` says that the server will itself cut each prompt to this many tokens.
    `task` is what `find_task` gave; without it, the task is whatever precedes the first reply.
    """
    if budget.compact:
        truncate = "off"
    limit = ReplyLimit.of(body, form, budget)
    terms = Terms(budget, limit, truncate, server_keeps)
    if form == "chat":
        return fit_chat(body, terms, measure, measure_image, task)
    return fit_completions(body, terms)


def fit_uncounted(
    body: Json, form: Form, budget: Budget, truncate: Truncate = "off", task: Task | None = None
) -> Fit:
    """Fit a request that nobody can count, to the response cap and to the limit on images."""
    limit = ReplyLimit.of(body, form, budget)
    terms = Terms(budget, limit, "off" if budget.compact else truncate, server_keeps=None)
    if form == "chat":
        return fit_uncounted_chat(body, terms, task)
    return clamp_reply(body, terms, counts=None)


def step(fitting: Fitting, count: Count | None) -> Json | Fit:
    """Send the last count (None to begin); get the next request to count, or the result."""
    try:
        return fitting.send(count)
    except StopIteration as stop:
        result: Fit = stop.value
        return result


def run(fitting: Fitting, count: Callable[[Json], Count | None]) -> Fit:
    """Drive a fitting with a counter that needs no await."""
    result = step(fitting, None)
    while isinstance(result, dict):
        result = step(fitting, count(result))
    return result
