"""The viewer's pages over HTTP. tests/peers/browser has them in Chromium."""

import asyncio
import html
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import types
import zipfile
from contextlib import closing, contextmanager

import httpx
import pytest

from benchmarks import viewer, viewer_store
from rollfit.core.record import Opening
from rollfit.review.reading.detokenizing import Detokenizers
from rollfit.review.reading.stores import Stores
from rollfit.review.viewer import app, cache, pages
from rollfit.review.viewer.addresses import RunQuery, StepQuery
from rollfit.store import lifecycle
from rollfit.store.browser import StepKey
from rollfit.store.served import ServedStore
from tests.review.stored import HOSTILE, add_calls, garble, said, write, writing
from tests.support.servers import ROOT
from tests.training.records import healthy, placeholder, rollout


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.db"


@contextmanager
def viewing(*paths):
    """On this thread, which a store's connection belongs to. Nothing is read in the background."""
    with Stores(paths) as stores, asyncio.Runner() as runner:
        transport = httpx.ASGITransport(app.create_app(stores, Detokenizers()))
        client = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:1234")
        yield types.SimpleNamespace(
            get=lambda url, **options: runner.run(client.get(url, **options)),
            post=lambda url: runner.run(client.post(url)),
        )


def whole(client, url):
    """However slow the machine."""
    while 'id="reading"' in (text := client.get(url).raise_for_status().text):
        pass
    return text


def listed(client, query):
    return re.findall(
        r'<td class="text"[^>]*><a href="/rollout\?id=(\w+)', whole(client, f"/step?{query}")
    )


def crawl(client):
    """Each page that links lead to, but for the endless combinations of filters."""
    texts, waiting = {}, {"/"}
    while waiting:
        url = waiting.pop()
        texts[url] = whole(client, url)
        links = {html.unescape(link) for link in re.findall(r'href="([^"#]+)', texts[url])}
        waiting |= {link for link in links if link.count("&") < 5 and "sort=" not in link}
        waiting |= {link for link in links if link.startswith("/compare")}
        waiting -= texts.keys()
    return texts


def test_filters_and_sorting_are_in_the_address(store):
    noted = said("a", " b c d", notes=["rerun"], outcome="clamped")
    write(
        store,
        healthy(0.9, rollout_id="a1", group_id="a", step=1),
        rollout(0.5, noted, rollout_id="a2", group_id="a", step=1),
        healthy(1.0, rollout_id="b1", group_id="b", step=1),
        rollout(-1.0, placeholder(), rollout_id="b2", group_id="b", step=1),
        healthy(0.0, rollout_id="v", group_id="a", step=1, mode="val"),
    )
    expected = {
        "": "b2 b1 a2 a1",
        "order=down": "a1 a2 b1 b2",
        "by=rollout": "b2 a2 a1 b1",
        "by=rollout&sort=tokens&order=down&max=0.95": "a2 a1 b2",
        "by=rollout&sort=reason&order=down&max=0.5": "b2 a2",
        "by=rollout&sort=notes&order=down&max=0.5": "a2 b2",
        "min=0.5&max=0.9&reason=&note=": "a2 a1",
        "reason=prompt_too_long": "b2",
        "note=rerun": "a2",
        "outcome=clamped": "a2",
        "group=b": "b2 b1",
        "mode=val": "v",
    }
    with viewing(store) as client:
        assert {
            query: " ".join(listed(client, f"step=1&{query}")) for query in expected
        } == expected


def test_every_link_leads_to_a_page_on_which_no_text_is_markup(store):
    named = {"attempt_id": HOSTILE, "group_id": HOSTILE, "run": HOSTILE, "step": 1}
    stated = {"scores": {HOSTILE: 1}, "metadata": {HOSTILE: HOSTILE}}
    with writing(store) as tables:
        add_calls(tables, [said(HOSTILE, HOSTILE, weight_version=HOSTILE)])
        add_calls(tables, [said(HOSTILE, HOSTILE)], f"running{HOSTILE}")
    write(store, healthy(rollout_id="gone", step=2), healthy(rollout_id="stepless"))
    with writing(store) as tables:
        lifecycle.discard(tables, None, 2)
    for name in "ab":
        call = said(HOSTILE, HOSTILE, message=HOSTILE)
        write(store, rollout(1.0, call, rollout_id=f"{name}/../{HOSTILE}#?", **named, **stated))
    with viewing(store) as client:
        texts = crawl(client)
    kinds = {url.partition("?")[0] for url in texts}
    assert kinds >= {"/", "/run", "/step", "/rollout", "/unfinished", "/calls", "/call"}
    assert kinds >= {"/search", "/tasks", "/task", "/compare"}
    assert len({re.search("id=[^&]*", url)[0] for url in texts if "/rollout?" in url}) == 5
    for url, text in texts.items():
        shown = re.sub('<(input type="hidden"|option)[^>]*>', "", text)
        assert shown.replace("\n", "").isprintable(), url
        assert "<script>" not in text


