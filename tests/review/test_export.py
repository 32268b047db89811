"""`rollfit export`: which rollouts and replies it takes, and how it fails."""

import json
import shutil
import sys
import tracemalloc

import pytest
from msgspec.structs import replace

from rollfit.core.step import Taken, Training
from rollfit.review.export.lines import Export
from rollfit.review.reading.stores import Stores
from rollfit.store import lifecycle, steps
from tests.review.stored import write, writing
from tests.support.servers import ROOT
from tests.training.records import call, choice, failure, rollout


@pytest.fixture
def store(tmp_path):
    return tmp_path / "s.db"


@pytest.fixture
def export(command, store, tmp_path):
    def export(*flags):
        out = tmp_path / "out.jsonl"
        status, export.said = command("export", "--store", store, "--out", out, *flags)
        assert status == 0, status
        return [json.loads(line) for line in out.read_bytes().splitlines()]

    return export


@pytest.fixture
def marked(export):
    """The ids on which the mask is 1."""

    def marked(*flags):
        lines = export("--format", "tokens", *flags)
        pairs = [zip(each["input_ids"], each["assistant_masks"], strict=True) for each in lines]
        return sorted(token for line in pairs for token, bit in line if bit)

    return marked


def one(token, reward=1.0, **fields):
    return rollout(reward, call([1, 2], [token]), **fields)


def test_the_flags_choose_by_run_step_and_whole_reward(store, export, marked, command):
    write(
        store,
        one(10, 1.0, run="a", step=1),
        one(11, 0.0, run="a", step=2),
        one(12, 0.5, run="b", step=1, turn_rewards=[0.5]),
        one(13, None),
        one(14, -1.0, step=1),
    )
    assert marked() == [10, 11, 12, 13, 14]
    assert "of several runs. --run takes one of: '', 'a', 'b'." in export.said
    assert marked("--min-reward", 1) == [10, 12]
    assert marked("--min-reward", -1) == [10, 11, 12, 14]
    assert marked("--run", "a") == [10, 11]
    assert marked("--run", "") == [13, 14]
    assert marked("--step", 1, "--min-reward", 0) == [10, 12]
    assert marked("--min-reward", 2) == []
    assert "no training rollout there has that reward" in export.said
    records = export("--run", "a", "--min-reward", 1)
    assert [(line["type"], line.get("step")) for line in records] == [
        ("call", None),
        ("rollout", 1),
    ]
    error, _ = command("export", "--store", store, "--run", "c")
    assert error.endswith("--run takes one of: '', 'a', 'b'.")


def test_only_rollouts_that_were_played_to_their_end_and_kept_are_taken(store, marked):
    write(
        store,
        one(10, step=1),
        one(11, step=1, ending="cancelled"),
        one(12, step=1, ending="environment_fault"),
        rollout(1.0, call([1], [13]), failure("upstream_error", status=502), step=1),
        one(14, step=2),
    )
    with writing(store) as tables:
        lifecycle.discard(tables, None, 2)
    assert marked() == [10]


def test_validation_is_held_out_unless_its_run_has_nothing_else(store, export, marked):
    def held_out(token, **fields):
        return rollout(1.0, call([1], [token], mode="val"), mode="val", **fields)

    write(store, held_out(10, run="a", step=0), one(11, run="a", step=1), held_out(12, run="b"))
    assert marked() == [11]
    assert marked("--run", "a", "--step", 0) == []
    assert "no training rollout finished in that step" in export.said
    assert marked("--run", "b") == [12]
    assert "these are validation rollouts" in export.said


def test_it_does_not_matter_how_a_reply_was_sampled_or_trained(store, marked):
    calls = [
        call([1], [10], sampling={"temperature": 0}, notes=["raw_logprobs"]),
        call([2], [11], notes=["forced_tokens"], weight_version=1),
        call([3], choice([12], logprobs=None), weight_version=9),
        call([4], choice([13], logprobs=[-9999.0])),
        call(list(range(5, 50)), [14]),
    ]
    write(store, *(rollout(1.0, each, step=1) for each in calls))
    options = {"max_prompt_tokens": 8, "max_response_tokens": 8, "max_staleness": 0}
    with writing(store) as tables:
        steps.record(tables, None, 1, Taken(Training(options=options, taken=set())))
    assert marked() == [10, 11, 12, 13, 14]


