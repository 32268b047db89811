"""Old images go before anything else, several at a time."""

from itertools import pairwise

import pytest

from rollfit.core.images import images_in
from rollfit.fitting.budget import Budget
from rollfit.fitting.fit import Unfit, fit_uncounted
from tests.support.words import assistant, fit, requests, tool, user


def shown(*numbers):
    return [{"type": "image_url", "image_url": {"url": str(number)}} for number in numbers]


def screens(turns, in_tool=True):
    """Image 0 is the task's. OpenAI's agents send each other one behind its tool's result."""
    messages = [user([{"type": "text", "text": "Click."}, *shown(0)])]
    for turn in range(1, turns + 1):
        many = shown(*[turn] * 6)  # as one large image would, these outweigh the text
        result = [tool("c", many)] if in_tool else [tool("c", "Done."), user(many)]
        messages += [assistant(f"Step {turn}", "c"), *result]
    return messages


def numbers(result):
    return [int(image.url) for image in images_in(result.body["messages"])]


@pytest.mark.parametrize("in_tool", [True, False])
def test_every_action_stays_while_images_can_go_and_cuts_hold_for_several_turns(in_tool):
    results = [fit(each, 1600) for each in requests(screens(36, in_tool), 1)]
    for turn, result in enumerate(results):
        assert (numbers(result)[0], numbers(result)[-1]) == (0, turn)
        assert numbers(result) == sorted(numbers(result))
        assert not result.cut or (result.cut.removed, result.cut.shortened) == ([], [])
        assert not (result.task_cut or result.user_text_cut)
    prompts = [result.body["messages"] for result in results]
    assert 1 <= sum(new[: len(old)] != old for old, new in pairwise(prompts)) <= 3


def test_a_latest_exchange_with_too_many_keeps_its_last():
    messages = [user("Click."), assistant(None, "c"), tool("c", shown(*range(40)))]
    assert numbers(fit(messages, 4096, max_images=3)) == [37, 38, 39]
    by_size = numbers(fit(messages, 256))
    assert by_size == list(range(by_size[0], 40)) and 0 < by_size[0] < 39


def test_the_limit_holds_where_nobody_can_count():
    body, budget = {"messages": screens(3)}, Budget(None, 1, max_images=12)
    assert numbers(fit_uncounted(body, "chat", budget, "all")) == [0, 2, *[3] * 6]
    assert isinstance(fit_uncounted(body, "chat", budget, "off"), Unfit)


def test_a_screenshot_behind_a_result_is_not_kept_as_a_persons_words():
    first, *exchanges = screens(60, in_tool=False)
    wish = [assistant("Which one?"), user("The blue one.")]
    kept = fit([first, *wish, *exchanges], 400).body["messages"]
    assert kept[:3] == [first, *wish]
    assert [message["role"] for message in kept[3:6]] == ["assistant", "tool", "user"]
    assert len(kept) % 3 == 0
