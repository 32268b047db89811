"""One run goes wrong in one way after another. The panels show each, and its alert begins."""

import re
import time

import pytest

from tests.gateway.test_token_in import Talk
from tests.peers.prometheus.scraping import QUERIES, panel_query, query, start_prometheus
from tests.support.clients import Agent, Fake
from tests.support.servers import MODEL, fake_vllm, rollfit, wait_for


class Run:
    def __init__(self, fake, gateway, agent, prometheus):
        self.fake, self.gateway, self.agent, self.prometheus = fake, gateway, agent, prometheus
        self.expected = set()

    def alerts(self):
        """Pending ones too. The rules' unit tests cover how long they wait."""
        found = query(self.prometheus, 'ALERTS{alertname!="RollfitDown"}')
        return {each["metric"]["alertname"].removeprefix("Rollfit") for each in found}

    def expect(self, *begun, ended=()):
        scraped_since = f"timestamp(rollfit_paused) > {time.time()}"
        wait_for(lambda: query(self.prometheus, scraped_since), 60)
        self.expected = self.expected.union(begun).difference(ended)
        try:
            wait_for(lambda: self.alerts() == self.expected, 60)
        except TimeoutError:
            assert self.alerts() == self.expected

    def shown(self, title):
        """The panel's values that are not zero, by their legend."""
        values = {}
        for series in panel_query(self.prometheus, title):
            legend = re.sub(r"{({\w+})}", r"\1", QUERIES[title]["legendFormat"])
            if value := float(series["value"][1]):
                values[legend.format(**series["metric"])] = value
        return values


@pytest.fixture
def run(tmp_path):
    with (
        fake_vllm("--version", "0.32.0", "--max-model-len", 2048) as upstream,
        rollfit(upstream.url, tmp_path / "s.db", "--token-in", "--long-pause", 1) as gateway,
        Agent(gateway.url) as agent,
        start_prometheus(tmp_path, gateway.url, upstream.url) as prometheus,
    ):
        # With two scrapes at zero, Prometheus extrapolates every counter alike.
        wait_for(lambda: query(prometheus, "count_over_time(rollfit_paused[10m]) > 1"), 90)
        yield Run(Fake(upstream), gateway, agent, prometheus)


def rewards_go_wrong(run):
    for number in range(110):
        run.agent.finish(f"zero-{number}", reward=0)
    for number in range(12):
        run.agent.finish(f"failed-{number}", mode="val")
    run.expect("RewardsAllZero", "RewardsMissing")
    run.agent.finish("good", reward=1, mode="val")
    run.agent.finish("won", reward=4)
    run.agent.finish("lost", reward=-60)
    run.expect(ended=["RewardsAllZero"])
    assert run.shown("Mean reward A") == pytest.approx({"train": -0.5, "val": 1})


def turns_go_wrong(run):
    talk = Talk(run.agent, temperature=0)
    for _ in range(12):
        talk.ask().answer()
    run.expect("GreedySampling")
    assert run.shown("Prefix breaks A").keys() == {"kept"}
    assert run.shown("Token-in A").keys() == {"extended"}
    for number in range(16):
        talk.messages[-2]["content"] = f"Edit {number}."
        talk.ask(temperature=0.7).answer()
    run.expect("UnpinnedSampling", "MixedSampling", "PrefixBreaks", "TokenInFallsBack")
    assert run.shown("Prefix breaks A").keys() == {"kept", "changed"}
    assert run.shown("Token-in B").keys() == {"rendered: first_turn", "rendered: reply_changed"}
    sampling = run.shown("Sampling of training calls A")
    assert sampling.keys() == {"greedy, pinned: false", "shaped, pinned: false"}


def counts_go_wrong(run):
    cards = [{"id": MODEL, "root": MODEL}, {"id": "private", "root": "/none"}]
    run.fake.configure(models=[card | {"max_model_len": 256} for card in cards])
    run.expect("CountedByServer")
    assert run.shown("Counted by the server A") == {"Counted by the server": 1}
    run.fake.configure(tokenize=False)
    run.agent.chat(model="private")
    run.expect("ModelUncounted", ended=["CountedByServer"])
    assert run.shown("Uncounted models A") == {"Uncounted models": 1}
    run.fake.reset()
    run.expect(ended=["ModelUncounted"])


def the_server_goes_wrong(run):
    run.fake.configure(dead=True)
    for _ in range(2):
        run.agent.chat()
    run.expect("UpstreamFailing")
    assert run.shown("Upstreams failing A") == {"Upstreams failing": 1}
    assert run.agent.get("/rollfit/status").json()["upstreams"][0]["failing"]
    run.fake.reset()
    run.agent.chat().raise_for_status()
    run.expect(ended=["UpstreamFailing"])


def a_pause_goes_wrong(run):
    assert run.shown("Long pauses A") == run.shown("Restarted servers A") == {}
    run.agent.post("/rollfit/pause")
    run.expect("LongPause")
    assert run.shown("Long pauses A") == {"Long pauses": 1}
    assert run.shown("Age of the pause A")[f"127.0.0.1:{run.gateway.port}"] >= 1
    run.agent.post("/rollfit/resume")
    run.fake.configure(started_at=time.time())
    run.expect("UpstreamRestarted", ended=["LongPause"])
    assert run.shown("Restarted servers A") == {"Restarted servers": 1}
    run.agent.post("/rollfit/resume")
    run.expect(ended=["UpstreamRestarted"])


def test_each_fault_shows_on_its_panel_and_begins_its_alert_and_no_other(run):
    rewards_go_wrong(run)
    turns_go_wrong(run)
    counts_go_wrong(run)
    the_server_goes_wrong(run)
    a_pause_goes_wrong(run)
