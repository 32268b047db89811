"""An extended prompt against official vLLM 0.36's render of the whole chat, on every template.

Each text of a chat is a word in capitals, so that it can be found in a prompt.
"""

import collections
import re
from bisect import bisect_left
from typing import NamedTuple

import pytest

from tests.peers.oracle.corpus import SCHEMA, assistant, call, result, system, tool, user
from tests.peers.oracle.official import trl_templates
from tests.peers.oracle.simulated import STOP, Simulation

WORD = re.compile(r"\bZ[A-Z]+Z\b")
TOOLS = [
    tool("read_file", description="ZREADSZ", parameters=SCHEMA),
    tool("list_files", description="ZLISTSZ", parameters=SCHEMA),
]
START = [system("ZSYSTEMZ"), user("ZTASKZ")]
READ = call({"mode": "text", "path": "ZREPLYZ"})
REORDERED = call('{"path":"ZREPLYZ","mode":"text"}')
BOTH = (call({"path": "a.py"}), call({"path": "ZREPLYZ"}, 2, "list_files"))
EARLIER = call({"path": "ZEARLIERZ"}, 3)
STOPS = "ZRESULTZ <|im_end|> <|endoftext|> <|eot_id|> <|end|> <|observation|> <turn|> ZMOREZ"
REASONED = assistant(None, READ, reasoning="ZREASONZ")
ANSWER = assistant("ZREPLYZ")


class Case(NamedTuple):
    reply: dict
    new: list
    # As the prototype did on this kind of case: how many templates fell back, and of how many.
    prototype: tuple[int, int] | None
    sent_back: dict | None = None  # if not as it was sampled
    earlier: tuple = ()  # an exchange that was itself extended
    cut: bool = False
    keep_reasoning: bool = False
    eos: str = "<|endoftext|>"  # OLMo 3 ends only its last turn with this, and then falls back


RESULT, PARALLEL, USER = (3, 72), (3, 69), (7, 108)
# For the two kinds of case in which OLMo 3 was not among the prototype's fallbacks.
IM_END = "<|im_end|>"
CASES = {
    "a result": Case(assistant(None, READ), [result("ZRESULTZ")], RESULT),
    "a result, arguments reordered": Case(
        assistant(None, READ), [result("ZRESULTZ")], RESULT, assistant("", REORDERED)
    ),
    "a result that holds stop tokens": Case(assistant(None, READ), [result(STOPS)], RESULT),
    "a result with white space": Case(assistant(None, READ), [result(" ZRESULTZ\n\n")], RESULT),
    "a second result": Case(
        assistant(None, READ),
        [result("ZRESULTZ")],
        RESULT,
        earlier=(assistant(None, EARLIER), result("ZFIRSTZ", 3)),
    ),
    "a result, reasoning sent back": Case(
        REASONED, [result("ZRESULTZ")], RESULT, keep_reasoning=True
    ),
    "a result, reasoning left out": Case(
        REASONED, [result("ZRESULTZ")], RESULT, assistant(None, READ), keep_reasoning=True
    ),
    "a result, text beside the call": Case(
        assistant("So.", READ), [result("ZRESULTZ")], (9, 72), eos=IM_END
    ),
    "parallel results": Case(
        assistant(None, *BOTH), [result("ZRESULTZ"), result("ZMOREZ", 2)], PARALLEL
    ),
    "parallel results, reversed": Case(
        assistant(None, *BOTH), [result("ZMOREZ", 2), result("ZRESULTZ")], PARALLEL
    ),
    "a user message": Case(ANSWER, [user("ZUSERZ")], USER),
    "a user message, after a newline": Case(assistant("ZREPLYZ\n"), [user("ZUSERZ")], USER),
    "a user message that holds stop tokens": Case(ANSWER, [user(STOPS)], USER),
    "a second user message": Case(
        ANSWER, [user("ZUSERZ")], USER, earlier=(assistant("ZEARLIERZ"), user("ZFIRSTZ"))
    ),
    "a system and a user message": Case(
        ANSWER, [system("ZLATEZ"), user("ZUSERZ")], (20, 92), eos=IM_END
    ),
    "a user message, after a cut reply": Case(ANSWER, [user("ZUSERZ")], (0, 108), cut=True),
    # The prototype has no figure for these. The last four follow the template on reasoning.
    "a result and a user message": Case(
        assistant(None, READ), [result("ZRESULTZ"), user("ZUSERZ")], None
    ),
    "a result, where calls are not printed": Case(
        assistant("ZREPLYZ", call({"path": "ZUNSEENZ"})), [result("ZRESULTZ")], None
    ),
    "reasoning, then a result": Case(REASONED, [result("ZRESULTZ")], None),
    "reasoning twice, then a result": Case(
        REASONED,
        [result("ZRESULTZ")],
        None,
        earlier=(assistant(None, EARLIER, reasoning="ZOLDZ"), result("ZFIRSTZ", 3)),
    ),
    "reasoning, then a user message": Case(
        assistant("ZREPLYZ", reasoning="ZREASONZ"), [user("ZUSERZ")], None
    ),
    "reasoning in the text, then a user message": Case(
        assistant("<think>\nZREASONZ\n</think>\n\nZREPLYZ"), [user("ZUSERZ")], None
    ),
}


