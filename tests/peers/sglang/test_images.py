"""On real SGLang with a tiny Qwen3-VL, images are counted, cut, and decoded as it decodes them."""

import pytest

from tests.images.screen_agent import PATHS, play
from tests.images.trained import EXACT, finished, largest_gap
from tests.peers.sglang import real
from tests.peers.sglang.conftest import gateway_for
from tests.support import tiny_vision
from tests.support.tiny_vision import MAX_IMAGES, NAME, picture, rotated_jpeg

pytestmark = pytest.mark.variant


@pytest.fixture(scope="module")
def vision():
    flags = ["--served-model-name", NAME, "--max-total-tokens", 2048]
    flags += ["--limit-mm-data-per-request", f'{{"image": {MAX_IMAGES}}}']
    flags += ["--mm-attention-backend", "sdpa"]
    server = real.sglang(tiny_vision.weights(), *flags, env=tiny_vision.with_torchvision())
    with tiny_vision.reference() as worker, server:
        yield tiny_vision.TinyVision(server.url, worker)


@pytest.fixture(scope="module")
def seeing(vision, tmp_path_factory):
    with gateway_for(vision.url, tmp_path_factory) as agent:
        yield agent


@pytest.mark.parametrize("api", PATHS)
def test_counts_are_exact_and_rows_have_the_pixels_that_the_model_saw(seeing, vision, api):
    files = [picture(1), picture(2, 300, 70), rotated_jpeg(3), picture(4, mode="RGBA")]
    for call in play(seeing, files, api, rollout=api):
        assert (call["counted_by"], call["notes"]) == ("local", ["saw_media"])
        assert call["prompt_tokens_original"] == len(call["prompt_token_ids"])
    found = finished(seeing, api, step=list(PATHS).index(api))
    assert [len(sample.row.images) for sample in found] == [1, 2, 3, 4]
    assert max(largest_gap(vision, sample.row) for sample in found) < EXACT


def test_past_the_window_old_images_go(seeing, vision):
    calls = play(seeing, [picture(seed, 256, 256) for seed in range(7)], rollout="long")
    assert calls[-1]["cut"]["lost_images"]
    assert {(call["counted_by"], *call["notes"]) for call in calls} == {("local", "saw_media")}
    found = finished(seeing, "long", step=9)
    assert max(largest_gap(vision, sample.row) for sample in found) < EXACT


def test_a_prompt_stays_under_the_servers_limit_on_images(seeing):
    calls = play(seeing, [picture(seed, 64, 64) for seed in range(8)], rollout="many")
    assert [len(call["images"]) for call in calls] == [1, 2, 3, 4, 5, 6, 4, 5]


def test_with_no_tokenizer_the_server_counts_and_images_are_cut(vision, tmp_path_factory):
    with gateway_for(vision.url, tmp_path_factory, "--tokenizer", "/none", counts=False) as agent:
        calls = play(agent, [picture(seed, 256, 256) for seed in range(6)])
    assert calls[-1]["cut"]["lost_images"]
    assert {(call["counted_by"], *call["notes"]) for call in calls} == {("server", "saw_media")}
