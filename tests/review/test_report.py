import itertools
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from rollfit.core.record import Call, Choice, Opening
from rollfit.review.report.calls import (
    LAST_TURN,
    NeededCaps,
    TurnLengths,
    WorstRollout,
    call_statistics,
)
from rollfit.review.report.output import Report
from rollfit.store import lifecycle, schema
from rollfit.store.tables import NewCall, Tables
from tests.review import stored
from tests.support.servers import ROOT
from tests.training import records

_ids = map(str, itertools.count())


def call(asked, rollout_id="r", **fields):
    """A call under a window of 4,096 and a prompt cap of 1,000."""
    dropped = "drop_reason" in fields
    defaults = {
        "id": next(_ids),
        "window": 4096,
        "prompt_cap": 1000,
        "outcome": "dropped" if dropped else "truncated" if asked > 1000 else "passed",
        "is_drop": dropped,
        "prompt_tokens": None if dropped else min(asked, 700),
    }
    return Call(rollout_id=rollout_id, prompt_tokens_original=asked, **defaults | fields)


def write(path, calls):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        schema.prepare(database, path)
        tables = Tables(database)
        database.execute("BEGIN")
        for each in calls:
            tables.insert(NewCall(each))
        database.commit()
    return path


def test_turns_are_counted_within_each_attempt_without_retries_or_validation():
    calls = [call(10 * n, f"r{n}") for n in range(1, 10)]
    calls += [call(100, "r1", attempt_id="again"), call(5, None), call(9999, "r1", mode="val")]
    calls += [call(1200, "r1", id="lost"), call(1200, "r1", retry_of="lost")]
    calls += [call(3000, "r1", drop_reason="prompt_too_long")]
    statistics = call_statistics(calls)
    assert statistics.turns == [
        TurnLengths(1, calls=10, median=50, p90=90, longest=100, forwarded=50),
        TurnLengths(2, calls=1, median=1200, p90=1200, longest=1200, forwarded=700),
        TurnLengths(3, calls=1, median=3000, p90=3000, longest=3000, forwarded=None),
    ]
    assert statistics.outcomes == {"passed": 11, "truncated": 1, "dropped": 1}
    assert (statistics.superseded, statistics.other_mode, statistics.without_rollout) == (1, 1, 1)
    assert call_statistics(calls, "val").calls == 1


def test_a_runaway_rollout_ends_in_the_last_turn():
    statistics = call_statistics(call(5) for _ in range(LAST_TURN + 50))
    assert (len(statistics.turns), statistics.turns[-1].calls) == (LAST_TURN, 51)
    assert "includes all later turns" in Report(statistics).as_page()


def test_the_caps_are_the_smallest_that_avoid_99_percent_of_the_cuts():
    calls = [call(500)] * 1000 + [call(1000 + n, max_tokens_requested=64) for n in range(1, 200)]
    calls += [call(90_000, drop_reason="prompt_too_long"), call(70_000, drop_reason="timeout")]
    calls += [call(800, outcome="truncated")]  # by the observation cap
    calls += [call(5000, choices=[Choice(prompt_token_ids=[1])])]  # a sum over several prompts
    cut = [Choice(cut_by="response_cap")]
    calls += [call(5, choices=cut, max_tokens_requested=n) for n in [*[512] * 99, 10**30]]
    assert call_statistics(calls).caps == NeededCaps(
        over_budget=200,
        prompt_cap=1198,
        window=1198 + 64,
        other_cuts=2,
        capped_replies=100,
        response_cap=512,
    )


def test_no_response_cap_is_made_up_for_agents_without_a_limit():
    text = Report(call_statistics([call(5, choices=[Choice(cut_by="response_cap")])])).as_text()
    assert "--max-response-tokens" not in text
    assert "unknown" in text


def test_the_worst_rollouts_come_first_with_their_largest_part():
    calls = [
        call(900, "long", drop_reason="timeout"),
        call(1500, "cut"),
        call(1100, "task", task_cut=True),
    ]
    calls += [call(10, "bad", prompt_chars={"user": 9})]
    calls += [
        call(5000, "bad", drop_reason="prompt_too_long", prompt_chars={"a": 1, "tool:cat": 9})
    ]
    calls += [call(20, "bad", prompt_chars={"system": 9})]
    worst = call_statistics(calls).worst_rollouts
    assert [each.rollout_id for each in worst] == ["bad", "task", "cut", "long"]
    assert worst[0] == WorstRollout("bad", None, None, 3, 1, 0, 0, 5000, "tool:cat")


