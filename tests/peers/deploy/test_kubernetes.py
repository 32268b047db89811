import pytest
import yaml
from kubernetes_validate.utils import ValidationError, latest_version, validate

from tests.peers.trainers.server import documented_server
from tests.support.servers import ROOT

FOLDER = ROOT / "deploy/kubernetes"


@pytest.fixture
def manifests():
    texts = [file.read_text() for file in FOLDER.glob("*.yaml")]
    return {item["kind"]: item for text in texts for item in yaml.safe_load_all(text)}


@pytest.fixture
def pod(manifests):
    return manifests["StatefulSet"]["spec"]["template"]


@pytest.fixture
def sidecar(pod):
    (container,) = pod["spec"]["initContainers"]
    return container


@pytest.mark.parametrize("version", ["1.29", latest_version()])
def test_manifests_pass_kubernetes_validate(manifests, version):
    del manifests["PodMonitor"]  # the Prometheus Operator's kind, for which it has no schema
    assert manifests.keys() == {"Service", "StatefulSet", "NetworkPolicy", "ConfigMap"}
    for manifest in manifests.values():
        validate(manifest, version, strict=True)


def test_the_validator_sees_a_misspelt_field_of_the_sidecar(manifests, sidecar):
    sidecar["startUpProbe"] = sidecar.pop("startupProbe")
    version = latest_version()
    with pytest.raises(ValidationError, match="startUpProbe"):
        validate(manifests["StatefulSet"], version, strict=True)


def test_the_sidecar_is_native_and_only_its_readiness_waits_for_vllm(sidecar):
    assert sidecar["restartPolicy"] == "Always"
    paths = {name: probe["httpGet"]["path"] for name, probe in sidecar.items() if "Probe" in name}
    assert paths == {
        "startupProbe": "/health",
        "livenessProbe": "/health",
        "readinessProbe": "/ready",
    }


def test_the_admin_key_comes_from_a_secret_that_is_not_committed(manifests, sidecar):
    (key,) = [item for item in sidecar["env"] if item["name"] == "ROLLFIT_ADMIN_KEY"]
    assert key["valueFrom"].keys() == {"secretKeyRef"}
    assert "Secret" not in manifests


def test_the_service_and_the_scraping_find_the_pod_and_its_ports(manifests, pod, sidecar):
    containers = [sidecar, *pod["spec"]["containers"]]
    ports = {port["name"]: port["containerPort"] for c in containers for port in c["ports"]}
    service, monitor = manifests["Service"]["spec"], manifests["PodMonitor"]["spec"]
    assert service["selector"] == monitor["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert [ports[port["targetPort"]] for port in service["ports"]] == [8100]
    assert {endpoint["port"] for endpoint in monitor["podMetricsEndpoints"]} == ports.keys()
    assert pod["metadata"]["annotations"]["prometheus.io/port"] == str(ports["rollfit"])


def test_weight_updates_give_vllm_all_that_trls_page_asks_for(manifests, pod):
    variables, flags = documented_server()
    (vllm,) = pod["spec"]["containers"]
    (source,) = vllm["envFrom"]
    assert source["configMapRef"] == {**manifests["ConfigMap"]["metadata"], "optional": True}
    assert manifests["ConfigMap"]["data"] == variables
    assert set(vllm["args"]) >= set(flags)


def test_vllms_keyless_routes_come_only_after_the_policy():
    (file,) = [file for file in FOLDER.glob("*.yaml") if "DEV_MODE" in file.read_text()]
    kinds = [item["kind"] for item in yaml.safe_load_all(file.read_text())]
    assert kinds == ["NetworkPolicy", "ConfigMap"]


def admits(rule, labels, port):
    """Whether an ingress rule lets in a pod of the same namespace. An absent list admits all."""
    ports = [each["port"] for each in rule.get("ports", [{"port": port}])]
    peers = rule.get("from", [{"podSelector": {"matchLabels": {}}}])
    assert all(peer.keys() == {"podSelector"} for peer in peers)
    selectors = [peer["podSelector"]["matchLabels"] for peer in peers]
    return port in ports and any(each.items() <= labels.items() for each in selectors)


@pytest.mark.parametrize(
    ("labels", "reached"),
    [
        ({"app": "agent"}, {"rollfit"}),
        ({"app.kubernetes.io/name": "rollfit"}, {"rollfit", "vllm"}),
        ({"rollfit/trainer": "true"}, {"rollfit", "vllm", 40000}),
    ],
)
def test_the_policy_keeps_agents_from_vllm(manifests, pod, labels, reached):
    policy = manifests["NetworkPolicy"]["spec"]
    assert policy["podSelector"]["matchLabels"] == pod["metadata"]["labels"]
    assert policy["policyTypes"] == ["Ingress"]
    ports = {"rollfit", "vllm", 40000}
    rules = policy["ingress"]
    assert {port for port in ports for rule in rules if admits(rule, labels, port)} == reached
