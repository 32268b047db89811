"""SkyRL's own loop and its wrapper of the model train a tiny Qwen3-VL on real vLLM."""

import json
import os
import pickle
import subprocess
import sys

import pytest

from tests.peers import seeing
from tests.peers.skyrl.expected import logprob_gaps
from tests.peers.skyrl.jobs import SkyrlJob
from tests.support import servers, tiny_vision

pytestmark = pytest.mark.variant

# The processor needs torchvision, which must be there before transformers is imported.
_WITH_TORCHVISION = """
import pickle, runpy, sys
runpy.run_path(sys.argv[1])
pickle.load(sys.stdin.buffer).run_here()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory, cluster):
    folder = tmp_path_factory.mktemp("images")
    arguments = "generator.inference_engine.engine_init_kwargs.mm_processor_kwargs"
    settings = {f"{arguments}.{name}": value for name, value in seeing.PIXELS.items()}
    settings |= {"rollfit.play": f"{seeing.__file__}:play", "trainer.epochs": 2}
    settings |= {"generator.vision_language_generator": True, "generator.max_input_length": 150}
    settings["trainer.policy.optimizer_config.lr"] = 0.1
    tasks = dict.fromkeys(["with an image", "without"], seeing.FATES)
    with tiny_vision.server("--mm-processor-kwargs", json.dumps(seeing.PIXELS)) as server:
        job = SkyrlJob(folder, tiny_vision.weights(), server.url, tasks, **settings)
        messages = tiny_vision.user("What is it?", tiny_vision.picture(0)), tiny_vision.user("Hm?")
        rows = [
            {"prompt": [each], "name": name} for name, each in zip(tasks, messages, strict=True)
        ]
        (folder / "train.json").write_text(json.dumps(rows))
        shim = servers.ROOT / "tests/support/vision_shim/sitecustomize.py"
        variables = tiny_vision.with_torchvision()
        env = os.environ | variables | {"PYTHONPATH": os.environ["PYTHONPATH"]}
        command = [sys.executable, "-c", _WITH_TORCHVISION, shim]
        subprocess.run(command, input=pickle.dumps(job), env=env, check=True)
    return job


@pytest.mark.parametrize("step", [1, 2])
def test_skyrls_logprobs_with_the_images_are_the_servers(job, step):
    gaps, logged = logprob_gaps(job.batch(step)), job.logged()[step]
    assert gaps.max() < 1e-3
    assert len(gaps) == logged["rollfit/tokens/trained"] == logged["rollfit/tokens/sampled"]
    assert logged["rollfit/calls_truncated"] > 0
    assert logged["policy/grad_norm"] > 0


def test_a_row_without_images_has_a_blank_one_after_its_last_token_with_loss(job):
    batch = job.batch(1)
    width = batch["loss_mask"].shape[1]
    is_pad = batch["sequences"] == tiny_vision.IMAGE_PAD
    assert is_pad.any(dim=1).all()
    pads_so_far = is_pad.cumsum(dim=1)[:, -width:]
    seen = (pads_so_far * batch["loss_mask"]).amax(dim=1)
    assert (seen == 0).any() and (seen > 0).any()


def test_each_rollout_has_one_advantage_for_all_its_rows(job):
    batch = job.batch(1)
    found = {round(each, 3) for each in batch["advantages"][batch["loss_mask"] == 1].tolist()}
    assert found == {-1.5, -0.5, 0.5, 1.5}  # of the rewards 0, 1, 2 and 3
