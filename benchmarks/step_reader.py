"""A trainer that reads one step and prints what that cost."""

import contextlib
import json
import re
import sys
import time
from pathlib import Path

import httpx
import numpy as np

from rollfit import cli
from rollfit.training import BatchOptions, Client


def _through_client(job: dict) -> dict[str, float]:
    received = []
    send = httpx.Client.send

    def counting_send(*arguments: object, **options: object) -> httpx.Response:
        response = send(*arguments, **options)
        received.append(response.num_bytes_downloaded)
        return response

    httpx.Client.send = counting_send
    client = Client(job["url"], timeout=600, run=job["run"])
    started = time.process_time()
    found = getattr(client, job["how"])(job["step"], BatchOptions(**job["widths"]))
    cost = {"cpu_s": time.process_time() - started, "moved_mb": sum(received) / 1e6}
    if job["how"] == "batch":
        cost["arrays_mb"] = sum(array.nbytes for array in found.arrays.values()) / 1e6
    return cost | {"peak_mb": _peak_megabytes(), "rows": len(found)}


def _with_images(job: dict) -> dict[str, float]:
    """A batch, and then the images of one row after another."""
    client = Client(job["url"], timeout=600)
    started = time.process_time()
    batch = client.batch(job["step"], BatchOptions(**job["widths"], media="images"))
    cost = {"batch_cpu_s": time.process_time() - started, "rows": len(batch)}
    cost["images"] = sum(len(row.images) for row in batch.rows)
    return cost | {"cpu_s": time.process_time() - started}


def _through_command(job: dict) -> dict[str, float]:
    out = Path(job["store"]).with_suffix(".npz")
    flags = {"store": job["store"], "step": job["step"], "out": out, **job["widths"]}
    started = time.process_time()
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(sys.stderr):
        cli.main(["batch", *(f"--{name.replace('_', '-')}={flags[name]}" for name in flags)])
    cost = {"cpu_s": time.process_time() - started, "peak_mb": _peak_megabytes()}
    with np.load(out) as arrays:
        cost["arrays_mb"] = sum(arrays[name].nbytes for name in arrays) / 1e6
        cost["rows"] = len(arrays["uid"])
    out.unlink()
    return cost


def _peak_megabytes() -> float:
    """Not getrusage's, which starts from that of the parent."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    read = {"command": _through_command, "images": _with_images}.get(job["how"], _through_client)
    print(json.dumps(read(job)))
