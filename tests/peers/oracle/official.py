"""Official vLLM's renderer: a real server's validation, templating and tokenising, no model."""

import functools
import tempfile
from pathlib import Path

import httpx

from tests.support.servers import MODEL, Server, environment, free_port

# The wheel is built for CUDA. 0.20 looks for a device before it reads VLLM_TARGET_DEVICE.
LAUNCH = """
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform
vllm.platforms.current_platform = CpuPlatform()
from vllm.entrypoints.cli.main import main
main()
"""
ENV = {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "VLLM_HOST_IP": "127.0.0.1"}
ENDPOINTS = {"chat": "/v1/chat/completions/render", "completions": "/v1/completions/render"}


class Renderer(Server):
    def __init__(self, release, model=MODEL, *flags):
        port = free_port()
        command = [environment(f"oracle-{release}") / "bin/python", "-c", LAUNCH]
        command += ["launch", "render", model, "--host", "127.0.0.1", "--port", port]
        command += ["--max-model-len", 8192, "--trust-request-chat-template"]
        command += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", *flags]
        super().__init__(command, port, env=ENV, timeout=600, cwd=tempfile.gettempdir())
        # A new connection each time, because vLLM resets one after a template's 500.
        self._client = httpx.Client(base_url=self.url, headers={"connection": "close"}, timeout=120)

    @property
    def version(self):
        return self._client.get("/version").json()["version"]

    def ids(self, body, endpoint="chat"):
        """The prompt's token ids, or None if the server refuses the request."""
        reply = self._client.post(ENDPOINTS[endpoint], json=body)
        if reply.is_error:
            return None
        return (reply.json() if endpoint == "chat" else reply.json()[0])["token_ids"]

    def count(self, body, endpoint="chat"):
        ids = self.ids(body, endpoint)
        return None if ids is None else len(ids)

    def tokenize(self, body):
        reply = self._client.post("/tokenize", json=body)
        return None if reply.is_error else reply.json()["count"]


@functools.cache
def trl_templates(installed_in="oracle-0.36"):
    """Every model's template in the trl wheel, by name. trl's own variants for training are not."""
    (folder,) = environment(installed_in).glob("lib/*/site-packages/trl/chat_templates")
    files = sorted(Path(folder).glob("*.jinja"))
    return {file.stem: file.read_text() for file in files if "_training" not in file.stem}
