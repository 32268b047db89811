"""One update on a group of two rollouts. The winner has two rows. It runs where PyTorch is."""

import json

import numpy as np
import torch

from examples.learn.grpo import response_logprobs, rollout_tokens, update
from examples.learn.model import new_model, new_tokenizer
from rollfit.training import Batch, LogprobError

torch.manual_seed(0)
model = new_model(new_tokenizer())
optimizer = torch.optim.Adam(model.parameters(), 5e-4)
ids = np.arange(15).reshape(3, 5)
mask = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]])
arrays = {
    "input_ids": ids,
    "attention_mask": np.ones_like(ids),
    "position_ids": np.tile(np.arange(5), (3, 1)),
    "responses": ids[:, 2:],
    "response_mask": mask,
    "advantages": mask * np.array([[1.0], [1.0], [-1.0]]),
    "rollout_id": np.array(["winner", "winner", "loser"]),
    "model": np.array(["locksmith"] * 3),
    "weight_version_min": np.zeros(3, int),
    "weight_version_max": np.zeros(3, int),
}
batch = Batch(arrays, metrics={})
before = arrays["rollout_log_probs"] = response_logprobs(model, batch).detach().numpy()
update(model, optimizer, batch)
after = response_logprobs(model, batch).detach().numpy()

result = {
    "moved": ((after - before) * mask).sum(1).tolist(),
    "rollout_tokens": rollout_tokens(batch).ravel().tolist(),
    "second_update": "passed",
}
try:
    update(model, optimizer, batch)
except LogprobError:
    result["second_update"] = "LogprobError"
print(json.dumps(result))
