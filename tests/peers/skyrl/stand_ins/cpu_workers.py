"""The policy on the CPU, in place of SkyRL's group of FSDP workers, under its own dispatcher.

It trains with SkyRL's loss. New weights reach vLLM through a folder, in place of NCCL, and the
prefix cache is left as it is.
"""

from pathlib import Path
from types import SimpleNamespace

import ray
import skyrl.train.trainer
import torch
from peft import LoraConfig, get_peft_model
from skyrl.backends.skyrl_train.distributed.dispatch import ActorInfo, MeshRank, WorkerOutput
from skyrl.backends.skyrl_train.inference_servers.utils import SKYRL_LORA_ADAPTER_NAME
from skyrl.backends.skyrl_train.utils.ppo_utils import PolicyLossRegistry
from transformers import AutoModelForCausalLM

from tests.support.servers import fetch

RANKS = 2  # so that SkyRL pads an odd number of rows
CriticWorker = RefWorker = None


class PolicyWorker:
    def __init__(self, cfg, path):
        self.cfg = cfg
        self.model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        if rank := cfg.policy.model.lora.rank:
            lora = LoraConfig(r=rank, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
            self.model = get_peft_model(self.model, lora)
        self.optimizer = torch.optim.SGD(self.model.parameters(), cfg.policy.optimizer_config.lr)
        self.updates = 0

    def forward(self, data):
        with torch.no_grad():
            rows = self._logprobs(data).tolist()
        return WorkerOutput(loss_fn_outputs=[{"logprobs": row} for row in rows])

    def forward_backward(self, data):
        algorithm = self.cfg.algorithm
        loss, _ = PolicyLossRegistry.get(algorithm.policy_loss_type)(
            self._logprobs(data),
            data["action_log_probs"],
            data["advantages"],
            config=algorithm,
            loss_mask=data["loss_mask"],
            rollout_logprobs=data["rollout_logprobs"],
        )
        loss.backward()
        return WorkerOutput(metrics={"policy_loss": loss.item()})

    def optim_step(self):
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()

    def broadcast_to_inference_engines(self, _, engine, model_id):
        folder = Path(self.cfg.export_path, f"update-{self.updates}")
        self.updates += 1
        self.model.save_pretrained(folder)
        if self.cfg.policy.model.lora.rank:
            adapter = {"lora_name": SKYRL_LORA_ADAPTER_NAME, "lora_path": str(folder)}
            route, body = "v1/load_lora_adapter", adapter | {"load_inplace": True}
        else:
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            route, body = "collective_rpc", reload
        fetch(f"{engine.external_proxy_url}/{route}", body, timeout=300)

    def save_checkpoint(self, ckpt_dir, tokenizer):
        torch.save(self.model.state_dict(), ckpt_dir)

    def load_checkpoint(self, ckpt_dir, **_):
        self.model.load_state_dict(torch.load(ckpt_dir))

    def get_ray_node_id(self):
        return ray.get_runtime_context().get_node_id()

    def _logprobs(self, data):
        width = data.metadata["response_length"]
        ids, attended = data["sequences"], data["attention_mask"]
        positions = (attended.cumsum(-1) - 1).clamp(min=0)
        logits = self.model(ids, attended, positions, logits_to_keep=width + 1).logits[:, :-1]
        logprobs = (logits / self.cfg.algorithm.temperature).log_softmax(-1)
        return logprobs.gather(-1, ids[:, -width:, None])[..., 0]


class WorkerGroup:
    """Its ranks share one worker, in the trainer's own process."""

    GPU_CHORES = frozenset(
        {
            "_set_pad_token_id",
            "empty_cache",
            "finalize_pending_saves",
            "init_weight_sync_state",
            "save_memory_snapshot",
        }
    )

    def __init__(self, cfg, *_, **__):
        self.cfg = cfg
        handle = SimpleNamespace(
            forward=self._remote("forward"), forward_backward=self._remote("forward_backward")
        )
        ranks = [MeshRank(rank, 0, 0, 0, RANKS, RANKS, 1) for rank in range(RANKS)]
        self.actor_infos = [ActorInfo(handle, rank) for rank in ranks]

    def async_init_model(self, path, **_):
        self.worker = PolicyWorker(self.cfg, path)
        return []

    def get_dp_size(self):
        return RANKS

    def async_run_ray_method(self, _dispatch, name, *arguments, **keywords):
        if name in self.GPU_CHORES:
            return []
        return [ray.put(getattr(self.worker, name)(*arguments, **keywords))]

    def _remote(self, name):
        def remote(chunk):
            return ray.put(getattr(self.worker, name)(ray.get(chunk)))

        return SimpleNamespace(remote=remote)


skyrl.train.trainer.PPORayActorGroup = WorkerGroup
