"""`rollfit key`: the key that `Client` would send, for curl and for other machines."""

import os

import click

from rollfit import admin_key
from rollfit.cli import flags
from rollfit.core.address import base_url
from rollfit.core.errors import ConfigError


@click.command(cls=flags.Command)
@flags.gateway_url
def key(url: str) -> None:
    try:
        root = base_url(url)
    except ValueError as error:
        raise ConfigError(f"--url {error}.") from None
    found = os.environ.get("ROLLFIT_ADMIN_KEY", "").strip() or admin_key.find(root)
    if not found:
        raise ConfigError(
            f"this user has no key for {root}. Start `rollfit serve` there, or run this command "
            "on that gateway's machine, as its user."
        )
    print(found)
