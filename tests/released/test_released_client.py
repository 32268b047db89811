"""A trainer and its sidecars are upgraded apart, so the released client meets this gateway."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollfit.training import Batch, BatchOptions, Client, UntrainableError
from tests.support import released
from tests.support.clients import Agent
from tests.support.servers import made_key, wait_for

READ = """
import json, sys
from rollfit.training import BatchOptions, Client

client = Client(sys.argv[1], admin_key=sys.argv[2], retry_seconds=0)
batch = client.batch(5, BatchOptions(max_prompt_tokens=64, max_response_tokens=8))
print(json.dumps({
    "calls": [[call.status, call.drop_reason] for call in client.calls("refused")],
    "arrays": {key: array.tolist() for key, array in batch.arrays.items()},
    "metrics": batch.metrics,
}))
"""
PICKLE = """
import pickle, sys
from rollfit.core.record import Choice
from rollfit.training import *

options = BatchOptions(max_prompt_tokens=2, max_response_tokens=2, cut_replies="mask")
call = Call(id="c", prompt_token_ids=[5], choices=[Choice(token_ids=[6], logprobs=[-1.0])])
rollout = Rollout(rollout_id="r", reward=1.0, calls=[call])
client = Client(["http://127.0.0.1:1", "http://127.0.0.1:2"], admin_key="key", retry_seconds=3)
placed = [client.gateway(str(number)) for number in range(20)]
error = UntrainableError("Too many.", {"timeout": 2}, 3)
things = client, placed, options, rollout, build_batch([rollout], options), error
pickle.dump(things, sys.stdout.buffer)
"""


def test_the_helper_runs_the_released_source():
    found = released.python("-c", "import rollfit; print(rollfit.__file__)")
    assert found.decode().strip() == str(released.source() / "rollfit/__init__.py")


def test_what_the_release_pickled_loads():
    client, placed, options, rollout, batch, error = pickle.loads(released.python("-c", PICKLE))
    assert type(client) is Client
    assert client.admin_key == "key"
    assert [client.gateway(str(number)) for number in range(20)] == placed
    assert options == BatchOptions(max_prompt_tokens=2, max_response_tokens=2, cut_replies="mask")
    assert rollout.calls[0].choices[0].token_ids == [6]
    assert type(batch) is Batch
    assert batch["input_ids"].tolist() == [[0, 5, 6, 0]]
    assert type(error) is UntrainableError
    assert (error.counts, error.total) == ({"timeout": 2}, 3)


@pytest.mark.slow
def test_it_reads_calls_and_builds_a_batch_with_a_call_that_found_the_gateway_full(gateway):
    with Agent(gateway) as agent, Client(gateway) as client, ThreadPoolExecutor(1) as pool:
        client.pause()
        try:
            held = pool.submit(agent.chat, rollout="served")
            wait_for(lambda: agent.metric("rollfit_requests_in_flight") == 1)
            assert agent.chat(rollout="refused").status_code == 429
        finally:
            client.resume()
        sampled = held.result().json()["choices"][0]["token_ids"]
        client.finish("served", 1.0, group_id="task", step=5)
        client.finish("refused", 0.0, group_id="task", step=5)

    seen = json.loads(released.python("-c", READ, gateway, made_key(gateway)))
    assert seen["calls"] == [[429, "aborted"]]
    assert seen["arrays"]["rollout_id"] == ["served", "refused"]
    assert seen["arrays"]["drop_reason"] == ["", "aborted"]
    assert seen["arrays"]["responses"][0][: len(sampled)] == sampled
    assert seen["metrics"]["rollfit/dropped/aborted"] == 1
