"""Real SGLang, generating on the CPU."""

import sys
import uuid
from pathlib import Path

from tests.support.servers import MODEL, Server, fetch, free_port

WINDOW = 512
BARE_CACHE = 400
BARE_WINDOW = 397  # all that this cache can serve
ADMIN_KEY = "adm"
_ENV = {
    "PYTHONPATH": str(Path(__file__).with_name("no_gpu")),
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
}
_ON_A_CPU = (
    "--device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch "
    "--disable-overlap-schedule --skip-server-warmup --sleep-on-idle"
)


def sglang(model, *flags, env=None):
    port = free_port()
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model, *flags]
    command += ["--host", "127.0.0.1", "--port", port, *_ON_A_CPU.split()]
    command += ["--admin-api-key", ADMIN_KEY, "--enable-cache-report", "--context-length", WINDOW]
    return Server(command, port, ready="/server_info", env=(env or {}) | _ENV, timeout=900)


def control(url, route, **body):
    return fetch(f"{url}/{route}", body, headers={"authorization": f"Bearer {ADMIN_KEY}"})


def called(gateway, route="chat/completions", **body):
    """The response to a call in a rollout of its own, and that call's record."""
    rollout = uuid.uuid4().hex
    response = gateway.post(f"/rollouts/{rollout}/v1/{route}", json={"model": MODEL, **body})
    (call,) = gateway.calls(1, rollout_id=rollout)
    return response, call
