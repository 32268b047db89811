"""A GRPO step, worked out from the recorded calls with transformers alone."""

import statistics
from collections import defaultdict

import torch
from transformers import AutoModelForCausalLM

from tests.peers.trainers.cpu import LEARNING_RATE, TEMPERATURE
from tests.peers.trainers.tasks import FAILURE_REWARD, REWARDS


def every_call(rollout):
    return [call for call in rollout.calls if not call.is_drop]


def calls_of_best_row(rollout):
    calls = every_call(rollout)
    if rollout.reward == REWARDS["delegates"]:
        del calls[1]  # the sub-agent's
    rows, seen = [], None
    for call in calls:
        if not seen or call.prompt_token_ids[: len(seen)] != seen:
            rows.append([])
        rows[-1].append(call)
        seen = call.prompt_token_ids + call.choices[0].token_ids
    return max(reversed(rows), key=tokens, default=[])


def tokens(calls):
    return sum(len(call.choices[0].token_ids) for call in calls)


def advantages(rollouts):
    """One vote for each rollout."""
    rewards = [FAILURE_REWARD if each.reward is None else each.reward for each in rollouts]
    groups = defaultdict(list)
    for rollout, reward in zip(rollouts, rewards, strict=True):
        groups[rollout.group_id].append(reward)
    assert {len(group) for group in groups.values()} == {4}
    for rollout, reward in zip(rollouts, rewards, strict=True):
        group = groups[rollout.group_id]
        yield (reward - statistics.mean(group)) / (statistics.stdev(group) + 1e-4)


def assert_step(before, after, rollouts, trained, *, loss_type="dapo", entropy_coef=0.0):
    """The weights in the folder `after` are those in `before`, after a step on `trained` calls."""
    # TRL notes a pad token in its checkpoints, whose embedding would then get no gradient here.
    model = AutoModelForCausalLM.from_pretrained(before, pad_token_id=None)
    total = sum(tokens(trained(rollout)) for rollout in rollouts)
    for rollout, advantage in zip(rollouts, advantages(rollouts), strict=True):
        count = {"dapo": total, "grpo": tokens(trained(rollout)) * len(rollouts)}[loss_type]
        for call in trained(rollout):
            reply = call.choices[0].token_ids
            ids = torch.tensor([call.prompt_token_ids + reply[:-1]])
            logits = model(ids, logits_to_keep=len(reply)).logits[0]
            policy = torch.distributions.Categorical(logits=logits / TEMPERATURE)
            gain = advantage * policy.log_prob(torch.tensor(reply)).sum() / count
            (gain + entropy_coef * policy.entropy().sum() / total).backward()

    stepped = AutoModelForCausalLM.from_pretrained(after)
    for (name, old), new in zip(model.named_parameters(), stepped.parameters(), strict=True):
        expected = LEARNING_RATE * old.grad
        assert (new - old - expected).norm() < 0.005 * expected.norm(), name
