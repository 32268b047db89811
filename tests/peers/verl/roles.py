"""Stand-ins for what a critic, a teacher, a reward model and a LoRA adapter need of a GPU."""

import json

import ray
import torch
import verl.utils.model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification
from verl.workers.config import HFModelConfig
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithValueHead
from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutReplicaRegistry, TokenOutput

from tests.peers.verl import workers
from tests.peers.verl.versions import weights_of
from tests.support import servers


class CriticModel(HFModelConfig):
    """A critic loads no `external_lib`. It imports this module as it unpickles its settings."""


@EngineRegistry.register(model_type="value_model", backend="fsdp", device="cpu")
class Critic(FSDPEngineWithValueHead, workers.Unsharded):
    role = "critic"


def _without_flash_attention(local_path, torch_dtype, model_config, trust_remote_code):
    return AutoModelForTokenClassification.from_pretrained(
        local_path, dtype=torch_dtype, config=model_config
    )


@ray.remote(num_cpus=0)
class Teacher:
    """It answers as verl's server does, by transformers."""

    def __init__(self, path):
        self._model = AutoModelForCausalLM.from_pretrained(path)

    def generate(self, *, prompt_ids, **_):
        inputs = torch.tensor(prompt_ids)
        logits = self._model(inputs[None, :-1]).logits[0]
        logprobs = logits.log_softmax(-1).gather(1, inputs[1:, None]).tolist()
        ids = [[token] for token in prompt_ids[1:]]
        extra = {"prompt_ids": [*ids, [0]], "prompt_logprobs": [*logprobs, [0.0]]}
        return TokenOutput(token_ids=[], extra_fields=extra)


class AnyRole(workers.RunningServer):
    async def init_colocated(self, resource_pool):
        """For a teacher or a reward model, which has a pool of its own."""
        self._server_address = workers.URL.removeprefix("http://")
        if self.is_teacher_model:
            self._server_handle = Teacher.remote(self.model_config.path)


class AdapterByFile(workers.WeightsByFile):
    async def update_weights(self, weights, global_steps, peft_config=None, **settings):
        if peft_config is None:
            return await super().update_weights(weights, global_steps, **settings)
        folder = weights_of(workers.FOLDER, global_steps)
        folder.mkdir()
        save_file(dict(weights), folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(peft_config, default=list))
        servers.fetch(f"{workers.URL}/load_adapter", {"path": str(folder)}, timeout=300)


base._ROLLOUT_REGISTRY["vllm", "async"] = f"{__name__}.AdapterByFile"
verl.utils.model.load_valuehead_model = _without_flash_attention
RolloutReplicaRegistry.register("vllm", lambda: AnyRole)
