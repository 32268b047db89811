"""List the interface of whichever rollfit is on the path. interface.json is the release's:

    scripts/python -m tests.released.surface

writes it again from the released commit, which is needed only to list something more.
"""

import ast
import contextlib
import importlib
import inspect
import io
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

import rollfit
from rollfit.cli import main
from rollfit.settings import Settings
from rollfit.training import BatchOptions, Client, RollfitError
from rollfit.training.trl import rollout_rows
from tests.support import released, servers

FROZEN = Path(__file__).with_name("interface.json")

_COMMANDS = ["serve", "doctor", "batch", "export", "report"]
_IMPORTS = {
    "": "AsyncClient Batch BatchOptions Call Client ConflictError GatewayError RollfitError "
    "Rollout UntrainableError build_batch",
    ".async_client": "AsyncClient",
    ".batch": "Batch build_batch",
    ".client": "Client roots",
    ".errors": "GatewayError UntrainableError check_drop_rate REMEDIES",
    ".options": "BatchOptions CutReplies CutTasks finite",
    ".supervisor": "Launch Supervisor",
    ".trl": "recorded_reward rollout_rows",
    ".agl0": "Adapter logger",
    ".agl1": "Hooks logger",
    ".ray": "Gateways start_gateways",
    ".verl": "concat to_data_proto",
}
NEED_A_PEER = [f"rollfit.training.{name}" for name in ("agl0", "agl1", "ray", "verl")]
_PROTOCOLS = "__init__ __enter__ __exit__ __aenter__ __aexit__ __getitem__ __len__".split()  # noqa: SIM905


def run_command(*arguments):
    """All that `rollfit ARGUMENTS` prints, its parting message included."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            main(list(arguments))
        except SystemExit as ended:
            print(ended.code)
    return output.getvalue()


def flags(command):
    """Each flag's entry in --help. A flag that is only mentioned in another's entry has none."""
    entries = {}
    for entry in re.split(r"\n(?=[^\w\n]{1,6}(?:-\w, )?--\w)", run_command(command, "--help"))[1:]:
        names = re.match(r"\W*?((?:(?:-\w|--[\w-]+)[ ,/|]{0,3})+)", entry)[1]
        entries |= dict.fromkeys(re.findall(r"--[\w-]+", names), entry)
    return entries


def changes_settings(variable, value):
    others = {name: text for name, text in os.environ.items() if not name.startswith("ROLLFIT_")}
    with mock.patch.dict(os.environ, others, clear=True):
        default = Settings.load().model_dump()
        os.environ[variable] = value
        return Settings.load().model_dump() != default


def metrics(gateway):
    """Each family's type, and its labels with their values."""
    found = {}
    for family in text_string_to_metric_families(servers.fetch(f"{gateway}/metrics")):
        labels = {}
        for sample in family.samples:
            for label, value in sample.labels.items():
                labels.setdefault(label, set()).add(value)
        labels = {label: sorted(values) for label, values in labels.items()}
        found[family.name] = {"type": family.type, "labels": labels}
    return found


def keys(gateway):
    """The keys of a record on the wire, of the replies to a trainer, and of what it builds."""
    too_long = [{"role": "user", "content": "word " * 400}]
    body = {"model": servers.MODEL, "messages": too_long, "max_tokens": 8}
    servers.fetch(f"{gateway}/rollouts/keys/v1/chat/completions", body)
    finish = servers.fetch(f"{gateway}/rollfit/rollouts/keys/finish", {"reward": 1, "step": 77})
    page = servers.fetch(f"{gateway}/rollfit/rollouts?step=77")
    (rollout,) = page["rollouts"]
    (call,) = rollout["calls"]
    options = BatchOptions(max_prompt_tokens=256, max_response_tokens=8, cut_tasks="keep")
    with Client(gateway) as client:
        batch = client.batch(77, options)
        trl_rows = rollout_rows(client.rollouts(77), ["keys"], options)
    holders = {
        "rollout": rollout,
        "call": call,
        "choice": call["choices"][0],
        "cut": call["cut"],
        "timing": call["timing"],
        "page of rollouts": page,
        "page of calls": servers.fetch(f"{gateway}/rollfit/calls"),
        "finish": finish,
        "pause": servers.fetch(f"{gateway}/rollfit/pause", {}),
        "resume": servers.fetch(f"{gateway}/rollfit/resume", {}),
        "status": servers.fetch(f"{gateway}/rollfit/status"),
        "batch arrays": [f"{key}: {array.dtype.kind}" for key, array in batch.arrays.items()],
        "batch metrics": batch.metrics,
        "TRL's rows": trl_rows,
    }
    return {name: sorted(holder) for name, holder in holders.items()}


