"""Real harnesses with their default tools, through `rollfit serve`."""

import functools
import itertools
import os

import pytest

from tests.peers.harnesses.bench import WIDE, file_names, last_line
from tests.peers.harnesses.harnesses import ANSWER, HARNESSES, SECOND_TASK, TASK, Codex, call
from tests.support.processes import working_in
from tests.support.servers import wait_for

ROOM = 4250  # of the window, beyond the first prompt; a turn takes 700 to 1,000
FEW, MANY = file_names(3), file_names(12)
ERRAND = "Count the lifeboats."
UNTRAINED = "rollfit/tokens/untrained/"


@functools.cache
def within_the_window(bench, name):
    harness = HARNESSES[name]
    return bench.run(harness, harness.script(FEW), FEW)


def expected_rows(served):
    """Each row's ids and mask. A turn joins the last row if its prompt begins with that row."""
    rows = []
    for turn in served:
        ids, mask = [], []
        if rows and turn["prompt"][: len(rows[-1][0])] == rows[-1][0]:
            ids, mask = rows.pop()
        mask += [0] * (len(turn["prompt"]) - len(ids)) + [1] * len(turn["reply"])
        rows.append((turn["prompt"] + turn["reply"], mask))
    return rows


def rows_of(batch):
    rows = []
    for ids, attention, response_mask in zip(
        batch["input_ids"], batch["attention_mask"], batch["response_mask"], strict=True
    ):
        mask = [0] * WIDE + response_mask.tolist()
        rows.append((ids[attention == 1].tolist(), list(itertools.compress(mask, attention))))
    return rows


def ledger_of(batch):
    """Sampled, trained, and the reasons that have any token."""
    metrics = batch.metrics
    untrained = {
        name.removeprefix(UNTRAINED): tokens
        for name, tokens in metrics.items()
        if name.startswith(UNTRAINED) and tokens
    }
    return metrics["rollfit/tokens/sampled"], metrics["rollfit/tokens/trained"], untrained


def tokens(served):
    return sum(len(turn["reply"]) for turn in served)


def check_served_and_trained(run, turns):
    assert ANSWER in run.output
    assert [each.drop_reason for each in run.calls] == [None] * turns
    assert [each.prompt_tokens for each in run.calls] == [len(t["prompt"]) for t in run.served]
    assert not any(each.task_cut for each in run.calls)
    assert all(TASK in turn["text"] for turn in run.served)
    assert sorted(rows_of(run.batch)) == sorted(expected_rows(run.served))
    assert ledger_of(run.batch) == (tokens(run.served), tokens(run.served), {})
    assert ledger_of(run.main_batch) == ledger_of(run.batch)
    print(f"{turns} turns, {len(run.batch)} rows, ledger {ledger_of(run.batch)}")


def check_loop(harness, run, files):
    script = harness.script(files)
    check_served_and_trained(run, len(script))
    for each in run.calls:
        assert set(each.notes) - {"user_text_cut"} == harness.notes
    first, *_, last = [each.task.user_messages for each in run.calls]
    assert first == last == harness.opening
    reads = [at for at, reply in enumerate(script) if "page-" in str(reply)]
    for at, file in zip(reads, files, strict=True):
        assert last_line(file) in run.served[at + 1]["text"]
    if SECOND_TASK in harness.tasks:
        has_it = [SECOND_TASK in turn["text"] for turn in run.served]
        assert has_it == [False, False] + [True] * (len(script) - 2)


@pytest.mark.parametrize("name", HARNESSES)
def test_a_tool_loop_within_the_window(bench, name):
    harness, run = HARNESSES[name], within_the_window(bench, name)
    check_loop(harness, run, FEW)
    assert all(each.cut is None and set(each.notes) == harness.notes for each in run.calls)
    assert len(run.batch) == (1 if harness.extends else len(run.calls))
    if name == "dspy":
        first = run.served[0]["text"]
        assert first.index("cheese") < first.index("<|im_start|>assistant") < first.index(TASK)


