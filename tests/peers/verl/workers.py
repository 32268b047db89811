"""Stand-ins for FSDP's sharding, and for verl's start of vLLM and its transfer of weights.

The forward pass, the loss and the optimizer are those of verl's FSDP engine.
"""

import asyncio
import functools
import json
import os
import uuid
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
from verl.utils.fsdp_utils import collect_lora_params
from verl.workers import engine_workers
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead
from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry
from verl.workers.rollout.utils import ensure_async_iterator

from tests.peers.verl.launch import vllm_flags
from tests.peers.verl.versions import newest_version, weights_of
from tests.support import servers

URLS = os.environ["TEST_VERL_SERVER"].split(",")  # by the rank of their replica
URL = URLS[0]
FOLDER = Path(os.environ["TEST_VERL_FOLDER"])
RECORDED = ("uid", "prompts", "responses", "response_mask", "advantages", "old_log_probs")
RECORDED += ("rollout_log_probs", "extra_fields")
RECORDED += ("values", "returns", "ref_log_prob", "teacher_logprobs")  # which only some jobs have
RECORDED += ("routed_experts",)


@EngineRegistry.register(model_type="language_model", backend="fsdp", device="cpu")
class Unsharded(FSDPEngineWithLMHead):
    role = "actor"

    def _build_fsdp_module(self, module):
        self._autocast_dtype = torch.float32
        return module

    def to(self, *_, **__):
        pass

    def get_per_tensor_param(self, **_):
        if self._is_lora:
            adapter = collect_lora_params(self.module, layered_summon=False, base_sync_done=True)
            return adapter.items(), self.module.peft_config["default"].to_dict()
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
        update = uuid.uuid4().hex
        with (FOLDER / "rows.jsonl").open("a") as file:
            for index in range(len(data)):
                row = {name: data[name][index] for name in RECORDED if name in data}
                row |= {"role": self.role, "update": update}
                row["step"] = newest_version(FOLDER) + 1
                print(json.dumps(row, default=lambda value: value.tolist()), file=file)
        return super().train_batch(data, loss_function)


class RunningServer(RolloutReplica):
    """All jobs share the servers, which were started with the flags of the same configuration.

    vLLM cannot sleep on a CPU. After an abort it serves nothing until it is resumed, as if it did.
    """

    async def launch_servers(self):
        self._url = URLS[self.replica_rank]
        self._server_address = self._url.removeprefix("http://")
        started_with = json.loads(os.environ["TEST_VERL_SERVER_FLAGS"])
        assert set(started_with) <= set(vllm_flags(self.config.engine_kwargs["vllm"]))
        await self.resume_generation()  # an earlier job may have ended during a pause

    async def abort_all_requests(self, reject_request=False):
        servers.fetch(f"{self._url}/pause?mode=abort&clear_cache=false", {})

    async def resume_generation(self):
        servers.fetch(f"{self._url}/resume", {})


@CheckpointEngineRegistry.register("file")
class SendsByFile(CheckpointEngine):
    """From the trainer to the servers that have GPUs of their own."""

    def __init__(self, **_):
        pass

    prepare = init_process_group = finalize = __init__

    @classmethod
    def build_topology(cls, *_):
        return {}, {}

    async def send_weights(self, weights, global_steps):
        save_file(dict(weights), FOLDER / "sending")
        (FOLDER / "sending").rename(FOLDER / f"sent-{global_steps}")

    async def receive_weights(self, global_steps):
        while not (FOLDER / f"sent-{global_steps}").exists():
            await asyncio.sleep(0.05)
        for weight in load_file(FOLDER / f"sent-{global_steps}").items():
            yield weight


class WeightsByFile(base.BaseRollout):
    """It leaves vLLM's prefix cache as it is, so only the gateway's salt keeps logprobs right."""

    def __init__(self, replica_rank=0, **verls):
        super().__init__(**verls)
        self._url = URLS[replica_rank]

    async def update_weights(self, weights, global_steps, **_):
        tensors = {name: tensor async for name, tensor in ensure_async_iterator(weights)}
        folder = weights_of(FOLDER, global_steps)
        if not folder.exists():
            folder.mkdir()
            save_file(tensors, folder / "model.safetensors")
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        servers.fetch(f"{self._url}/collective_rpc", call, timeout=300)
        servers.fetch(f"{self._url}/reset_encoder_cache", {})  # as verl does after an update

    async def resume(self, tags):
        pass

    async def release(self):
        pass


RolloutReplicaRegistry.register("vllm", lambda: RunningServer)
base._ROLLOUT_REGISTRY["vllm", "async"] = f"{__name__}.WeightsByFile"
engine_workers.initialize_global_process_group_ray = functools.partial(
    engine_workers.initialize_global_process_group_ray, backend="gloo"
)
