"""The trainer's side: a client for the gateways, and batches built from their records.

This needs only httpx, msgspec and numpy. The modules named after a trainer import that trainer.
"""

from rollfit.core.errors import ConflictError, RollfitError
from rollfit.core.record import Call, Rollout
from rollfit.training.async_client import AsyncClient
from rollfit.training.batch import Batch, build_batch
from rollfit.training.client import Client
from rollfit.training.errors import GatewayError, UntrainableError
from rollfit.training.options import BatchOptions

__all__ = [
    "AsyncClient",
    "Batch",
    "BatchOptions",
    "Call",
    "Client",
    "ConflictError",
    "GatewayError",
    "RollfitError",
    "Rollout",
    "UntrainableError",
    "build_batch",
]
