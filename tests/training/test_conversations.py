import json
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollfit.core.record import Cut, Timing
from rollfit.episode.lineage import Lineage, lineage_of
from rollfit.training import samples
from rollfit.training.trl import rollout_rows
from tests.support.servers import ROOT
from tests.training.chats import WIDE, Chat, ids, say, system, tool_call, user
from tests.training.records import build, call, healthy, metric, options, rollout, rows, untrained

TITLE = [system("Write a title."), user("Fix the parser.")]
START = [system(), user("Fix the parser.")]
TOOLS = [{"type": "function", "function": {"name": "read"}}]


def built(chat, reward=1.0, **changes):
    return build(chat.rollout(reward), **WIDE, **changes)


def kinds(chat):
    batch = built(chat)
    return [metric(batch, f"conversations/{kind}") for kind in ("main", "side", "abandoned")]


def breaks(chat):
    start = "rollfit/prefix_breaks/"
    batch = built(chat)
    found = {k.removeprefix(start): v for k, v in batch.metrics.items() if start in k and v}
    assert sum(found.values()) == metric(batch, "prefix_breaks")
    return found


@pytest.mark.parametrize("lineage", [True, False])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_title_call_is_a_side_conversation_and_never_trls_row(when, lineage):
    chat = Chat(lineage)
    if when == "before":
        chat.ask(TITLE, "Parser fix")
    chat.play(3)
    if when == "after":
        chat.ask(TITLE, "Parser fix")
    assert kinds(chat) == [1, 1, 0]
    assert (len(built(chat)), untrained(built(chat))) == (2, {})
    assert untrained(built(chat, conversations="main")) == {"side_conversation": 3}
    assert len(built(chat, conversations="main")) == 1
    given = rollout_rows([chat.rollout(rollout_id="r")], ["r"], options(**WIDE))
    assert sum(given["env_mask"][0]) == 3 * 13
    assert untrained(given["rollfit_metrics"]) == {"row_left_out": 3}


def test_a_side_conversation_does_not_stand_in_for_a_main_one_without_a_row():
    chat = Chat()
    chat.play(2, notes=["saw_media"])
    chat.ask(TITLE, "Parser fix")
    given = rollout_rows([chat.rollout(rollout_id="r")], ["r"], options(**WIDE, max_drop_rate=1))
    assert (given["completion_ids"], given["env_mask"]) == ([[0]], [[0]])


def test_of_two_single_calls_the_longer_prompt_is_main():
    chat = Chat()
    chat.ask([user("word " * 200)], "The answer.")
    chat.ask([user("Give this a title.")], "Words")
    assert untrained(built(chat, conversations="main")) == {"side_conversation": 2}


def test_a_summary_of_the_whole_history_is_a_side_conversation():
    chat = Chat()
    history = chat.play(2)
    chat.ask([system("Summarise."), *history[1:]], "We looked.")
    assert untrained(built(chat, conversations="main")) == {"side_conversation": 3}


@pytest.mark.parametrize("lineage", [True, False])
def test_what_follows_a_compaction_is_main_and_a_sub_agent_is_not(lineage):
    chat = Chat(lineage)
    rules = system("Rule. " * 130)
    chat.play(3, [rules, user("Fix the parser.")])
    chat.play(2, [system("You search."), user("Find the lexer.")])
    chat.play(1, [rules, user("So far we looked at files.")])
    assert untrained(built(chat, conversations="main")) == {"side_conversation": 2 * 13}


def _replies(change):
    def edit(history, _):
        return [change(each) if each["role"] == "assistant" else each for each in history]

    return edit


def _masked(history, _):
    old = [user("(left out)") if each["role"] == "user" else each for each in history[2:-1]]
    return [*history[:2], *old, *history[2:][-1:]]


def _rewritten(history, _):
    trajectory = " ".join(each["content"] for each in history[1:])
    return [user(f"{trajectory} Now give the next step.")]


def _clock(history, turn):
    return [system(f"It is {turn} o'clock."), *history[1:]]


def _all_three(history, turn):
    replaced = _replies(lambda _: say("assistant", "Done."))(history, turn)
    return _clock(_masked(replaced, turn), turn)


HABITS = {
    "appends to replies": (
        _replies(lambda reply: say("assistant", reply["content"] + " Calling tools.")),
        "reply_changed",
    ),
    "replaces replies": (_replies(lambda _: say("assistant", "Done.")), "reply_changed"),
    "changes its system prompt": (_clock, "setup_changed"),
    "masks old observations": (_masked, "history_changed"),
    "rewrites its history": (_rewritten, "history_changed"),
    "keeps a window": (lambda history, _: [history[0], *history[1:][-3:]], "history_changed"),
    "does three at once": (_all_three, "setup_changed"),
}


