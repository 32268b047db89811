"""What is being evaluated: the model, the agent's code, and the options that shape a rollout.

Rollouts may be counted together only if all that is the same, so each records a digest of it.
"""

import contextlib
import hashlib
import inspect
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import msgspec

from rollfit.core.errors import ConfigError
from rollfit.core.wire import Json
from rollfit.settings import Settings
from rollfit.training import Client, keys
from rollfit.training.plugin import PluginOptions
from rollfit.training.plugin.plays import load_play

_SECONDS = 60
# These change where and how fast rollouts are played, or how they are scored afterwards.
_NEUTRAL_OPTIONS = {"run", "gateways", "store_dir", "serve", "host", "public_url", "concurrency"}
_NEUTRAL_OPTIONS |= {"retries", "tools", "batch", "failure_reward"}
_NEUTRAL_SETTINGS = {"upstream", "host", "port", "store", "max_store_bytes", "max_drop_rate"}
_NEUTRAL_SETTINGS |= {"api_key", "upstream_key", "admin_key", "max_in_flight", "otlp_endpoint"}
_GATEWAY_FACTS = ("weight_version", "max_prompt_tokens", "max_response_tokens", "truncate")


class Served(NamedTuple):
    """The model, as its servers or its gateways describe it."""

    model: str
    facts: Json  # what else tells it from another model of that name


class _Listed(msgspec.Struct):
    id: str
    root: str | None = None  # the folder or the hub id of its weights


class _Listing(msgspec.Struct):
    data: list[_Listed]


def served_by_upstream(settings: Settings, model: str | None) -> Served:
    """Asked directly, since the model decides which run goes on, and so which gateway to start."""
    url = f"{settings.upstream[0]}/v1/models"
    key = settings.upstream_key
    headers = {"authorization": f"Bearer {key.get_secret_value()}"} if key else {}
    try:
        reply = httpx.get(url, headers=headers, timeout=_SECONDS, trust_env=False)
    except httpx.RequestError as error:
        raise ConfigError(
            f"No server answers at {url} ({type(error).__name__}). Start vLLM and wait until it is "
            "up, or give its address as --upstream."
        ) from None
    if reply.status_code in (401, 403):
        raise ConfigError(f"{url} answers {reply.status_code}. Give its key in {keys.UPSTREAM}.")
    try:
        listed = msgspec.json.decode(reply.content, type=_Listing).data
    except msgspec.DecodeError:
        raise ConfigError(
            f"{url} answers {reply.status_code}, with no list of models. Give the address of vLLM "
            "or SGLang as --upstream."
        ) from None
    roots = {each.id: each.root or each.id for each in listed}
    name = _chosen(roots, model)
    return Served(name, {"root": roots[name], **settings.model_dump(exclude=_NEUTRAL_SETTINGS)})


def served_by_gateways(options: PluginOptions, model: str | None) -> Served:
    assert options.gateways is not None
    with Client(options.gateways, retry_seconds=5) as client:
        status = client.status()[client.urls[0]]
    names = {each["name"]: each["name"] for each in status["models"]}
    return Served(_chosen(names, model), {fact: status[fact] for fact in _GATEWAY_FACTS})


def _chosen(roots: Mapping[str, str], named: str | None) -> str:
    """Several names with one root are aliases of one model."""
    if not roots:
        raise ConfigError("The server lists no model. Wait until it is up, and try again.")
    if named is None and len(set(roots.values())) == 1:
        return next(iter(roots))
    if named is None or named not in roots:
        raise ConfigError(f"Give --model one of the server's: {', '.join(map(repr, roots))}.")
    return named


def code_digest(play: str) -> str:
    """Load the play, and digest every module that this imports. Call it before any other load."""
    before = set(sys.modules)
    load_play(play)
    digest = hashlib.sha256()
    for name in sorted(sys.modules.keys() - before):
        # Not `getattr`, which would make a lazy module import all that it has.
        file = inspect.getattr_static(sys.modules[name], "__file__", None)
        if isinstance(file, str) and file.endswith(".py"):
            with contextlib.suppress(OSError):  # it may be in a zip file
                digest.update(Path(file).read_bytes())
    return digest.hexdigest()


def setup_digest(
    served: Served, code: str, options: PluginOptions, sampling: Mapping[str, Any]
) -> str:
    given = msgspec.structs.asdict(options)
    shaping = {name: value for name, value in given.items() if name not in _NEUTRAL_OPTIONS}
    return digest_of([served, code, shaping, sampling])


def digest_of(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
