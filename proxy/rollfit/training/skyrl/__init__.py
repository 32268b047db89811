"""SkyRL 0.5 trains a user's `play`, from its stock entry point.

    entry      the command line, and the experiment that SkyRL runs on Ray
    config     what rollfit takes from SkyRL's configuration
    refusals   the settings that would train wrongly
    generator  plays a batch of prompts
    rows       samples as SkyRL's step-wise rows
    trainers   SkyRL's two loops, with the gateways following their weights and steps

Given `trainer.override_entrypoint=rollfit.training.skyrl`, SkyRL calls this package's `main`.

The advantages are SkyRL's own. It reads them off each trajectory's last row, and copies them to
the others, so a rollout has one vote whatever its rows and their masks.
"""

from rollfit.training.skyrl.entry import main

__all__ = ["main"]
