"""verl's agent loop manager: it connects the gateways, and hands groups to the workers."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import httpx
import ray
import torch
from omegaconf import DictConfig
from tensordict import NonTensorData, TensorDict
from verl.experimental.agent_loop import AgentLoopManager
from verl.utils.tensordict_utils import get_non_tensor_data

from rollfit.core.errors import ConfigError
from rollfit.core.middleware import VERLS_ADAPTER
from rollfit.core.record import RolloutMode
from rollfit.training.plugin import PluginOptions, check_servers, connect
from rollfit.training.plugin.task_images import parts_of
from rollfit.training.samples import ScoredRollout
from rollfit.training.verl.config import checked_options, group_size, job_of
from rollfit.training.verl.refusals import check_only_images, check_windows, serves_an_adapter
from rollfit.training.verl.worker import Group, PlayedGroup, Worker

# What verl adds to a row of the dataset.
_VERLS_COLUMNS = {"uid", "global_steps", "validate", "raw_prompt", "dummy_tensor"}
_VERLS_COLUMNS |= {"tools_kwargs", "interaction_kwargs", "__rollout_n__"}
_CANCEL_SECONDS = 10  # for the plays that are running when the job ends


class Manager(AgentLoopManager):  # type: ignore[misc]
    """For `rollout.agent.agent_loop_manager_class`. Only verl and the sampler call it."""

    agent_loop_workers_class = ray.remote(Worker)

    @classmethod
    def create(cls, *, config: DictConfig, **parts: Any) -> Self:
        options = checked_options(config, quietly=True)  # the sampler has named the settings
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
        for index in range(len(prompts)):
            columns = _columns(prompts, index)
            size = int(columns.get("__rollout_n__", group_size(self.config, mode)))
            group = Group(columns["uid"], self._task(columns), size, step, mode, weight_version)
            worker = next(self._workers)
            if mode == "val":
                self._validating.append((group, worker.validate.remote(group)))
            else:
                self._training[group.uid] = worker.train.remote(group)

    @property
    def groups_to_come(self) -> int:
        """The training groups that are in play, or are waiting for a step."""
        return len(self._training)

    def wait_for_training(self, seconds: float) -> None:
        """Wait that long for all groups to end, and raise a worker's failure.

        verl would poll for that worker's group for ever.
        """
        running = [each for each in self._training.values() if each not in self._ended]
        ended, _ = ray.wait(running, num_returns=len(running), timeout=seconds)
        self._ended |= dict(zip(ended, ray.get(ended), strict=True))

    def take(self, uids: Iterable[str]) -> list[PlayedGroup]:
        """Hand over groups that verl's queue shows as ended."""
        self.wait_for_training(0)
        results = [self._training.pop(uid) for uid in uids]
        return [self._ended.pop(each) if each in self._ended else ray.get(each) for each in results]

    def score_again(self, groups: Sequence[PlayedGroup], weight_version: int) -> list[PlayedGroup]:
        """The same groups, with their staleness measured against `weight_version`."""
        scoring = {
            group.uid: next(self._workers).score.remote(group, played, weight_version)
            for group, played, samples in groups
            if samples.options.weight_version != weight_version
        }
        scored = dict(zip(scoring, ray.get(list(scoring.values())), strict=True))
        return [scored.get(each.group.uid, each) for each in groups]

    def put(self, groups: Iterable[PlayedGroup]) -> None:
        ray.get([next(self._workers).put.remote(each) for each in groups])

    def cancel_training(self) -> None:
        """End the plays that no step will take, so that their rollouts and commands end too."""
        running = list(self._training.values())
        for each in running:
            ray.cancel(each)
        ray.wait(running, num_returns=len(running), timeout=_CANCEL_SECONDS)

    def wait_for_validation(self) -> list[list[ScoredRollout]]:
        """The scored rollouts of each validation group that was started since the last wait."""
        groups, results = zip(*self._validating, strict=True)
        self._validating.clear()
        played: list[list[ScoredRollout]] = ray.get(list(results))
        if all(scored.reward is None for rollouts in played for scored in rollouts):
            ray.get(next(self._workers).put_unscored.remote(groups[0]))
        return played

    def upstreams(self) -> list[str]:
        # verl gives a manager no public way to its servers' addresses.
        addresses = ray.get(self.llm_client._load_balancer.get_all_servers.remote())
        return [f"http://{address}" for address in addresses]

    def _connect(self, options: PluginOptions) -> None:
        upstreams = self.upstreams()
        model = policy_on(upstreams[0], is_adapter=serves_an_adapter(self.config))
        job = job_of(self.config, model, upstreams)
        self.client = connect(options, job, on_ray=True)
        self.client.resume()  # an earlier trainer may have died during a pause
        check_servers(self.client, options, job)
        check_windows(self.client.status(), job)
        workers = self.agent_loop_workers
        ray.get([worker.connect.remote(self.client, options, job) for worker in workers])
        self.batch_options = options.batch_options(job)
        self._workers = itertools.cycle(workers)
        self._training: dict[str, ray.ObjectRef] = {}  # by uid, until a step takes or drops it
        self._ended: dict[ray.ObjectRef, PlayedGroup] = {}  # those of them that have been fetched
        self._validating: list[tuple[Group, ray.ObjectRef]] = []

    def _task(self, columns: dict[str, Any]) -> dict[str, Any]:
        messages = columns["raw_prompt"]
        check_only_images(messages)
        task = {name: value for name, value in columns.items() if name not in _VERLS_COLUMNS}
        if parts_of(messages, "image"):
            return task | {"prompt": messages}
        return task | {"prompt": columns.get(self.config.data.prompt_key, messages)}


def policy_on(upstream: str, *, is_adapter: bool) -> str:
    """The name under which one of verl's servers lists the model that is being trained."""
    listed = httpx.get(f"{upstream}/v1/models", timeout=60, trust_env=False).raise_for_status()
    names = [str(model["id"]) for model in listed.json()["data"]]
    if not is_adapter:
        return names[0]
    if VERLS_ADAPTER not in names:
        raise ConfigError(
            f"The server at {upstream} does not list verl's LoRA adapter, so agents would sample "
            "the frozen base. Either verl did not load it, or this vLLM cannot take rollfit's "
            "middleware. Set actor_rollout_ref.model.lora.merge=true."
        )
    return VERLS_ADAPTER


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
