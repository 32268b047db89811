"""The public path of SkyRL's plug-in: `trainer.override_entrypoint=rollfit.training.skyrl`."""

from rollfit.training.trainers.skyrl.entry import main

__all__ = ["main"]
