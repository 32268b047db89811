"""A stand-in for the server that verl's own agent loop asks, for jobs without rollfit."""

import os
from pathlib import Path

import ray
from verl.workers.rollout.replica import RolloutReplicaRegistry, TokenOutput

from tests.peers.verl import workers
from tests.peers.verl.versions import newest_version
from tests.support import servers


@ray.remote(num_cpus=0, max_concurrency=8)
class Server:
    """It answers as verl's server does, by real vLLM's completions."""

    def __init__(self, url, max_tokens, folder):
        self._url, self._max_tokens, self._folder = url, max_tokens, folder

    def generate(self, *, prompt_ids, sampling_params, **_):
        body = {name: sampling_params[name] for name in ("temperature", "top_p", "top_k")}
        body |= {"prompt": prompt_ids, "max_tokens": self._max_tokens}
        body |= {"logprobs": 0, "return_token_ids": True}
        (choice,) = servers.fetch(f"{self._url}/v1/completions", body)["choices"]
        return TokenOutput(
            token_ids=choice["token_ids"],
            log_probs=choice["logprobs"]["token_logprobs"],
            extra_fields={"global_steps": newest_version(self._folder)},
        )


class ForEitherLoop(workers.RunningServer):
    async def launch_servers(self):
        self._url = workers.URL
        self._server_address = self._url.removeprefix("http://")
        self._server_handle = Server.remote(self._url, self.config.response_length, workers.FOLDER)
        await self.resume_generation()

    async def wake_up(self):
        servers.fetch(f"{self._url}/reset_prefix_cache", {})  # as sleeping would have

    async def sleep(self):
        await self.wake_up()


workers.FOLDER = Path(os.environ["VERL_FILE_LOGGER_PATH"]).parent  # each job has its own
RolloutReplicaRegistry.register("vllm", lambda: ForEitherLoop)
