"""What all commands share: how their flags are read, and how a typed field becomes a flag."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import click
from click.core import ParameterSource

F = TypeVar("F", bound=Callable[..., Any])

HELP_FLAGS = ["-h", "--help"]

_NUMBERS = {int: "N", float: "F"}

gateway_url = click.option(
    "--url",
    envvar="ROLLFIT_URL",
    default="http://127.0.0.1:8100",
    metavar="URL",
    help="the gateway (default: $ROLLFIT_URL, else http://127.0.0.1:8100)",
)


class Command(click.Command):
    """A command whose errors quote no stray argument, since it may be a key."""

    allow_extra_args = True  # click's own refusal would quote them

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        self._require_values(ctx, args)
        if super().parse_args(ctx, args):
            ctx.fail("An argument belongs to no flag.")
        return []

    def _require_values(self, ctx: click.Context, args: list[str]) -> None:
        """Refuse a flag in place of a value.

        click takes whatever follows, so `--api-key $UNSET --store-text` would set a wrong key.
        """
        options = [param for param in self.params if isinstance(param, click.Option)]
        with_value = {option.opts[0] for option in options if not option.is_flag}
        for argument, following in pairwise(args):
            is_flag = following.startswith("--") or following in HELP_FLAGS
            if argument in with_value and is_flag:
                remedy = f"Write one that begins with -- as {argument}=VALUE."
                ctx.fail(f"Option '{argument}' requires an argument. {remedy}")


def tokenizer_flags(command: F) -> F:
    """For the commands that turn ids into text."""
    tokenizer = click.option(
        "--tokenizer",
        metavar="NAME",
        help="a hub id or a folder (default: the one the store names)",
    )
    trust = click.option(
        "--trust-remote-code", is_flag=True, help="run the code in the repository of --tokenizer"
    )
    return tokenizer(trust(command))


def for_field(
    name: str,
    annotation: object,
    default: object,
    summary: str,
    *,
    required: bool = False,
    metavar: str | None = None,
    parse_numbers: bool = True,
) -> click.Option:
    """The flag that sets a field, such as `--max-drop-rate F` for `max_drop_rate: float`.

    `default` only appears in the help. Pass on just the values that were `given`.
    """
    words = name.replace("_", "-")
    kind = _without_none(annotation)
    if annotation == bool | None:  # its default is neither
        return click.Option([f"--{words}/--no-{words}"], help=summary)
    if kind is bool and default:
        return click.Option([f"--no-{words}", name], is_flag=True, callback=_negated, help=summary)
    if kind is bool:
        return click.Option([f"--{words}"], is_flag=True, help=summary)

    if isinstance(default, list):
        default = ", ".join(default)
    if default is not None:
        summary += f" (default: {default})"

    parse: Any = str
    if get_origin(kind) is Literal:
        parse = click.Choice(get_args(kind))
    elif kind in _NUMBERS and parse_numbers:
        parse = kind
    return click.Option(
        [f"--{words}"],
        type=parse,
        required=required,
        multiple=get_origin(kind) is list,
        metavar=metavar or _NUMBERS.get(kind),
        help=summary,
    )


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values whose flags are on the command line."""
    source = click.get_current_context().get_parameter_source
    names = [name for name in values if source(name) is ParameterSource.COMMANDLINE]
    return {name: values[name] for name in names}


def _without_none(annotation: object) -> Any:
    if get_origin(annotation) in (Union, UnionType):
        return next(kind for kind in get_args(annotation) if kind is not NoneType)
    return annotation


def _negated(_context: click.Context, _flag: click.Parameter, value: bool) -> bool:
    return not value
