"""What servers speak. Each kind has a folder, and nothing outside it knows that kind's habits."""

from rollfit.engines.base import Engine
from rollfit.engines.vllm.engine import Vllm

# Asked in order. vLLM comes last and takes any server, since a gateway may be hiding it.
ENGINES: tuple[type[Engine], ...] = (Vllm,)


def kind_of(listing: bytes) -> type[Engine]:
    """The engine that gave this answer to GET /v1/models."""
    return next(kind for kind in ENGINES if kind.recognises(listing))


def undiscovered() -> Engine:
    """What upstream is taken for until it has answered."""
    return Vllm()
