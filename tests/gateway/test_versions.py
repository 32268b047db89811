"""A client and a gateway that cannot work together say so in one sentence."""

import httpx
import pytest

from rollfit import __version__, versions
from rollfit.training import BatchOptions, Client, GatewayError
from tests.support.servers import fetch, free_port

OPTIONS = BatchOptions(max_prompt_tokens=8, max_response_tokens=8)


def test_the_gateway_refuses_a_client_of_another_release_and_serves_any_other_program(serve):
    agent = serve()
    refused = agent.post("/rollfit/pause", headers={versions.HEADER: "9.1.0"})
    assert refused.status_code == 412
    assert f"is rollfit 9.1.0 and its gateway is rollfit {__version__}" in refused.text
    patched = {versions.HEADER: f"{__version__.rpartition('.')[0]}.99"}
    assert agent.get("/rollfit/status", headers=patched).json()["paused"] is False

    as_0_2_sends = {"content-type": "application/json"}
    for route in ("packed", "rollouts", "calls", "status"):
        assert "rollfit 0.2 or older" in agent.get(f"/rollfit/{route}", headers=as_0_2_sends).text
    assert agent.get("/rollfit/rollouts", headers=as_0_2_sends | {"user-agent": "curl"}).is_success
    assert fetch(f"{agent.url}/rollfit/status")["version"] == __version__


@pytest.mark.parametrize(
    ("reply", "sentence"),
    [
        (httpx.Response(200, json={}, headers={versions.HEADER: "9.1.0"}), "is rollfit 9.1.0"),
        (httpx.Response(200, json={}), "an older gateway's"),
        (httpx.Response(404, json={"error": {"message": "No route."}}), "an older gateway's"),
        (httpx.Response(429, text="Slow down."), "429: Slow down"),
    ],
)
def test_the_client_refuses_a_gateway_of_another_release(respx_mock, reply, sentence):
    route = respx_mock.route().mock(reply)
    client = Client(f"127.0.0.1:{free_port()}")
    for request in (client.status, client.open, lambda: client.batch(1, OPTIONS)):
        with pytest.raises(GatewayError, match=sentence):
            request()
    assert route.calls.last.request.headers[versions.HEADER] == __version__
