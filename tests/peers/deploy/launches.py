"""What each file in deploy/ asks of rollfit's container, as flags of `podman run`.

A key that is not known here fails the tests, so that no setting goes untried in silence.
"""

import uuid
from dataclasses import dataclass

import yaml

from tests.support.servers import ROOT

ADMIN_KEY = "from-the-operator"


@dataclass
class Launch:
    """Containers that start from one of these share its volumes."""

    image: str
    flags: list
    env: dict
    grace_seconds: int


def by_compose(engine):
    service = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]["rollfit"]
    for key in ("build", "restart", "depends_on", "ports"):  # for Compose itself
        del service[key]

    shell = {
        "ROLLFIT_ADMIN_KEY": ADMIN_KEY,
        "ROLLFIT_MAX_PROMPT_TOKENS": "256",
        "ROLLFIT_MAX_RESPONSE_TOKENS": "64",
    }
    written = service.pop("environment")
    env = {name: value for name, value in written.items() if value is not None}
    env |= {name: value for name, value in shell.items() if name in written}

    project = uuid.uuid4().hex
    flags = [f"--volume={project}_{volume}" for volume in service.pop("volumes", [])]
    flags += [f"--tmpfs={path}" for path in service.pop("tmpfs", [])]
    flags += [f"--cap-drop={name}" for name in service.pop("cap_drop", [])]
    flags += [f"--security-opt={option}" for option in service.pop("security_opt", [])]
    flags += [f"--read-only={service.pop('read_only', False)}"]
    grace_seconds = int(service.pop("stop_grace_period").removesuffix("s"))
    image = service.pop("image")
    assert not service
    return Launch(image, flags, env, grace_seconds)


def by_kubernetes(engine):
    _, workload = yaml.safe_load_all((ROOT / "deploy/kubernetes/rollfit.yaml").read_text())
    pod = workload["spec"]["template"]["spec"]
    (sidecar,) = pod["initContainers"]
    probes = ("startupProbe", "livenessProbe", "readinessProbe")
    for key in ("name", "restartPolicy", "ports", *probes):  # for Kubernetes itself
        del sidecar[key]

    env = {item["name"]: item.get("value", ADMIN_KEY) for item in sidecar.pop("env")}
    flags = _security_flags(sidecar.pop("securityContext"))
    flags += [f"--memory={sidecar.pop('resources')['limits']['memory'].removesuffix('i')}"]

    # Unlike an engine's named volume, a claim takes neither owner nor files from the image.
    group = pod["securityContext"].get("fsGroup")
    claims = [claim["metadata"]["name"] for claim in workload["spec"]["volumeClaimTemplates"]]
    folders = {name: engine.folder("2775", group or 0) for name in claims}
    folders |= {item["name"]: engine.folder("777") for item in pod["volumes"] if "emptyDir" in item}
    for mount in sidecar.pop("volumeMounts"):
        flags.append(f"--volume={folders[mount.pop('name')]}:{mount.pop('mountPath')}")
        assert not mount
    if group:
        flags.append(f"--group-add={group}")

    image = sidecar.pop("image")
    assert not sidecar
    return Launch(image, flags, env, pod["terminationGracePeriodSeconds"])


def _security_flags(context):
    # The tests look at the user themselves, and podman applies its default profile unasked.
    assert context.pop("runAsNonRoot")
    assert context.pop("seccompProfile") == {"type": "RuntimeDefault"}
    flags = [f"--read-only={context.pop('readOnlyRootFilesystem', False)}"]
    capabilities = context.pop("capabilities", {})
    flags += [f"--cap-{verb}={name}" for verb, names in capabilities.items() for name in names]
    if not context.pop("allowPrivilegeEscalation", True):
        flags.append("--security-opt=no-new-privileges")
    assert not context
    return flags
