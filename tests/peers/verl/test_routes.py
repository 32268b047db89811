"""Routed experts, as far as verl's own rows. Their replay needs Megatron or VeOmni."""

import asyncio
import os
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from rollfit.core.errors import ConfigError
from rollfit.training.verl.attachments import Attachments
from rollfit.training.verl.config import checked_options, job_of
from rollfit.training.verl.rows import training_row
from tests.peers import routed
from tests.peers.verl import launch
from tests.peers.verl.test_refusals import ROLLOUT, config
from tests.support import servers, tiny_experts

REPLAY = f"{ROLLOUT}.enable_rollout_routing_replay=true"
R3 = "model_engine=megatron actor_rollout_ref.actor.megatron.router_replay.mode=R3"


def job_for(overrides):
    composed = config(overrides)
    checked_options(composed)
    return job_of(composed, "policy", [])


def attachments_for(model_config):
    worker = SimpleNamespace(processor=None, _get_mm_processor_kwargs=dict)
    worker.model_config = SimpleNamespace(hf_config=model_config)
    return Attachments(worker, replays_routes=True)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    job = job_for(REPLAY)
    with routed.played(job, tmp_path_factory.mktemp("stores")) as samples:
        yield samples


def queued(sample, model_config=routed.CONFIG):
    row = training_row(sample, 1, 0, None)
    asyncio.run(attachments_for(model_config).add(row, sample.row))
    return row.as_dict()


def test_each_token_but_the_last_has_its_own_route(samples):
    *real, minimal = map(queued, samples)
    assert len(real) == 2
    for row in real:
        ids = [*row["prompts"], *row["responses"]]
        assert row["routed_experts"][:-1].tolist() == routed.routes_of(ids)
    assert minimal["routed_experts"].shape == (2, *real[0]["routed_experts"].shape[1:])


def test_another_models_routes_are_refused(samples):
    deeper = type(routed.CONFIG)(num_hidden_layers=99)
    with pytest.raises(ConfigError, match="serve the trainer's own model"):
        queued(next(iter(samples)), deeper)


def test_a_model_without_experts_is_refused():
    with pytest.raises(ConfigError, match="Turn routing replay off"):
        attachments_for(LlamaConfig())


@pytest.mark.parametrize(("overrides", "replays"), [(R3, True), (R3.replace("R3", "R2"), False)])
def test_only_r3_takes_the_servers_routes(overrides, replays):
    assert job_for(overrides).replays_routes == replays


@pytest.mark.variant
def test_main_ppo_brings_a_real_servers_routes_to_its_engine(tmp_path, monkeypatch):
    model = tmp_path / "model"
    tiny_experts._build(model, seed=0, experts=16)
    fates = ["three_turns", "truncated", "sub_agents", "overflow_on_turn_1"]
    task = {"prompt": [{"role": "user", "content": "Go."}], "data_source": "fates", "name": "a"}
    for split in ("train", "val"):
        rows = pd.DataFrame([task | {"fates": fates, "rewards": [0, 1, 2, 3]}])
        rows.to_parquet(tmp_path / f"{split}.parquet")
    shim = servers.ROOT / "tests/support/experts_shim"
    flags = ["--enable-return-routed-experts", "--worker-extension-cls", "cpu_routes.Extension"]
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{shim}:{os.environ['PYTHONPATH']}")
        server = launch.start_vllm(model, *flags)
    one_step = ["data.train_batch_size=1", "trainer.total_training_steps=1"]
    with server:
        run = launch.main_ppo(tmp_path, model, tmp_path, server.url, REPLAY, *one_step)

    router = AutoModelForCausalLM.from_pretrained(model)
    rows = [row for row in run.rows(1) if any(row["response_mask"])]
    assert len(rows) >= 6
    for row in rows:
        ids = torch.tensor([row["prompts"] + row["responses"][:-1]])
        logits = torch.stack(router(ids, output_router_logits=True).router_logits, 1)
        own = logits.topk(tiny_experts.TOP_K).indices.sort().values
        assert torch.tensor(row["routed_experts"][:-1]).sort().values.equal(own)
