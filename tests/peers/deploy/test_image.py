"""Build the Dockerfile, and run the image as Compose and Kubernetes would."""

import contextlib
import os
import re
import ssl
import subprocess
import urllib.error
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.peers.deploy.build import build_image, root_file_system, wheels
from tests.peers.deploy.engine import podman_program, running_engine
from tests.peers.deploy.launches import ADMIN_KEY, by_compose, by_kubernetes
from tests.support.servers import MODEL, environment, fake_vllm, fetch, free_port, wait_for

IMAGE = "rollfit:0.3.0"
ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
LONG_TEXT = "word " * 5000  # over either file's prompt cap


@pytest.fixture(scope="module")
def engine():
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda prepare: prepare(), [podman_program, root_file_system, wheels]))
    with running_engine() as engine:
        build_image(engine, IMAGE)
        yield engine


@pytest.fixture(params=[by_compose, by_kubernetes])
def launch(request, engine):
    return request.param(engine)


@pytest.fixture(scope="module")
def fake():
    with fake_vllm() as server:
        yield server


@pytest.fixture(scope="module")
def mounted_tokenizer(tmp_path_factory):
    """The flags of a container that has a tokenizer in a folder, and no hub."""
    folder = tmp_path_factory.mktemp("tokenizer")
    folder.chmod(0o755)
    script = "import sys, transformers as t; t.AutoTokenizer.from_pretrained(sys.argv[1])"
    script += ".save_pretrained(sys.argv[2])"
    subprocess.run([environment("dev") / "bin/python", "-c", script, MODEL, folder], check=True)
    variables = ["--env=ROLLFIT_TOKENIZER=/tokenizer", "--env=HF_HUB_OFFLINE=1"]
    return [f"--volume={folder}:/tokenizer:ro", *variables]


@contextlib.contextmanager
def gateway(engine, launch, upstream, *flags):
    """A container that is ready for calls. It shares the machine's network, so it gets loopback."""
    port = free_port()
    address = {"ROLLFIT_UPSTREAM": upstream, "ROLLFIT_HOST": "127.0.0.1", "ROLLFIT_PORT": port}
    variables = [f"--env={name}={value}" for name, value in (launch.env | address).items()]
    # Unlike Docker and Kubernetes, podman would add a writable /tmp and /run to a read-only root.
    flags = [*launch.flags, *flags, *variables, "--read-only-tmpfs=false", "--network=host"]
    flags.append(f"--stop-timeout={launch.grace_seconds}")
    with engine.container(launch.image, flags) as container:
        container.url = f"http://127.0.0.1:{port}"
        container.wait_until(lambda: status(container.url + "/ready") == 200)
        yield container


def way_to_the_hub():
    """This machine's settings for the model hub, and the authorities that it trusts."""
    names = re.compile(r"HF_ENDPOINT|HF_HUB_(DISABLE_XET|\w+_TIMEOUT)|(?i:(https?|no)_proxy)")
    flags = [f"--env={name}={value}" for name, value in os.environ.items() if names.fullmatch(name)]
    authorities = ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt"
    return [*flags, f"--volume={authorities}:/ca.crt:ro", "--env=SSL_CERT_FILE=/ca.crt"]


def status(url):
    try:
        fetch(url)
    except urllib.error.HTTPError as refusal:
        return refusal.code
    except OSError:
        return None
    return 200


def chat(url, text="Hi", role="user", **fields):
    body = {"model": MODEL, "messages": [{"role": role, "content": text}], "max_tokens": 2}
    return fetch(url + "/v1/chat/completions", body | fields, timeout=600)


def opened(container):
    """The root of a new rollout's base URL."""
    receipt = fetch(container.url + "/rollfit/rollouts", {}, headers=ADMIN)
    return f"{container.url}/rollouts/{receipt['rollout_id']}"


def records(container):
    return fetch(container.url + "/rollfit/calls", headers=ADMIN)["calls"]


def assert_is_confined(container):
    lines = container.exec("cat", "/proc/1/status").stdout.splitlines()
    process = {name: value.split() for name, value in (line.split(":", 1) for line in lines)}
    assert process["Name"] == ["rollfit"]
    assert process["Uid"] == process["Gid"] == ["10001"] * 4
    assert int(process["CapBnd"][0], 16) == 0
    assert process["NoNewPrivs"] == ["1"]
    # Any user could write there, if the root could be written.
    assert "Read-only file system" in container.exec("touch", "/var/tmp/a", check=False).stderr
    container.exec("touch", "/tmp/a")


