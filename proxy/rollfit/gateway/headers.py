"""The headers that tell an agent what became of its call."""

from rollfit.core.drop import Drop
from rollfit.fitting.fit import Fitted
from rollfit.gateway.stages import Arrival, Prepared


def id_headers(arrival: Arrival) -> dict[str, str]:
    return dict.fromkeys(arrival.api.id_headers, arrival.id)


def outcome_headers(
    arrival: Arrival, prepared: Prepared | None, drop: Drop | None = None
) -> dict[str, str]:
    headers = id_headers(arrival)
    if drop:
        headers["x-rollfit-outcome"] = "dropped"
        headers["x-rollfit-drop-reason"] = drop.reason
        headers |= drop.error.headers
    elif prepared and isinstance(prepared.fit, Fitted):
        headers["x-rollfit-outcome"] = prepared.fit.outcome
    if prepared and prepared.forwarded_tokens:
        headers["x-rollfit-prompt-tokens"] = str(sum(prepared.forwarded_tokens))
    return headers
