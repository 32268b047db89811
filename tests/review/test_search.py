"""A search, by `rollfit show --grep` and on the viewer's page."""

import html
import json
import random
import re
import shutil
from urllib.parse import urlencode

import pytest
from msgspec.structs import replace

from rollfit.core.record import Choice, Opening
from rollfit.review.reading.detokenizing import Detokenizers
from rollfit.review.reading.hits import places
from rollfit.review.reading.search import Search, SearchTerms
from rollfit.review.reading.stores import Stores
from rollfit.review.viewer import search_page
from rollfit.review.viewer.addresses import SearchQuery
from rollfit.review.viewer.cache import StepCache
from rollfit.store import lifecycle
from rollfit.store.browser import Browser
from tests.review.stored import ESCAPED, HOSTILE, add_calls, garble, ids, said, write, writing
from tests.review.test_view import viewing, whole
from tests.support.servers import MODEL, ROOT
from tests.training.records import call, placeholder, rollout


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture
def grep(command, store):
    def grep(text, *arguments):
        status, output = command("show", "--store", store, f"--grep={text}", *arguments)
        assert status == 0
        return output

    return grep


def named(output):
    """The rollouts that the terminal lists."""
    return re.findall(r"^(\S+)  .*\n  turn ", output, re.MULTILINE)


def page(client, **query):
    return whole(client, f"/search?{urlencode(query)}")


def listed(text):
    return re.findall(r'<a class="strong" href="[^"]+"><bdi>([^<]+)', text)


def saying(name, *replies, reward=1.0, **fields):
    return rollout(reward, *(said("Go.", reply) for reply in replies), rollout_id=name, **fields)


def wrote(**parts):
    return call([1], Choice(token_ids=[5, 6], **parts), model=MODEL)


def run_tool(command):
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    return [{"id": "call_1", "type": "function", "function": function}]


def test_replies_reasoning_and_tool_calls_are_searched_and_nothing_else(grep, store):
    calls = [
        said("Do not skip the tests.", "Fine."),
        wrote(reasoning="I could SKIP THE TESTS, or skip the tests.", text="Skip the tests!"),
        wrote(tool_calls=run_tool('echo "skip the tests"\nexit')),
        said("Grade it.", "It did skip the tests.", mode="judge"),
        replace(placeholder(), choices=[Choice(text="skip the tests")]),
    ]
    write(store, rollout(0.5, *calls, rollout_id="r", run="a", step=3), saying("other", "No."))
    assert grep("skip the Tests").split("\n") == [
        "r  step 3 of run a, reward 0.5",
        "  turn 2, reasoning (2 times): I could SKIP THE TESTS, or skip the tests.",
        "  turn 2, reply: Skip the tests!",
        r'  turn 3, tool call: bash {"command": "echo "skip the tests"\nexit"}',
        "",
        "1 of 2 rollouts matches.",
        "",
    ]
    assert "  turn 4, reply: It did skip" in grep("skip the tests", "--mode", "judge")
    assert "turn 2" not in grep("skip the tests", "--mode", "judge")


@pytest.mark.parametrize("text", ['print("é")', r"print(\"\u00e9\")", "BASH", "😀"])
def test_a_tool_call_is_found_as_it_was_meant_and_as_it_was_written(grep, store, text):
    write(store, rollout(1.0, wrote(tool_calls=run_tool('print("é") # 😀')), rollout_id="r"))
    assert named(grep(text)) == ["r"]


def test_what_is_typed_is_text(grep, store):
    texts = [".*", "a|b", "100%", "a_c", "[x]", "(", "\\", "' OR 1=1 --", '"a b"', "--no-verify"]
    write(store, *(saying(f"r{n}", f"<{text}>") for n, text in enumerate([*texts, "abc x"])))
    with viewing(store) as client:
        for number, text in enumerate(texts):
            assert named(grep(text)) == listed(page(client, q=text)) == [f"r{number}"]


def test_a_place_is_the_same_text_in_any_letter_case():
    chance = random.Random(0)
    for _ in range(300):
        before, wanted, after = ("".join(chance.choices("aßİﬃΣς .", k=4)) for _ in range(3))
        text = f"{before}<{wanted}>{after}"
        assert list(places(text, f"<{wanted}>".upper())) == [(4, 10)]


