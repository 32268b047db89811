"""What the recorded sampling of a call does to the distribution that its tokens are drawn from."""

from typing import Literal

from rollfit.core.sampling import NEUTRAL
from rollfit.core.wire import Json

SamplingKind = Literal["neutral", "shaped", "greedy", "server_default"]


def shaping(sampling: Json) -> Json:
    """The fields that change the distribution. A top_k of 0 or -1 is off."""
    return {
        name: value
        for name, value in sampling.items()
        if name != "seed"
        and value != NEUTRAL.get(name, 0)
        and (name, value) != ("top_k", 0)
        and value not in ("{}", "[]")
    }


def kind_of(sampling: Json) -> SamplingKind:
    if sampling.get("temperature") == 0 or sampling.get("top_k") == 1:
        return "greedy"
    if "temperature" not in sampling:
        return "server_default"
    if shaping(sampling):
        return "shaped"
    return "neutral"
