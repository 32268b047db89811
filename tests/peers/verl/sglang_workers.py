"""The stand-ins of workers.py, for an SGLang that the test has started."""

from safetensors.torch import save_file
from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry

from tests.peers.sglang.real import control
from tests.peers.verl import workers
from tests.peers.verl.versions import weights_of


class RunningServer(RolloutReplica):
    async def launch_servers(self):
        assert not self.config.skip_tokenizer_init  # or verl's SGLang could read no chat
        self._server_address = workers.URL.removeprefix("http://")


class WeightsByFile(workers.WeightsByFile):
    async def update_weights(self, weights, global_steps, **_):
        folder = weights_of(workers.FOLDER, global_steps)
        folder.mkdir()
        save_file(dict(weights), folder / "model.safetensors")
        control(workers.URL, "update_weights_from_disk", model_path=str(folder), flush_cache=False)


RolloutReplicaRegistry.register("sglang", lambda: RunningServer)
base._ROLLOUT_REGISTRY["sglang", "async"] = f"{__name__}.WeightsByFile"
