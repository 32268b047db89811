"""Jinja, set up so that no value can be anything but text on a page."""

import jinja2

from rollfit.review import words


def environment(package: str, folder: str) -> jinja2.Environment:
    """With that folder's templates, and chart.html."""
    loaders = [jinja2.PackageLoader(package, folder), jinja2.PackageLoader("rollfit.review", "")]
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        finalize=_without_controls,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )


def _without_controls(value: object) -> object:
    """A direction mark would reorder the page's own words. Markup is a macro's, and has none."""
    if type(value) is str:
        return words.visible(value)
    return value
