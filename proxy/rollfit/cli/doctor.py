"""`rollfit doctor`: check a live set-up before a run spends GPU hours on it."""

import os
import ssl
import sys
from collections import Counter

import click
import httpx

from rollfit.admin_key import find as find_admin_key
from rollfit.cli import flags
from rollfit.core.address import base_url
from rollfit.core.errors import ConfigError
from rollfit.core.profiles import PROFILES, ProfileName
from rollfit.doctor.checks import examine
from rollfit.doctor.session import Finding, Session
from rollfit.doctor.setup import Trainer
from rollfit.telemetry.log import printable


def _positive(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 10**9):
        raise click.BadParameter("must be a whole number from 1 to 999999999.")
    return int(text)


@click.command(cls=flags.Command)
@flags.gateway_url
@click.option("--model", metavar="MODEL", help="the model to call (default: the first one served)")
@click.option("--admin-key", metavar="KEY", help="default: what `rollfit key` prints")
@click.option(
    "--api-key", metavar="KEY", help="the key that agents send (default: $ROLLFIT_API_KEY)"
)
@click.option("--no-tools", is_flag=True, help="agents use no tools, so do not try any")
@click.option(
    "--timeout", type=_positive, default="120", metavar="SECONDS", help="per call (default: 120)"
)
@click.option("--trainer", type=click.Choice(list(PROFILES)), help="the trainer to compare with")
@click.option("--max-prompt-tokens", type=_positive, metavar="N", help="its limit on a prompt")
@click.option("--max-response-tokens", type=_positive, metavar="N", help="its limit on a reply")
def doctor(
    url: str,
    model: str | None,
    admin_key: str | None,
    api_key: str | None,
    no_tools: bool,
    timeout: int,
    trainer: ProfileName | None,
    max_prompt_tokens: int | None,
    max_response_tokens: int | None,
) -> None:
    admin_key = _key(admin_key, "ROLLFIT_ADMIN_KEY")
    api_key = _key(api_key, "ROLLFIT_API_KEY")
    expected = Trainer(trainer, max_prompt_tokens, max_response_tokens)
    levels: Counter[str] = Counter()
    with _client(url, timeout) as http:
        session = Session(http, admin_key or find_admin_key(str(http.base_url)), api_key)
        for check, finding in examine(session, model, expected, tools=not no_tools):
            levels[finding.level] += 1
            _show(check, finding)
    print(f"\n{levels['ok']} ok, {levels['warn']} warned, {levels['FAIL']} failed.")
    if levels["FAIL"]:
        sys.exit(1)


def _show(check: str, finding: Finding) -> None:
    print(f"{finding.level:<5} {check:<14} {printable(finding.message)}", flush=True)
    if finding.remedy:
        print(f"{'':<20} Remedy: {printable(finding.remedy)}", flush=True)


def _key(flag: str | None, variable: str) -> str | None:
    key = (flag or os.environ.get(variable, "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"A key must be printable ASCII. Check {variable} and its flag.")
    return key or None


def _client(url: str, timeout: int) -> httpx.Client:
    try:
        root = httpx.URL(base_url(url))
    except (ValueError, httpx.InvalidURL):
        raise ConfigError("--url must be rollfit's address, like http://127.0.0.1:8100.") from None
    return httpx.Client(
        base_url=root,
        timeout=timeout,
        verify=ssl.create_default_context(),
        trust_env=False,  # an HTTP_PROXY that is set for model downloads must not receive the keys
    )
