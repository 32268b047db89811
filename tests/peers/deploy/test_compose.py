import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.peers.programs import cache, installed
from tests.peers.trainers.server import documented_server
from tests.support.servers import ROOT

DEPLOY = ROOT / "deploy"


@pytest.fixture(scope="module")
def compose():
    """The machine's `docker compose`, else conda-forge's, else Debian's. None needs an engine."""
    plugin = ["docker", "compose"]
    if shutil.which("docker") and not subprocess.run([*plugin, "version"]).returncode:
        return plugin
    if not shutil.which("micromamba"):
        return [installed("docker-compose", "docker-compose")]
    folder = cache() / "docker-compose"
    if not (folder / "bin/docker-compose").exists():
        create = ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge"]
        subprocess.run([*create, "docker-compose"], check=True)
    return [folder / "bin/docker-compose"]


def services(compose, *overrides, **variables):
    env = {"PATH": os.environ["PATH"], "HOME": str(Path.home()), **variables}
    files = [f"--file={DEPLOY / name}" for name in ("compose.yaml", *overrides)]
    command = [*compose, *files, "config"]
    return yaml.safe_load(subprocess.check_output(command, env=env))["services"]


def test_config_passes_with_no_variable_set(compose):
    found = services(compose)
    assert found.keys() == {"vllm", "rollfit", "prometheus", "grafana"}
    assert Path(found["rollfit"]["build"]["context"]) == ROOT
    assert found["rollfit"]["environment"].get("ROLLFIT_ADMIN_KEY") is None


def test_it_serves_anyone_only_on_a_port_that_is_published_on_loopback(compose):
    gateway = services(compose)["rollfit"]
    assert gateway["environment"]["ROLLFIT_ALLOW_ANYONE"] == "true"
    (port,) = gateway["ports"]
    assert "127.0.0.1" in str(port)


def test_vllm_stops_after_rollfit_which_does_not_wait_for_it_to_load(compose):
    dependencies = services(compose)["rollfit"]["depends_on"]
    assert dependencies["vllm"]["condition"] == "service_started"


def test_the_shell_chooses_the_model_and_the_caps(compose):
    found = services(compose, MODEL="org/model", ROLLFIT_MAX_PROMPT_TOKENS="2048")
    assert found["vllm"]["command"][0] == "org/model"
    assert found["rollfit"]["environment"]["ROLLFIT_MAX_PROMPT_TOKENS"] == "2048"


def test_weight_updates_give_vllm_all_that_trls_page_asks_for(compose):
    variables, flags = documented_server()
    vllm = services(compose, "compose.weight-updates.yaml")["vllm"]
    assert vllm["environment"].items() >= variables.items()
    assert set(vllm["command"]) >= set(flags)
    assert len(vllm["ports"]) == 1


def test_vllms_keyless_routes_are_off_or_out_of_the_default_network(compose):
    vllm = services(compose)["vllm"]
    assert "VLLM_SERVER_DEV_MODE" not in vllm["environment"]
    assert "ports" not in vllm

    found = services(compose, "compose.weight-updates.yaml")
    networks = {name: set(service.get("networks", ["default"])) for name, service in found.items()}
    assert "default" in networks["rollfit"] - networks["vllm"]
    neighbours = {name for name in found if networks[name] & networks["vllm"]}
    assert neighbours == {"vllm", "rollfit", "prometheus"}


def test_ports_are_published_on_loopback():
    files = [yaml.safe_load(file.read_text()) for file in DEPLOY.glob("compose*.yaml")]
    written = [service for file in files for service in file["services"].values()]
    ports = [port for service in written for port in service.get("ports", [])]
    assert [port.split(":")[0] for port in ports] == ["127.0.0.1"] * 4


def test_mounted_folders_exist():
    written = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values()
    mounts = [volume.split(":")[0] for service in written for volume in service["volumes"]]
    assert [(DEPLOY / mount).is_dir() for mount in mounts if mount[0] == "."] == [True] * 3


def test_grafana_is_pointed_at_the_mounted_dashboard_and_at_prometheus():
    def read(path):
        return yaml.safe_load((DEPLOY / path).read_text())

    grafana = read("compose.yaml")["services"]["grafana"]
    sources = {volume.split(":")[1]: volume.split(":")[0] for volume in grafana["volumes"]}
    (provider,) = read("grafana/provisioning/dashboards/rollfit.yaml")["providers"]
    home = Path(grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert str(home.parent) == provider["options"]["path"]
    assert (DEPLOY / sources[str(home.parent)] / home.name).is_file()
    (source,) = read("grafana/provisioning/datasources/prometheus.yaml")["datasources"]
    assert source["url"] == "http://prometheus:9090"
    interval = read("prometheus/prometheus.yml")["global"]["scrape_interval"]
    assert source["jsonData"]["timeInterval"] == interval
