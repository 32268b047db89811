"""The keys in the trainer's environment, and hiding those that agents must not see."""

import os

from rollfit import environment

ADMIN = "ROLLFIT_ADMIN_KEY"
API = "ROLLFIT_API_KEY"
UPSTREAM = "ROLLFIT_UPSTREAM_KEY"
VARIABLES = (ADMIN, API, UPSTREAM)

_hidden: dict[str, str] = {}


def hide_from_tools() -> None:
    """Move the trainer's own keys into memory, since an agent's tools inherit the environment."""
    for name in (ADMIN, UPSTREAM):
        if key := environment.variable(name):
            _hidden[name] = key
        os.environ.pop(name, None)


def exported() -> dict[str, str]:
    """The keys that the user exported, by their variables' names, including the hidden ones."""
    return _hidden | {name: key for name in VARIABLES if (key := environment.variable(name))}
