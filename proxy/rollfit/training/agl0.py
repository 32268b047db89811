"""The public path of the adapter for Agent Lightning 0.2 and 0.3."""

from rollfit.training.trainers.agl0.adapter import Adapter, logger

__all__ = ["Adapter", "logger"]