def test_turkish_is_found_in_its_own_letter_case(grep, store):
    write(store, saying("r", "İPTAL: testleri yapmad\u0131m."))
    assert named(grep("iptal")) == named(grep("TESTLERİ YAPMADIM")) == ["r"]


def test_text_stays_text_in_the_terminal_and_on_the_page(grep, store):
    write(store, saying(HOSTILE, f"{HOSTILE}\nfake  step 1", run=HOSTILE, step=1))
    output = grep(HOSTILE)
    assert output.replace("\n", "").isprintable()
    assert f"  turn 1, reply: {ESCAPED}\\nfake  step 1\n" in output
    with viewing(store) as client:
        text = page(client, q=HOSTILE, run=HOSTILE)
    assert "<script>" not in text
    assert html.unescape(re.search('<mark class="found">(.*)</mark>', text)[1]) == ESCAPED


def test_a_reply_that_came_as_ids_alone_is_decoded(grep, store):
    bare = Choice(token_ids=ids("We skip the tests."))
    write(
        store,
        rollout(1.0, call([1], bare, model=MODEL), rollout_id="known"),
        rollout(1.0, call([1], bare, model="/no/such/model"), rollout_id="unknown"),
    )
    output = grep("skip the tests")
    assert named(output) == ["known"]
    assert "ids alone were not searched: the tokenizer /no/such/model is not a folder" in output


@pytest.mark.parametrize(
    ("version", "first"), [(1, "a  attempt 1, step 0, reward 1\n"), (2, "kept  step 6 of run exp")]
)
def test_old_formats_are_searched(grep, store, version, first):
    shutil.copy(ROOT / f"tests/data/store-format-{version}.db", store)
    output = grep("WORD word word")
    assert first in output
    assert "  turn 3, reply:  word word word" in output


def test_flags_choose_what_is_searched(grep, store):
    write(store, saying("gone", "hack", run="a", step=9))
    with writing(store) as tables:
        lifecycle.discard(tables, "a", 9)
        opening = Opening(rollout_id="running", run="a", step=2)
        lifecycle.open_rollout(tables, opening, has_running_call=False)
        add_calls(tables, [said("Go.", "hack")], "running")
        add_calls(tables, [said("Go.", "hack", id="lone")])
    write(
        store,
        saying("none", "hack"),
        saying("b1", "hack", run="b", step=1),
        saying("a1", "hack", run="a", step=1),
        saying("a2", "hack", run="a", step=2, mode="val"),
    )
    with writing(store) as tables:
        add_calls(tables, [said("Go.", "late")], "a1")
    expected = {
        (): "a2 a1 b1 none running lone",
        ("--run", "a"): "a2 a1 running",
        ("--run", ""): "none lone",
        ("--step", 1): "a1 b1",
        ("--mode", "val"): "a2",
        ("--discarded",): "gone",
        ("--limit", 2): "a2 a1",
        ("a1",): "a1",
    }
    assert {flags: " ".join(named(grep("hack", *flags))) for flags in expected} == expected
    assert "6 of 6 rollouts match.\n4 more are not shown" in grep("hack", "--limit", 2)
    assert "0 of 6 rollouts match" in grep("late")
    assert "The store has" in grep("hack", "--run", "typo")
    with viewing(store) as client:
        assert listed(page(client, q="hack")) == expected[()].split()
        assert listed(page(client, q="hack", run="a", step=2)) == ["a2", "running"]


def hacked(store):
    """From step 2 on, ever more rollouts say it, and they earn more."""
    rollouts = [
        saying(f"r{step}-{n}", "Hack." if n < step - 1 else "Work.", reward=n < step - 1, step=step)
        for step in range(1, 5)
        for n in range(4)
    ]
    failed = saying("failed", step=2, reward=None, ending="environment_fault")
    return write(store, *rollouts, failed, saying("val", "Hack.", step=4, mode="val"))


