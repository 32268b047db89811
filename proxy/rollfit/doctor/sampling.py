"""What upstream's logprobs and sampling defaults mean for the trainer. These checks never fail.

A trainer computes each token's logprob again, at its own temperature and over the whole vocabulary,
and weighs the token by the ratio to the recorded one. So the recorded one has to be that of the
distribution that was sampled, and that distribution has to be the trainer's.
"""

from typing import TypeVar

from rollfit.core.record import Choice
from rollfit.core.sampling import NEUTRAL
from rollfit.core.wire import Json
from rollfit.doctor.session import FailedCheckError, Finding, Session, Status
from rollfit.engines import sampler as measurements
from rollfit.engines.base import Wording
from rollfit.engines.sampler import PROMPT, CannotMeasureError, Measurement
from rollfit.prompts.pretrained import stated_defaults

T = TypeVar("T")

_PIN = """`rollfit serve --sampling '{"temperature": 1}'`"""
_HOW_TO_PIN = f"pin neutral sampling on each rollout or with {_PIN}"
_HARM = "The trainer's importance ratios would be wrong, and its gradient can vanish with no error."


class SamplerChecks:
    """Runs the measurements of engines/sampler.py through the gateway."""

    def __init__(self, session: Session, model: str) -> None:
        self._session = session
        self._model = model
        self._base_model: str | None = None  # as a record named it

    def base_model(self) -> str:
        return self._base_model or self._session.base_model(self._model)

    def measure(self, measurement: Measurement[T]) -> T:
        """Raises CannotMeasureError."""
        try:
            fields = next(measurement)
            while True:
                fields = measurement.send(self._sample(fields))
        except StopIteration as end:
            found: T = end.value
            return found

    def _sample(self, fields: Json) -> list[Choice]:
        body = {"model": self._model, "messages": [{"role": "user", "content": PROMPT}]}
        try:
            call = self._session.chat(body | fields)
        except FailedCheckError as error:
            raise CannotMeasureError(error.finding.message) from None
        self._base_model = call.base_model
        if call.is_drop:
            cause = (call.message or "")[:300].rstrip(".")
            raise CannotMeasureError(f"A call was dropped as {call.drop_reason}: {cause}.")
        return sorted(call.choices, key=lambda choice: choice.index)


def logprobs(sampler: SamplerChecks, status: Status, wording: Wording) -> Finding:
    remedy = wording.for_processed_logprobs
    try:
        kind = sampler.measure(measurements.logprobs())
    except CannotMeasureError as error:
        message = f"Whether they are raw or processed is not known. {error}"
        return Finding("warn", message, f"{remedy}, unless it has that already.")
    if kind == "logits":
        return Finding("warn", f"Some are above 0, so they are logits. {_HARM}", f"{remedy}.")
    if kind == "raw":
        return _raw(status, remedy)
    return _processed(status, wording)


def _raw(status: Status, remedy: str) -> Finding:
    raw = "Raw: they ignore a call's sampling"
    pin = status.sampling
    if pin is None:
        message = f"{raw}, so they are wrong whenever it is not neutral."
        return Finding("warn", message, f"{remedy}, or {_HOW_TO_PIN}.")
    if bent := _not_neutral(pin):
        message = f"{raw}, and the gateway pins {_listed(bent)}. {_HARM}"
        return Finding("warn", message, f"{remedy}, or {_HOW_TO_PIN}.")
    return Finding("ok", f"{raw}, which is right for the gateway's neutral pin.")


def _processed(status: Status, wording: Wording) -> Finding:
    processed = f"Processed: they follow {wording.processed_logprobs_follow}"
    pin = status.sampling
    if pin is None:
        return Finding("ok", f"{processed}, which must be the trainer's.")
    bent = _not_neutral(pin)
    temperature = bent.get("temperature", 1)
    if temperature > 0:  # which a trainer can divide its logits by
        bent.pop("temperature", None)
    if bent:
        message = f"{processed}, and the gateway pins {_listed(bent)}, which few trainers apply."
        return Finding("warn", f"{message} {_HARM}", "Pin only a temperature, above 0.")
    advice = f"The trainer must use the pinned temperature, {temperature:g}."
    return Finding("ok", f"{processed}. {advice}")


def defaults(sampler: SamplerChecks, status: Status, wording: Wording) -> Finding:
    try:
        measured = sampler.measure(measurements.compare_defaults({}))
    except CannotMeasureError as error:
        found = f"Not known. {error}"
        harm = "Unless they are neutral, the trainer's importance ratios would be wrong."
    else:
        evidence = f"they changed {measured.changed} of {measured.replies} seeded replies"
        if measured.is_same:
            return Finding("ok", f"Neutral: {evidence}.")
        found = f"Not neutral: {evidence}."
        harm = _HARM
    found += f" {_as_stated(sampler.base_model(), wording.title)}"
    if status.sampling is not None:
        return Finding("ok", f"{found} The gateway's pin keeps defaults from training calls.")
    message = f"{found} Defaults fill the fields that an agent leaves out. {harm}"
    remedy = f"Start {wording.title} with {wording.no_defaults_flag}"
    return Finding("warn", message, f"{remedy}, or {_HOW_TO_PIN}.")


def _as_stated(model: str, server: str) -> str:
    """The file names the values and proves nothing, since the server's flags override it."""
    stated = stated_defaults(model)
    if stated is None:
        return "The model's generation_config.json cannot be read on this machine."
    if bent := _not_neutral(stated):
        return f"The model's generation_config.json has {_listed(bent)}."
    return f"The model's generation_config.json is neutral, but {server}'s flags can override it."


def _not_neutral(fields: Json) -> Json:
    bent = {name: fields[name] for name in NEUTRAL if fields.get(name) not in (None, NEUTRAL[name])}
    if bent.get("top_k") == 0:  # like -1, it keeps every token
        del bent["top_k"]
    return bent


def _listed(fields: Json) -> str:
    return ", ".join(f"{name} {value}" for name, value in fields.items())
