"""Stand-ins for the parts of verl that need a GPU: Ray's FSDP workers and FlashAttention.

The trainer, the daemon and the actor's forward pass and update are the packages' own.
"""

import pickle
import types

import torch
from agentlightning.verl.dataset import LoadedDataset
from einops import rearrange
from transformers import Qwen2Config, Qwen2ForCausalLM
from verl import DataProto
from verl.trainer.ppo.ray_trainer import ResourcePoolManager, Role
from verl.utils.dataset.rl_dataset import collate_fn
from verl.utils.profiler import performance
from verl.workers.actor import dp_actor

TEMPERATURE = 0.7
VOCABULARY = 49152  # SmolLM2's, whose ids the rollouts hold
torch.set_num_threads(1)  # a pool of threads would not survive a fork


def _unpad_input(values, mask):
    indices = mask.flatten().nonzero().flatten()
    return values.flatten(0, 1)[indices], indices, None


def _pad_input(hidden_states, indices, batch, seqlen):
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy(0, indices, hidden_states).unflatten(0, (batch, seqlen))


class Workers:
    """One rank. `updates` holds each batch that reached the loss, and the actor's metrics."""

    world_size = 1

    def __init__(self, config):
        dp_actor.unpad_input, dp_actor.pad_input = _unpad_input, _pad_input
        dp_actor.index_first_axis, dp_actor.rearrange = torch.Tensor.__getitem__, rearrange
        performance._get_current_mem_info = lambda: ("0",) * 4
        torch.distributed.get_rank = lambda: 0
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
        model = Qwen2ForCausalLM(Qwen2Config(vocab_size=VOCABULARY, **sizes, **heads))
        optimizer = torch.optim.AdamW(model.parameters())
        self._actor = dp_actor.DataParallelPPOActor(config, model, optimizer)
        self.updates = []

    def compute_log_prob(self, data):
        data.meta_info.update(micro_batch_size=1, temperature=TEMPERATURE, use_dynamic_bsz=False)
        log_probs, entropys = self._actor.compute_log_prob(data, calculate_entropy=True)
        return DataProto.from_dict({"old_log_probs": log_probs, "entropys": entropys})

    def update_actor(self, data):
        metrics = self._actor.update_policy(data)
        self.updates.append((data, metrics))
        return DataProto(meta_info={"metrics": dict(metrics)})


def run_ppo(config, workers, vllm_url, *, train_dataset, val_dataset, trainer_cls, **parts):
    """What Agent Lightning's own run_ppo does, without Ray."""
    parts["adapter"] = pickle.loads(pickle.dumps(parts["adapter"]))  # as on its way into Ray
    trainer = trainer_cls(
        config=config,
        tokenizer=types.SimpleNamespace(pad_token_id=2),
        role_worker_mapping={Role.ActorRollout: None},
        resource_pool_manager=ResourcePoolManager({"pool": [1]}, {Role.ActorRollout: "pool"}),
        val_reward_fn=val_dataset and (lambda: None),  # only asks for validation; never called
        train_dataset=LoadedDataset(train_dataset),
        val_dataset=LoadedDataset(val_dataset or train_dataset),
        collate_fn=collate_fn,
        **parts,
    )
    trainer.actor_rollout_wg = workers
    trainer.async_rollout_mode = True
    trainer.async_rollout_manager = types.SimpleNamespace(
        server_addresses=[vllm_url.removeprefix("http://")], wake_up=list, sleep=list
    )
    trainer.fit()
