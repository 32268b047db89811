"""What one long rollout's routed experts cost the wire, the store, the gateway and the trainer.

scripts/python -m benchmarks.experts
"""

import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import page, process, table
from benchmarks.gateways import UnfairRunError
from rollfit.training import BatchOptions, Client
from tests.support import servers
from tests.support.clients import Agent, Fake
from tests.support.words import assistant, user, w

_TURN_TOKENS = 800
_SHAPE = (48, 8)  # Qwen3-30B-A3B's layers, and its experts for each token
_WINDOW = 1 << 16
_OPTIONS = BatchOptions(max_prompt_tokens=_WINDOW, max_response_tokens=_WINDOW)
# The turns, whether the gateway has the flag, and whether the server has the middleware.
_RUNS = {
    "40 turns, routes off": (40, False, True),
    "4 turns": (4, True, True),
    "40 turns": (40, True, True),
    "40 turns, no middleware": (40, True, False),
}
_HEAD = ["Rollout", "Routes (MB)", "Sent by the server (MB)", "Store (MB)", "Gateway's CPU (s)"]
_HEAD += ["Gateway's peak (MB)", "`row.routed_experts` (s)"]


def play(agent: Agent, rollout: str, turns: int) -> None:
    messages = []
    for _ in range(turns):
        messages.append(user(w(_TURN_TOKENS)))
        reply = agent.chat(messages, rollout=rollout).raise_for_status().json()
        messages.append(assistant(reply["choices"][0]["message"]["content"]))


def measure(fake: Fake, store: Path, turns: int, has_flag: bool, has_middleware: bool) -> list[str]:
    fake.reset().configure(version="0.24.0", max_model_len=_WINDOW, reply={"text": "Go on"})
    fake.configure(middleware=has_middleware, experts=128 if has_flag else 0, route_shape=_SHAPE)
    flags = ["--token-in" if has_middleware else "--no-token-in"]
    flags += ["--routed-experts"] if has_flag else []
    with servers.rollfit(fake.url, store, *flags) as gateway, Agent(gateway.url) as agent:
        agent.chat().raise_for_status()  # the first call loads the tokenizer
        sent, cpu = fake.state["route_bytes"], process.settled_cpu_seconds(gateway)
        play(agent, "r", turns)
        sent, cpu = fake.state["route_bytes"] - sent, process.cpu_seconds(gateway) - cpu
        agent.finish("r", reward=1, step=0).raise_for_status()
        with Client(gateway.url) as client:
            (sample,) = client.samples(0, _OPTIONS)
        started = time.perf_counter()
        routes = sample.row.routed_experts
        reading = time.perf_counter() - started
        peak = servers.megabytes(gateway, "VmHWM")
    if len(sample.row.entries) != turns or (routes is not None) != has_flag:
        raise UnfairRunError("the row lacks a turn or its routes")
    stored = sum(file.stat().st_size for file in store.parent.glob(f"{store.name}*"))
    sizes = [0 if routes is None else routes.nbytes, sent, stored]
    return [*(f"{size / 1e6:.1f}" for size in sizes), f"{cpu:.2f}", f"{peak:.0f}", f"{reading:.2f}"]


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated"))  # so that servers are stopped
    with tempfile.TemporaryDirectory() as scratch, servers.fake_vllm() as server:
        rows = [
            [title, *measure(Fake(server), Path(scratch, f"{number}.db"), *run)]
            for number, (title, run) in enumerate(_RUNS.items())
        ]
    print(f"On {page.hardware()}.\n\n{table.markdown(_HEAD, rows)}")


if __name__ == "__main__":
    main()
