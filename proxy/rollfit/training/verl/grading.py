"""Have verl's reward workers score a rollout whose play returned no reward.

They run what the recipe names: its reward function, its reward model, or else the function for the
task's `data_source`. They are shown the main conversation as one response.
"""

import random
from collections.abc import Mapping
from typing import Any

import aiohttp
import torch
from ray.exceptions import RayActorError
from verl import DataProto
from verl.experimental.agent_loop import AgentLoopWorker

from rollfit.training.client import OpenedRollout
from rollfit.training.errors import EnvironmentFault
from rollfit.training.samples.responses import Response
from rollfit.training.verl.rows import TEXT_SCORES


async def grade(
    worker: AgentLoopWorker, rollout: OpenedRollout, task: Mapping[str, Any], response: Response
) -> dict[str, Any]:
    """The result, as a play would return it. Texts, such as `pred`, go into the metadata."""
    # verl's own way to ask, `_compute_score`, fails on the answer of a reward model.
    reward_worker = random.choice(worker.reward_loop_worker_handles)
    data = _as_verls_loops_send_it(task, response, worker.tokenizer.pad_token_id)
    try:
        result = await reward_worker.compute_score.remote(data)
    except (RayActorError, aiohttp.ClientConnectionError) as error:
        raise EnvironmentFault("verl's reward worker or its reward model is down.") from error
    scores = result.get("reward_extra_info", {})
    if texts := {name: str(value) for name, value in scores.items() if isinstance(value, str)}:
        rollout.metadata[TEXT_SCORES] = texts
    return {**scores, "reward": result["reward_score"]}


def _as_verls_loops_send_it(task: Mapping[str, Any], response: Response, pad: int) -> DataProto:
    prompt, ids = response.prompt or [pad], response.ids or [pad]
    tensors = {
        "prompts": prompt,
        "responses": ids,
        "input_ids": prompt + ids,
        "attention_mask": [1] * len(prompt + ids),
    }
    columns = {
        **task,
        "raw_prompt": task["prompt"],
        "prompt_len": len(prompt),
        "response_len": len(ids),
        "__num_turns__": 2 * response.turns,  # verl counts the messages of both sides
    }
    return DataProto.from_dict(
        {name: torch.tensor([values]) for name, values in tensors.items()},
        {name: [value] for name, value in columns.items()},
    )
