"""The trainer's side: a client for the gateways, and batches built from their records.

    client/      talks to the gateways
    samples/     turns finished rollouts into unpadded rows, with rewards, advantages and reasons
    layouts/     orders and pads samples
    trainers/    one module or folder for each trainer
    plugin/      what the trainers' plug-ins share
    cluster/     runs gateways, on this machine or on Ray

This needs only httpx, msgspec, numpy and tenacity. A module that is named after a trainer may
import that trainer, so none is imported here. Apart from `errors` and `options`, the modules at
this level only give public paths to what lives in those folders.
"""

from rollfit.core.errors import ConflictError, RollfitError
from rollfit.core.record import Call, Rollout
from rollfit.training import async_client, batch  # noqa: F401  (reachable as attributes)
from rollfit.training.client import AsyncClient, Client, OpenedRollout
from rollfit.training.errors import GatewayError, LogprobError, UntrainableError
from rollfit.training.layouts.padded import Batch, build_batch
from rollfit.training.options import BatchOptions, Conversation
from rollfit.training.samples import Sample, Samples, samples

__all__ = [
    "AsyncClient",
    "Batch",
    "BatchOptions",
    "Call",
    "Client",
    "ConflictError",
    "Conversation",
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
