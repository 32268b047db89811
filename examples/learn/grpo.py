"""The two halves of a GRPO step: playing rollouts through rollfit, and learning from a batch."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from openai import BadRequestError
from transformers import LlamaForCausalLM

from examples.learn.agent import play
from rollfit.training import Batch, Client

# Both sides compute in float32. A server that is one step behind is off by far more than this.
TOLERANCE = 1e-4


def play_all(client: Client, tasks: Sequence[int], step: int, mode: str = "train") -> None:
    """One rollout for each entry of `tasks`. Those of the same task are a group."""

    def play_one(task: int) -> None:
        pin = {"temperature": 1.0}
        with client.rollout(group_id=str(task), step=step, mode=mode, sampling=pin) as rollout:
            try:
                rollout.reward = play(rollout.base_url, task)
            except BadRequestError as error:
                # An overflow leaves the rollout with no reward. The batch's options do the rest.
                if error.code != "context_length_exceeded":
                    raise

    with ThreadPoolExecutor(len(tasks)) as pool:
        list(pool.map(play_one, tasks))


def update(model: LlamaForCausalLM, optimizer: torch.optim.Optimizer, batch: Batch) -> float:
    """Returns the gap between the model's logprobs and vLLM's, and raises if it is too wide."""
    logprobs = response_logprobs(model, batch)
    gap = batch.check_logprobs(logprobs.detach(), tolerance=TOLERANCE)

    # These very weights played the batch, so GRPO's ratio is 1, and there is nothing to clip.
    weights = torch.tensor(batch["advantages"] / rollout_tokens(batch))
    loss = -(weights * logprobs).sum() / len(set(batch["rollout_id"]))
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return gap


def response_logprobs(model: LlamaForCausalLM, batch: Batch) -> torch.Tensor:
    names = ["input_ids", "attention_mask", "position_ids"]
    inputs = {name: torch.tensor(batch[name]) for name in names}
    responses = torch.tensor(batch["responses"])
    logits = model(**inputs, logits_to_keep=responses.shape[1] + 1).logits[:, :-1]
    return logits.log_softmax(-1).gather(-1, responses[..., None])[..., 0]


def rollout_tokens(batch: Batch) -> np.ndarray:
    """For each row, the tokens with loss in all rows of its rollout. A cut starts a new row."""
    same_rollout = batch["rollout_id"][:, None] == batch["rollout_id"]
    return (same_rollout @ batch["response_mask"].sum(1, keepdims=True)).clip(min=1)
