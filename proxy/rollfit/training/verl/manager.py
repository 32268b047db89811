"""verl's agent loop manager: it keeps the gateways up to date, and hands groups to the workers."""

import itertools
from typing import Any, Self

import httpx
import ray
import torch
from omegaconf import DictConfig
from tensordict import NonTensorData, TensorDict
from verl.experimental.agent_loop import AgentLoopManager
from verl.utils.tensordict_utils import get_non_tensor_data

from rollfit.core.record import RolloutMode
from rollfit.training.plugin import PluginOptions, check_servers, connect, start_from
from rollfit.training.samples import Samples, ScoredRollout
from rollfit.training.verl.config import checked_options, group_size, job_of
from rollfit.training.verl.refusals import check_windows
from rollfit.training.verl.worker import Group, Worker

# What verl adds to a row of the dataset.
_VERLS_COLUMNS = {"uid", "global_steps", "validate", "raw_prompt", "dummy_tensor"}
_VERLS_COLUMNS |= {"tools_kwargs", "interaction_kwargs", "__rollout_n__"}


class Manager(AgentLoopManager):  # type: ignore[misc]
    """For `rollout.agent.agent_loop_manager_class`. Only verl and the sampler call it."""

    agent_loop_workers_class = ray.remote(Worker)

    @classmethod
    def create(cls, *, config: DictConfig, **parts: Any) -> Self:
        options = checked_options(config)
        manager: Self = super().create(config=config, **parts)
        manager._connect(options)
        return manager

    def generate_sequences(self, prompts: TensorDict) -> None:
        """Start a group for each prompt. The sampler waits for them."""
        step = int(prompts["global_steps"])
        # A step samples the weights of the step before. Its validation follows its update.
        mode: RolloutMode = "train"
        weight_version = step - 1
        if get_non_tensor_data(prompts, "validate", default=False):
            mode = "val"
            weight_version = step
        self._follow(weight_version)
        for index in range(len(prompts)):
            columns = _columns(prompts, index)
            size = int(columns.get("__rollout_n__", group_size(self.config, mode)))
            group = Group(columns["uid"], self._task(columns), size, step, mode, weight_version)
            worker = next(self._workers)
            play = worker.validate if mode == "val" else worker.train
            self._playing.append((group, play.remote(group)))

    def wait_for_training(self) -> dict[str, Samples]:
        """The samples of the groups that were started since the last wait, by their `uid`."""
        return {group.uid: samples for group, samples in self._wait()}

    def wait_for_validation(self) -> list[list[ScoredRollout]]:
        """The scored rollouts of each validation group that was started since the last wait."""
        groups, played = zip(*self._wait(), strict=True)
        if all(scored.reward is None for rollouts in played for scored in rollouts):
            ray.get(next(self._workers).put_unscored.remote(groups[0]))
        return list(played)

    def _wait(self) -> list[tuple[Group, Any]]:
        """A worker's failure is raised here. verl would poll for its group for ever."""
        groups, results = zip(*self._playing, strict=True)
        self._playing.clear()
        return list(zip(groups, ray.get(list(results)), strict=True))

    def _connect(self, options: PluginOptions) -> None:
        upstreams = self._upstreams()
        job = job_of(self.config, _served_model(upstreams[0]), upstreams)
        self.client = connect(options, job, on_ray=True)
        self.client.resume()  # an earlier trainer may have died during a pause
        check_servers(self.client, options, job)
        check_windows(self.client.status(), job)
        workers = self.agent_loop_workers
        ray.get([worker.connect.remote(self.client, options, job) for worker in workers])
        self.batch_options = options.batch_options(job)
        self._workers = itertools.cycle(workers)
        self._playing: list[tuple[Group, ray.ObjectRef]] = []
        self._weight_version: int | None = None

    def _follow(self, weight_version: int) -> None:
        """No call is in flight while verl updates its servers, so there is nothing to pause."""
        if weight_version == self._weight_version:
            return
        self.client.set_upstreams(self._upstreams())
        if self._weight_version is None:
            start_from(self.client, weight_version + 1, weight_version)
        else:
            self.client.resume(weight_version)
        self._weight_version = weight_version

    def _upstreams(self) -> list[str]:
        # verl gives a manager no public way to its servers' addresses.
        addresses = ray.get(self.llm_client._load_balancer.get_all_servers.remote())
        return [f"http://{address}" for address in addresses]

    def _task(self, columns: dict[str, Any]) -> dict[str, Any]:
        task = {name: value for name, value in columns.items() if name not in _VERLS_COLUMNS}
        return task | {"prompt": columns.get(self.config.data.prompt_key, columns["raw_prompt"])}


def _served_model(upstream: str) -> str:
    listed = httpx.get(f"{upstream}/v1/models", timeout=60, trust_env=False).raise_for_status()
    return str(listed.json()["data"][0]["id"])


def _columns(prompts: TensorDict, index: int) -> dict[str, Any]:
    columns = {}
    for name, column in prompts.items():
        if isinstance(column, torch.Tensor):
            columns[name] = column[index].tolist()
        elif isinstance(column, NonTensorData):
            columns[name] = column.data
        else:
            columns[name] = column[index].data
    return columns
