"""The public path of the hooks for Agent Lightning 1.0."""

from rollfit.training.trainers.agl1 import Hooks, logger

__all__ = ["Hooks", "logger"]
