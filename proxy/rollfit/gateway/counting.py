"""The two who can count a prompt: the local tokenizer, and the server."""

from rollfit.core.errors import UncountableError
from rollfit.core.request import Form
from rollfit.core.wire import Json
from rollfit.engines.base import CannotCountError
from rollfit.fitting.counts import Count
from rollfit.gateway import server_counts
from rollfit.gateway.models import Model
from rollfit.gateway.stages import Asked
from rollfit.prompts.local import LocalCounter
from rollfit.upstream.client import Upstream, UpstreamError
from rollfit.upstream.replicas import choose


def count_locally(counter: LocalCounter | None, form: Form, body: Json) -> int | None:
    if counter is None:
        return None
    try:
        if form == "chat":
            return counter.count_chat(body)
        return counter.count_prompt(body["prompt"], body)
    except UncountableError:
        return None


async def count_on_server(
    upstream: Upstream, asked: Asked, model: Model, body: Json
) -> Count | None:
    """None if the server will not count this. Raises UpstreamError if it fails."""
    replicas = [replica for replica in model.replicas if replica.counts]
    if not replicas:
        return None
    arrival = asked.arrival
    post = model.engine.encode_count(asked.request.with_body(body), arrival.headers)
    while replicas:
        replica = choose(replicas, arrival.identity.rollout_id)
        replicas.remove(replica)
        try:
            return await server_counts.count(upstream, replica, model.engine, post)
        except CannotCountError:
            continue
        except UpstreamError:
            # While the replica seems well, the request may be the cause, and would fail anywhere.
            if not replicas or (replica.up and replica.counts):
                raise
    return None