@pytest.mark.parametrize("name", HARNESSES)
def test_a_tool_loop_past_the_window(bench, name):
    harness = HARNESSES[name]
    window = len(within_the_window(bench, name).served[0]["prompt"]) + ROOM
    run = bench.run(harness, harness.script(MANY), MANY, window)
    check_loop(harness, run, MANY)
    assert run.calls[-1].prompt_tokens_original > window + ROOM / 2
    assert last_line(MANY[1]) not in run.served[-1]["text"]
    assert all(len(turn["prompt"] + turn["reply"]) <= window for turn in run.served)
    # Only these two send user messages after the task.
    assert ("user_text_cut" in run.calls[-1].notes) == (name in ("smolagents", "dspy"))
    if harness.extends:
        cuts = [cut for cut, _ in itertools.groupby(each.cut for each in run.calls)]
        assert len(run.batch) == len(cuts) == 4
    else:
        assert len(run.batch) == len(run.calls)


@pytest.mark.parametrize(
    "name",
    [
        each if each in ("claude-code", "codex") else pytest.param(each, marks=pytest.mark.variant)
        for each in HARNESSES
    ],
)
def test_a_tool_loop_past_the_window_with_token_in(bench, extending, name):
    harness = HARNESSES[name]
    window = len(within_the_window(bench, name).served[0]["prompt"]) + ROOM
    run = extending.run(harness, harness.script(MANY), MANY, window)
    check_loop(harness, run, MANY)
    assert all(len(turn["prompt"] + turn["reply"]) <= window for turn in run.served)
    reasons = [each.rendered_because for each in run.calls if each.rendered_because]
    if harness.extends:
        assert set(reasons) == {"first_turn", "too_long"}
        assert len(run.batch) == len(reasons) < len(run.calls) / 2


def result_of(run, turn):
    """What the tool that this turn called gave back."""
    return run.served[turn + 1]["text"].rpartition("<tool_response>")[2]


def test_codex_runs_a_tool_of_a_namespace(bench):
    goal = call("goals__create_goal", objective="Find the port.")
    done = call("goals__update_goal", status="complete")
    run = bench.run(HARNESSES["codex"], [goal, done, {"text": ANSWER}])
    check_served_and_trained(run, 3)
    assert "Find the port." in result_of(run, 1)
    assert len(run.batch) == 1


def test_codex_under_an_openai_name_has_a_free_form_tool_and_a_tool_search(bench):
    patch = "*** Begin Patch\n*** Add File: port.txt\n+Tromso\n*** End Patch\n"
    script = [
        call("apply_patch", input=patch),
        call("tool_search", query="get the goal"),
        call("goals__get_goal"),
        {"text": ANSWER},
    ]
    run = bench.run(HARNESSES["codex"], script, agents_model="gpt-5.5")
    check_served_and_trained(run, 4)
    assert all("model_replaced" in each.notes for each in run.calls)
    assert "approval" in result_of(run, 0)  # it parsed the patch, and by default may not write
    assert "goals__get_goal" in result_of(run, 1)
    assert '"goal":null' in result_of(run, 2)
    assert len(run.batch) == 2  # the tools that it found change the start of the prompt


def test_claude_code_loads_a_deferred_tool(bench):
    script = [call("ToolSearch", query="select:CronList"), call("CronList"), {"text": ANSWER}]
    run = bench.run(HARNESSES["claude-code"], script)
    check_served_and_trained(run, 3)
    assert ['"name": "CronList"' in turn["text"] for turn in run.served] == [False, True, True]
    assert "No scheduled jobs" in result_of(run, 1)
    assert len(run.batch) == 2


