"""For each way in which an agent edits its history, the key that still finds the right parent.

In each case a later call, the decoy, fits every weaker key. So a case fails without its own key.
"""

import pytest

from rollfit.episode.lineage import lineage_of
from rollfit.episode.matching import TolerantRule
from tests.training.chats import Chat, say, system, tool_call, user

REPLY = "I will now look at the parser's first file."
LONGER = f"{REPLY} (Note added by the agent.)"
OTHER = "Something else entirely."
CALLS = [tool_call("read", path="a")]


def history(task="Fix it.", seen="It fails.", prompt="You fix bugs."):
    return [system(prompt), user(task), say("assistant", "First."), user(seen)]


# The parent's reply, the decoy's history and reply, and what the next request has of the parent's.
CASES = {
    "nothing is edited": (history(prompt="B."), REPLY, history(), REPLY),
    "a new task": (history("B."), LONGER, history("C."), REPLY),
    "a new task, an addition": (history(seen="B."), REPLY, history("C."), LONGER),
    "a rewritten reply": (history(prompt="B."), REPLY, history(), OTHER),
    "a rewritten reply, a clock": (history("B."), REPLY, history(prompt="C."), OTHER),
    "a masked observation": (history(seen="B."), LONGER, history(seen="C."), REPLY),
    "a masked observation, an addition": (history("B.", "B."), REPLY, history(seen="C."), LONGER),
    "only the reply is left": (history(), OTHER, history("C.", "C."), REPLY),
}


def parent_of(chat, messages):
    rule = TolerantRule()
    for position, call in enumerate(chat.calls):
        rule.add(call, rule.link(position, call, None, None), 0)
    return rule.parent_by_reply(lineage_of({"messages": [*messages, user("Go on.")]}))


@pytest.mark.parametrize("case", CASES)
def test_an_edited_history_finds_the_call_that_sampled_its_reply(case):
    decoy, decoys_reply, sent, sent_reply = CASES[case]
    chat = Chat()
    chat.ask(history(), REPLY)
    chat.ask(decoy, decoys_reply)
    assert parent_of(chat, [*sent, say("assistant", sent_reply)]) == 0


def test_a_tool_call_is_known_by_its_id_when_all_else_has_changed():
    chat = Chat()
    chat.ask(history(), REPLY, tool_calls=CALLS)
    assert parent_of(chat, [*history("C.", "C."), say("assistant", "", tool_calls=CALLS)]) == 0
