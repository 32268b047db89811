"""The report of a store that a running rollfit filled, opened in real Chromium.

`REPORT_PNG=docs/report.png scripts/peers browser` keeps the screenshot.
"""

import collections
import os
import subprocess
import types
from urllib.parse import quote

import pytest

from tests.operations import traffic
from tests.support.servers import MODEL, environment, fetch

MARKUP = '"><img src=x onerror=alert(1)><b id=injected>'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    store = tmp_path_factory.mktemp("run") / "rollfit.db"
    with traffic.gateway(store) as gateway:
        for number in range(48):
            traffic.rollout(gateway.url, number)
            traffic.finish(gateway.url, number)
        calls, after = [], 0
        while (page := fetch(f"{gateway.url}/rollfit/calls?after={after}"))["calls"]:
            calls, after = calls + page["calls"], page["next"]
        yield types.SimpleNamespace(store=store, calls=calls, url=gateway.url)


@pytest.fixture
def open_report(run, browser, tmp_path):
    fetched, complaints = [], []
    context = browser.new_context(viewport={"width": 1140, "height": 800}, offline=True)
    out = tmp_path / "report.html"

    def open_report(*flags):
        command = [
            environment("dev") / "bin/python",
            "-m",
            "rollfit",
            "report",
            "--store",
            run.store,
        ]
        subprocess.run([*command, "--html", out, *flags], check=True)
        page = context.new_page()
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(out.as_uri())
        return page

    yield open_report
    context.close()
    assert fetched == [out.as_uri()]
    assert not complaints


def cells(page, section):
    rows = page.locator(f"#{section} tbody tr").all()
    return [[text.strip() for text in row.locator("td").all_text_contents()] for row in rows]


def test_the_page_shows_what_the_gateway_recorded(run, open_report, tmp_path):
    calls = run.calls
    page = open_report()
    page.screenshot(path=os.environ.get("REPORT_PNG") or tmp_path / "report.png", full_page=True)

    outcomes = collections.Counter(call["outcome"] for call in calls)
    assert len(outcomes) == 4
    for outcome, count in outcomes.items():
        assert page.inner_text(f"#{outcome} span") == f"{count} calls"
    drops = collections.Counter(call["drop_reason"] for call in calls if call["is_drop"])
    assert {row[0]: int(row[2]) for row in cells(page, "drops")} == drops
    at_fault = {call["rollout_id"] for call in calls if call["placeholder"] or call["task_cut"]}
    assert {row[0] for row in cells(page, "worst")} == at_fault
    rates = [float(row[3].rstrip("%")) for row in cells(page, "steps")]
    in_rate = [int(row[1]) for row in cells(page, "failures") if row[2] == "yes"]
    assert sum(in_rate) == sum(rates) * 8 / 100 > 0
    assert cells(page, "sources")[0][0] == "tool:read_file"
    assert [row[1] for row in cells(page, "caps")] == ["2,048", "2,560", "192"]
    assert [row[:2] for row in cells(page, "steps")] == [[str(step), "8"] for step in range(6)]
    sampled = sum(int(row[1].replace(",", "")) for row in cells(page, "ledger"))
    replies = [choice for call in calls if not call["placeholder"] for choice in call["choices"]]
    assert sampled == sum(len(choice["token_ids"] or ()) for choice in replies)
    assert page.locator(".over-steps .train circle").count() == 6

    def height(element):
        box = element.bounding_box()
        return -(box["y"] + box["height"] / 2)

    cap = height(page.locator(".limit", has_text="prompt cap 2,048").locator("line"))
    asked = [height(dot) for dot in page.locator("g.prompt circle").all()]
    forwarded = [height(dot) for dot in page.locator("g.forwarded circle").all()]
    assert len(asked) == max(collections.Counter(call["rollout_id"] for call in calls).values())
    assert asked[0] < cap < asked[-1]
    assert max(forwarded) <= cap


def test_it_fits_a_narrow_window(open_report):
    page = open_report()
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_rollout_ids_and_tool_names_stay_text(run, open_report):
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "tool", "name": MARKUP, "tool_call_id": "1", "content": "A result"},
    ]
    url = f"{run.url}/rollouts/{quote(MARKUP, safe='')}/v1/chat/completions"
    fetch(url, {"model": MODEL, "messages": messages}, headers={"X-Rollout-Mode": "val"})
    page = open_report("--mode", "val")
    assert cells(page, "worst")[0][0] == MARKUP
    assert page.locator("#sources td").first.get_attribute("title") == f"tool:{MARKUP}"
    assert page.locator("img, #injected").count() == 0
