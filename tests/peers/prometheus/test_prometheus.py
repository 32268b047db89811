"""Real Prometheus scrapes a running rollfit and real vLLM, with the shipped files."""

import functools
import itertools
import math
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.operations import traffic
from tests.peers.programs import unpacked
from tests.peers.prometheus.scraping import (
    CONFIG,
    DASHBOARD,
    QUERIES,
    RULES,
    panel_query,
    query,
    start_prometheus,
)
from tests.support.servers import MODEL, fetch, wait_for

UNIT_TESTS = Path(__file__).with_name("alerts_test.yml")


def promtool(*arguments, text=None):
    command = [unpacked("promtool", "prometheus"), *arguments]
    subprocess.run(command, input=text, text=True, check=True)


def eventually(ask, *arguments):
    """A scrape that times out on a busy machine hides every series until the next one."""
    return wait_for(functools.partial(ask, *arguments))


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    store = tmp_path_factory.mktemp("gateway") / "rollfit.db"
    with traffic.gateway(store) as server:
        yield server


@pytest.fixture(scope="module")
def prometheus(gateway, vllm_url, tmp_path_factory):
    with start_prometheus(tmp_path_factory.mktemp("prometheus"), gateway.url, vllm_url) as server:
        wait_for(lambda: len(query(server, "up == 1")) == 2, 90)
        for number in range(8):
            traffic.rollout(gateway.url, number)
        for mode in ("train", "val"):
            fetch(f"{gateway.url}/rollfit/rollouts/{mode}/finish", {"reward": 1, "mode": mode})
        body = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}]}
        fetch(f"{vllm_url}/v1/chat/completions", body | {"max_tokens": 2}, timeout=300)
        wait_for(lambda: query(server, "increase(vllm:request_queue_time_seconds_count[10m]) > 0"))
        # Last, so that once it has been scraped, so has everything else.
        fetch(f"{gateway.url}/v1/chat/completions", body | {"fake": {"prompt_tokens": 1}})
        wait_for(lambda: query(server, "rollfit_count_mismatches_total > 0"))
        yield server


def test_promtool_passes_the_config_and_the_alerts_unit_tests():
    promtool("check", "config", CONFIG)
    promtool("test", "rules", UNIT_TESTS)
    cases = [
        c for t in yaml.safe_load(UNIT_TESTS.read_text())["tests"] for c in t["alert_rule_test"]
    ]
    assert {c["alertname"] for c in cases if c["exp_alerts"]} == {rule["alert"] for rule in RULES}


def test_promtool_passes_the_metrics(gateway, prometheus):
    promtool("check", "metrics", text=fetch(gateway.url + "/metrics"))


@pytest.mark.parametrize("title", QUERIES)
@pytest.mark.parametrize("selection", ["all", "one"])
def test_every_dashboard_query_returns_data(gateway, prometheus, title, selection):
    filters = (f"127.0.0.1:{gateway.port}", MODEL) if selection == "one" else ()
    series = eventually(panel_query, prometheus, title, *filters)
    assert all(math.isfinite(float(each["value"][1])) for each in series)
    for label in re.findall(r"{{(\w+)}}", QUERIES[title]["legendFormat"]):
        assert all(label in each["metric"] for each in series)


def test_the_dashboards_variables_have_values(prometheus):
    for variable in DASHBOARD["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert eventually(query, prometheus, f'{metric}{{{label}!=""}}')


def test_alerts_read_metrics_that_exist_and_a_real_mismatch_fires_one(prometheus):
    for rule in RULES:
        for selector in re.findall(r"\b(?:rollfit_\w+|up\b)(?:{.*?})?", rule["expr"]):
            assert eventually(query, prometheus, selector)
    # The traffic also has drops and cuts, whose alerts fire if a busy machine takes five minutes.
    at_once = "|".join(rule["alert"] for rule in RULES if "for" not in rule)
    firing = eventually(query, prometheus, f'ALERTS{{alertstate="firing",alertname=~"{at_once}"}}')
    assert [alert["metric"]["alertname"] for alert in firing] == ["RollfitCountMismatch"]


def test_panels_have_their_own_ids_and_places():
    panels = DASHBOARD["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    squares = [
        square
        for at in (panel["gridPos"] for panel in panels)
        for square in itertools.product(
            range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"])
        )
    ]
    assert len(set(squares)) == len(squares)
    assert max(x for x, _ in squares) == 23
