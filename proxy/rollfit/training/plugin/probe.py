"""One call through a gateway, to refuse at start-up a server that would spoil every rollout."""

import httpx

from rollfit.core.errors import ConfigError
from rollfit.core.record import PROBE_METADATA
from rollfit.core.wire import Json
from rollfit.training import keys
from rollfit.training.client import Client
from rollfit.training.errors import GatewayError
from rollfit.training.plugin.options import Job, PluginOptions
from rollfit.training.samples.verdicts import remedy_for

_SECONDS = 600  # a server's first call may compile
_TOOL = {"type": "function", "function": {"name": "probe", "parameters": {"type": "object"}}}
_NO_TOOLS = "If your agent sends no tools, set rollfit's option tools to false."


def check_servers(client: Client, options: PluginOptions, job: Job) -> None:
    """Raise if a first call fails or has no token ids. The servers must be awake.

    It is made as a judge's call, so that the trainer's caps do not apply.
    """
    body: Json = {
        "model": job.model,
        "messages": [{"role": "user", "content": "Hello."}],
        "max_tokens": 1,
    }
    if options.tools:
        body["tools"] = [_TOOL]
    with client.rollout(mode="val", model=job.model, metadata=PROBE_METADATA) as rollout:
        reply = _post(f"{rollout.judge_url}/chat/completions", body, options)
    calls = client.calls(rollout.id, ids=False)
    if not calls:
        raise GatewayError(
            f"The gateway refused a first call with {reply.status_code}: {reply.text:.300} "
            "If it has --api-key, set ROLLFIT_API_KEY for the trainer."
        )
    call = calls[-1]
    if call.status in (401, 403):
        raise ConfigError(
            f"The server refused a first call with {call.status}. Give the gateways its key, in "
            f"{keys.UPSTREAM}."
        )
    if call.drop_reason is not None:
        remedy = f"To mend it, {remedy_for(call.drop_reason)}."
        if options.tools and call.drop_reason in ("misconfigured", "bad_request"):
            remedy = f"Start the server with a tool parser. {_NO_TOOLS}"
        raise ConfigError(
            f"A first call to {job.model!r} failed with {call.drop_reason}: {call.message} {remedy}"
        )
    if not all(choice.token_ids for choice in call.choices):
        raise ConfigError(f"The server gives no token ids: {remedy_for('ids_missing')}.")


def _post(url: str, body: Json, options: PluginOptions) -> httpx.Response:
    """Send only the gateway's own API key, since a gateway passes other keys on to the server."""
    headers = {}
    if key := options.serve.get("api_key") or keys.exported().get(keys.API):
        headers["authorization"] = f"Bearer {str(key).strip()}"
    try:
        return httpx.post(url, json=body, headers=headers, timeout=_SECONDS, trust_env=False)
    except httpx.RequestError as error:
        raise GatewayError(
            f"A first call through the gateway failed with {type(error).__name__}. Check that the "
            "trainer's servers are up and awake."
        ) from None
