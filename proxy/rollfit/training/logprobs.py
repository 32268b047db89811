"""Compare a trainer's logprobs with the server's, and name the likely cause of a gap.

Only the sampled tokens' logprobs are known, so the cause is read from the shape of the gap:

- Another temperature moves every token that the model is sure of in the same direction. If it moves
  them as the sampling temperature would, the server has reported logprobs from before sampling.
- Other weights move tokens both ways: a little if they are an earlier state of the same model, and
  far if they are not. Where only the rows of one model or of older weights are off, that tells.
- A few tokens that are very far off, where the rest agree, were forced or had another context.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollfit.core.errors import ConfigError
from rollfit.training.errors import LogprobError

Floats = NDArray[np.float64]

_SURE = math.log(0.5)  # such a token is the likeliest one, which a lower temperature always raises
_NOISE = 0.01  # a gap below this has no direction
_ENOUGH_TOKENS = 12  # by chance, so many agree in one try of two thousand
_AGREEMENT = 0.95
_STRAIGHT = 0.99  # the correlation of a flat distribution's logprobs at two temperatures
_SAME_MODEL = 0.9  # a correlation; slightly moved weights leave 0.99, and a damaged model 0.5
# Rounding to bfloat16 moved no token of a mixture of experts by even one nat. Larger ones have more
# routers that rounding can tip, so the bound is far above that, and a rare token may pass it.
_FAR_NATS = 10
_FAR_TOLERANCES = 200  # so that a wider tolerance widens this bound too
_FAR_SHARE = 1e-4
_CAUSES = {
    "shifted": "they are off by one position. The logits at a position are those of the next token",
    "raw_logprobs": "the server reports raw logprobs, from before the temperature was applied. "
    "Start vLLM with --logprobs-mode processed_logprobs, or SGLang without "
    "SGLANG_RETURN_ORIGINAL_LOGPROB",
    "temperature": "the tokens were sampled at another temperature, or with a top_p or top_k, that "
    "the trainer does not apply. Pin the trainer's sampling on each rollout. If it is pinned, "
    "check that the server has the latest weights, since an update can sharpen a model too",
    "stale_weights": "the server sampled with other weights of this model. Load the trainer's "
    "weights between `pause` and `resume`, and check before the first update of a step",
    "another_model": "the server sampled from another model. Check its name, its adapter and its "
    "tokenizer against the trainer's",
    "not_finite": "the trainer's are not finite. Check its weights and its precision",
}


class Temperatures(NamedTuple):
    sampled: tuple[float, ...] = ()  # each row's; NaN where the model's own default applied
    trainers: float | None = None


class _Pairs(NamedTuple):
    """One entry for each token with loss."""

    server: Floats
    trainer: Floats
    row: NDArray[np.intp]

    def within(self, rows: NDArray[np.bool_]) -> "_Pairs":
        kept = rows[self.row]
        return _Pairs(self.server[kept], self.trainer[kept], self.row[kept])

    def gap(self) -> float:
        return float(np.abs(self.trainer - self.server).mean())


def check_logprobs(
    arrays: Mapping[str, NDArray[Any]], logprobs: Any, tolerance: float, temperatures: Temperatures
) -> float:
    if not tolerance > 0:
        raise ConfigError(f"tolerance must be a number above 0, not {tolerance!r}.")
    if "rollout_log_probs" not in arrays:
        raise ConfigError("The batch has no logprobs to compare: build it with logprobs=True.")
    server = arrays["rollout_log_probs"]
    trainer = _as_array(logprobs, server.shape)
    rows, columns = np.nonzero(arrays["response_mask"])
    pairs = _Pairs(server[rows, columns].astype(float), trainer[rows, columns].astype(float), rows)
    if not np.isfinite(pairs.trainer).all():
        raise _error(pairs, tolerance, "not_finite")

    # A few wrong rows must not hide in the mean of the rest.
    for cause, suspects in _kinds_of_rows(arrays, temperatures):
        some, rest = pairs.within(suspects), pairs.within(~suspects)
        is_telling = min(len(some.row), len(rest.row)) >= _ENOUGH_TOKENS
        if is_telling and rest.gap() <= tolerance < some.gap() / 2:
            raise _error(some, tolerance, cause or _cause(some, temperatures))
    _check_outliers(pairs, tolerance)
    if pairs.gap() <= tolerance:
        return pairs.gap()

    for shift in (-1, 1):
        moved = trainer[rows, np.clip(columns + shift, 0, trainer.shape[1] - 1)]
        if np.median(np.abs(moved - pairs.server)) <= min(tolerance, _median_gap(pairs) / 4):
            raise _error(pairs, tolerance, "shifted")
    raise _error(pairs, tolerance, _cause(pairs, temperatures))


def _check_outliers(pairs: _Pairs, tolerance: float) -> None:
    """They hardly move the mean, yet one of them can take a whole row's importance ratio to 0."""
    gaps = np.abs(pairs.trainer - pairs.server)
    far = max(_FAR_NATS, _FAR_TOLERANCES * tolerance)
    is_far = gaps > far
    if is_far.mean() <= _FAR_SHARE or is_far.all() or gaps[~is_far].mean() > tolerance:
        return
    raise LogprobError(
        f"On {is_far.sum()} of {len(gaps)} tokens the trainer's logprobs are more than {far:g} "
        f"from the server's, and the rest agree. The widest gap is {gaps.max():.3g}, in row "
        f"{pairs.row[gaps.argmax()]}. Most likely a grammar or a logit bias on the server forced "
        "those tokens, or the trainer sees other ids or images before them. Read that row's calls.",
        "outliers",
    )