def test_other_sites_get_nothing(store):
    write(store, healthy(rollout_id="secret"))
    with viewing(store) as client:
        assert client.get("/step", headers={"origin": "https://other.example"}).status_code == 403
        page = client.get("/step", headers={"origin": "http://127.0.0.1:1234"})
        assert "secret" in page.text
        assert not [name for name in page.headers if name.startswith("access-control")]
        assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
        assert "unsafe" not in page.headers["content-security-policy"]
        for host in "other.example", "127.0.0.1.other.example", "localhost.other.example:1234":
            assert client.get("/step", headers={"host": host}).status_code == 400
        assert client.get("/step", headers={"host": "localhost:9"}).status_code == 200
        for site in "cross-site", "same-site":
            for kind, status in [("empty", 403), ("iframe", 403), ("document", 200)]:
                headers = {"sec-fetch-site": site, "sec-fetch-dest": kind}
                assert client.get("/step", headers=headers).status_code == status
        assert client.post("/step").status_code == 405


@pytest.mark.parametrize(
    ("url", "status", "said"),
    [
        ("/step?step=x", 400, "at `step`"),
        (f"/step?step={2**63}", 400, "at `step`"),
        ("/step?sort=colour", 400, "at `sort`"),
        ("/step?step=9", 404, "with step 9"),
        ("/run?name=none", 404, "in this run"),
        ("/rollout?id=%ff", 404, "no rollout"),
        ("/rollout?id=r&turn=2", 404, "no turn 2"),
        ("/call?cursor=1", 404, "no such call"),
        ("/call?cursor=99", 404, "no such call"),
        ("/calls?store=-1", 404, "more stores"),
        ("/nowhere", 404, "no such page"),
    ],
)
def test_a_wrong_address_says_what_is_wrong(store, url, status, said):
    with viewing(write(store, healthy(rollout_id="r"))) as client:
        page = client.get(url)
    assert page.status_code == status
    assert said in page.text


def test_an_address_that_names_an_attempt_shows_no_other(store):
    write(store, *(healthy(rollout_id="r", attempt_id=attempt) for attempt in ("1", "2")))
    with viewing(store) as client:
        assert "attempt 2</span></bdi>" in whole(client, "/rollout?id=r&attempt=2")
        assert client.get("/rollout?id=r&attempt=3").status_code == 404


def test_it_follows_a_store_from_empty_through_a_discard(store):
    with viewing(write(store)) as client:
        assert "No rollout has finished yet" in client.get("/").text
        write(store, healthy(0.0, rollout_id="a", step=1))
        assert listed(client, "step=1") == ["a"]
        write(store, healthy(1.0, rollout_id="b", step=1))
        assert "-0.707" in whole(client, "/rollout?id=a")
        with writing(store) as tables:
            lifecycle.discard(tables, None, 1)
        write(store, healthy(1.0, rollout_id="b", step=1), healthy(1.0, rollout_id="c", step=1))
        assert listed(client, "step=1") == ["b", "c"]
        assert listed(client, "step=1&mode=discarded") == ["a", "b"]
        assert "No loss: discarded" in whole(client, "/rollout?id=b&era=0")
        assert "Carries loss" in whole(client, "/rollout?id=b")


def test_a_rollout_that_is_opened_and_has_no_call_yet_is_no_sign_of_damage(store):
    with writing(write(store)) as tables:
        lifecycle.open_rollout(
            tables, Opening(rollout_id="waiting", step=1), has_running_call=False
        )
    with viewing(store) as client:
        texts = crawl(client)
        assert "This rollout has no call." in whole(client, "/rollout?id=waiting")
    assert "waiting" in texts["/unfinished"]
    assert not [url for url, text in texts.items() if "damaged" in text]


