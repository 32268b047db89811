"""Have a prompt counted by a replica of its model."""

from rollfit.core.wire import Json
from rollfit.engines.base import CannotCountError
from rollfit.fitting.counts import Count
from rollfit.gateway import server_counts
from rollfit.gateway.models import Model
from rollfit.gateway.stages import Asked
from rollfit.upstream.answers import UpstreamError
from rollfit.upstream.client import Upstream
from rollfit.upstream.replicas import choose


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
