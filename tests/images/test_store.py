"""What the store keeps of an agent's screenshots, on real vLLM."""

from benchmarks import screenshots
from tests.evaluation.conftest import User
from tests.operations.conftest import command  # noqa: F401
from tests.support import tiny_vision
from tests.support.screens import name_of

_AGENT = """
import httpx

def play(base_url, task):
    history = []
    for screen in task["screens"]:
        history.append(screen)
        body = {"model": "any", "messages": history, "max_tokens": 2}
        reply = httpx.post(f"{base_url}/chat/completions", json=body, timeout=300)
        history.append({"role": "assistant", "content": "Next."})
    return float(reply.is_success)
"""


def test_the_store_of_40_screenshots_is_little_more_than_their_files(vision, tmp_path):
    """As in the benchmark, but this server takes six images, so the older ones are cut."""
    files = [screenshots.screenshot(number) for number in range(screenshots.TURNS)]
    size = screenshots.store_size(vision.url, tmp_path / "s.db", files, "--store-text")
    assert 1 < size / sum(map(len, files)) <= 1.2


def test_an_evaluation_counts_turns_with_images_as_trained(vision, tmp_path, command):  # noqa: F811
    files = [tiny_vision.picture(seed) for seed in (1, 2)]
    user, store = User(tmp_path), tmp_path / "s.db"
    (tmp_path / "agent.py").write_text(_AGENT)
    user.write({"id": "t", "screens": [tiny_vision.user("Now?", file) for file in files]})
    metrics = user.metrics("-n", 1, "--upstream", vision.url, "--store", store)
    assert metrics["reward/mean"] == 1
    assert metrics["tokens/trained"] == metrics["tokens/sampled"] > 0

    _, listed = command("show", "--store", store)
    rollout_id = listed.splitlines()[2].split()[2]
    _, shown = command("show", rollout_id, "--store", store)
    assert all(f"[image {name_of(file)[:12]}, 12 tokens]" in shown for file in files)
    assert shown.count("loss, in row") == 2
