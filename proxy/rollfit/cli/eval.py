"""`rollfit eval`: its flags are the plug-ins' options, the flags of `serve`, and a few more."""

import json
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, get_type_hints

import click
import msgspec

from rollfit.cli import flags
from rollfit.cli.files import allow_any_character
from rollfit.cli.serve import serve
from rollfit.core.sampling import checked_pin
from rollfit.evaluation import Request, as_text, evaluate
from rollfit.training.plugin import PluginOptions

_EPILOG = (
    "PLAY is your agent, as path/to/file.py:function or package.module:function. TASKS is a file "
    "of JSON Lines, JSON or Parquet. After Ctrl-C or a kill, the same command plays only what is "
    "missing. The flags from --upstream on are those of `rollfit serve`."
)
_OPTION_HELP = {
    "failure_reward": "for an agent that raises: a number, or none to leave it out (default: the "
    "lowest reward, or 0 if that is lower)",
    "run": "go on with this run, even if it has ended (default: a new one, unless the same eval "
    "was interrupted)",
    "gateways": "use running gateways, and start none; repeat it for several",
    "store_dir": "each run gets a folder here (default: under $TMPDIR, else /var/tmp)",
    "serve": "more flags of serve, such as its own timeout",
    "batch": "further batch options",
    "timeout": "seconds that one play may take",
    "concurrency": "most plays at once",
    "retries": "new plays after a fault that is not the policy's",
    "max_calls": "most calls of one rollout",
    "max_sampled_tokens": "most sampled tokens of one rollout",
    "host": "address on which the gateway listens",
    "public_url": "how a sandbox reaches the gateway",
    "tools": "check first that the server parses tool calls",
}
_METAVARS = {"gateways": "URL", "public_url": "URL", "store_dir": "FOLDER", "host": "HOST"}
_METAVARS |= {"serve": "JSON", "batch": "JSON", "run": "NAME", "failure_reward": "F"}
_READ_AS = {"gateways": list[str], "serve": str, "batch": str, "failure_reward": str}
# A server with no tool parser is no mistake here: the first call with tools shows whether it is.
_OPTION_DEFAULTS: dict[str, Any] = {"tools": False}
_SERVE_DEFAULTS = {"store_text": True, "require_open": True, "lean_replies": True}
_SERVE_HELP = {
    "port": "port to listen on (default: a free one)",
    "store": "the SQLite file for the records (default: in the run's folder)",
}
_OPTIONS = [field for field in msgspec.structs.fields(PluginOptions) if field.name != "play"]
_OPTION_NAMES = {field.name for field in _OPTIONS}


def _option_flags() -> Iterator[click.Parameter]:
    annotations = get_type_hints(PluginOptions) | _READ_AS
    for field in _OPTIONS:
        name = field.name
        summary = _OPTION_HELP.get(name, "as in a plug-in")
        default = None if field.default is msgspec.NODEFAULT else field.default
        if annotations[name] is bool:
            yield _switch(name, summary, _OPTION_DEFAULTS.get(name, bool(default)))
        else:
            metavar = _METAVARS.get(name)
            yield flags.for_field(name, annotations[name], default, summary, metavar=metavar)


def _serve_flags() -> Iterator[click.Parameter]:
    """Where an option or `--sampling` has a flag's name, `--serve` can still set that flag."""
    for flag in serve.params:
        assert isinstance(flag, click.Option) and flag.name and flag.help
        if flag.name in _SERVE_DEFAULTS:
            yield _switch(flag.name, flag.help, _SERVE_DEFAULTS[flag.name])
        elif flag.name in _SERVE_HELP:
            yield click.Option(flag.opts, metavar=flag.metavar, help=_SERVE_HELP[flag.name])
        elif flag.name not in {*_OPTION_NAMES, "sampling"}:
            yield flag


def _switch(name: str, summary: str, default: bool) -> click.Option:
    words = name.replace("_", "-")
    summary += f" (default: {'on' if default else 'off'})"
    return click.Option([f"--{words}/--no-{words}"], help=summary)


_OWN_FLAGS = [
    click.Argument(["play"]),
    click.Argument(["tasks"], type=Path),
    click.Option(
        ["-n"],
        type=click.IntRange(min=1),
        default=8,
        metavar="N",
        help="rollouts of each task (default: 8)",
    ),
    click.Option(
        ["--solved"],
        type=float,
        default=1.0,
        metavar="F",
        help="the least reward that counts as solved (default: 1)",
    ),
    click.Option(["--model"], metavar="NAME", help="if the server has several"),
    click.Option(
        ["--sampling"],
        default="{}",
        metavar="JSON",
        help='such as {"temperature": 0.7} (default: neutral, whatever the agent asks for)',
    ),
    click.Option(["--json", "as_json"], is_flag=True, help="print only the metrics, as JSON"),
]


@click.command(
    cls=flags.Command, params=[*_OWN_FLAGS, *_option_flags(), *_serve_flags()], epilog=_EPILOG
)
def eval(
    play: str,
    tasks: Path,
    n: int,
    solved: float,
    model: str | None,
    sampling: str,
    as_json: bool,
    **fields: Any,
) -> None:
    if not math.isfinite(solved):
        raise click.UsageError("--solved takes a finite number.")
    options = _options(flags.given(fields))
    request = Request(play, tasks, options, n, solved, model, _pin(sampling))
    sys.path.append(str(Path.cwd()))  # for package.module:function, as under `python -m`
    if as_json:
        with _own_stdout() as out:
            print(json.dumps(evaluate(request).figures.metrics(), indent=2), file=out)
    else:
        allow_any_character()
        print(as_text(evaluate(request)))


def _options(given: dict[str, Any]) -> dict[str, Any]:
    """The plug-in options that the flags stand for. The flags of `serve` go into `serve`."""
    options = _OPTION_DEFAULTS | {name: given[name] for name in given.keys() & _OPTION_NAMES}
    batch = options["batch"] = _json_object(options.get("batch", "{}"), "--batch")
    serve_flags = _json_object(options.get("serve", "{}"), "--serve")
    serve_flags |= {name: given[name] for name in given.keys() - _OPTION_NAMES}
    if "max_drop_rate" in serve_flags:  # a plug-in gives its batch's to the gateway
        batch["max_drop_rate"] = _number(serve_flags.pop("max_drop_rate"), "--max-drop-rate")
    if "gateways" not in options:
        serve_flags = _SERVE_DEFAULTS | serve_flags
    elif serve_flags:
        flag = "--" + min(serve_flags).replace("_", "-")
        raise click.UsageError(f"{flag} has no effect on --gateways, which are running already.")
    options["serve"] = serve_flags
    if (reward := options.get("failure_reward")) is not None:
        is_none = reward.lower() in ("none", "null")
        options["failure_reward"] = None if is_none else _number(reward, "--failure-reward")
    return options


def _number(text: str, flag: str) -> float:
    try:
        return float(text)
    except (TypeError, ValueError):
        raise click.UsageError(f"{flag} takes a number.") from None


def _json_object(text: str, flag: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(os.fsencode(text), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise click.UsageError(f"{flag} takes a JSON object: {error}.") from None


def _pin(text: str) -> dict[str, Any]:
    try:
        return {"temperature": 1.0} | checked_pin(_json_object(text, "--sampling"))
    except ValueError as error:
        raise click.UsageError(f"--sampling: {error}.") from None


def _own_stdout() -> TextIO:
    """From here on, whatever the agent and its tools print goes to standard error."""
    out = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return out