def words(*values):
    return WORD.findall(" ".join(map(repr, values)).replace("\\n", " "))


def outcome(simulation, case):
    """`exact`, `wrong`, or why it fell back. None if the template has no such case."""
    fields = {"chat_template_kwargs": {"eos_token": case.eos}}
    if case.reply.get("tool_calls"):
        fields["tools"] = TOOLS
    start = START
    if simulation.render(start, fields) is None:
        start = START[1:]  # it takes no system message
    history = [*start, *case.earlier]
    messages = [*history, case.sent_back or case.reply, *case.new]
    full = simulation.render(messages, fields)
    generation = simulation.write(history, fields, case.reply, "ZREPLYZ", cut=case.cut)
    if full is None or generation is None:
        return None
    shown = words(simulation.text(full))
    written = words(simulation.text(generation.token_ids))
    if words(case.new)[-1] not in shown or "ZUNSEENZ" in shown:
        return None
    if "ZREASONZ" in words(case.reply) and "ZREASONZ" not in written:
        return None

    prompt = simulation.render(start, fields)
    if case.earlier:
        first = simulation.write(start, fields, case.earlier[0], "ZEARLIERZ")
        turns = simulation.begin(start, fields, first)
        prompt = simulation.extend(turns, history, fields, then=generation)
        if isinstance(prompt, str):
            return prompt
    else:
        turns = simulation.begin(start, fields, generation)
    ids = simulation.extend(turns, messages, fields, keep_reasoning=case.keep_reasoning)
    if isinstance(ids, str):
        return ids

    seen = words(simulation.text(ids))
    if case.keep_reasoning:
        seen, shown = ([word for word in each if word != "ZREASONZ"] for each in (seen, shown))
    suffix = after_the_reply(simulation, full, generation, case)
    is_exact = suffix and ids == [*prompt, *generation.token_ids, *suffix] and seen == shown
    return "exact" if is_exact else "wrong"


def after_the_reply(simulation, full, generation, case):
    """The full render's ids after the token that ends the reply there, if the model's does."""
    end = bisect_left(
        range(len(full)), True, key=lambda at: "ZREPLYZ" in simulation.text(full[:at])
    )
    if case.cut:
        return full[end:]
    stop = generation.token_ids[-1]
    if stop not in full[end:]:
        return None
    position = full.index(stop, end)
    between = simulation.text(full[end:position])
    if words(between) or STOP.search(between):
        return None
    return full[position + 1 :]


@pytest.fixture(scope="module")
def outcomes(marked_server, marked):
    """By kind of case, and then by outcome, the templates."""
    found = {kind: collections.defaultdict(list) for kind in CASES}
    for name, template in trl_templates().items():
        simulation = Simulation(marked_server, marked, template)
        for kind, case in CASES.items():
            if ended := outcome(simulation, case):
                found[kind][ended].append(name)
    return found


@pytest.mark.parametrize("kind", CASES)
def test_no_prompt_is_wrong_and_no_more_fall_back_than_in_the_prototype(outcomes, tallies, kind):
    found = outcomes[kind]
    counts = {ended: len(names) for ended, names in found.items()}
    tallies[f"token-in, {kind}"].update(counts)
    tallies["token-in, all"].update(counts)
    assert not found["wrong"]
    assert found["exact"]
    fell_back = [name for ended, names in found.items() if ended != "exact" for name in names]
    if prototype := CASES[kind].prototype:
        assert len(fell_back) <= prototype[0], fell_back
        if "reasoning" not in kind:  # which only some templates have
            assert sum(counts.values()) >= prototype[1]
