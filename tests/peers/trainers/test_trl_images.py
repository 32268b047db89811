"""EveryRowTrainer trains a tiny Qwen3-VL on real vLLM, with no option for images."""

import contextlib
import json
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from rollfit.training import Client
from tests.peers import seeing
from tests.peers.trainers import ranks, server, with_images
from tests.peers.trainers.test_trl_plugin import logged
from tests.support import servers, tiny_vision


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("images"), tiny_vision.weights()
    variables = tiny_vision.with_torchvision()
    flags = ["--mm-processor-kwargs", json.dumps(seeing.PIXELS), "--skip-mm-profiling"]
    flags += ["--limit-mm-per-prompt", json.dumps({"video": 0})]
    with (
        server.start(model, *flags, **variables) as vllm,
        servers.rollfit(vllm.url, folder / "rollfit.db", "--max-response-tokens", 6) as gateway,
        Client(gateway.url, run="images") as client,
        contextlib.chdir(folder),
    ):
        seen = ranks.run(with_images.__name__, model, vllm.url, gateway.url, **variables)
        yield SimpleNamespace(folder=folder, seen=seen, rollouts=client.rollouts(step=1))


def test_trls_logprobs_with_the_images_are_the_servers(job):
    for seen in job.seen:
        gaps = logged(seen["logs"], "sampling/sampling_logp_difference/max")
        assert len(gaps) == 2 and max(gaps) < 1e-3
        trained = logged(seen["logs"], "rollfit/tokens/trained")
        assert trained == logged(seen["logs"], "rollfit/tokens/sampled")


def test_the_step_has_each_kind_of_row(job):
    rows = with_images.rows_of(job.rollouts)
    assert any(not row.image_spans for row in rows)
    assert any(row.image_spans[-1].start > len(row.prompt) for row in rows if row.image_spans)
    assert any(call.outcome == "truncated" for each in job.rollouts for call in each.calls)


def test_transformers_alone_gives_each_row_its_recorded_logprobs(job):
    gaps = job.seen[0]["gaps"]
    assert len(gaps) == logged(job.seen[0]["logs"], "rollfit/tokens/sampled")[0]
    assert max(gaps) < 1e-3


def test_a_tasks_own_image_reaches_play(job):
    assert sorted(len(rollout.calls[0].images) for rollout in job.rollouts) == [0] * 4 + [1] * 4


def test_a_step_trains_the_vision_tower(job):
    folders = tiny_vision.weights(), job.folder / "images/checkpoint-1"
    name = "model.visual.patch_embed.proj.weight"
    before, after = (load_file(folder / "model.safetensors")[name] for folder in folders)
    assert not after.equal(before)


def test_a_processor_that_resizes_otherwise_stops_every_process(job):
    for seen in job.seen:
        assert "8 tokens of an image of 192 by 128 pixels" in seen["error"]
        assert "processor makes 24" in seen["error"]
