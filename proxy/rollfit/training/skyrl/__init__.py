"""SkyRL 0.5 trains a user's `play`, from its stock entry point.

    settings    what becomes of each of SkyRL's settings
    refusals    the set-ups that would train wrongly
    check       judges a command line by those two, for a job and for `rollfit check skyrl`
    config      SkyRL's configuration, and what rollfit takes from it
    entry       the experiment that SkyRL runs on Ray
    generator   plays a batch of prompts, and keeps the groups until a step takes them
    rows        samples as SkyRL's step-wise rows
    images      the pixels of a step's rows
    advantages  SkyRL's own estimators, run on whole rollouts
    trainers    SkyRL's two loops, with the gateways following their weights and steps

The first three import no torch, so that a check takes seconds.
"""

__all__ = ["main"]


def main() -> None:
    """SkyRL calls this, given `trainer.override_entrypoint=rollfit.training.skyrl`."""
    from rollfit.training.skyrl.entry import start

    start()
