"""The `rollfit` command.

Each subcommand is a module with a click command of the same name. However short, it has a file of
its own, so that only the chosen command pays for its imports. Three modules are no command:

    flags  how flags are read, and how a typed field becomes a flag
    files  the flags that name stores, and the writing of output
    npz    the file that `batch` writes
"""

import gc
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

import click

from rollfit import __version__
from rollfit.cli.flags import HELP_FLAGS
from rollfit.core.errors import RollfitError

_COMMANDS = {
    "eval": "play an agent on a file of tasks, with no trainer",
    "serve": "run the gateway",
    "doctor": "check a live set-up before a run",
    "check": "say what a plug-in does with a trainer's arguments",
    "key": "print a gateway's admin key",
    "batch": "build a training batch from a store",
    "export": "write a store as JSON lines",
    "show": "read a rollout in the terminal, list a step's, or search them",
    "view": "browse stores as local web pages",
    "report": "summarise a store, in the terminal or as a page",
}


def _imported(name: str) -> ModuleType:
    """Import with the garbage collector off.

    Modules never become garbage, and searching them for it would take a quarter of a short command.
    """
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


class _LazyGroup(click.Group):
    """Imports a command only once it is chosen."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = _imported(f"rollfit.cli.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        command.help = _COMMANDS[cmd_name]
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(cls=_LazyGroup, no_args_is_help=False)
@click.version_option(__version__, message="rollfit %(version)s")
def _rollfit() -> None:
    """Fit, flag and record the calls of RL agents."""


def main(argv: Sequence[str] | None = None) -> NoReturn:
    if argv is None:
        argv = sys.argv[1:]
    # click's own main() would report an error in several lines, and exit with 1 on a signal.
    context = click.Context(_rollfit, info_name="rollfit", help_option_names=HELP_FLAGS)
    try:
        with context:
            _rollfit.parse_args(context, list(argv))
            _rollfit.invoke(context)
    except click.exceptions.Exit as stop:
        sys.exit(stop.exit_code)
    except click.UsageError as error:
        name = _name(context)
        print(f"{name}: {error.format_message()} See `{name} --help`.", file=sys.stderr)
        sys.exit(2)
    except RollfitError as error:
        sys.exit(f"{_name(context)}: {error}")
    except BrokenPipeError:
        # Python flushes standard output once more as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)


def _name(context: click.Context) -> str:
    if context.invoked_subcommand:
        return f"rollfit {context.invoked_subcommand}"
    return "rollfit"
