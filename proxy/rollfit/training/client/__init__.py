"""The trainer's client for one gateway or many."""

from rollfit.training.client.addresses import roots
from rollfit.training.client.asynchronous import AsyncClient
from rollfit.training.client.opened import OpenedRollout
from rollfit.training.client.sync import Client

__all__ = ["AsyncClient", "Client", "OpenedRollout", "roots"]
