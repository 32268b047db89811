"""Rollouts with images, as a gateway would write them, for the tests of what comes after it."""

import hashlib
import io
import json
import random
import time

import PIL.Image

from rollfit.core.record import Call, Choice, Image, Rollout, Timing
from rollfit.store import lifecycle
from rollfit.store.tables import NewCall

PAD = 7  # the id that stands for a part of an image
PADS = 4
_TEXT_TOKENS = 150  # enough for each prompt to be stored as an addition to the one before


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def noise(seed, size=(32, 24), mode="RGB"):
    data = random.Random(seed).randbytes(size[0] * size[1] * len(mode))
    return PIL.Image.frombytes(mode, size, data)


def screenshot(seed):
    return encoded(noise(seed))


def name_of(data):
    return hashlib.sha256(data).hexdigest()


def write_calls(tables, rollout_id, prompts, started_at=None, **fields):
    """`prompts` has the files of each call's prompt. Their ids extend each other, come what may."""
    ids, starts = [], []
    for turn, files in enumerate(prompts):
        ids = ids + [1000 + turn] * _TEXT_TOKENS
        while len(starts) < len(files):
            starts.append(len(ids))
            ids += [PAD] * PADS
        names = [name_of(data) for data in files]
        call = Call(
            id=f"{rollout_id}/{turn}",
            rollout_id=rollout_id,
            notes=["saw_media"] if files else [],
            media=[int(name[:12], 16) for name in names],
            images=[Image(name, start, PADS) for name, start in zip(names, starts, strict=False)],
            choices=[Choice(token_ids=[20, 21], logprobs=[-0.5, -0.25])],
            timing=Timing(started_at=(started_at or time.time()) + turn / 1000),
            **fields,
        )
        prompt = json.dumps(ids, separators=(",", ":")).encode()
        tables.insert(NewCall(call, prompt, files=dict(zip(names, files, strict=True))))
        ids += [20, 21]


def growing(files):
    """The prompts of an agent that adds one of these in each turn."""
    return [files[: count + 1] for count in range(len(files))]


def write_rollout(tables, rollout_id, prompts, reward=1.0, **fields):
    write_calls(tables, rollout_id, prompts, **fields)
    lifecycle.finish(tables, Rollout(rollout_id=rollout_id, step=1, group_id="g", reward=reward))
