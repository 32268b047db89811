"""verl's own main_ppo trains a tiny Qwen3-VL on real vLLM, with no option for images."""

import asyncio
import json
import threading
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.torch import load_file

from rollfit.training import Client
from rollfit.training.verl.attachments import Attachments
from tests.peers import seeing
from tests.peers.verl import launch
from tests.peers.verl.test_main_ppo import RUN
from tests.peers.verl.versions import weights_of
from tests.support import servers, tiny_vision

QUESTION = "What is it?"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """As verl's geo3k.py writes it. The last task has no image of its own."""
    folder = tmp_path_factory.mktemp("data")
    rows = [
        {
            "prompt": [{"role": "user", "content": "<image>" * count + QUESTION}],
            "images": [{"bytes": tiny_vision.picture(seed)} for seed in range(count)],
            "data_source": "screens",
            "name": f"has {count}",
        }
        for count in (1, 0)
    ]
    pd.DataFrame(rows).to_parquet(folder / "train.parquet")
    pd.DataFrame(rows).to_parquet(folder / "val.parquet")
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory, data):
    folder, model = tmp_path_factory.mktemp("images"), tiny_vision.weights()
    pixels = [f"+data.mm_processor_kwargs.{name}={value}" for name, value in seeing.PIXELS.items()]
    flags = ["--skip-mm-profiling", "--limit-mm-per-prompt", json.dumps({"video": 0})]
    more = [f"rollfit.play={seeing.__file__}:play", "data.train_batch_size=2", *pixels]
    more += ["trainer.val_before_train=false", "trainer.test_freq=2"]
    more.append("actor_rollout_ref.actor.ppo_mini_batch_size=2")
    more.append(f"trainer.validation_data_dir={folder}/generations")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in tiny_vision.with_torchvision().items():
            patch.setenv(name, value)
        with launch.start_vllm(model, *flags, overrides=pixels) as server:
            return launch.main_ppo(folder, model, data, server.url, *more)


def images_in(ids):
    return sum(token == tiny_vision.IMAGE_PAD for token, _ in groupby(ids))


@pytest.mark.parametrize("step", [1, 2])
def test_verls_logprobs_with_the_images_are_the_servers(run, step):
    gaps = [
        abs(row["old_log_probs"][at] - row["rollout_log_probs"][at])
        for row in run.rows(step)
        for at, mask in enumerate(row["response_mask"])
        if mask
    ]
    assert max(gaps) < 1e-3
    logged = run.logged(step)
    assert len(gaps) == logged["rollfit/tokens/trained"] == logged["rollfit/tokens/sampled"]


def test_the_steps_have_each_kind_of_row(run):
    rows = run.rows(1) + run.rows(2)
    assert any(images_in(row["responses"]) > 1 for row in rows)
    assert any(not images_in(row["prompts"] + row["responses"]) for row in rows)
    assert run.logged(1)["rollfit/calls_truncated"] > 0


def test_a_tasks_own_image_reaches_play(run):
    (store,) = run.folder.glob("rollfit-*/*/*.db")
    nowhere = f"http://127.0.0.1:{servers.free_port()}"
    with (
        servers.rollfit(nowhere, store, ready="/health") as gateway,
        Client(gateway.url, run=RUN) as client,
    ):
        firsts = [rollout.calls[0] for rollout in client.rollouts(step=1)]
    assert sorted(len(call.images) for call in firsts) == [0] * 4 + [1] * 4


def test_a_step_trains_the_vision_tower(run):
    before, after = (load_file(weights_of(run.folder, n) / "model.safetensors") for n in (0, 1))
    name = "model.visual.patch_embed.proj.weight"
    assert (after[name] - before[name]).abs().max() > 5e-3  # more than weight decay gives


def test_validation_scores_tasks_with_images(run):
    assert run.logged(2)["val-core/screens/reward/mean@1"] == 0
    assert len(pd.read_json(run.folder / "generations/2.jsonl", lines=True)) == 2


def test_the_processor_is_used_only_on_verls_thread():
    """Its tokenizer would now and then end the job with "Already borrowed"."""
    ids, threads = np.array([tiny_vision.IMAGE_PAD]), []

    def processor(**_):
        threads.append(threading.current_thread())
        return {"input_ids": ids}

    processor.image_token = "<image>"
    worker = SimpleNamespace(processor=processor, _get_mm_processor_kwargs=dict)
    row = SimpleNamespace(prompt=ids, response=ids, images=[Image.new("RGB", (32, 32))])
    row.image_spans = [SimpleNamespace(start=0, tokens=1)]

    asyncio.run(Attachments(worker, replays_routes=False).add(SimpleNamespace(), row))

    assert threads == [threading.current_thread()]
