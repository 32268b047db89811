"""What an agent's screenshots cost the store and the trainer, against the targets.

scripts/python -m benchmarks.screenshots [--repeats 3]
"""

import argparse
import base64
import hashlib
import inspect
import io
import json
import random
import signal
import sqlite3
import statistics
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
from msgspec.structs import replace

from benchmarks import page, process, step, step_store, table
from benchmarks.gateways import UnfairRunError, run_job
from benchmarks.runner import log
from rollfit.core.record import Image, Rollout
from rollfit.store import lifecycle, schema
from rollfit.store.reader import Reader
from tests.support import servers, tiny_model, tiny_vision
from tests.support.filling import Filler

TURNS = 40
_SIZE = (1280, 720)
_IMAGE_TOKENS = 880  # that Qwen3-VL makes of that size
_TEXT_TOKENS = 200  # that each turn adds beside them
_ROLLOUTS = 8
_LINES = inspect.getsource(argparse).splitlines()


def screenshot(number: int) -> bytes:
    """An editor that shows some of Python's standard library, as a PNG."""
    chance = random.Random(number)
    screen = PIL.Image.new("RGB", _SIZE, "white")
    draw = PIL.ImageDraw.Draw(screen)
    font = PIL.ImageFont.load_default(14)
    draw.rectangle((0, 0, 1280, 36), "#2b3a55")
    draw.rectangle((0, 36, 200, 720), "#e8ecf2")
    draw.text((12, 10), f"Editor, screen {number}", "white", font)
    first = chance.randrange(len(_LINES) - 36)
    draw.multiline_text((216, 48), "\n".join(_LINES[first : first + 36]), "#203040", font)
    screen.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


# The store


def store_size(upstream: str, store: Path, files: Sequence[bytes], *flags: str) -> int:
    """In bytes, after an agent has played through a gateway and added one file in each turn."""
    with servers.rollfit(upstream, store, *flags) as gateway:
        servers.fetch(f"{gateway.url}/rollfit/rollouts", {"rollout_id": "r", "step": 1})
        messages = [{"role": "user", "content": "Find the bug."}]
        for turn, file in enumerate(files):
            if turn:
                messages.append({"role": "assistant", "content": f"scroll({turn})"})
            url = f"data:image/png;base64,{base64.b64encode(file).decode()}"
            content = [{"type": "image_url", "image_url": {"url": url}}]
            messages.append({"role": "user", "content": content})
            body = {"model": tiny_vision.NAME, "messages": messages, "max_tokens": 8, "seed": turn}
            servers.fetch(f"{gateway.url}/rollouts/r/v1/chat/completions", body, timeout=600)
        servers.fetch(f"{gateway.url}/rollfit/rollouts/r/finish", {"reward": 1})
    with Reader(store) as reader:
        calls = [call for _, call in reader.calls(ids=False)]
        kept = [reader.file(call.images[-1].file) for call in calls if not call.is_drop]
    if kept != list(files):
        raise UnfairRunError("the store lacks a turn or its screenshot")
    return sum(file.stat().st_size for file in store.parent.glob(f"{store.name}*"))


def _vllm() -> servers.Server:
    """The tests' tiny Qwen3-VL, with room for all turns and all images."""
    flags = ["--served-model-name", tiny_vision.NAME, "--block-size", tiny_model.BLOCK]
    flags += ["--limit-mm-per-prompt", json.dumps({"image": TURNS, "video": 0})]
    flags += ["--skip-mm-profiling", "--max-num-seqs", "1"]
    env = tiny_model.ENV | tiny_vision.with_torchvision()
    return servers.start_vllm(4096, *flags, model=tiny_vision.weights(), env=env)


# The trainer


