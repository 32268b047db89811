"""What servers speak. Each kind has a folder, and nothing outside it knows that kind's habits.

`base` says what the gateway needs from an engine. The other modules hold what kinds do alike:

    requests    asking for logprobs, and what a request's fields mean
    openai      reading replies and errors
    events      a plain reply as a stream
    routes      /v1/models and /tokenize
    templates   finding out how a model's prompts are rendered
    sampler     measuring from outside how a server samples
"""

from rollfit.engines.base import Engine
from rollfit.engines.sglang.engine import Sglang
from rollfit.engines.vllm.engine import Vllm

# Asked in order. vLLM comes last and takes any server, since a gateway may be hiding it.
ENGINES: tuple[type[Engine], ...] = (Sglang, Vllm)


def kind_of(listing: bytes, choice: str = "auto") -> type[Engine]:
    """The engine that the user chose, else the one that gave this answer to GET /v1/models."""
    if choice != "auto":
        return named(choice)
    return next(kind for kind in ENGINES if kind.recognises(listing))


def named(name: str) -> type[Engine]:
    """`auto`, and any other name that is not an engine's, gives vLLM."""
    return next((kind for kind in ENGINES if kind.name == name), Vllm)


def undiscovered(choice: str = "auto") -> Engine:
    """What upstream is taken for until it has answered."""
    return named(choice)()
