"""The `rollfit` command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from rollfit import __version__
from rollfit.core.errors import RollfitError

_COMMANDS = {
    "serve": "run the gateway",
    "doctor": "check a live set-up before a run",
    "batch": "build a training batch from a store",
    "export": "write a store as JSON lines",
    "report": "summarise a store, in the terminal or as a page",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> NoReturn:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="rollfit", description="Fit, flag and record the calls of RL agents.")
    parser.add_argument("--version", action="version", version=f"rollfit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if arguments[:1] == [name]:  # only the chosen command pays for its imports
            module = importlib.import_module(f"rollfit.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run, reject=command.error)
    args, unknown = parser.parse_known_args(arguments)
    if unknown:  # without its value, which may be a key behind a mistyped flag
        args.reject(f"unknown argument {unknown[0].partition('=')[0]}")
    try:
        sys.exit(args.run(args))
    except RollfitError as error:
        sys.exit(f"rollfit {args.command}: {error}")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
