"""The public path of the client for asyncio."""

from rollfit.training.client.asynchronous import AsyncClient

__all__ = ["AsyncClient"]
