"""The gateways: how each starts on loopback, where its agents call, and how to see its records."""

import json
import os
import subprocess
from collections import Counter
from pathlib import Path

from benchmarks.apis import CHAT, Api
from benchmarks.load import Target
from benchmarks.model import NAME
from benchmarks.rollouts import Rollout
from rollfit.store.reader import Reader
from rollfit.training import Client
from tests.support import servers
from tests.support.servers import Server, environment, fetch, free_port


class UnfairRunError(Exception):
    """A gateway did not do the work that its figure would stand for."""


def run_job(module: str, job: dict[str, object]) -> dict[str, float]:
    """Run a module of this folder in a new process, which takes JSON and prints JSON."""
    command = [environment("dev") / "bin/python", "-m", f"benchmarks.{module}", json.dumps(job)]
    env = os.environ | {"PYTHONPATH": str(servers.ROOT / "proxy")}
    return json.loads(subprocess.check_output(command, env=env, cwd=servers.ROOT, timeout=600))


class Gateway:
    """One fresh process, not yet started, with its files in `folder`."""

    label: str
    pins: str  # its environment in requirements/
    path = "/v1/chat/completions"
    key: str | None = None
    recording_peer = False
    streams = True

    def __init__(self, upstream: str, folder: Path) -> None:
        self.upstream, self.folder, self.port = upstream, folder, free_port()
        self.target = Target(self.port, self.path, self.key)
        self.server = self._server()

    def _server(self) -> Server:
        raise NotImplementedError

    def _peer(self, program: str, *arguments: object, **options: object) -> Server:
        command = [environment(self.pins) / "bin" / program, *arguments]
        return Server(command, self.port, cwd=self.folder, **options)

    def announce(self, some: list[Rollout]) -> None:
        """Name the rollouts to come."""

    def recorded(self, rollout_id: str) -> int:
        """How many of a rollout's calls a recording peer holds."""
        raise NotImplementedError


class Rollfit(Gateway):
    label, pins = "rollfit", "dev"

    def __init__(
        self,
        upstream: str,
        folder: Path,
        *,
        window: int | None = None,
        api: Api = CHAT,
        opens: bool = False,
    ) -> None:
        """With a `window`, every measured call has to be truncated."""
        self.store, self._window = folder / "rollfit.db", window
        self._opens = opens
        super().__init__(upstream, folder)
        self.target = Target(self.port, f"/rollouts/{{id}}/v1/{api.route}", api=api)

    def _server(self) -> Server:
        flags = ["--max-model-len", self._window] if self._window else []
        return servers.rollfit(self.upstream, self.store, *flags, port=self.port)

    def announce(self, some: list[Rollout]) -> None:
        """As a plug-in does, which also pins the sampling and salts the prefix cache."""
        if not self._opens:
            return
        with Client(self.server.url) as client:
            client.resume(1)
            for each in some:
                client.open(each.id, group_id=each.group_id, step=1, sampling={"temperature": 1.0})

    def audit(self, rollout_ids: set[str], calls: int) -> None:
        """Raise unless the answered calls were all counted here, exactly, and recorded."""
        with Reader(self.store) as reader:
            records = [
                call
                for _, call in reader.calls(ids=False)
                if call.rollout_id in rollout_ids and not call.is_drop
            ]
        found = Counter((call.outcome, call.counted_by, *call.notes) for call in records)
        # No notes: no count differed from upstream's, and no ids or logprobs were missing.
        expected = ("truncated" if self._window else "passed", "local")
        if found.keys() != {expected} or found[expected] < calls:
            raise UnfairRunError(f"expected {calls} records like {expected}, found {found}")
        if self._opens and not all(call.sampling_pinned and call.cache_salt for call in records):
            raise UnfairRunError("a call was not held to its opened rollout")


class Rllm(Gateway):
    label, pins, path = "rllm, memory", "bench-rllm", "/sessions/{id}/v1/chat/completions"
    recording_peer = True
    store = ("--store", "memory")

    def _server(self) -> Server:
        flags = ["--host", "127.0.0.1", "--port", self.port, "--worker", f"{self.upstream}/v1"]
        return self._peer("rllm-model-gateway", *flags, "--log-level", "warning", *self.store)

    def recorded(self, rollout_id: str) -> int:
        return len(fetch(f"{self.server.url}/sessions/{rollout_id}/traces"))


class RllmSqlite(Rllm):
    label, store = "rllm, SQLite", ("--store", "sqlite", "--db-path", "traces.db")


class AgentLightning(Gateway):
    label, pins = "Agent Lightning", "bench-agl"
    path = "/proxy/rollout/{id}/attempt/0/mode/train/openai/v1/chat/completions"
    recording_peer, streams = True, False

    def _server(self) -> Server:
        settings = ["host=127.0.0.1", f"port={self.port}", f"default_proxy.model_name={NAME}"]
        return self._peer("agl-server", *settings, ready="/healthz")

    def announce(self, some: list[Rollout]) -> None:
        api = f"{self.server.url}/api"
        fetch(f"{api}/models", [{"model": NAME, "endpoint": f"{self.upstream}/v1"}])
        fetch(f"{api}/rollouts", [{"input": {}, "rollout_id": each.id} for each in some])

    def recorded(self, rollout_id: str) -> int:
        return len(fetch(f"{self.server.url}/api/rollouts/{rollout_id}/events"))


class LiteLlm(Gateway):
    label, pins, key = "LiteLLM", "bench-litellm", "sk-loopback-benchmark-only-0123456789"
    # Each of these is otherwise fetched from the internet.
    _LOCAL = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES"

    def _server(self) -> Server:
        route = {"model": f"hosted_vllm/{NAME}", "api_base": f"{self.upstream}/v1"}
        config = {
            "model_list": [{"model_name": NAME, "litellm_params": route}],
            "litellm_settings": {"telemetry": False},
            "general_settings": {"master_key": self.key},
        }
        (self.folder / "litellm.yaml").write_text(json.dumps(config))
        flags = ["--config", "litellm.yaml", "--host", "127.0.0.1", "--port", self.port]
        flags += ["--num_workers", 1, "--telemetry", "False"]
        env = {f"LITELLM_LOCAL_{name}": "True" for name in self._LOCAL.split()}
        return self._peer("litellm", *flags, ready="/health/liveliness", env=env, timeout=600)


class VllmRouter(Gateway):
    label, pins = "vllm-router", "bench-router"

    def _server(self) -> Server:
        flags = ["--host", "127.0.0.1", "--port", self.port, "--worker-urls", self.upstream]
        flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        return self._peer(
            "vllm-router", *flags, "--policy", "round_robin", "--log-level", "warning"
        )


GATEWAYS: dict[str, type[Gateway]] = {
    "rollfit": Rollfit,
    "rllm": Rllm,
    "rllm-sqlite": RllmSqlite,
    "agl": AgentLightning,
    "litellm": LiteLlm,
    "router": VllmRouter,
}
