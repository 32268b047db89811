"""The diagnoses, on softmaxes of made-up logits. tests/peers/trainers has a real model's."""

import pickle

import numpy as np
import pytest

from rollfit.core.errors import ConfigError
from rollfit.training import LogprobError
from tests.training.records import build, call, choice, healthy, rollout

ROWS, TOKENS, VOCABULARY = 8, 40, 200


def noise(seed, scale):
    return np.random.default_rng(seed).normal(0, scale, (ROWS, TOKENS, VOCABULARY))


MODEL = noise(0, 5)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def step(server=MODEL, temperature=1.0, *, raw=False, fields=lambda _: {}, **options):
    """A batch that the server sampled, and a function for any model's logprobs of its tokens."""
    gumbel = np.random.default_rng(1).gumbel(size=server.shape)
    tokens = (server / temperature + gumbel).argmax(axis=-1)

    def logprobs(logits):
        return np.take_along_axis(log_softmax(logits), tokens[..., None], -1)[..., 0]

    reported = logprobs(server if raw else server / temperature)
    rollouts = []
    for row in range(ROWS):
        reply = choice(tokens[row].tolist(), logprobs=reported[row].tolist())
        turn = call([1], reply, sampling={"temperature": temperature}, **fields(row))
        rollouts.append(rollout(row, turn))
    batch = build(*rollouts, max_response_tokens=TOKENS, other_sampling="keep", **options)
    return batch, logprobs


def cause(batch, logprobs):
    with pytest.raises(LogprobError) as raised:
        batch.check_logprobs(logprobs)
    return pickle.loads(pickle.dumps(raised.value)).cause


def test_rounding_passes_and_gives_the_gap():
    batch, logprobs = step(temperature=0.7)
    rounded = logprobs(MODEL / 0.7 + noise(2, 0.02))
    assert batch.check_logprobs(rounded) == pytest.approx(
        np.abs(rounded - logprobs(MODEL / 0.7)).mean(), abs=1e-6
    )
    with pytest.raises(LogprobError, match=r"0\.001 is allowed"):
        batch.check_logprobs(rounded, tolerance=0.001)


@pytest.mark.parametrize("model", [MODEL, noise(0, 0.5)], ids=["peaked", "flat"])
@pytest.mark.parametrize("temperature", [0.7, 1.3])
def test_another_temperature_is_told_from_raw_logprobs(temperature, model):
    batch, logprobs = step(model, temperature)
    assert cause(batch, logprobs(model)) == "temperature"
    batch, logprobs = step(model, temperature, raw=True)
    assert cause(batch, logprobs(model / temperature)) == "raw_logprobs"


def test_the_trainers_stated_temperature_rules_raw_logprobs_out():
    batch, logprobs = step(temperature=0.8, sampling={"temperature": 0.5})
    assert cause(batch, logprobs(MODEL / 0.5)) == "temperature"


def test_other_weights_are_told_by_how_far_they_are():
    batch, logprobs = step()
    assert cause(batch, logprobs(MODEL + noise(2, 0.3))) == "stale_weights"
    assert cause(batch, logprobs(MODEL + noise(2, 3))) == "another_model"
    assert cause(batch, logprobs(noise(2, 5))) == "another_model"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (lambda row: {"weight_version": min(row, 1)}, "stale_weights"),
        (lambda row: {"model": "policy" if row else "other"}, "another_model"),
    ],
)
def test_one_wrong_row_does_not_hide_in_the_mean(fields, expected):
    batch, logprobs = step(fields=fields, other_models="keep")
    trainers = logprobs(MODEL)
    trainers[0] = logprobs(MODEL + noise(2, 0.4))[0]
    assert np.abs(trainers - logprobs(MODEL)).mean() < 0.05
    assert cause(batch, trainers) == expected


def flat_batch(rows):
    """Of a thousand tokens a row."""
    reply = choice([5] * 1000, logprobs=[-1.0] * 1000)
    return build(*(rollout(row, call([1], reply)) for row in range(rows)), max_response_tokens=1000)


@pytest.mark.parametrize("gap", [-24, -100])
def test_a_few_tokens_that_are_far_off_do_not_hide_in_the_mean(gap):
    batch = flat_batch(4)
    trainers = batch["rollout_log_probs"].copy()
    trainers[2, 10:14] += gap
    assert cause(batch, trainers) == "outliers"
    with pytest.raises(LogprobError, match=rf"4 of 4000 tokens.* {-gap}, in row 2"):
        batch.check_logprobs(trainers)
    batch.check_logprobs(trainers, tolerance=1)


def test_the_long_tail_of_tipped_routers_passes():
    batch = flat_batch(20)
    trainers = batch["rollout_log_probs"].copy()
    trainers[:, ::100] -= 1
    trainers[:, 1] -= 5
    trainers[0, 2] -= 12
    assert batch.check_logprobs(trainers) < 0.05


def test_a_shift_and_a_nan_are_named():
    batch, logprobs = step()
    assert cause(batch, np.roll(logprobs(MODEL), 1, axis=1)) == "shifted"
    assert cause(batch, np.roll(logprobs(MODEL), -1, axis=1)) == "shifted"
    assert cause(batch, logprobs(MODEL) * np.nan) == "not_finite"


def test_only_tokens_with_loss_are_compared():
    batch = build(healthy())
    assert (
        batch.check_logprobs(np.where(batch["response_mask"], batch["rollout_log_probs"], np.nan))
        == 0
    )


@pytest.mark.parametrize("logprobs", [np.zeros((1, 16)), [[0.0], []], "none"])
def test_another_shape_is_refused_with_the_right_one(logprobs):
    with pytest.raises(ConfigError, match=r"shape \(1, 8\)"):
        build(healthy()).check_logprobs(logprobs)


def test_a_batch_without_logprobs_says_so():
    with pytest.raises(ConfigError, match="logprobs=True"):
        build(healthy(), logprobs=False).check_logprobs(np.zeros((1, 8)))
