"""The trainer's part of a step. It prints its CPU seconds.

python -m benchmarks.trainer JOB_AS_JSON
"""

import json
import sys
import time

from rollfit.training import BatchOptions, Client

_STEP = 1
_WIDTHS = {"max_prompt_tokens": 2048, "max_response_tokens": 36_864}


def _open(client: Client, groups: dict[str, str]) -> None:
    """As a plug-in does, which also pins the sampling and salts the prefix cache."""
    client.resume(_STEP)
    for rollout_id, group_id in groups.items():
        client.open(rollout_id, group_id=group_id, step=_STEP, sampling={"temperature": 1.0})


def _finish_and_batch(client: Client, groups: dict[str, str]) -> dict[str, int]:
    for number, (rollout_id, group_id) in enumerate(groups.items()):
        client.finish(rollout_id, number % 2, group_id=group_id, step=_STEP)
    batch = client.batch(_STEP, BatchOptions(**_WIDTHS), expected=len(groups))
    return {"rows": len(batch), "trained_tokens": int(batch.arrays["response_mask"].sum())}


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    with Client(job["url"]) as connected:
        connected.status()  # a trainer pays for its first request once, not in each step
        part = {"open": _open, "batch": _finish_and_batch}[job["part"]]
        started = time.process_time()
        found = part(connected, job["groups"]) or {}
        print(json.dumps(found | {"cpu_s": time.process_time() - started}))