def test_tokens_are_shared_out_by_characters_and_labelled_an_estimate():
    calls = [call(100, prompt_chars={"user": 30, "tool:cat": 10})] * 2
    calls += [call(1, prompt_chars={f"tool:{n}": 1}) for n in range(11_000)]  # more than are held
    calls += [call(100, prompt_chars={"tool:cat": 7})]
    statistics = call_statistics(calls)
    assert list(statistics.sources.items())[:2] == [("tool:cat", 150), ("user", 150)]
    assert statistics.source_tokens == 11_300
    assert "An estimate" in Report(statistics).as_text()


def test_ids_and_tool_names_cannot_steer_a_terminal_or_a_page():
    name = "\x1b[2J\u202e\n<script>{{1}}'"
    statistics = call_statistics([call(5, name, attempt_id=name, prompt_chars={f"tool:{name}": 1})])
    text = Report(statistics).as_text()
    assert text.count(r"\x1b[2J\u202e\n<script>{{1}}'") == 4
    assert text.replace("\n", "").isprintable()
    assert "<script" not in Report(statistics).as_page()


@pytest.mark.parametrize(
    "calls",
    [[], [Call(id="1")], [Call(id="1", rollout_id="r", prompt_tokens_original=1)], [call(10**9)]],
    ids=["empty", "uncounted", "no window", "giant"],
)
def test_the_command_copes_with_a_sparse_store(command, tmp_path, calls):
    store, out = write(tmp_path / "store.db", calls), tmp_path / "report.html"
    status, text = command("report", "--store", store, "--html", out)
    assert status == 0
    assert text.startswith(f"{len(calls)} train call")
    assert f"{len(calls)} train call" in out.read_text()


def test_several_stores_are_summed_and_each_is_read_once(command, tmp_path):
    first, second = (write(tmp_path / name, [call(5, name)]) for name in "ab")
    _, text = command("report", "--store", first, "--store", second, "--store", first)
    assert text.startswith("2 train calls in 2 rollouts.")


def test_wrong_files_get_one_line_with_a_remedy(command, tmp_path):
    store = write(tmp_path / "store.db", [call(5)])
    assert "Give --store" in command("report", "--store", tmp_path / "missing.db")[0]
    assert "Give --html" in command("report", "--store", store, "--html", tmp_path / "no/out")[0]
    assert "overwrite" in command("report", "--store", store, "--html", store)[0]
    assert command("report", "--store", store)[0] == 0


@pytest.mark.slow
def test_memory_does_not_grow_with_the_store(tmp_path):
    def peak_megabytes(count):
        calls = (
            call(200 * (n % 7 + 1), f"{n // 2:036}", prompt_chars={f"tool:{n}": 5, "user": 5})
            for n in range(count)
        )
        store = write(tmp_path / f"{count}.db", calls)
        # VmHWM, since getrusage() would count this process's own peak into the child's.
        code = "import atexit, rollfit.cli as c\n"
        code += "atexit.register(lambda: print(open('/proc/self/status').read())); c.main()"
        command = [
            sys.executable,
            "-c",
            code,
            "report",
            "--store",
            store,
            "--html",
            tmp_path / "out",
        ]
        text = subprocess.check_output(command, cwd=ROOT / "proxy", text=True)
        assert text.startswith(f"{count:,} train calls in {count // 2:,} rollouts.")
        return int(text.partition("VmHWM:")[2].split()[0]) / 1024

    small, large = peak_megabytes(20_000), peak_megabytes(200_000)
    print(f"Peak memory: {small:.0f} MB at 20,000 calls, {large:.0f} MB at 200,000.")
    assert large < small + 10