def _as_array(logprobs: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    if hasattr(logprobs, "detach"):  # a tensor, on any device and of any precision
        logprobs = logprobs.detach().float().cpu().numpy()
    wanted = f"Pass one logprob for each position of `responses`, in an array of shape {shape}"
    try:
        array = np.asarray(logprobs, np.float32)
    except (TypeError, ValueError):
        raise ConfigError(f"{wanted}.") from None
    if array.shape != shape:
        raise ConfigError(f"{wanted}, not {array.shape}.")
    return array


def _kinds_of_rows(
    arrays: Mapping[str, NDArray[Any]], temperatures: Temperatures
) -> Iterator[tuple[str | None, NDArray[np.bool_]]]:
    """Sets of rows that may be off on their own, each with the cause that this would show."""
    if "model" not in arrays:  # a batch that was put together by hand
        return
    oldest = arrays["weight_version_min"]
    yield "stale_weights", (oldest >= 0) & (oldest < arrays["weight_version_max"].max())
    for model in np.unique(arrays["model"]):
        yield "another_model", arrays["model"] == model
    sampled = np.nan_to_num(np.array(temperatures.sampled), nan=-1)
    for temperature in np.unique(sampled):
        yield None, sampled == temperature


def _cause(pairs: _Pairs, temperatures: Temperatures) -> str:
    sharpening = _sharpening(pairs)
    if sharpening:
        return _cause_of_sharpening(sharpening, pairs, temperatures)
    if _correlation(pairs) >= _SAME_MODEL:
        return "stale_weights"
    return "another_model"


def _cause_of_sharpening(sharpening: int, pairs: _Pairs, temperatures: Temperatures) -> str:
    if not temperatures.sampled:
        return "temperature"
    sampled = float(np.median(np.array(temperatures.sampled)[pairs.row]))
    if temperatures.trainers not in (None, sampled):
        return "temperature"
    # Raw logprobs are those of temperature 1.
    if np.sign(1 - sampled) == sharpening:
        return "raw_logprobs"
    return "temperature"


def _sharpening(pairs: _Pairs) -> int:
    """1 if the trainer's distribution is the server's made sharper, -1 if flatter, else 0."""
    gaps = pairs.trainer - pairs.server
    is_sure = np.maximum(pairs.server, pairs.trainer) > _SURE
    directions = np.sign(gaps[is_sure & (np.abs(gaps) > _NOISE)])
    if len(directions) >= _ENOUGH_TOKENS:
        agreeing = max(np.mean(directions > 0), np.mean(directions < 0))
        # An unrelated model is less sure of all these tokens too, but not in proportion.
        if agreeing >= _AGREEMENT and _correlation(pairs) >= _SAME_MODEL:
            return int(np.sign(directions.sum()))
        return 0
    if _correlation(pairs) >= _STRAIGHT:
        slope = pairs.trainer.std() / pairs.server.std()
        if abs(math.log(slope)) > 0.1:
            return int(np.sign(slope - 1))
    return 0


def _correlation(pairs: _Pairs) -> float:
    if not pairs.server.std() or not pairs.trainer.std():
        return 0.0
    return float(np.corrcoef(pairs.server, pairs.trainer)[0, 1])


def _median_gap(pairs: _Pairs) -> float:
    return float(np.median(np.abs(pairs.trainer - pairs.server)))


def _error(pairs: _Pairs, tolerance: float, cause: str) -> LogprobError:
    with np.errstate(invalid="ignore"):
        gap = pairs.gap()
    return LogprobError(
        f"On {len(pairs.row)} tokens the trainer's logprobs are {gap:.3g} from the server's on "
        f"average, and {tolerance:g} is allowed. Most likely {_CAUSES[cause]}.",
        cause,
    )