@pytest.mark.parametrize("habit", HABITS)
def test_no_habit_of_an_agent_splits_its_conversation(habit):
    edit, cause = HABITS[habit]
    chat = Chat()
    chat.play(6, edit=edit)
    chat.play(4, [system("You search."), user("Find the lexer.")])
    assert kinds(chat) == [1, 1, 0]
    assert untrained(built(chat, conversations="main")) == {"side_conversation": 4 * 13}
    assert breaks(chat)[cause] >= 3


@pytest.mark.parametrize("lineage", [True, False])
def test_a_cut_prompt_stays_in_its_conversation(lineage):
    chat = Chat(lineage)
    history = chat.play(3)
    chat.ask(history, "Found it.", forwarded=START + history[-2:], cut=Cut(removed=[(2, 6)]))
    assert kinds(chat) == [1, 0, 0]
    assert breaks(chat) == {"cut": 1}


@pytest.mark.parametrize("lineage", [True, False])
def test_dropped_reasoning_is_named_as_the_cause_of_a_break(lineage):
    chat = Chat(lineage)
    chat.ask(START, "<think> Where is it? </think> In the lexer.")
    chat.ask([*START, say("assistant", "In the lexer."), user("Go on.")], "Fixed.")
    assert (kinds(chat), breaks(chat)) == ([1, 0, 0], {"reasoning_dropped": 1})


def test_arguments_that_are_serialised_again_still_name_their_reply():
    chat = Chat()
    kept = tool_call("read", path="a.py", line=1)
    chat.ask(START, None, tools=TOOLS, tool_calls=[kept])
    chat.ask(
        START, None, tools=TOOLS, tool_calls=[kept | {"function": tool_call("read")["function"]}]
    )
    again = {"name": "read", "arguments": json.dumps({"line": 1, "path": "a.py"}, indent=1)}
    back = say("assistant", "", tool_calls=[kept | {"function": again}])
    chat.ask([*START, back, say("tool", "pass")], "Fixed.", tools=TOOLS)
    assert kinds(chat) == [1, 0, 0]
    assert breaks(chat) == {"branch": 1, "reply_rendered": 1}


@pytest.mark.parametrize("lineage", [True, False])
def test_a_rejected_reply_is_abandoned_and_the_kept_one_goes_on_with_the_row(lineage):
    chat = Chat(lineage)
    history = chat.play(1)
    chat.ask(history, "No valid JSON.")
    chat.play(2, history)
    assert (kinds(chat), breaks(chat)) == ([1, 0, 1], {"branch": 1})
    assert [sum(mask) for *_, mask in rows(built(chat))] == [4, 3 * 13]
    batch = built(chat, conversations="main")
    assert (len(batch), untrained(batch)) == (1, {"abandoned": 4})
    assert set(batch["turn_index"][0]) == {-1, 0, 2, 3}


@pytest.mark.parametrize("lineage", [True, False])
def test_a_reply_that_is_built_on_is_not_abandoned_though_it_was_asked_for_again(lineage):
    chat = Chat(lineage)
    first = chat.ask(START, "The first idea.")
    chat.ask(START, "Another idea.")
    chat.ask([*START, first, user("Go on.")], "Fixed.")
    assert kinds(chat) == [1, 0, 0]


def test_samples_drawn_side_by_side_are_not_abandoned():
    chat = Chat()
    for text in ("One idea.", "Another idea."):
        chat.ask(START, text, timing=Timing(started_at=5.0, total=1.0))
    assert kinds(chat) == [1, 0, 0]


def test_a_predicate_sees_each_conversation_and_decides():
    chat = Chat()
    chat.play(2)
    chat.ask(TITLE, "Parser fix")
    seen = []

    def only_titles(conversation):
        seen.append((conversation.kind, len(conversation.calls), conversation.rollout.metadata))
        return conversation.kind == "side"

    found = samples([chat.rollout(metadata={"a": 1})], options(**WIDE, conversations=only_titles))
    assert seen == [("main", 2, {"a": 1}), ("side", 1, {"a": 1})]
    assert [sample.row.response.tolist() for sample in found] == [ids("Parser fix <end>")]
    assert untrained(found) == {"not_selected": 2 * 13}


@pytest.mark.parametrize("lineage", [True, False])
@pytest.mark.parametrize("taken", [0, 1])
def test_a_reply_that_a_later_call_builds_on_is_never_superseded(taken, lineage):
    chat = Chat(lineage)
    replies = chat.ask(START, "First try.", id="a"), chat.ask(START, "Second.", retry_of="a")
    chat.ask([*START, replies[taken], user("Go on.")], "Fixed.")
    assert untrained(built(chat)) == [{}, {"superseded": 3}][taken]


def test_a_superseded_call_that_ends_late_with_the_same_reply_is_trained_once():
    chat = Chat()
    reply = chat.ask(START, "The same.", retry_of="slow")
    chat.ask(START, "The same.", id="slow")
    chat.ask([*START, reply, user("Go on.")], "Fixed.")
    assert (len(built(chat)), untrained(built(chat))) == (1, {"superseded": 3})


