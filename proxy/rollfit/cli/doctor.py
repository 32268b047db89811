"""`rollfit doctor`: check a live set-up before a run spends GPU hours on it."""

import argparse
import os
import ssl
from collections import Counter
from typing import get_args

import httpx

from rollfit.core.address import base_url
from rollfit.core.errors import ConfigError
from rollfit.core.record import Profile
from rollfit.doctor.checks import examine
from rollfit.doctor.session import Session
from rollfit.doctor.setup import Trainer
from rollfit.telemetry.log import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--url",
        default=os.environ.get("ROLLFIT_URL") or "http://127.0.0.1:8100",
        help="the gateway (default: $ROLLFIT_URL, else http://127.0.0.1:8100)",
    )
    add("--model", help="the model to call (default: the first one served)")
    add("--admin-key", metavar="KEY", help="default: $ROLLFIT_ADMIN_KEY")
    add("--api-key", metavar="KEY", help="the key that agents send (default: $ROLLFIT_API_KEY)")
    add("--no-tools", action="store_true", help="agents use no tools, so do not try any")
    add("--timeout", type=_positive, default=120, metavar="SECONDS", help="per call (default: 120)")
    add = parser.add_argument_group("the trainer's settings, to compare with").add_argument
    add("--trainer", choices=get_args(Profile))
    add("--max-prompt-tokens", type=_positive, metavar="N")
    add("--max-response-tokens", type=_positive, metavar="N")


def run(args: argparse.Namespace) -> int:
    trainer = Trainer(args.trainer, args.max_prompt_tokens, args.max_response_tokens)
    keys = _key(args.admin_key, "ROLLFIT_ADMIN_KEY"), _key(args.api_key, "ROLLFIT_API_KEY")
    levels: Counter[str] = Counter()
    # An HTTP_PROXY that is set for model downloads must not receive the keys.
    url, tls = _root(args.url), ssl.create_default_context()
    with httpx.Client(base_url=url, timeout=args.timeout, verify=tls, trust_env=False) as http:
        findings = examine(Session(http, *keys), args.model, trainer, tools=not args.no_tools)
        for name, (level, message, remedy) in findings:
            levels[level] += 1
            print(f"{level:<5} {name:<14} {printable(message)}", flush=True)
            if remedy:
                print(f"{'':<20} Remedy: {printable(remedy)}", flush=True)
    print(f"\n{levels['ok']} ok, {levels['warn']} warned, {levels['FAIL']} failed.")
    return 1 if levels["FAIL"] else 0


def _positive(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 10**9):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 999999999")
    return int(text)


def _key(flag: str | None, variable: str) -> str | None:
    key = (flag or os.environ.get(variable, "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"A key must be printable ASCII. Check {variable} and its flag.")
    return key or None


def _root(url: str) -> httpx.URL:
    try:
        return httpx.URL(base_url(url))
    except (ValueError, httpx.InvalidURL):
        raise ConfigError("--url must be rollfit's address, like http://127.0.0.1:8100.") from None
