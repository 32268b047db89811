"""Stand-ins for FSDP's sharding, and for verl's start of vLLM and its transfer of weights.

The forward pass, the loss and the optimizer are those of verl's FSDP engine.
"""

import functools
import json
import os
from pathlib import Path

import torch
from safetensors.torch import save_file
from verl.workers import engine_workers
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead
from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry

from tests.support import servers

URL = os.environ["TEST_VERL_SERVER"]
FOLDER = Path(os.environ["TEST_VERL_FOLDER"])
RECORDED = ("uid", "prompts", "responses", "response_mask", "advantages", "old_log_probs")


@EngineRegistry.register(model_type="language_model", backend="fsdp", device="cpu")
class Unsharded(FSDPEngineWithLMHead):
    def _build_fsdp_module(self, module):
        self._autocast_dtype = torch.float32
        return module

    def to(self, *_, **__):
        pass

    def get_per_tensor_param(self, **_):
        return self.module.state_dict().items(), None

    def save_checkpoint(self, local_path, *_):
        Path(local_path).mkdir(parents=True)
        torch.save([part.state_dict() for part in self._parts], Path(local_path, "state.pt"))

    def load_checkpoint(self, local_path, *_):
        for part, state in zip(self._parts, torch.load(Path(local_path, "state.pt")), strict=True):
            part.load_state_dict(state)

    @property
    def _parts(self):
        return self.module, self.optimizer, self.lr_scheduler

    def train_batch(self, data, loss_function):
        """Keep each row as it reaches the loss."""
        with (FOLDER / "rows.jsonl").open("a") as file:
            for index in range(len(data)):
                row = {name: data[name][index] for name in (*RECORDED, "rollout_log_probs")}
                row["step"] = data["global_steps"][index]
                print(json.dumps(row, default=lambda value: value.tolist()), file=file)
        return super().train_batch(data, loss_function)


class RunningServer(RolloutReplica):
    async def launch_servers(self):
        self._server_address = URL.removeprefix("http://")


class WeightsByFile(base.BaseRollout):
    """It leaves vLLM's prefix cache as it is, so only the gateway's salt keeps logprobs right."""

    async def update_weights(self, weights, global_steps, **_):
        folder = FOLDER / f"weights-{global_steps}"
        folder.mkdir()
        save_file(dict(weights), folder / "model.safetensors")
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        servers.fetch(f"{URL}/collective_rpc", call, timeout=300)

    async def resume(self, tags):
        pass

    async def release(self):
        pass


RolloutReplicaRegistry.register("vllm", lambda: RunningServer)
base._ROLLOUT_REGISTRY["vllm", "async"] = f"{__name__}.WeightsByFile"
engine_workers.initialize_global_process_group_ray = functools.partial(
    engine_workers.initialize_global_process_group_ray, backend="gloo"
)
