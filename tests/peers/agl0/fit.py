"""Run the manual's `Trainer` in a process of its own, and bring back what reached the loss."""

import asyncio
import contextlib
import dataclasses
import functools
import multiprocessing
import os
import pickle
import signal
import traceback
import types

import torch
from agentlightning import Rollout
from agentlightning.algorithm.verl import interface
from agentlightning.verl.daemon import AgentModeDaemon
from verl.trainer.ppo.ray_trainer import compute_response_mask

from tests.peers.agl0 import cpu
from tests.peers.agl0.agent import GROUP, make_agent
from tests.support.servers import MODEL, free_port

MAX_PROMPT, MAX_RESPONSE = 160, 8
TRAJECTORY_PROMPT = 128  # below the prompt cap, so that a cut turn can be too wide to start a row


def verl_config(level, tasks_per_step):
    widths = {"trajectory_max_prompt_length": TRAJECTORY_PROMPT}
    widths["trajectory_max_response_length"] = 192
    actor = {"ppo_mini_batch_size": 1, "ppo_micro_batch_size_per_gpu": 1}
    actor |= {"use_remove_padding": True, "use_torch_compile": False}
    return {
        "agentlightning": {"trace_aggregator": {"level": level, **widths}},
        # Without normalisation an advantage is the reward less its group's baseline.
        "algorithm": {"adv_estimator": "grpo", "norm_adv_by_std_in_grpo": False},
        "data": {
            "train_batch_size": tasks_per_step,
            "max_prompt_length": MAX_PROMPT,
            "max_response_length": MAX_RESPONSE,
            "shuffle": False,
            "dataloader_num_workers": 0,
        },
        "actor_rollout_ref": {
            "model": {"path": MODEL},
            "actor": actor,
            "rollout": {
                "n": GROUP,
                "temperature": cpu.TEMPERATURE,
                "log_prob_micro_batch_size_per_gpu": 1,
            },
        },
        "trainer": {
            "n_gpus_per_node": 1,
            "total_epochs": 1,
            "logger": ["console"],
            "resume_mode": "disable",
        },
    }


@dataclasses.dataclass
class Row:
    rollout_id: str
    advantage: float
    samples: list  # each stretch of tokens that carries loss, as (all tokens before it, stretch)


@dataclasses.dataclass
class Fit:
    steps: list  # the rows of each completed step
    grad_norms: list
    error: Exception | None
    trace: str
    spans: dict  # by rollout
    fates: dict  # by rollout: its task's fate, and whether it was spared

    def victim(self, fate):
        return next(id for id, met in self.fates.items() if met == (fate, False))

    def rows(self, rollout_id):
        return [row for row in self.steps[0] if row.rollout_id == rollout_id]

    def baseline(self, fate):
        healthy = [id for id, met in self.fates.items() if met == (fate, True)]
        (advantage,) = {row.advantage for id in healthy for row in self.rows(id)}
        return 1 - advantage


def rows_of(data):
    rows = []
    for index, rollout_id in enumerate(data.non_tensor_batch["rollout_id_list"]):
        row = data.batch[index]
        attended = row["attention_mask"].bool()
        ids = row["input_ids"][attended].tolist()
        mask = torch.cat([torch.zeros_like(row["prompts"]), row["response_mask"]])[attended]
        edges = torch.diff(mask, append=torch.zeros(1)).nonzero().flatten().add(1).tolist()
        samples = [(ids[:a], ids[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
        advantage = row["advantages"][0].item() if "advantages" in row else None
        rows.append(Row(str(rollout_id), advantage, samples))
    return rows


def _fit(folder, trainer_lines, config, agent, tasks, val_tasks, vllm_url):
    os.setsid()
    os.environ.update(AGL_SERVER_HOST="127.0.0.1", AGL_SERVER_PORT=str(free_port()))
    scope = {"config": config}
    exec(trainer_lines, scope)
    trainer, merged = scope["trainer"], scope["algorithm"].config
    workers = cpu.Workers(merged.actor_rollout_ref.actor)
    interface.run_ppo = functools.partial(cpu.run_ppo, workers=workers, vllm_url=vllm_url)
    error, trace = None, ""
    try:
        trainer.fit(agent, tasks, val_dataset=val_tasks)
    except Exception as raised:
        error, trace = raised, traceback.format_exc()
    log = [line.split("\t") for line in (folder / "log").read_text().splitlines()]
    result = Fit(
        steps=[rows_of(data) for data, _ in workers.updates],
        grad_norms=[norm for _, metrics in workers.updates for norm in metrics["actor/grad_norm"]],
        error=error,
        trace=trace,
        spans={id: list(asyncio.run(trainer.store.query_spans(id))) for id, _, _ in log},
        fates={id: (fate, healthy == "True") for id, fate, healthy in log},
    )
    (folder / "result").write_bytes(pickle.dumps(result))
    os._exit(0)  # Agent Lightning never stops its LLMProxy, and would wait for it


def fit(folder, trainer_lines, client_lines, broken_url, config, tasks, vllm_url, val_tasks=None):
    agent = make_agent(client_lines, broken_url, folder / "log")
    arguments = (folder, trainer_lines, config, agent, tasks, val_tasks, vllm_url)
    # A fork spares each run the half minute that these packages take to import.
    process = multiprocessing.get_context("fork").Process(target=_fit, args=arguments)
    process.start()
    try:
        while process.is_alive():  # join() alone would wait for the processes that it forked
            process.join(0.5)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return pickle.loads((folder / "result").read_bytes())


def replay(adapter, spans, level):
    """The rows that the trainer's daemon builds from one rollout's spans, and its reward."""

    async def query_spans(*_, **__):
        return spans

    daemon = AgentModeDaemon(
        *(None, 1, {}, None, 1, 2),
        llm_proxy=object(),  # left out, it would make one that listens on every interface
        store=types.SimpleNamespace(query_spans=query_spans),
        adapter=adapter,
        trace_aggregator={"level": level},
    )
    rollout = Rollout(rollout_id=spans[0].rollout_id, input={}, start_time=0)
    daemon._completed_rollouts_v0["it"] = asyncio.run(daemon._validate_data_v1(rollout))
    daemon._task_id_to_original_sample["it"], daemon._total_tasks_queued = {"data_id": "task"}, 1
    width = TRAJECTORY_PROMPT if level == "trajectory" else MAX_PROMPT
    data, metrics = daemon.get_train_data_batch(width, 192, torch.device("cpu"), 1)
    if "response_mask" not in data.batch:
        data.batch["response_mask"] = compute_response_mask(data)
    flagged = data.batch["is_drop_mask"].tolist()
    rows = [row for row, is_drop in zip(rows_of(data), flagged, strict=True) if not is_drop]
    return rows, metrics["training/reward"]
