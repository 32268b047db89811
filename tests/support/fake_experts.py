"""The routed experts that the fake vLLM gives."""

import base64
import io
import math

import numpy as np

LAYERS, TOP_K = 6, 4


def routes(ids, weights=0, experts=128, shape=(LAYERS, TOP_K)):
    """Of all but the last id. Each depends on every id up to its own, and on the weights."""
    ids = np.array(ids[:-1], np.int64)
    context = np.cumsum((ids + 1) * np.arange(1, len(ids) + 1)) * 31 + weights
    places = np.arange(math.prod(shape)).reshape(shape)
    return ((context[:, None, None] + places) % experts).astype(np.min_scalar_type(experts - 1))


def encoded(array):
    np.save(file := io.BytesIO(), array)
    return base64.b64encode(file.getvalue()).decode()


def decoded(text):
    return np.load(io.BytesIO(base64.b64decode(text)))


def first_token(wanted, prompt, earlier_tokens):
    """Where the middleware begins."""
    known = wanted.get("known_ids", [])
    shared = 0
    while shared < min(len(known), len(prompt)) and known[shared] == prompt[shared]:
        shared += 1
    return min(max(wanted.get("start", 0), shared), len(prompt) + earlier_tokens - 1)
