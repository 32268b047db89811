"""Count with a model's tokenizer, no further than its window makes useful."""

from functools import partial

from rollfit.core import abandoning
from rollfit.core.errors import UncountableError
from rollfit.core.request import Form
from rollfit.core.wire import Json
from rollfit.fitting.counts import Count
from rollfit.fitting.texts import Measure
from rollfit.gateway.models import Model
from rollfit.prompts.pieces import ANY_WINDOW


def count_locally(model: Model, form: Form, body: Json) -> Count | None:
    abandoning.check()
    counter = model.counter
    if counter is None:
        return None
    try:
        if form == "chat":
            return counter.count_chat(body, window_of(model))
        return counter.count_prompt(body["prompt"], body, window_of(model))
    except UncountableError:
        return None


def measure_of(model: Model) -> Measure | None:
    if counter := model.counter:
        return partial(counter.count_text, window=window_of(model))
    return None


def window_of(model: Model) -> int:
    return model.budget.window or ANY_WINDOW
