"""Jinja for the report and the viewer, set up so that no value can become markup."""

import jinja2

from rollfit import __version__
from rollfit.review.display import words
from rollfit.review.display.step_summary import reason_tone


def template_environment(package: str, folder: str = "") -> jinja2.Environment:
    """It finds the templates in that folder of a package, and parts.html and style.css here."""
    own = jinja2.PackageLoader(package, folder)
    shared = jinja2.PackageLoader("rollfit.review.display", "")
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([own, shared]),
        autoescape=True,
        finalize=_without_controls,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {"words": words, "reason_tone": reason_tone, "version": __version__}
    environment.filters["commas"] = "{:,}".format
    return environment


def _without_controls(value: object) -> object:
    """Escape control characters, since a direction mark would reorder the page's own words.

    A macro's output is a subclass of `str`, and has been through here already.
    """
    if type(value) is str:
        return words.visible(value)
    return value
