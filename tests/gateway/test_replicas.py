"""Several upstreams, and none."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.servers import free_port, wait_for


def placed(agent, rollouts):
    ids = [
        agent.chat(rollout=rollout).raise_for_status().headers["x-request-id"]
        for rollout in rollouts
    ]
    upstreams = {call["id"]: call["upstream"] for call in agent.calls()}
    return [upstreams[call] for call in ids]


def test_a_rollout_sticks_moves_while_its_replica_is_down_and_returns(serve, fake, other_fake):
    agent, rollouts = serve([fake.url, other_fake.url]), [f"r{n}" for n in range(24)]
    wait_for(lambda: agent.metric("rollfit_upstreams", state="up") == 2)
    home = placed(agent, rollouts)
    assert set(home) == {fake.url, other_fake.url}
    assert placed(agent, rollouts) == home == placed(serve([other_fake.url, fake.url]), rollouts)
    other_fake.configure(down=True)
    assert placed(agent, rollouts) == [fake.url] * 24
    assert agent.metric("rollfit_upstreams", state="down") == 1
    other_fake.configure(down=False)
    wait_for(lambda: agent.metric("rollfit_upstreams", state="up") == 2)
    assert placed(agent, rollouts) == home


def test_it_starts_before_upstream_and_replicas_are_replaced_at_run_time(serve, fake, other_fake):
    agent = serve(f"http://127.0.0.1:{free_port()}", ready=False)
    assert "no upstream answers" in agent.get("/ready").json()["reason"]
    assert (agent.chat().status_code, agent.call()["drop_reason"]) == (502, "upstream_error")

    other_fake.configure(max_model_len=128)
    for urls, window in (([fake.url], 256), ([fake.url, other_fake.url], 128)):
        listed = agent.put("/rollfit/upstreams", json={"upstreams": [f"{url}/v1" for url in urls]})
        assert listed.json() == {"upstreams": urls}
        assert (agent.chat().status_code, agent.calls()[-1]["window"]) == (200, window)
    assert agent.get("/ready").status_code == 200
    for bad in ([], ["ftp://127.0.0.1"], "http://127.0.0.1:1"):
        assert agent.put("/rollfit/upstreams", json={"upstreams": bad}).status_code == 400
    assert agent.get("/rollfit/upstreams").json() == {"upstreams": urls}


def test_a_pool_full_of_stale_connections_fails_no_call(serve, fake):
    agent = serve()
    list(ThreadPoolExecutor(8).map(lambda _: agent.chat(fake={"gather": 8}), range(8)))
    fake.configure(stale=True)
    assert [agent.chat().status_code for _ in range(4)] == [200] * 4
    assert agent.metric("rollfit_upstreams", state="up") == 1


def test_a_replica_with_a_dead_engine_is_avoided_though_it_lists_models(serve, fake, other_fake):
    agent = serve([fake.url, other_fake.url])
    wait_for(lambda: agent.metric("rollfit_upstreams", state="up") == 2)
    fake.configure(dead=True)
    statuses = [agent.chat().status_code for _ in range(4)]
    assert statuses == [500, 500, 200, 200]
    assert placed(agent, [f"r{n}" for n in range(8)]) == [other_fake.url] * 8