def test_calls_go_through_it_and_its_store_outlives_it(engine, launch, vllm_url, mounted_tokenizer):
    cap = int(launch.env["ROLLFIT_MAX_PROMPT_TOKENS"])
    with gateway(engine, launch, vllm_url, *way_to_the_hub()) as first:
        assert_is_confined(first)
        first.wait_until(first.is_healthy)

        truncated = chat(opened(first), LONG_TEXT)
        assert cap / 2 < len(truncated["prompt_token_ids"]) <= cap
        placeholder = chat(opened(first), LONG_TEXT, role="system")  # which is never cut
        assert placeholder["rollfit"]["drop_reason"] == "prompt_too_long"
        assert placeholder["choices"][0]["token_ids"]

        wait_for(lambda: len(records(first)) == 2)
        metrics = fetch(first.url + "/metrics").splitlines()
        for outcome in ("truncated", "dropped"):
            labels = f'model_name="{MODEL}",outcome="{outcome}"'
            assert f"rollfit_requests_total{{{labels}}} 1.0" in metrics

        for route in ("/is_paused", "/get_world_size"):  # two that come with weight updates
            assert status(vllm_url + route) == 200
            for base in ("", "/v1", "/rollouts/a/v1"):
                assert status(first.url + base + route) == 404
        # Compose publishes the port on loopback alone. In a cluster, any pod reaches it.
        stranger = 200 if "ROLLFIT_ALLOW_ANYONE" in launch.env else 403
        assert status(first.url + "/v1/models") == stranger
        assert first.exec("stat", "--format=%a", "/data/rollfit.db").stdout == "600\n"
        assert first.stop() == 0
        assert not re.search("Read-only|Permission denied|Traceback", first.log)

    with gateway(engine, launch, vllm_url, *mounted_tokenizer) as second:
        chat(opened(second))
        wait_for(lambda: len(records(second)) == 3)
        calls = records(second)
        assert second.exec("find", "/data/huggingface", "-name", "tokenizer.json").stdout
        assert "prompt_too_long" in second.exec("rollfit", "report").stdout
    assert [call["outcome"] for call in calls] == ["truncated", "dropped", "passed"]
    assert calls[0]["prompt_token_ids"] == truncated["prompt_token_ids"]
    assert calls[0]["choices"][0]["token_ids"] == truncated["choices"][0]["token_ids"]
    assert calls[0]["response_cap"] == int(launch.env["ROLLFIT_MAX_RESPONSE_TOKENS"])
    assert [call["counted_by"] for call in calls] == ["local"] * 3


def test_a_stop_waits_for_the_call_in_flight(engine, launch, fake, mounted_tokenizer):
    held = {"fake": {"gather": 2, "text": "At last."}}  # until a second call joins it
    with (
        ThreadPoolExecutor() as pool,
        gateway(engine, launch, fake.url, *mounted_tokenizer) as first,
    ):
        reply = pool.submit(chat, opened(first), max_tokens=16, **held)
        first.wait_until(lambda: fetch(fake.url + "/fake/state")["running"])
        exit_code = pool.submit(first.stop)
        wait_for(lambda: status(first.url + "/health") != 200, timeout=120)
        assert not wait([reply], timeout=1).done
        chat(fake.url, **held)
        assert reply.result()["choices"][0]["message"]["content"] == "At last."
        assert exit_code.result() == 0
        assert "once 1 calls have ended" in first.log

    with gateway(engine, launch, fake.url, *mounted_tokenizer) as second:
        (call,) = records(second)
    assert (call["status"], call["choices"][0]["text"]) == (200, "At last.")


def test_a_drain_ends_before_the_engine_kills(launch):
    assert float(launch.env["ROLLFIT_DRAIN_TIMEOUT"]) <= launch.grace_seconds - 10


ASK = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1], 8100)
connection.request("GET", sys.argv[2], headers={"x-api-key": sys.argv[3]})
print(connection.getresponse().status)
"""


def test_with_no_setting_it_refuses_to_serve_every_address(engine):
    with engine.container(IMAGE, ["--network=none", "--read-only"]) as container:
        wait_for(lambda: not container.state["Running"], timeout=240)
        assert container.state["ExitCode"] == 1
        assert "ROLLFIT_REQUIRE_OPEN" in container.log


def test_it_is_healthy_before_vllm_is_up_and_makes_its_own_admin_key(engine):
    flags = ["--network=none", "--read-only", "--env=ROLLFIT_REQUIRE_OPEN=true"]
    with engine.container(IMAGE, flags) as container:

        def ask(host, path, key="none"):
            return int(container.exec("python", "-c", ASK, host, path, key).stdout)

        container.wait_until(container.is_healthy)
        assert ask("127.0.0.1", "/ready") == 503
        assert ask("127.0.0.1", "/rollfit/calls") == 401
        key = container.exec("rollfit", "key").stdout.strip()
        assert ask("127.0.0.1", "/rollfit/calls", key) == 200
        # A published port and a kubelet's probe both come in at another address than 127.0.0.1.
        assert ask("127.0.0.2", "/health") == 200


@pytest.fixture(scope="module")
def idle(engine):
    """A container of the image in which rollfit does not run."""
    flags = ["--network=none", "--interactive", "--entrypoint=cat"]
    with engine.container(IMAGE, flags) as container:
        yield container


def test_the_health_check_fails_when_nothing_answers(idle):
    assert not idle.is_healthy()
    assert idle.state["Health"]["Log"][-1]["ExitCode"] == 1


def test_it_is_small_and_has_no_torch(idle):
    packages = idle.exec("ls", "/opt/rollfit/lib/python3.11/site-packages").stdout.split()
    assert "rollfit" in packages
    assert not {"torch", "vllm", "pip"} & set(packages)
    size, _ = idle.exec("du", "--summarize", "--bytes", "/opt/rollfit").stdout.split()
    print(f"/opt/rollfit holds {int(size) / 1e6:.0f} MB")
    assert int(size) < 500e6
