import subprocess
import tempfile
import urllib.error
from pathlib import Path

import pytest
import yaml

from tests.peers.deploy.replay import Image
from tests.support.servers import MODEL, ROOT, Server, fetch, free_port


@pytest.fixture(scope="module")
def image():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are closed to other users
        image = Image(Path(folder))
        image.build()
        yield image


def container(image, ready, **env):
    port = free_port()
    env = {**env, "ROLLFIT_HOST": "127.0.0.1", "ROLLFIT_PORT": str(port)}
    command = image.command(image.user, image.words("ENTRYPOINT") + image.words("CMD"), **env)
    return Server(command, port, ready=ready, cwd=image.path(image.declared["WORKDIR"]))


def healthy(image, server):
    check = image.command(image.user, image.words("HEALTHCHECK"), ROLLFIT_PORT=str(server.port))
    return subprocess.run(check, capture_output=True).returncode == 0


def test_it_is_small_and_has_no_torch(image):
    files = [file for file in Path(image.path("/opt")).rglob("*") if not file.is_symlink()]
    packages = {file.name for file in files if file.parent.name == "site-packages"}
    assert "rollfit" in packages
    assert not packages & {"torch", "vllm", "pip"}
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    print(f"/opt/rollfit holds {megabytes:.0f} MB")
    assert megabytes < 500


def test_it_is_healthy_before_vllm_is_up_and_shut_without_a_key(image):
    with container(image, "/health", ROLLFIT_UPSTREAM=f"http://127.0.0.1:{free_port()}") as server:
        assert image.uid != 0
        assert Path(f"/proc/{server.process.pid}").stat().st_uid == image.user != 0
        assert healthy(image, server)
        for path, statuses in {"/ready": [503], "/rollfit/calls": [401, 403]}.items():
            with pytest.raises(urllib.error.HTTPError) as refusal:
                fetch(server.url + path)
            assert refusal.value.code in statuses
    assert not healthy(image, server)


def test_it_serves_real_vllm_with_the_pods_settings_and_keeps_the_store(image, vllm_url):
    _, workload = yaml.safe_load_all((ROOT / "deploy/kubernetes/rollfit.yaml").read_text())
    (sidecar,) = workload["spec"]["template"]["spec"]["initContainers"]
    env = {item["name"]: item.get("value", "from-the-secret") for item in sidecar["env"]}
    env["ROLLFIT_UPSTREAM"] = vllm_url
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    with container(image, "/ready", **env) as server:
        reply = fetch(server.url + "/v1/chat/completions", body)
        for route in ("/is_paused", "/get_world_size"):  # two that come with weight updates
            assert fetch(vllm_url + route)
            for base in ("", "/v1", "/rollouts/a/v1"):
                with pytest.raises(urllib.error.HTTPError, match="404"):
                    fetch(server.url + base + route)
    with container(image, "/health", **env) as server:
        key = {"Authorization": "Bearer from-the-secret"}
        (call,) = fetch(server.url + "/rollfit/calls", headers=key)["calls"]
    assert call["prompt_token_ids"] == reply["prompt_token_ids"]
    assert (call["prompt_cap"], call["response_cap"]) == (4096, 512)
    assert call["counted_by"] == "local"
    volume = Path(image.path(image.declared["VOLUME"]))
    assert (volume / "rollfit.db").is_file()
    assert list(volume.glob("huggingface/**/tokenizer.json"))