def _write(store: Path, number: int, rollouts: int, files: Sequence[bytes]) -> None:
    """Step `number`, whose rollouts add one file in each turn. No two have the same file."""
    draw = np.random.default_rng(number)
    growth = _IMAGE_TOKENS + _TEXT_TOKENS
    with closing(sqlite3.connect(store, isolation_level=None)) as db:
        schema.prepare(db, store)
        tables = Filler(db)
        for member in range(rollouts):
            name = f"{number}-{member}"
            images: list[Image] = []
            db.execute("BEGIN")
            for file, new in zip(files, step_store.calls(name, growth, draw), strict=False):
                data = file + name.encode()  # a PNG's reader ignores what follows its end
                sha256 = hashlib.sha256(data).hexdigest()
                images.append(Image(sha256, len(images) * growth + _TEXT_TOKENS, _IMAGE_TOKENS))
                digests = [int(image.file[:12], 16) for image in images]
                call = replace(new.call, notes=["saw_media"], images=list(images), media=digests)
                tables.insert(new._replace(call=call, files={sha256: data}))
            finished = Rollout(rollout_id=name, step=number, group_id="g", reward=member)
            lifecycle.finish(tables, finished)
            db.execute("COMMIT")


def trainer_cpu(
    store: Path, files: Sequence[bytes], rollouts: int, repeats: int
) -> dict[str, list[float]]:
    """By what is measured, the seconds for a tenth of the files and for all."""
    counts = [len(files) // 10, len(files)]
    for number, turns in enumerate(counts):
        _write(store, number, rollouts, files[:turns])
    with step.gateway_on(store) as gateway:
        costs = [[] for _ in counts]
        for _ in range(repeats):
            for number, turns in enumerate(counts):
                costs[number].append(_read(gateway.server, number, rollouts, turns))
    return {
        name: [statistics.median(cost[name] for cost in repeated) for repeated in costs]
        for name in ("batch_cpu_s", "cpu_s", "gateway_cpu_s")
    }


def _read(gateway: servers.Server, number: int, rollouts: int, turns: int) -> dict[str, float]:
    log(f"Reading {rollouts} rollouts of {turns} turns")
    growth = _IMAGE_TOKENS + _TEXT_TOKENS
    options = {"max_prompt_tokens": growth, "max_response_tokens": turns * growth}
    job = {"how": "images", "url": gateway.url, "step": number, "widths": options}
    before = process.settled_cpu_seconds(gateway)
    cost = run_job("step_reader", job)
    if (cost["rows"], cost["images"]) != (rollouts, rollouts * turns):
        raise UnfairRunError(f"{cost['rows']} rows had {cost['images']} images")
    return cost | {"gateway_cpu_s": process.cpu_seconds(gateway) - before}


def tables(of_files: int, stores: dict[str, int], cpu: dict[str, list[float]]) -> str:
    def row(title: str, more: float, less: float, unit: str, bound: float) -> list[str]:
        measured = f"{more / less:.3g} times ({more:.3g} / {less:.3g} {unit})"
        return [title, measured, f"≤ {bound}", "met" if more <= bound * less else "**missed**"]

    rows = [row(title, size / 1e6, of_files / 1e6, "MB", 1.2) for title, size in stores.items()]
    for name, title in [
        ("batch_cpu_s", "`Client.batch`: CPU for ten times the turns"),
        ("cpu_s", "The same, with every `row.images`"),
        ("gateway_cpu_s", "The gateway's CPU for that"),
    ]:
        less, more = cpu[name]
        rows.append(row(title, more, less, "s", 12))
    return table.markdown(["Figure", "Measured", "Target", "Result"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="default: 3")
    repeats = parser.parse_args().repeats
    if repeats < 1:
        parser.error("--repeats must be at least 1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated"))  # so that servers are stopped
    files = [screenshot(number) for number in range(10 * TURNS)]
    played = files[:TURNS]
    # Not in /tmp, which is often memory.
    with tempfile.TemporaryDirectory(dir=servers.environment("dev").parent) as scratch:
        folder = Path(scratch)
        with _vllm() as vllm:
            plain = store_size(vllm.url, folder / "plain.db", played)
            with_text = store_size(vllm.url, folder / "text.db", played, "--store-text")
        cpu = trainer_cpu(folder / "step.db", files, _ROLLOUTS, repeats)
    stores = {f"The store of {TURNS} turns, against their files": plain}
    stores["The same, with `--store-text`"] = with_text
    print(f"On {page.hardware()}.\n\n{tables(sum(map(len, played)), stores, cpu)}")


if __name__ == "__main__":
    main()
