"""The trainer's side: a client for the gateways, and batches built from their records.

    client/       talks to the gateways
    samples/      turns finished rollouts into unpadded rows, with rewards, advantages and reasons
    batch         pads samples into arrays; `logprobs` compares a trainer's with the server's
    options       BatchOptions; `errors` has the errors, and `keys` the keys in the environment
    files         fetches a row's images from its gateway or its store
    plugin/       what the plug-ins for verl, TRL and SkyRL share
    supervisor    keeps one gateway running; `launching` settles its flags, port and store
    ray           a supervised gateway on each node
    verl/, trl/, skyrl/, agl0/, agl1
                  one for each trainer; the last two share `agl_attempts`

Importing this package needs only cachetools, httpx, msgspec, numpy, Pillow and tenacity. A module
that is named after a trainer, or after Ray, may import it, so none of those is imported here.
"""

from rollfit.core.errors import ConflictError, RollfitError
from rollfit.core.record import Call, Rollout
from rollfit.training.batch import Batch, build_batch
from rollfit.training.client import AsyncClient, Client, OpenedRollout
from rollfit.training.errors import EnvironmentFault, GatewayError, LogprobError
from rollfit.training.options import BatchOptions, Conversation
from rollfit.training.samples import Sample, Samples, samples
from rollfit.training.samples.checks import UntrainableError

__all__ = [
    "AsyncClient",
    "Batch",
    "BatchOptions",
    "Call",
    "Client",
    "ConflictError",
    "Conversation",
    "EnvironmentFault",
    "GatewayError",
    "LogprobError",
    "OpenedRollout",
    "RollfitError",
    "Rollout",
    "Sample",
    "Samples",
    "UntrainableError",
    "build_batch",
    "samples",
]