def test_rewards_steps_and_the_ledger_are_by_run_with_validation_apart(command, tmp_path):
    judged = [records.call([1], [2, 3, 4]), records.call([5], [6], mode="judge")]
    store = stored.write(
        tmp_path / "store.db",
        records.rollout(0.25, *judged, step=1, run="a"),
        records.rollout(-1.0, records.placeholder(), step=1, run="a"),
        records.rollout(None, records.call([1], [2, 3], outcome="truncated"), step=2, run="a"),
        records.healthy(1.0, step=2, run="a"),
        records.rollout(9.0, records.call([1], [2], mode="val"), step=2, run="a"),
        records.rollout(0.5, step=1, run="b"),
    )

    def rows(*flags):
        text = command("report", "--store", store, "--html", tmp_path / "out.html", *flags)[1]
        return [" ".join(line.split()) for line in text.split("\n")]

    expected = ["a 2 4 4 0.0625 -1 1 -0.375 0.5", "b 1 1 1 0.5 0.5 0.5 0.5 0.5"]
    expected += ["a 1 2 -0.375 50% 0% 0 of 1 4 75%", "a 2 2 0.5 0% 50% 0 of 1 4 100%"]
    expected += ["trained 7 87.5%", "judge 1 12.5%"]
    assert set(expected) <= set(rows())
    assert "Mean reward, in run a" in (tmp_path / "out.html").read_text()
    assert "a 2 1 9 0% 0%" in rows("--mode", "val")
    assert rows("--mode", "judge")[0] == "1 judge call in 1 rollout."


def test_an_sqlite_that_is_too_old_is_named(command, tmp_path, monkeypatch):
    store = write(tmp_path / "store.db", [call(5)])
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 29, 0))
    assert "needs SQLite 3.30" in command("report", "--store", store)[0]


def lines_of(command, store, *flags):
    status, text = command("report", "--store", store, *flags)
    assert status == 0, status
    return [" ".join(line.split()) for line in text.split("\n")]


def test_dead_rollouts_are_the_worst_and_their_reasons_explain_the_drop_rate(command, tmp_path):
    rollouts = [records.healthy(rollout_id=f"well-{n}", step=1) for n in range(4)]
    rollouts += [records.rollout(None, rollout_id=f"dead-{n}", step=1) for n in range(3)]
    rollouts += [records.healthy(None, rollout_id="late", step=1)]
    rollouts += [records.rollout(None, rollout_id="held-out", step=1, mode="val")]
    store = stored.write(tmp_path / "store.db", *rollouts)
    lines = lines_of(command, store, "--html", tmp_path / "out.html")
    assert lines[0] == "5 train calls in 8 rollouts."
    assert "37.5%" in lines[lines.index("Steps") + 2]
    assert lines[lines.index("Failed rollouts by reason") + 2 :][:2] == [
        "no_calls 3 yes",
        "died 1 no",
    ]
    worst = [line.split()[:2] for line in lines[lines.index("Worst rollouts") + 2 : -2]]
    assert worst == [*([f"dead-{n}", "no_calls"] for n in range(3)), ["late", "died"]]
    page = (tmp_path / "out.html").read_text()
    assert "no_calls" in page.partition('id="failures"')[2].partition("</section>")[0]
    assert "well-0" not in page

    # No agent of validation has made a call, and there is a report all the same.
    assert "held-out no_calls 0 0 0 0 -" in lines_of(command, store, "--mode", "val")


def test_a_report_of_one_run_has_only_its_calls_and_steps(command, tmp_path):
    store = stored.write(
        tmp_path / "store.db",
        records.healthy(0.25, step=1, run="a"),
        records.rollout(-1.0, records.placeholder(), rollout_id="of-b", step=1, run="b"),
        records.healthy(0.5, step=1),
    )
    with stored.writing(store) as tables:
        for name, run in [("going", "a"), ("other", "b")]:
            opening = Opening(rollout_id=name, run=run, step=1)
            lifecycle.open_rollout(tables, opening, has_running_call=False)
            stored.add_calls(tables, [records.call([1], [2])], name)
    lines = lines_of(command, store, "--run", "a")
    assert lines[0] == "2 train calls in 2 rollouts."
    assert "a 1 1 1 0.25 0.25 0.25 0.25 0.25" in lines
    assert not [line for line in lines if "of-b" in line or "prompt_too_long" in line]
    assert "Still in play: 1 rollout of step 1 of run a." in lines[-2]
    assert lines_of(command, store, "--run", "")[0] == "1 train call in 1 rollout."
    assert "one of: '', 'a', 'b'." in command("report", "--store", store, "--run", "c")[0]
