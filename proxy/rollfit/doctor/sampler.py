"""Run the measurements of engines/sampler.py through the gateway."""

from typing import TypeVar

from rollfit.core.record import Choice
from rollfit.core.wire import Json
from rollfit.doctor.finding import FailedCheckError
from rollfit.doctor.session import Session
from rollfit.engines.sampler import PROMPT, CannotMeasureError, Measurement

T = TypeVar("T")


class Sampler:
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