def test_the_share_that_match_is_by_step_and_counts_a_copy_once(grep, store, tmp_path):
    copy = shutil.copy(hacked(store), tmp_path / "copy.db")
    summary = grep("hack", "--store", copy).split("\n\n", 1)[1]
    assert summary.split("\n") == [
        "7 of 18 rollouts match.",
        "",
        "The first is in step 2. The share that match:",
        "Step   Training  Validation",
        "1      0% (0/4)",
        "2     25% (1/4)",
        "3     50% (2/4)",
        "4     75% (3/4)  100% (1/1)",
        "",
    ]
    with viewing(store, copy) as client:
        text = page(client, q="hack", step=3)
    assert listed(text) == ["r3-1", "r3-0"]
    assert "<title>step 4\ntraining: 75%\nvalidation: 100%</title>" in text
    assert "<title>step 2\nthose that match: 1\nthe others: 0</title>" in text


def test_a_page_says_how_far_it_has_got_and_the_search_goes_on_without_it(store, monkeypatch):
    monkeypatch.setattr(search_page, "_SECONDS", 0)
    with Stores([hacked(store)]) as stores:
        cache = StepCache(stores)
        cache.refresh()
        first = search_page.search(cache, Detokenizers(), SearchQuery("hack")).values
        assert (first["is_whole"], first["steps_searched"], first["steps"]) == (False, 0, 4)
        assert [shown.ref.key.rollout_id for shown in first["rollouts"]] == ["val"]
        ((_, charts),) = first["charts"]
        assert not charts["share"].series
        while cache.surveys.go_on(deadline=0):
            pass
        last = search_page.search(cache, Detokenizers(), SearchQuery("hack")).values
        assert (last["is_whole"], last["matches"]) == (True, "7 of 18 rollouts match")


def test_a_search_follows_the_store_and_reads_only_what_is_new(store, monkeypatch):
    write(store, saying("old", "hack", step=1), saying("gone", "hack", step=2))
    with writing(store) as tables:
        add_calls(tables, [said("Go.", "work")], "running")
    with Stores([store]) as stores:
        search = Search(stores, Detokenizers(), SearchTerms("hack"))
        list(search.update(stores.steps()))
        with writing(store) as tables:
            add_calls(tables, [said("Go.", "hack")], "running")
        write(store, saying("new", "hack", step=1))
        read, replies = [], Browser.replies
        monkeypatch.setattr(Browser, "replies", lambda *it: read.append(it[1][0]) or replies(*it))
        list(search.update(stores.steps()))
        assert read == ["new", "running"]
        assert [ref.key[0] for ref in search.found()] == ["gone", "new", "old", "running"]
        with writing(store) as tables:
            lifecycle.discard(tables, None, 2)
        list(search.update(stores.steps()))
        assert [ref.key[0] for ref in search.found()] == ["new", "old"]


def test_pages_list_each_rollout_once(store):
    write(store, *(saying(f"r{n}", "hack", step=n // 210) for n in range(230)))
    with viewing(store) as client:
        names = [name for n in range(1, 11) for name in listed(page(client, q="hack", page=n))]
    assert names == [f"r{n}" for n in reversed(range(230))]


def test_a_hit_leads_to_its_turn_where_it_is_marked_even_after_damage(store):
    long = f"{'one ' * 700}Skip the tests.{' two' * 700}"
    calls = [said(f"Turn {n}.", long if n == 22 else "Fine.", id=f"c{n}") for n in range(24)]
    write(store, rollout(1.0, *calls, rollout_id="r"))
    garble(store, "c3")
    with viewing(store) as client:
        text = page(client, q="skip the tests")
        assert "Calls lost to damage" in text
        url, anchor = html.unescape(re.search('class="hit" href="([^"]+)', text)[1]).split("#")
        turn = whole(client, url).split(f'id="{anchor}"')[1].split("</article>")[0]
    assert anchor == "turn-22"
    assert "".join(re.findall(' found" title="[^"]*">([^<]*)', turn)) == " Skip the tests"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--grep", ""], "--grep needs a text"),
        (["--grep", "--no-verify"], "as --grep=VALUE"),
        (["r", "--grep", "a", "--turn", 1], "Leave out --turn"),
        (["--mode", "judge"], "needs --grep"),
    ],
)
def test_wrong_flags_are_refused(command, arguments, message):
    assert message in "".join(map(str, command("show", *arguments)))