def test_other_models_retries_media_and_unseen_ids_are_not_marked(store, marked):
    lost = call([1], [20], model="policy")
    write(
        store,
        rollout(1.0, lost, call([1], [10], model="policy", retry_of=lost.id)),
        rollout(1.0, call([1], [11], model="policy"), call([2], [21], model="grader")),
        rollout(1.0, call([2], [22], model="grader")),
        rollout(1.0, call([1], [23], model="policy", notes=["saw_media"])),
        rollout(1.0, call([1], choice([12, 24], tokens_past_stop=1), model="policy")),
        rollout(1.0, call(None, [25], model="policy")),
    )
    assert marked() == [10, 11, 12]


def test_a_reply_that_the_server_stopped_in_a_loop_is_not_whole(store, export, marked):
    write(store, one(10), rollout(1.0, call([1], choice([20, 20], finish_reason="repetition"))))
    assert marked() == [10]
    assert "as repetition: 1" in export.said


def test_a_store_and_its_copy_give_each_rollout_once(store, marked, tmp_path):
    copy = shutil.copy(write(store, one(10)), tmp_path / "copy.db")
    other = write(tmp_path / "other.db", one(11))
    assert marked("--store", copy, "--store", other) == [10, 11]


def test_messages_with_no_stored_text_fail_and_leave_the_old_file(store, export, command, tmp_path):
    write(store, one(10))
    out = tmp_path / "data" / "sft.jsonl"
    out.parent.mkdir()
    out.write_text("old")
    error, _ = command("export", "--store", store, "--format", "messages", "--out", out)
    assert "--store-text" in error
    assert "--format tokens" in error
    assert [file.read_text() for file in out.parent.iterdir()] == ["old"]

    asked = {"messages": [{"role": "developer", "content": "Be brief."}]}
    write(store, rollout(1.0, call(None, choice(None, text="Hi."), request=asked)))
    (line,) = export("--format", "messages")
    assert [message["role"] for message in line["messages"]] == ["system", "assistant"]
    assert "as text_missing: 1" in export.said


def test_a_line_has_no_variable_that_the_template_did_not_get(store, export):
    asked = {"messages": [{"role": "user", "content": "Hi."}], "reasoning_effort": "none"}
    asked["chat_template_kwargs"] = {"add_generation_prompt": True}
    turn = call(None, choice(None, text="Hi."), request=asked, notes=["effort_left_out"])
    write(store, rollout(1.0, turn))
    (line,) = export("--format", "messages")
    assert line["chat_template_kwargs"] == {"enable_thinking": False}


def test_parquet_says_what_it_needs(store, command, monkeypatch, tmp_path):
    flags = ["export", "--store", write(store, one(10)), "--out", tmp_path / "sft.parquet"]
    assert "Parquet needs --format" in command(*flags)[1]
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "rollfit[parquet]" in command(*flags, "--format", "tokens")[0]


@pytest.mark.parametrize("version", [1, 2])
def test_old_stores_give_the_ids_that_they_recorded(store, export, version):
    shutil.copyfile(ROOT / f"tests/data/store-format-{version}.db", store)
    calls = [line for line in export() if line["type"] == "call" and not line["is_drop"]]
    seen = [
        each["prompt_token_ids"] + reply["token_ids"]
        for each in calls
        for reply in each["choices"]
        if each["prompt_token_ids"] and reply["token_ids"]
    ]
    lines = export("--format", "tokens")
    assert lines
    assert all(line["input_ids"] in seen for line in lines)


@pytest.mark.parametrize("format", [None, "tokens", "messages"])
def test_memory_does_not_grow_with_the_store(tmp_path, format):
    def peak(rollouts):
        asked = {"messages": [{"role": "user", "content": "Hi. " * 200}]}
        turn = call(list(range(200)), [7], request=asked, model="policy")
        played = [rollout(1.0, replace(turn, id=f"{n:032}")) for n in range(rollouts)]
        store = tmp_path / f"{rollouts}.db"
        with Stores([store if store.exists() else write(store, *played)]) as stores:
            tracemalloc.start()
            try:
                assert sum(1 for _ in Export(stores, format, None, None, None).lines()) >= rollouts
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    # Other threads of this process count too, and can only add to a peak.
    allowed = peak(410) + 30_000
    assert any(peak(810) < allowed for _ in range(3))