def check_one_aside(run, *, main_rows, is_side):
    """By default it is a trained row. Only a side conversation can be left untrained by kind."""
    main = [turn for turn in run.served if turn["is_scripted"]]
    aside = [turn for turn in run.served if not turn["is_scripted"]]
    assert ANSWER in run.output
    assert all(TASK in turn["text"] for turn in main)
    assert (len(aside), len(expected_rows(main))) == (1, main_rows)
    assert sorted(rows_of(run.batch)) == sorted(expected_rows(main) + expected_rows(aside))
    assert ledger_of(run.batch) == (tokens(run.served), tokens(run.served), {})
    if is_side:
        assert sorted(rows_of(run.main_batch)) == sorted(expected_rows(main))
        untrained = {"side_conversation": tokens(aside)}
        assert ledger_of(run.main_batch) == (tokens(run.served), tokens(main), untrained)
    else:
        assert ledger_of(run.main_batch) == ledger_of(run.batch)


def delegate(bench, name, calls, **options):
    script = [*calls, {"text": ANSWER}]
    run = bench.run(HARNESSES[name], script, asides={ERRAND: "There are four."}, **options)
    assert [each.drop_reason for each in run.calls] == [None] * (len(script) + 1)
    assert "There are four." in run.served[-1]["text"]
    return run


def test_claude_codes_sub_agent_is_a_side_conversation(bench):
    spawn = call("Agent", description="Count", prompt=ERRAND, run_in_background=False)
    check_one_aside(delegate(bench, "claude-code", [spawn]), main_rows=1, is_side=True)


def test_codexs_forked_sub_agent_counts_as_the_main_conversation(bench):
    """Under this name its tools come inside the history, which a sub-agent inherits."""
    spawn = call("collaboration__spawn_agent", task_name="boats", message=ERRAND)
    wait = call("collaboration__wait_agent", timeout_ms=60_000)
    run = delegate(bench, "codex", [spawn, wait], agents_model="gpt-5.6-sol")
    assert all(TASK in turn["text"] for turn in run.served)
    check_one_aside(run, main_rows=1, is_side=False)


# Words of its request for a summary, the overflow errors that it needs, and whether that request
# begins a conversation of its own.
COMPACTIONS = {
    "claude-code": ("TEXT ONLY", 1, False),
    "openhands": ("<EVENT>", 1, True),
    "codex": ("COMPACTION", 0, False),
}


@pytest.mark.parametrize("name", COMPACTIONS)
def test_a_harness_compacts_its_own_history(bench, compacting, name):
    cue, errors, is_side = COMPACTIONS[name]
    harness, files = HARNESSES[name], MANY[:7]
    window = len(within_the_window(bench, name).served[0]["prompt"]) + ROOM
    if name == "codex":  # it gives up at the error, so it has to compact before that
        harness = Codex(f"model_context_window = {window}")
    asides = {cue: f"<summary>{TASK} All is calm so far.</summary>"}
    run = compacting.run(harness, harness.script(files), files, window, asides=asides)
    refused = [(each.drop_reason, each.status) for each in run.calls if each.is_drop]
    assert refused == [("prompt_too_long", 400)] * errors
    assert all(each.cut is None for each in run.calls)
    assert last_line(files[-1]) in run.served[-1]["text"]
    assert last_line(files[2]) not in run.served[-1]["text"]
    check_one_aside(run, main_rows=2, is_side=is_side)


@pytest.mark.parametrize(
    "name",
    [
        "claude-code",
        *(
            pytest.param(each, marks=pytest.mark.variant)
            for each in ("codex", "mini-swe-agent", "openhands")
        ),
    ],
)
def test_a_tool_that_hangs_ends_with_its_rollout(bench, name):
    """These harnesses start each tool in a process group of its own."""

    def is_reading(home):
        if not (home / "work/pipe").exists():
            os.mkfifo(home / "work/pipe")  # which nobody writes to
        return ["cat", "pipe"] in working_in(home)

    harness = HARNESSES[name]
    home = bench.interrupt(harness, harness.script(["pipe"]), is_reading)
    assert wait_for(lambda: not working_in(home))