def signatures(module, name):
    """The parameters of a function, or of a class and its methods, as [name, kind, default]."""
    if module in NEED_A_PEER:
        return _read_signatures(module, name)
    thing = getattr(importlib.import_module(module), name)
    found = {}
    if inspect.isfunction(thing) or hasattr(thing, "__struct_fields__"):
        found[name] = _parameters(thing)
    if inspect.isclass(thing):
        for method, function in inspect.getmembers(thing, inspect.isfunction):
            if _is_public(method):
                found[f"{name}.{method}"] = _parameters(function)
    return found


def _is_public(method):
    return method in _PROTOCOLS or not method.startswith("_")


def _parameters(function):
    found = []
    for parameter in inspect.signature(function).parameters.values():
        default = None if parameter.default is parameter.empty else repr(parameter.default)
        found.append([parameter.name, parameter.kind.name, default])
    return found


def _read_signatures(module, name):
    """From the source, following re-exports: this environment cannot import the module."""
    path = Path(rollfit.__file__).parent.joinpath(*module.split(".")[1:])
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    for node in ast.parse(path.read_text()).body:
        match node:
            case ast.ImportFrom() if name in [alias.name for alias in node.names]:
                return _read_signatures(node.module, name)
            case ast.Assign(targets=[ast.Name(id=found)]) if found == name:
                return {}
            case ast.FunctionDef() if node.name == name:
                return {name: _read_parameters(node)}
            case ast.ClassDef() if node.name == name:
                methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
                methods = [method for method in methods if _is_public(method.name)]
                return {f"{name}.{method.name}": _read_parameters(method) for method in methods}
    raise AttributeError(f"{module} has no {name}")


def _read_parameters(function):
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return _parameters(eval(f"lambda {ast.unparse(function.args)}: None"))


def _choices(entry):
    listed = re.match(r"\s*--[\w-]+ \{(.*?)\}", entry)
    return listed[1].split(",") if listed else []


def _variables(serve_flags):
    """Each with a value that is valid and not its default."""
    guesses = ["4096", "2097152", "0.25", "true", '{"a": 1}']
    found = {}
    for field in Settings.model_fields:
        variable = f"ROLLFIT_{field.upper()}"
        values = serve_flags["--" + field.replace("_", "-")] or guesses
        for value in ["http://127.0.0.1:1"] if field == "upstream" else values:
            with contextlib.suppress(RollfitError):
                if variable not in found and changes_settings(variable, value):
                    found[variable] = value
        assert variable in found
    return found


def _routes():
    from rollfit.server import control, ops, paths

    routes = [
        f"{method} {route.path}".replace("{rollout_id:path}", "r")
        for route in ops.router.routes + control.router.routes
        for method in route.methods
    ]
    bases = ["/v1", "/rollouts/r/v1", "/rollouts/r/attempts/a/v1"]
    bases += ["/rollout/r/attempt/a", "/rollout/r/attempt/a/v1"]
    bases += [f"/proxy/rollout/r/attempt/a/mode/{mode}/openai/v1" for mode in ("train", "val")]
    posts = ["chat/completions", "completions", "responses", "messages", "messages/count_tokens"]
    for_agents = [f"POST {base}/{name}" for base in bases for name in posts]
    for_agents += [f"GET {base}/models" for base in bases]
    for_agents += ["POST /api/rollouts/r/attempt/a/events"]
    assert all(paths.match(route.split()[1]) for route in for_agents)
    return routes + for_agents


def _describe(gateway):
    commands = {
        command: {flag: _choices(entry) for flag, entry in flags(command).items()}
        for command in _COMMANDS
    }
    imports = {f"rollfit.training{module}": names.split() for module, names in _IMPORTS.items()}
    return {
        "flags": commands,
        "variables": _variables(commands["serve"]),
        "routes": _routes(),
        "keys": keys(gateway),
        "metrics": metrics(gateway),
        "imports": {
            module: {name: signatures(module, name) for name in names}
            for module, names in imports.items()
        },
    }


def _freeze():
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.fake_vllm() as upstream,
        released.rollfit(upstream.url, Path(folder, "rollfit.db")) as gateway,
    ):
        described = released.python("-m", "tests.released.surface", gateway.url)
    text = json.dumps(json.loads(described), indent=1)
    # One line for each parameter.
    text = re.sub(r'\[\s+("\w+",)\s+("[A-Z_]+",)\s+(.*)\s+\]', r"[\1 \2 \3]", text)
    FROZEN.write_text(text + "\n")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(_describe(sys.argv[1])))
    else:
        _freeze()
