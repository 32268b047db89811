"""On real vLLM, recorded logprobs are those that a trainer computes from the same weights."""

import pytest

from rollfit.engines.vllm import engine
from tests.support.tiny_model import BLOCK, DEFAULTS
from tests.support.words import system, user

EXACT = 1e-4
LARGE = 0.1
RUN = "run"
TASK = " ".join(f"Lock {number} is shut." for number in range(BLOCK // 2))  # several blocks
AGENTS_OWN = {"temperature": 1.5, "top_p": 0.5, "top_k": 3, "repetition_penalty": 1.3}


class Trainer:
    """It never resets vLLM's prefix cache."""

    def __init__(self, gateway, tiny, topic):
        self.gateway = gateway
        self.tiny = tiny
        self.topic = topic
        self.load(seed=1)

    def control(self, route, **body):
        self.gateway.post(f"/rollfit/{route}", json=body).raise_for_status()

    def load(self, seed):
        self.weights = self.tiny.weights(seed)
        self.tiny.load(self.weights)

    def play(self, rollout_id, api, *, step=0, pin=None, **fields):
        """The record of a rollout's one call."""
        self.control("rollouts", rollout_id=rollout_id, run=RUN, step=step, sampling=pin)
        messages = [system(self.topic), user(TASK)]
        body = {
            "chat/completions": {"messages": messages, "max_tokens": 16},
            "completions": {"prompt": f"{self.topic} {TASK}", "max_tokens": 16},
            "responses": {"input": messages, "max_output_tokens": 16},
            "messages": {"system": self.topic, "messages": [user(TASK)], "max_tokens": 16},
        }[api]
        body |= {"model": self.tiny.name, **fields}
        self.gateway.post(f"/rollouts/{rollout_id}/v1/{api}", json=body).raise_for_status()
        self.control(f"rollouts/{rollout_id}/finish", reward=1)
        return self.gateway.calls(rollout_id=rollout_id)[-1]

    def error(self, call, temperature=1.0):
        """The largest difference between a recorded logprob and the trainer's own."""
        (choice,) = call["choices"]
        ids = call["prompt_token_ids"], choice["token_ids"]
        own = self.tiny.logprobs(self.weights, *ids, temperature)
        return max(abs(a - b) for a, b in zip(own, choice["logprobs"], strict=True))

    def step(self, step):
        """The error of each kind of call. Every step has the same prompts."""
        options = {"step": step, "pin": {"temperature": 1, "seed": 0}}
        calls = [
            self.play(f"{step}-chat", "chat/completions", **options),
            self.play(f"{step}-completion", "completions", **options),
            self.play(f"{step}-own-salt", "chat/completions", cache_salt="mine", **options),
        ]
        errors = [self.error(call) for call in calls]
        print(f"step {step}: errors {errors}")
        return errors


@pytest.fixture
def trainer(serve, tiny, request):
    # Each test begins its prompts in its own way, so it finds nothing of another's in the cache.
    return Trainer(serve(tiny.url), tiny, topic=request.node.name[::-1])


def first_update(trainer):
    """Until the first resume, calls have no salt."""
    assert max(trainer.step(0)) < EXACT
    trainer.control("pause")
    trainer.load(seed=2)
    trainer.control("resume", weight_version=1)


def later_update(trainer):
    trainer.control("resume", weight_version=0)
    first_update(trainer)


def resumed_run(trainer):
    """Version 1 comes again with other weights, and with no pause to tell of it."""
    trainer.control("resume", weight_version=1)
    assert max(trainer.step(1)) < EXACT
    trainer.load(seed=2)
    trainer.control("discard", run=RUN, from_step=1)
    trainer.control("resume", weight_version=1)


UPDATES = pytest.mark.parametrize("update", [first_update, later_update, resumed_run])


@UPDATES
def test_after_a_reload_the_logprobs_are_the_new_models(trainer, update):
    update(trainer)
    assert max(trainer.step(1)) < EXACT


@UPDATES
def test_without_the_salt_they_are_far_off(trainer, update, monkeypatch):
    monkeypatch.setattr(engine, "salted", lambda body, salt: body)
    update(trainer)
    assert min(trainer.step(1)) > LARGE


@pytest.mark.parametrize("api", ["chat/completions", "completions", "responses", "messages"])
def test_a_pin_overrules_both_the_agent_and_the_models_defaults(trainer, api):
    for name, asked in {"agents": AGENTS_OWN, "models": {}}.items():
        pinned = trainer.play(f"{name}-pinned", api, pin={"temperature": 0.5, "seed": 0}, **asked)
        assert trainer.error(pinned, temperature=0.5) < EXACT
        unpinned = trainer.play(name, api, seed=0, **asked)
        assert trainer.error(unpinned, (DEFAULTS | asked)["temperature"]) > LARGE


@pytest.mark.parametrize("field", ["top_p", "top_k", "repetition_penalty"])
def test_any_one_default_that_got_past_a_pin_would_show(trainer, field):
    pin = {"temperature": 0.5, "seed": 0, field: DEFAULTS[field]}
    call = trainer.play("rollout", "chat/completions", pin=pin)
    assert trainer.error(call, temperature=0.5) > EXACT
