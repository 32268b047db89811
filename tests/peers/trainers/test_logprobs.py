"""`check_logprobs` between real vLLM, whose logprobs are raw, and the same model in torch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from openai import OpenAI

from rollfit.training import BatchOptions, Client, LogprobError
from tests.support import servers

TOPICS = ["rain", "bread", "trains", "owls", "chess", "rivers"]
# The turns that a batch would mask are those whose logprobs are to be diagnosed.
OPTIONS = BatchOptions(
    max_prompt_tokens=48, max_response_tokens=24, other_sampling="keep", raw_logprobs="keep"
)


@pytest.fixture(scope="module")
def batches(vllm_url, tmp_path_factory):
    """By the temperature at which they were sampled."""
    store = tmp_path_factory.mktemp("logprobs") / "rollfit.db"
    with servers.rollfit(vllm_url, store) as gateway, Client(gateway.url) as client:

        def play(step, temperature, topic):
            name = f"{step}-{topic}"
            with OpenAI(base_url=client.base_url(name), api_key="unused") as model:
                model.chat.completions.create(
                    model=servers.MODEL,
                    messages=[{"role": "user", "content": f"Tell me about {topic}."}],
                    max_tokens=OPTIONS.max_response_tokens,
                    temperature=temperature,
                    seed=0,
                )
            client.finish(name, 1.0, step=step)

        steps = dict(enumerate([1.0, 0.7]))
        with ThreadPoolExecutor(len(TOPICS) * len(steps)) as pool:
            jobs = [pool.submit(play, *step, topic) for step in steps.items() for topic in TOPICS]
        for job in jobs:
            job.result()
        return {temperature: client.batch(step, OPTIONS) for step, temperature in steps.items()}


@torch.no_grad()
def logits_of(policy, batch):
    inputs = {
        key: torch.tensor(batch[key]) for key in ("input_ids", "attention_mask", "position_ids")
    }
    return policy(**inputs, logits_to_keep=OPTIONS.max_response_tokens + 1).logits[:, :-1]


def logprobs_of(logits, batch):
    return logits.log_softmax(-1).gather(-1, torch.tensor(batch["responses"])[..., None])[..., 0]


def cause(logits, batch):
    with pytest.raises(LogprobError) as raised:
        batch.check_logprobs(logprobs_of(logits, batch))
    return raised.value.cause


def test_the_same_model_passes_and_a_wrong_temperature_is_named(batches, policy):
    plain, cooled = batches[1.0], batches[0.7]
    logits = logits_of(policy, plain)
    assert plain.check_logprobs(logprobs_of(logits, plain)) < 0.05
    assert cause(logits / 0.7, plain) == "temperature"
    assert cause(logits_of(policy, cooled) / 0.7, cooled) == "raw_logprobs"


def test_bfloat16_passes_and_one_forced_token_does_not(batches, policy):
    batch = batches[1.0]
    logits = logits_of(policy.to(torch.bfloat16), batch).float()
    # The mean over so few tokens varies, so it gets more room than the default.
    gap = batch.check_logprobs(logprobs_of(logits, batch), tolerance=0.08)
    assert gap > 0.001
    # As a grammar would: the server was sure of a token that the model all but rules out.
    logits[0, 0, batch["responses"][0, 0]] -= 40
    with pytest.raises(LogprobError, match="On 1 of") as raised:
        batch.check_logprobs(logprobs_of(logits, batch), tolerance=0.08)
    assert raised.value.cause == "outliers"


def test_moved_weights_are_told_from_another_model(batches, policy):
    batch = batches[1.0]
    torch.manual_seed(0)
    for weight in policy.model.layers.parameters():
        weight.data *= 1 + 0.02 * torch.randn_like(weight)
    assert cause(logits_of(policy, batch), batch) == "stale_weights"
    del policy.model.layers[10:20]
    policy.config.num_hidden_layers = 20
    policy.config.use_cache = False
    assert cause(logits_of(policy, batch), batch) == "another_model"
