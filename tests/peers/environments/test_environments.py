"""The manual's lines for reasoning-gym and verifiers, and the README's, on real vLLM."""

import re
import runpy
import shlex
import statistics
from collections import Counter

import numpy as np
import pytest
from reasoning_gym.utils import extract_answer
from tokenizers import Tokenizer

from rollfit.store.reader import Reader
from rollfit.training import BatchOptions, build_batch
from tests.peers.environments.my_taskset import SUMS
from tests.support import hub

OPTIONS = BatchOptions(max_prompt_tokens=128, max_response_tokens=32)


def rollouts_in(store):
    with Reader(store) as reader:
        return [rollout for _, rollout in reader.rollouts(0)]


def reply_of(rollout):
    (call,) = rollout.calls
    return call.choices[0].text


def check_batch(rollouts, rewards, questions):
    """`rewards` are the right ones, by the id of each rollout that must have a row."""
    tokenizer = Tokenizer.from_file(*hub.download("tokenizer.json"))
    batch = build_batch(rollouts, OPTIONS, step=0)
    by_id = {rollout.rollout_id: rollout for rollout in rollouts}
    assert sorted(batch["rollout_id"]) == sorted(rewards)
    for row, rollout_id in enumerate(batch["rollout_id"]):
        rollout = by_id[rollout_id]
        (choice,) = rollout.calls[0].choices
        has_loss = batch["response_mask"][row] == 1
        assert questions[rollout.task_id] in tokenizer.decode(batch["prompts"][row].tolist())
        assert batch["responses"][row][has_loss].tolist() == choice.token_ids
        assert batch["rollout_log_probs"][row][has_loss] == pytest.approx(choice.logprobs)

        group = [reward for at, reward in rewards.items() if by_id[at].task_id == rollout.task_id]
        spread = statistics.stdev(group) + 1e-6
        advantage = (rewards[rollout_id] - statistics.mean(group)) / spread
        assert batch["token_level_scores"][row].sum() == pytest.approx(rewards[rollout_id])
        assert np.allclose(batch["advantages"][row][has_loss], advantage, atol=1e-4)
    assert batch.metrics["rollfit/tokens/trained"] == batch.metrics["rollfit/tokens/sampled"]
    assert batch["advantages"].any()


def printed_reward(output):
    return float(re.search(r"^Reward +(\S+) ± ", output, re.M)[1])


def test_the_readmes_first_screen(follow):
    _, output = follow("../README.md", "agent")
    rollouts = rollouts_in(shlex.split(output.splitlines()[-1])[-1])
    assert len(rollouts) == 8
    solved = ["7" in reply_of(rollout) for rollout in rollouts]
    assert printed_reward(output) == statistics.mean(solved)


def test_reasoning_gym(follow):
    folder, output = follow("environments.md", "gym_agent")
    dataset = runpy.run_path(folder / "gym_agent.py")["DATASET"]
    rollouts = rollouts_in(folder / "gym.db")
    assert Counter(rollout.task_id for rollout in rollouts) == dict.fromkeys("0123", 4)

    rewards = {}
    for rollout in rollouts:
        answer = extract_answer(reply_of(rollout)) or reply_of(rollout)
        rewards[rollout.rollout_id] = dataset.score_answer(answer, dataset[int(rollout.task_id)])
    check_batch(rollouts, rewards, {str(at): entry["question"] for at, entry in enumerate(dataset)})
    assert printed_reward(output) == pytest.approx(statistics.mean(rewards.values()), rel=1e-3)


def test_verifiers(follow):
    folder, output = follow("environments.md", "vf_agent")
    rollouts = rollouts_in(folder / "vf.db")
    faults = [rollout for rollout in rollouts if rollout.ending == "environment_fault"]
    assert Counter(rollout.task_id for rollout in faults) == {"flaky": 1, "hanging": 2 * 3}
    played = [rollout for rollout in rollouts if rollout not in faults]
    assert Counter(each.task_id for each in played) == dict.fromkeys(SUMS, 2)

    (crashed,) = [rollout for rollout in played if rollout.reward is None]
    assert (crashed.task_id, crashed.metadata["agent_error"]) == ("crashing", "RuntimeError")
    rewards = {crashed.rollout_id: 0.0}
    answers = {name: str(sum(terms)) for name, terms in SUMS.items()}
    for rollout in (each for each in played if each is not crashed):
        reply = reply_of(rollout).strip()
        assert rollout.scores == {"characters": len(reply)}
        rewards[rollout.rollout_id] = (answers[rollout.task_id] in reply) + 1 / (2 + len(reply))
    check_batch(rollouts, rewards, {name: f"{a} + {b}" for name, (a, b) in SUMS.items()})
    assert printed_reward(output) == pytest.approx(statistics.mean(rewards.values()), rel=1e-3)
    assert re.search(r"^Missing +2 rollouts", output, re.M)
