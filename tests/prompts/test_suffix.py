"""What follows a reply, and each check that sends a turn back to rendering.

tests/peers/oracle has the models' own templates. These are the least that needs each check.
"""

import pytest
from tokenizers import AddedToken

from rollfit.prompts.suffix import Joint, Suffixes
from rollfit.prompts.template import ChatTemplate
from rollfit.prompts.tokenizers import Vocabulary, choose_library
from tests.prompts.test_pieces import small_tokenizer
from tests.support.words import assistant, system, tool, user

OTHER_END, START, END, CALL_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<file_sep>"
TURN = f"{START}{{{{ m.role }}}}:{{{{ m.content or '' }}}}"
PLAIN = f"{{% for m in messages %}}{TURN}{END}{{% endfor %}}"
HISTORY = [system("Be brief."), user("Hi."), assistant("Hello.")]


@pytest.fixture
def suffix(counter):
    vocabulary = counter.vocabulary

    def find(source, messages, wrote=(END,), reply_at=2):
        def render(body):
            variables = {"continue_final_message": False}
            return ChatTemplate(source).render(body["messages"], variables)

        ids = vocabulary.encode("".join(wrote))
        joint = Joint(reply_at, ids[-1], frozenset(ids), None, None, setup=0)
        body = {"messages": messages}
        suffixes = Suffixes(render, vocabulary)
        found, again = (suffixes.find(body, render(body), joint) for _ in range(2))
        assert found == again  # though the second has skipped what the first checked
        return found if isinstance(found, str) else vocabulary.decode(found, with_special=True)

    return find


def test_a_stop_token_inside_a_new_message_ends_no_reply(suffix):
    messages = [*HISTORY, user(f"a{OTHER_END}b")]
    assert suffix(PLAIN, messages) == f"{START}user:a{OTHER_END}b{END}"
    assert suffix(PLAIN, messages, wrote=[START, END, OTHER_END]) == "template_differs"


def test_a_model_that_left_a_marker_out_is_not_given_it_in_silence(suffix):
    calls = "{% for c in m.tool_calls %}{{ c.function.arguments }}" + CALL_END + "{% endfor %}"
    source = PLAIN.replace(END, calls + END)
    messages = [*HISTORY[:2], assistant(None, "a"), tool("a", "x")]
    assert suffix(source, messages, wrote=[CALL_END, END]) == f"{START}tool:x{END}"
    assert suffix(source, messages) == "template_differs"


def test_a_template_that_moves_a_new_message_to_the_top_is_followed(suffix):
    top = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    source = top + PLAIN.replace("in messages", "in messages if m.role != 'system'")
    assert suffix(source, [*HISTORY, user("So?")]) == f"{START}user:So?{END}"
    assert suffix(source, [*HISTORY, system("Hurry."), user("So?")]) == "template_differs"


def test_a_template_that_moves_its_tools_to_the_last_user_message_is_followed(suffix):
    source = PLAIN.replace(TURN, "{{ 'Tools.' if loop.last }}" + TURN)
    assert suffix(source, [*HISTORY, user("So?")]) == "template_differs"


def test_a_suffix_that_depends_on_the_history_is_not_guessed(suffix):
    source = PLAIN.replace(TURN, TURN + "{{ loop.index if m.role == 'user' }}")
    assert suffix(source, [*HISTORY, user("a")]) == f"{START}user:a4{END}"
    longer = [*HISTORY, user("a"), assistant("b"), user("c")]
    assert suffix(source, longer, reply_at=4) == "template_differs"


def test_a_template_that_refuses_the_stand_in_is_no_fault(suffix):
    source = "{{ raise_exception('No.') if messages[1].content != 'Hi.' }}" + PLAIN
    assert suffix(source, [*HISTORY, user("So?")]) == "template_differs"


@pytest.mark.parametrize("prefix", [None, "metaspace", "prepend"])
def test_a_suffix_is_tokenised_as_it_is_inside_a_prompt(prefix):
    tokenizer = small_tokenizer(AddedToken("<s>", normalized=False), prefix=prefix)
    vocabulary = Vocabulary(tokenizer, choose_library(tokenizer).encode)
    for text in ("ab", " ab", "<s>a b"):
        whole = [*tokenizer.encode("ba<s>"), *vocabulary.encode_after("<s>", text)]
        assert whole == tokenizer.encode(f"ba<s>{text}")


def test_no_suffix_begins_inside_a_token(counter):
    assert counter.vocabulary.encode_after("wor", "d") is None
