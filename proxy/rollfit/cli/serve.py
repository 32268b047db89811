"""`rollfit serve`: its flags are the fields of Settings."""

import argparse
import logging
from typing import Any, Literal, get_args, get_origin

from rollfit.settings import Settings, flag

_METAVARS = {
    "upstream": "URL",
    "otlp_endpoint": "URL",
    "tokenizer": "ID_OR_PATH",
    "chat_template": "FILE",
    "chat_template_kwargs": "JSON",
    "store": "FILE",
    "host": "HOST",
    "max_drop_rate": "F",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Every flag is also an environment variable: --max-model-len is ROLLFIT_MAX_MODEL_LEN. "
        "Give keys that way, since a command line is visible to other processes."
    )
    for name, field in Settings.model_fields.items():
        options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": field.description}
        default = field.default[0] if isinstance(field.default, list) else field.default
        if default not in (None, False):
            options["help"] += f" (default: {default})"
        if field.annotation is bool:
            options["action"] = "store_true"
        elif get_origin(field.annotation) is Literal:
            options["choices"] = get_args(field.annotation)
        else:
            by_suffix = {"key": "KEY", "timeout": "SECONDS"}.get(name.rpartition("_")[2], "N")
            options["metavar"] = _METAVARS.get(name, by_suffix)
            options["action"] = "append" if name == "upstream" else "store"
        parser.add_argument(flag(name), **options)


def run(args: argparse.Namespace) -> int:
    settings = Settings.load(**{k: v for k, v in vars(args).items() if k in Settings.model_fields})
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("rollfit").setLevel(logging.INFO)
    from rollfit.server.process import serve  # after the flags, so that a wrong one fails at once

    serve(settings)
    return 0