def test_only_the_main_conversations_last_call_can_be_a_server_fault():
    side, main = Chat(), Chat()
    side.play(2)
    side.fail(TITLE, "upstream_error", 500)
    main.fail(main.play(2), "upstream_error", 500)
    main.ask(TITLE, "Parser fix")
    batch = build(side.rollout(rollout_id="side"), main.rollout(), **WIDE)
    assert (batch["rollout_id"].tolist(), batch["drop_reason"].tolist()) == (["side"], [""])
    assert untrained(batch) == {"server_fault": 2 * 13 + 3}


def test_an_overflow_in_a_side_conversation_that_kills_the_agent_gets_the_overflow_reward():
    chat = Chat()
    chat.play(2)
    chat.fail(TITLE, "prompt_too_long", 400)
    batch = build(healthy(), chat.rollout(None), **WIDE, overflow_reward=-1)
    assert metric(batch, "overflow_rewards") == 1


def test_completions_are_linked_by_their_ids():
    turns = call([1], [2]), call([7, 8, 9], [9]), call([1, 2, 3], [4])
    assert untrained(build(rollout(1, *turns), conversations="main")) == {"side_conversation": 1}


_KEYS = st.sampled_from(["role", "content", "tool_calls", "function", "arguments", "type", "text"])
_LEAVES = st.sampled_from([None, 1, 2**70, float("nan"), "user", "assistant", "\ud800", "{", ""])
_JSON = st.recursive(
    _LEAVES, lambda inner: st.lists(inner) | st.dictionaries(_KEYS, inner), max_leaves=6
)
_ROLES = st.sampled_from(["system", "user", "assistant"])
_MESSAGE = st.fixed_dictionaries({"role": _ROLES}, optional={"content": _JSON, "tool_calls": _JSON})


@given(st.lists(_MESSAGE, max_size=3) | _JSON, _JSON)
def test_any_request_has_a_lineage_that_can_be_stored_or_none(messages, tools):
    lineage = lineage_of({"messages": messages, "tools": tools})
    stored = msgspec.msgpack.encode(lineage)
    assert msgspec.msgpack.decode(stored, type=Lineage | None) == lineage
    assert len(stored) <= 48


def test_a_lineage_reads_only_the_ends_of_a_history():
    history = Chat().play(5)
    assert lineage_of({"messages": history})
    unread = [*history[:2], *[None] * 6, *history[-4:]]
    assert lineage_of({"messages": unread}) == lineage_of({"messages": history})


def test_a_lineage_is_the_same_in_another_process_and_for_text_in_parts():
    history = Chat().play(2)
    parts = [{"type": "text", "text": history[-1]["content"], "cache_control": {}}]
    body = {"messages": [*history[:-1], user(parts)], "tools": TOOLS}
    code = f"from rollfit.episode.lineage import lineage_of; print(lineage_of({body}))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "proxy", text=True)
    assert printed.strip() == str(lineage_of({"messages": history, "tools": TOOLS}))


def test_two_turns_with_two_system_prompts_are_one_conversation():
    chat = Chat()
    chat.play(2, edit=_clock)
    assert kinds(chat) == [1, 0, 0]


@pytest.mark.parametrize(
    ("sampled", "sent_back"),
    [
        ("Look at the lexer first, then at this.", "Look at the lexer first, then at this. Done."),
        ("<think> Hm. </think> The lexer.", "The lexer."),
    ],
)
def test_of_two_replies_to_one_history_an_edited_one_is_known_as_the_one_taken(sampled, sent_back):
    chat = Chat()
    chat.ask(START, sampled)
    chat.ask(START, "Another idea.")
    chat.ask([*START, say("assistant", sent_back), user("Go on.")], "Fixed.")
    assert kinds(chat) == [1, 0, 0]


def test_the_ids_tell_which_of_two_replies_with_the_same_answer_was_taken():
    chat = Chat()
    taken = chat.ask(START, "<think> One way. </think> The lexer.")
    chat.ask(START, "<think> Another way. </think> The lexer.")
    chat.ask([*START, taken, user("Go on.")], "Fixed.")
    assert kinds(chat) == [1, 0, 0]


def test_text_put_into_a_long_prompt_may_change_the_id_at_its_seam():
    start, end = list(range(100, 170)), [7, 8, 9]
    turns = call([*start, 1, *end], [2]), call([*start, 3, 4, 5, *end], [2])
    assert metric(build(rollout(1, *turns), **WIDE), "conversations/side") == 0


def test_two_branches_that_end_alike_are_no_repeats_of_each_other():
    chat = Chat()
    first = chat.ask(START, "Which door?")
    for door in ("Left.", "Right."):
        history = [*START, first, user(door)]
        for _ in range(3):
            history += [chat.ask(history, "I look around."), user("Nothing.")]
    batch = built(chat)
    assert metric(batch, "conversations/abandoned") == 0
    assert (len(batch), untrained(batch)) == (2, {})
