"""`rollfit check`: what a plug-in would do with a trainer's settings, before any GPU is booked."""

import importlib
import importlib.util

import click

from rollfit.core.errors import ConfigError


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("trainer", type=click.Choice(["verl", "skyrl"]))
@click.argument("arguments", nargs=-1, metavar="ARG...")
def check(trainer: str, arguments: tuple[str, ...]) -> None:
    if importlib.util.find_spec(trainer) is None:
        raise ConfigError(
            f"{trainer} is not installed here, and its own files say what its settings are. Run "
            "this in the environment that you train in."
        )
    importlib.import_module(f"rollfit.training.{trainer}.check").check(arguments)
    print("Nothing is refused.")