def test_a_step_that_is_partly_read_has_no_figures(store, monkeypatch):
    write(store, *(healthy(float(step), step=step) for step in (1, 2) for _ in range(3)))
    clock = iter(range(10**6))  # so that each request has time for one rollout
    monkeypatch.setattr(cache, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    with Stores([store]) as stores:
        shelf = cache.StepCache(stores)
        shelf.refresh()
        values = pages.run(shelf, RunQuery()).values
        assert (values["unread"], shelf.progress(StepKey(None, 2))) == (2, 1)
        assert not values["charts"]["ledger"].series
        assert [each.tone for each in values["charts"]["reward"].series] == ["unread"]
        assert pages.step(shelf, StepQuery(step=2)).template == "step_without_figures.html"
        pages.step(shelf, StepQuery(step=2))
        assert pages.step(shelf, StepQuery(step=2)).values["figures"].rollouts == 3
        series = pages.run(shelf, RunQuery()).values["charts"]["reward"].series
        assert [each.values for each in series] == [[None, 2.0], [1.0, None]]


def test_steps_are_read_with_no_request_and_the_newest_first(store):
    write(store, *(healthy(step=step) for step in (1, 2, 3)))

    async def order(shelf):
        reading = asyncio.create_task(shelf.keep_reading())
        async with asyncio.timeout(120):
            while len(shelf.figures) < 3:
                await asyncio.sleep(0.01)
        reading.cancel()
        return [key.step for key in shelf.figures]

    with Stores([store]) as stores:
        assert asyncio.run(order(cache.StepCache(stores))) == [3, 2, 1]


@pytest.mark.parametrize("rewards", [(0.0, 0.0), (-3e38, 3e38), (5e-324, 1e-323), (None, None)])
def test_any_rewards_can_be_charted(store, rewards):
    write(store, *(healthy(reward, step=step) for step, reward in enumerate(rewards)))
    with viewing(store) as client:
        assert not re.search(r'="[^"]*(nan|inf)\b', whole(client, "/"))


def test_a_step_that_no_batch_could_hold_costs_only_its_own_figures(store, command):
    write(store, healthy(3e38, step=1, turn_rewards=[3e38]), healthy(step=2))
    with viewing(store) as client:
        assert "There are no figures for step 1: The reward of rollout" in whole(client, "/")
        assert len(listed(client, "step=1")) == len(listed(client, "step=2")) == 1
    status, report = command("report", "--store", store)
    assert (status, "There are no figures for step 1" in report) == (0, True)


def test_the_report_and_the_viewer_give_a_step_the_same_cells(store, command, tmp_path):
    write(store, healthy(1.0, step=1), healthy(0.5, step=1), rollout(0.0, placeholder(), step=1))

    def cells(page):
        table = page.partition('id="steps"')[2].partition("</table>")[0]
        texts = [re.sub("<[^>]*>", "", cell) for cell in re.findall("<td.*?</td>", table, re.S)]
        return [" ".join(text.split()) for text in texts]

    _, text = command("report", "--store", store, "--html", tmp_path / "report.html")
    with viewing(store) as client:
        _, *figures, _ = cells(whole(client, "/"))
    assert figures == ["3", "0.5", "33.3%", "0%", "0 of 1", "4", "100%"]
    assert cells((tmp_path / "report.html").read_text()) == ["1", *figures]
    assert " ".join(figures) in " ".join(text.split())


def test_format_1_and_a_damaged_store_are_browsed_together(store, tmp_path):
    released = shutil.copyfile(ROOT / "tests/data/store-format-1.db", tmp_path / "released.db")
    calls = [said("First", " kept"), said("Second", " lost", id="hit")]
    write(store, rollout(1.0, *calls, rollout_id="r", step=0))
    garble(store, "hit")
    with viewing(released, store) as client:
        crawl(client)
        assert sorted(listed(client, "step=0")) == ["a", "b", "r"]
        assert "Find the bug." in whole(client, "/rollout?id=a")
        page = whole(client, "/rollout?id=r")
    assert "> kept<" in page
    assert "is damaged. All that is whole in it was read." in page


def test_it_follows_a_store_of_format_1_through_its_migration(store):
    shutil.copyfile(ROOT / "tests/data/store-format-1.db", store)
    with viewing(store) as client:
        assert sorted(listed(client, "step=0")) == ["a", "b"]
        with writing(store) as tables:
            lifecycle.discard(tables, None, 0)
        write(store, healthy(rollout_id="c", step=0), healthy(rollout_id="d", run="new", step=0))
        assert listed(client, "step=0") == ["c"]
        assert listed(client, "run=new&step=0") == ["d"]


def test_a_lost_call_hides_no_older_call_with_no_rollout(store, monkeypatch):
    monkeypatch.setattr(pages, "_ROWS_A_PAGE", 2)
    with writing(store) as tables:
        add_calls(tables, [said("a", " b", id=f"call-{number}") for number in range(5)])
    garble(store, "call-3")
    with viewing(store) as client:
        lists = [text for url, text in crawl(client).items() if url.startswith("/calls")]
    assert sorted(re.findall(r">call-(\d)</span>", "".join(lists))) == ["0", "1", "2", "4"]


def test_400_turns_come_in_pages_with_a_map_that_leads_to_each(store):
    viewer_store.write(store, viewer_store.Shape(steps=1, rollouts=1, turns=1))
    with viewing(store) as client:
        first = whole(client, "/rollout?id=long")
        links = dict(re.findall(r'href="([^"]*)#turn-(\d+)" title="Turn', first))
        assert first.count('title="Turn ') == 400
        assert first.count("<article") == 20
        url = next(url for url, last in links.items() if last == "320")
        page = whole(client, html.unescape(url))
    assert 'id="turn-301"' in page
    assert re.search(r"Cut: [\d,]+ tokens at token", page)
    assert len(page) < 400_000


def test_a_port_that_is_taken_gets_a_remedy(command, store):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _ = command("view", "--store", write(store), "--port", taken.getsockname()[1])
    assert status.endswith("Address already in use. Choose another --port.")


@pytest.mark.slow
def test_the_benchmark_measures_each_view_and_show(store):
    shape = viewer_store.Shape(steps=3, rollouts=9, turns=5, long_turns=30)
    assert viewer_store.write(store, shape) == 26 * 5 + 30 + 16
    viewer_store.write_tasks(many_tasks := store.with_name("tasks.db"), 60)
    costs = [*viewer.measure(store, shape, repeats=1), *viewer.measure_tasks(many_tasks, 60)]
    assert all(cost.is_whole for _, state, cost in costs if state == "warm")
    assert all(cost.seconds > 0 for _, _, cost in costs)
    assert all(cost.peak_mb > 30 for name, _, cost in costs if "its first hit" not in name)
    assert len(viewer.results(costs).splitlines()) == 2 + 20


@pytest.mark.slow
def test_the_wheel_has_every_file_of_the_pages(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    source = ROOT / "proxy"
    files = {file for kind in ("html", "css", "js", "svg") for file in source.rglob(f"*.{kind}")}
    assert source / "rollfit/review/viewer/static/viewer.js" in files
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert files <= {source / name for name in wheel.namelist()}


def test_a_link_finds_its_turn_after_the_stores_changed_order(store, tmp_path):
    other = tmp_path / "other.db"
    for path, name in [(store, "first"), (other, "second")]:
        write(path, rollout(1.0, said("Hi", f" {name}"), rollout_id=name))
        with writing(path) as tables:
            add_calls(tables, [said("Alone", f" {name}", id=f"lone-{name}")])
    with viewing(store, other) as client:
        before = crawl(client)
    links = [url for url in before if "turn=1" in url]
    assert len(links) == 4
    with viewing(other, store) as client:
        for url in links:
            name = re.search("first|second", url)[0]
            assert f"> {name}<" in whole(client, url)


def test_the_tabs_stay_with_the_run_of_the_page(store):
    write(store, healthy(rollout_id="r", run="a", step=1), healthy(run="b", step=1))
    with viewing(store) as client:
        for url in "/run?name=a", "/step?run=a&step=1", "/rollout?id=r", "/tasks?run=a":
            tabs = re.findall('href="([^"]*)"', whole(client, url).partition("<nav>")[2])[:3]
            assert tabs == ["/run?name=a", "/tasks?run=a", "/search?run=a"], url
        assert 'data-run="/run?name=b"' in whole(client, "/")


def _move_over(new, store):
    new.replace(store)


def _delete_and_begin_anew(new, store):
    for file in store.parent.glob(f"{store.name}*"):
        file.unlink()
    shutil.copyfile(new, store)


@pytest.mark.parametrize("replace", [_move_over, _delete_and_begin_anew, shutil.copyfile])
def test_it_follows_a_store_that_is_replaced(store, tmp_path, replace):
    """The new step has the size and the cursors of the old one."""
    write(store, healthy(rollout_id="old", step=1))
    new = write(tmp_path / "new.db", healthy(rollout_id="new", step=1))
    with viewing(store) as client:
        assert listed(client, "step=1") == ["old"]
        replace(new, store)
        assert listed(client, "step=1") == ["new"]
        assert ('id="replaced"' in whole(client, "/")) == (replace is not shutil.copyfile)


def test_it_says_so_while_the_store_is_gone_and_follows_it_once_it_is_back(store, tmp_path):
    with viewing(write(store, healthy(rollout_id="r", step=1))) as client:
        store.rename(tmp_path / "away.db")
        for _ in range(2):
            assert "there is no store" in client.get("/").text
        (tmp_path / "away.db").rename(store)
        assert listed(client, "step=1") == ["r"]


def test_it_follows_a_damaged_store_again_once_it_is_repaired(store):
    write(store, rollout(1.0, said("a", " b", id="hit"), step=1), healthy(rollout_id="r", step=2))
    garble(store, "hit")
    with viewing(store) as client:
        assert "is damaged" in whole(client, "/step?step=1")
        served = ServedStore(store, alert=lambda _: None)
        served.repair()
        served.close()
        write(store, healthy(rollout_id="later", step=2))
        assert sorted(listed(client, "step=2")) == ["later", "r"]
        assert "was replaced or repaired" in whole(client, "/")


def test_a_step_in_play_is_marked_until_its_last_rollout_finishes(store, command):
    write(store, healthy(step=1), healthy(step=2))
    with writing(store) as tables:
        lifecycle.open_rollout(tables, Opening(rollout_id="slow", step=2), has_running_call=False)
    mark = "Still in play: 1 rollout of step 2."
    with viewing(store) as client:
        assert mark in whole(client, "/")
        assert whole(client, "/").count(">in play<") == 1
        assert mark in whole(client, "/step?step=2")
        assert "in play" not in whole(client, "/step?step=1")
        assert mark in command("show", "--store", store)[1]
        write(store, healthy(rollout_id="slow", step=2, group_id=None))
        assert "in play" not in whole(client, "/") + whole(client, "/step?step=2")


def test_the_start_of_an_id_finds_its_rollout_or_lists_the_candidates(store):
    write(store, *(healthy(rollout_id=name) for name in ("abc123", "abd456", f"ab{HOSTILE}")))
    with writing(store) as tables:
        add_calls(tables, [said("a", " b")], "running")
        add_calls(tables, [said("a", " b", id="lone-call")])
    with viewing(store) as client:
        for typed, found in {"+abc": "abc123", "run": "running", "lone": "lone-call"}.items():
            assert f"<bdi>{found}</bdi>" in whole(client, f"/rollout?id={typed}")
        page = whole(client, "/rollout?id=ab")
        assert client.get("/rollout?id=abc&era=0").status_code == 404  # a link names a whole id
    assert page.count('href="/rollout?id=ab') == 3
    assert "<script>" not in page


def test_an_agent_that_died_can_be_filtered_for(store):
    write(store, healthy(None, rollout_id="dead", step=1), healthy(step=1))
    with viewing(store) as client:
        assert listed(client, "step=1&reason=died") == ["dead"]


def test_a_gateways_checkpoint_is_not_taken_for_another_store(store):
    with Stores([write(store, healthy())]) as stores, closing(sqlite3.connect(store)) as gateway:
        write(store, healthy())
        assert not stores.reopen_if_replaced()
        gateway.execute("PRAGMA wal_checkpoint")
        assert not stores.reopen_if_replaced()
