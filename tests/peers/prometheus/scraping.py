"""Real Prometheus on the shipped files, and the dashboard's queries as Grafana would send them."""

import json
import re
from urllib.parse import urlencode

import yaml

from tests.peers.programs import unpacked
from tests.support.servers import ROOT, Server, fetch, free_port

CONFIG = ROOT / "deploy/prometheus/prometheus.yml"
ALERTS = CONFIG.with_name("alerts.yml")
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/rollfit.json").read_text())
QUERIES = {
    f"{panel['title']} {target['refId']}": target
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}


def start_prometheus(folder, gateway_url, vllm_url):
    """The shipped configuration, but for its addresses and intervals."""
    port = free_port()
    config = CONFIG.read_text().replace("15s", "2s").replace("alerts.yml", str(ALERTS))
    for name, url in {"rollfit:8100": gateway_url, "vllm:8000": vllm_url}.items():
        config = config.replace(name, url.removeprefix("http://"))
    (folder / "prometheus.yml").write_text(config)
    command = [unpacked("prometheus", "prometheus"), f"--web.listen-address=127.0.0.1:{port}"]
    command += [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    return Server(command, port, ready="/-/ready")


def query(prometheus, expression):
    answer = fetch(f"{prometheus.url}/api/v1/query?{urlencode({'query': expression})}")
    return answer["data"]["result"]


def panel_query(prometheus, title, instance=".*", model=".*"):
    values = {"$instance": instance, "$model": model, "$__rate_interval": "10m", "$__range": "1h"}
    expression = re.sub(r"\$\w+", lambda found: values[found[0]], QUERIES[title]["expr"])
    return query(prometheus, expression)
