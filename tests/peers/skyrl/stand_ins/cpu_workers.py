"""The models on the CPU, in place of SkyRL's groups of FSDP workers, under its own dispatcher.

They train with SkyRL's losses. New weights reach vLLM through a folder, in place of NCCL, and the
prefix cache is left as it is.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import ray
import skyrl.train.trainer
import torch
from peft import LoraConfig, get_peft_model
from skyrl.backends.skyrl_train.distributed.dispatch import ActorInfo, MeshRank, WorkerOutput
from skyrl.backends.skyrl_train.inference_servers.utils import SKYRL_LORA_ADAPTER_NAME
from skyrl.backends.skyrl_train.utils.ppo_utils import PolicyLossRegistry, ppo_critic_loss
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.servers import fetch

RANKS = 2  # so that SkyRL pads an odd number of rows


def _skyrls_wrapper(path):
    """Its module imports FlashAttention, which only packing uses."""
    sys.modules["flash_attn.bert_padding"] = SimpleNamespace(pad_input=None, unpad_input=None)
    from skyrl.backends.skyrl_train.workers.model_wrapper import HFModelWrapper

    return HFModelWrapper(path, bf16=False)


class PolicyWorker:
    def __init__(self, cfg, path):
        self.cfg = cfg
        self.wrapper = None
        if hasattr(AutoConfig.from_pretrained(path), "vision_config"):
            self.wrapper = _skyrls_wrapper(path)
            self.model = self.wrapper.model
        else:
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
        if self.wrapper:
            return torch.cat([self._with_images(micro_batch) for micro_batch in data.chunk(1)])
        logprobs = (self._logits(data) / self.cfg.algorithm.temperature).log_softmax(-1)
        return logprobs.gather(-1, data["sequences"][:, -logprobs.shape[1] :, None])[..., 0]

    def _with_images(self, data):
        """As SkyRL's worker calls its wrapper."""
        return self.wrapper(
            data["sequences"],
            data.metadata["response_length"],
            data["attention_mask"],
            temperature=self.cfg.algorithm.temperature,
            pixel_values=data.get("pixel_values"),
            image_grid_thw=data.get("image_grid_thw"),
        )

    def _logits(self, data):
        width = data.metadata["response_length"]
        ids, attended = data["sequences"], data["attention_mask"]
        positions = (attended.cumsum(-1) - 1).clamp(min=0)
        return self.model(ids, attended, positions, logits_to_keep=width + 1).logits[:, :-1]


RefWorker = PolicyWorker


class CriticWorker(PolicyWorker):
    """Its value is the logit of the first token."""

    def forward(self, data):
        with torch.no_grad():
            rows = self._logits(data)[..., 0].tolist()
        return WorkerOutput(loss_fn_outputs=[{"values": row} for row in rows])

    def forward_backward(self, data):
        values = self._logits(data)[..., 0]
        loss, _ = ppo_critic_loss(
            values, data["values"], data["returns"], self.cfg.algorithm, data["loss_mask"]
        )
        loss.backward()
        return WorkerOutput(metrics={"critic_loss": loss.item()})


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

    def __init__(self, cfg, _nodes, _gpus, worker_class, **_):
        self.cfg = cfg
        self.worker_class = worker_class
        handle = SimpleNamespace(
            forward=self._remote("forward"), forward_backward=self._remote("forward_backward")
        )
        ranks = [MeshRank(rank, 0, 0, 0, RANKS, RANKS, 1) for rank in range(RANKS)]
        self.actor_infos = [ActorInfo(handle, rank) for rank in ranks]

    def async_init_model(self, path, **_):
        self.worker = self.worker_class(self.cfg, path)
        return []

    def get_dp_size(self):
        return RANKS

    def async_run_ray_method(self, dispatch, name, *arguments, **keywords):
        if name in self.GPU_CHORES:
            return []
        if dispatch == "mesh":
            chunks = keywords["data"].chunk(len(keywords["data"]) // RANKS)
            return [ray.put(getattr(self.worker, name)(chunk)) for chunk in chunks]
        return [ray.put(getattr(self.worker, name)(*arguments, **keywords))]

    def _remote(self, name):
        def remote(chunk):
            return ray.put(getattr(self.worker, name)(ray.get(chunk)))

        return SimpleNamespace(remote=remote)


skyrl.train.trainer.PPORayActorGroup = WorkerGroup
