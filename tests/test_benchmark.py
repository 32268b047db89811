"""Keeps the benchmark working, on rollfit alone and at a small size. No test here is timed."""

import itertools
import json
from xml.etree import ElementTree

import pytest

from benchmarks import model, page, screenshots, step, table, upstream
from benchmarks.gateways import Rollfit, UnfairRunError
from benchmarks.load import Load, Target
from benchmarks.memory import LongRun
from benchmarks.rollouts import GROUP, rollouts
from benchmarks.runner import Runner
from benchmarks.works import Agents, Disk, Turns
from tests.support.servers import ROOT, fetch

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return model.build(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(built):
    with upstream.server(built) as started:
        yield started


def group(built, turns=3):
    return list(itertools.islice(rollouts(built, "r", first_prompt=3000, turns=turns), GROUP))


def test_upstream_gives_the_ids_of_transformers_and_the_reply_that_the_next_turn_holds(
    built, server
):
    for rollout in group(built):
        request, following = (json.loads(rollout.body(turn)) for turn in (1, 2))
        reply = fetch(f"{server.url}/v1/chat/completions", request)
        text = built.render(request["messages"], request["tools"], prompt=True)
        assert reply["prompt_token_ids"] == built.tokenizer.encode(text, add_special_tokens=False)
        (choice,) = reply["choices"]
        assert len(choice["token_ids"]) == len(choice["logprobs"]["content"]) == 256
        *history, said, _ = following["messages"]
        assert history == request["messages"]
        assert said.items() <= choice["message"].items()


def test_rollouts_share_their_task_and_nothing_else(built):
    some = group(built)
    assert len({tuple(rollout.messages[:2]) for rollout in some}) == 1
    later = [message for rollout in some for message in rollout.messages[2:]]
    assert len(set(later)) == len(later) > 0


def test_the_load_counts_errors_and_abandoned_calls(built, server):
    assert Load(2).run(Target(server.port, "/missing"), group(built)).errors == {"HTTP 404": GROUP}
    with upstream.paced(server.url, delay=60):
        result = Load(GROUP, deadline=0.5).run(Target(server.port), group(built))
    assert (result.calls, len(result.abandoned)) == (0, GROUP)


def test_every_kind_of_work_measures_rollfit(built, server, tmp_path):
    works = {
        "8k": Turns(8000, groups=1, turns=2),
        "stream": Turns(3000, groups=1, turns=1, chunk_gap=0.001),
        "1000 agents": Agents(8, seconds=1, deadline=120, delay=0.5),
        "disk": Disk(1, turns=5),
        "long run": LongRun(120),
    }
    plan = {name: ["rollfit"] for name in works}
    plan["8k"] += ["window 4k", "opened", "responses", "messages"]
    samples = Runner(built, server, tmp_path).run(plan, 1, works)
    for name, contenders in plan.items():
        for contender in contenders:
            (figures,) = samples[name][contender]
            assert figures.get("errors", 0) == 0
            assert figures["calls"] > 0
    assert 7000 < samples["8k"]["rollfit"][0]["prompt_tokens"] < 9000
    for api in ("responses", "messages"):
        assert (
            samples["8k"][api][0]["prompt_tokens"] == samples["8k"]["rollfit"][0]["prompt_tokens"]
        )
    assert samples["8k"]["window 4k"][0]["prompt_tokens"] < 4096
    assert "store / JSONL" in table.tables(samples)
    assert "over the last third" in table.tables(samples)


def test_a_run_in_which_rollfit_did_less_than_its_work_is_refused(built, server, tmp_path):
    gateway, (rollout, *_) = Rollfit(server.url, tmp_path, window=32_768), group(built)
    with gateway.server:
        calls = Load(1).run(gateway.target, [rollout]).calls
    Rollfit(server.url, tmp_path).audit({rollout.id}, calls)
    with pytest.raises(UnfairRunError, match="truncated"):
        gateway.audit({rollout.id}, calls)
    with pytest.raises(UnfairRunError, match="expected 4 records"):
        Rollfit(server.url, tmp_path).audit({rollout.id}, calls + 1)


def test_the_page_holds_medians_against_the_best_peer(tmp_path):
    times = {"rollfit": [9, 2, 3], "rllm": [12] * 3, "agl": [10] * 3, "litellm": [20] * 3}
    samples = {"8k": {name: [{"cpu_ms": ms} for ms in each] for name, each in times.items()}}
    samples["8k"]["agl"][0]["errors"] = 2
    copy = tmp_path / "measurements.md"
    copy.write_text((ROOT / "docs/measurements.md").read_text())
    page.write(copy, samples, 3)
    text = " ".join(copy.read_text().split())
    assert "| 3 | 12 | 10 (2 errors) | 20 |" in text
    assert "at 8k / best recording peer | 3 / 10 ms | 0.3 | ≤ 0.35 | met |" in text
    assert "The same, at 64k" not in text
    assert "## Long runs" in text
    assert "LiteLLM" in ElementTree.parse(copy.with_suffix(".svg")).getroot().itertext()


def test_abandoned_calls_make_a_figure_a_bound_and_rollfit_miss():
    def result(ours, theirs):
        rates = {"rollfit": (300, ours), "router": (50, theirs)}
        samples = {
            name: [{"calls_per_s": rate, "abandoned": n}] for name, (rate, n) in rates.items()
        }
        return " ".join(table.tables({"1000 agents": samples}).split())

    assert "| 300 | ≤ 50 |" in result(0, 7)
    assert "| 6 | ≥ 0.45 | met |" in result(0, 7)
    assert "| 6 | ≥ 0.45 | **missed** |" in result(1, 0)


def test_reading_a_step_is_measured_against_each_target(tmp_path):
    sizes = step.Sizes(batch=10, samples=20, long=2, turns=8, growth=200)
    costs = step.measure(tmp_path, sizes, repeats=1)
    assert costs["samples: samples"]["rows"] == 20
    assert 0 < costs["batch: long"]["moved_mb"] < 12 * costs["batch: short"]["moved_mb"]
    assert costs["batch: batch"]["arrays_mb"] == costs["command: batch"]["arrays_mb"]
    costs["samples: samples"]["peak_mb"] = 3001
    text = " ".join(step.tables(costs, sizes).split())
    assert "20 rollouts: peak | 3,001 MB | < 3,000 | **missed** |" in text
    assert "MB | < 0.5 | met |" in text


def test_reading_screenshots_is_measured_against_each_target(tmp_path):
    """tests/images has the store's size, which takes real vLLM."""
    files = [screenshots.screenshot(number) for number in range(10)]
    cpu = screenshots.trainer_cpu(tmp_path / "s.db", files, rollouts=1, repeats=1)
    assert all(seconds > 0 for pair in cpu.values() for seconds in pair)
    text = " ".join(screenshots.tables(10**6, {"Store": 1_300_000}, cpu).split())
    assert "| Store | 1.3 times (1.3 / 1 MB) | ≤ 1.2 | **missed** |" in text
    assert text.count("≤ 12 |") == 3
