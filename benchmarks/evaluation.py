"""The peak memory of `rollfit eval` and of its gateway, as the number of rollouts grows.

scripts/python -m benchmarks.evaluation [--rollouts 1000 10000]
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import servers

N, TURNS, REPLY_TOKENS, CONCURRENCY = 8, 2, 64, 64
AGENT = f"""
import json, urllib.request

def play(base_url, task):
    messages = [{{"role": "user", "content": task["prompt"]}}]
    for _ in range({TURNS}):
        body = {{"model": "policy", "messages": messages, "fake": {{"tokens": {REPLY_TOKENS}}}}}
        headers = {{"content-type": "application/json"}}
        request = urllib.request.Request(
            base_url + "/chat/completions", json.dumps(body).encode(), headers
        )
        with urllib.request.urlopen(request) as reply:
            text = json.load(reply)["choices"][0]["message"]["content"]
        messages.append({{"role": "assistant", "content": text}})
        messages.append({{"role": "user", "content": "Go on."}})
    return task["id"] % 2
"""


def peaks(folder: Path, upstream: str, rollouts: int) -> list[float]:
    """In MB: that of the command, and that of its gateway."""
    command = [sys.executable, "-m", "rollfit", "eval", "agent.py:play", "tasks.jsonl", "--json"]
    command += ["-n", str(N), "--concurrency", str(CONCURRENCY), "--upstream", upstream]
    command += ["--store", "eval.db", "--run", "measured"]
    by_process: dict[int, float] = {}
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError):  # a process or a thread has just ended
                lists = Path(f"/proc/{process.pid}/task").glob("*/children")
                for pid in [process.pid, *(int(it) for f in lists for it in f.read_text().split())]:
                    status = Path(f"/proc/{pid}/status").read_text()
                    if peak := re.search(r"^VmHWM:\s+(\d+) kB", status, re.M):
                        by_process[pid] = int(peak[1]) * 1024 / 1e6
            time.sleep(0.2)
        metrics = json.loads(process.communicate()[0])
    if metrics["rollfit/tokens/trained"] != rollouts * TURNS * REPLY_TOKENS:
        sys.exit(f"Not every rollout was played whole: {metrics}")
    return [by_process.pop(process.pid), max(by_process.values())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, nargs="+", default=[1000, 10_000])
    with servers.fake_vllm("--max-model-len", 4096, "--version", "0.32.0") as upstream:
        for rollouts in parser.parse_args().rollouts:
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                (folder / "agent.py").write_text(AGENT)
                with open(folder / "tasks.jsonl", "w") as tasks:
                    for index in range(rollouts // N):
                        prompt = f"Task {index}." + " Think well." * 160
                        print(json.dumps({"id": index, "prompt": prompt}), file=tasks)
                for work in ("played", "read again"):
                    own, gateway = peaks(folder, upstream.url, rollouts)
                    print(f"{rollouts:>6} {work}: eval {own:.0f} MB, gateway {gateway:.0f} MB")


if __name__ == "__main__":
    main()
