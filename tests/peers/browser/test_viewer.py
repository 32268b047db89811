"""`rollfit view` in real Chromium, beside two gateways that recorded real vLLM.

`VIEWER_PNG=docs/viewer.png scripts/peers browser` keeps the screenshot of a rollout.
"""

import http.server
import json
import os
import re
import subprocess
import threading
import types
from statistics import mean, stdev

import pytest
from playwright.sync_api import expect

from tests.peers.browser import played
from tests.peers.browser.played import MARKUP, RUN, STEPS
from tests.support import servers
from tests.support.servers import fetch

LAPTOP = {"width": 1366, "height": 860}
_PATIENCE = 120_000  # milliseconds

expect.set_options(timeout=_PATIENCE)


def _command(name, stores):
    python = servers.environment("dev") / "bin/python"
    return [python, "-m", "rollfit", name, *(part for it in stores for part in ("--store", it))]


@pytest.fixture(scope="module")
def run(vllm_url, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with played.played(vllm_url, folder) as run:
        port = servers.free_port()
        command = [*_command("view", [store.name for store in run.stores]), "--port", port]
        with servers.Server(command, port, ready="/", cwd=folder) as it:
            yield types.SimpleNamespace(url=it.url, gateways=run.urls, stores=run.stores)
            assert it.log == f"The viewer is at {it.url}/\n"


@pytest.fixture
def page(run, browser):
    """No page may complain, or ask anything of another server."""
    fetched, complaints = [], []
    with browser.new_context(viewport=LAPTOP, base_url=run.url) as context:
        context.set_default_timeout(_PATIENCE)
        page = context.new_page()
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("dialog", complaints.append)
        yield page
    assert all(url.startswith(f"{run.url}/") for url in fetched)
    assert not complaints


def visit(page, url):
    page.goto(url)
    expect(page.locator("#reading")).to_have_count(0)


def recorded(run, step):
    """The finished rollouts, as the gateways give them."""
    query = f"run={RUN}&step={step}"
    pages = [fetch(f"{url}/rollfit/rollouts?{query}") for url in run.gateways]
    return {each["rollout_id"]: each for found in pages for each in found["rollouts"]}


def names(page):
    return [name.strip() for name in page.locator("#rollouts .text a").all_text_contents()]


def test_the_first_page_charts_each_step_with_validation_apart(run, page):
    visit(page, "/")
    expect(page.locator("h1")).to_have_text(f"Run {RUN}")
    for chart in ("reward", "drops", "cuts"):
        expect(page.locator(f"#{chart} g.train circle")).to_have_count(STEPS)
        expect(page.locator(f"#{chart} g.val circle")).to_have_count(2)
    heights = [-dot.bounding_box()["y"] for dot in page.locator("#drops g.train circle").all()]
    assert heights[0] == heights[1] == heights[2] < heights[3]
    expect(page.locator("#ledger .legend span")).to_have_text(["trained", "judge", "task_cut"])

    rewards = {"train": [], "val": []}
    for rollout in recorded(run, step=2).values():
        rewards[rollout["mode"]].append(rollout["reward"])
    train, val = map(mean, rewards.values())
    target = page.locator("#reward a").nth(1)
    assert target.text_content().strip().split("\n")[1:] == [
        f"training: {train:.4g}",
        f"validation: {val:.4g}",
    ]
    target.click()
    expect(page.locator("h1")).to_have_text(f"{RUN} / Step 2")
    page.get_by_role("link", name="Validation").click()
    expect(page.locator("#rollouts .text a")).to_have_text(["val-2-9-0"])

    visit(page, "/")
    page.get_by_role("link", name="another").click()
    expect(page.locator("#steps tbody tr")).to_have_count(1)


def test_a_step_over_two_stores_has_the_ledger_and_advantages_of_its_batch(run, page, tmp_path):
    flags = ["--run", RUN, "--step", str(STEPS), "--out", tmp_path / "batch.npz"]
    flags += ["--max-prompt-tokens", "512", "--max-response-tokens", "512"]
    metrics = json.loads(subprocess.check_output([*_command("batch", run.stores), *flags]))
    ledger = {
        name.split("/")[-1]: tokens
        for name, tokens in metrics.items()
        if name.startswith("rollfit/tokens/") and tokens
    }
    visit(page, f"/step?run={RUN}&step={STEPS}")
    expect(page.locator("#ledger")).to_contain_text(f"{ledger.pop('sampled')} sampled tokens")
    shown = [text.split() for text in page.locator("#ledger .legend > span").all_text_contents()]
    assert {reason: int(tokens) for reason, tokens in shown} == ledger
    assert set(ledger) == {"trained", "judge", "task_cut"}
    expect(page.locator("#rollouts .rollout")).to_have_count(metrics["rollfit/rollouts"])
    expect(page.locator("#rollouts .group")).to_have_count(metrics["rollfit/groups"])

    page.get_by_role("link", name="odd", exact=True).click()
    expect(page.locator("#matches")).to_contain_text("of the group odd")
    assert names(page) == ["refused", "long-task", "twice attempt 1", "twice attempt 2"]
    rewards = [-1, 0.3, 1, 2]
    advantages = [f"{(each - mean(rewards)) / stdev(rewards):+.3f}" for each in rewards]
    expect(page.locator("td.advantage")).to_have_text(advantages)


def test_each_filter_and_sorting_has_its_own_address(run, page):
    visit(page, f"/step?run={RUN}&step={STEPS}")
    page.get_by_label("Reason").select_option("prompt_too_long")
    expect(page).to_have_url(re.compile("reason=prompt_too_long"))
    assert names(page) == ["refused"]
    page.get_by_role("link", name="Show all").click()
    page.get_by_label("Note").select_option("user_text_cut")
    expect(page).to_have_url(re.compile("note=user_text_cut"))
    assert sorted(names(page)) == [f"train-{STEPS}-7-1", f"train-{STEPS}-8-1"]

    page.get_by_role("link", name="Show all").click()
    page.get_by_label("Reward from").fill("1")
    page.get_by_role("button", name="Filter").click()
    expect(page).to_have_url(re.compile("min=1"))
    for order in ("ascending", "descending"):
        page.get_by_role("link", name="Reward", exact=True).click()
        expect(page).to_have_url(re.compile("by=rollout"))
        expect(page.locator("th[aria-sort]")).to_have_attribute("aria-sort", order)
    page.reload()
    assert names(page) == ["twice attempt 2", "twice attempt 1"]


def test_a_rollout_has_the_models_tokens_and_its_cut_marked(run, page, tmp_path):
    name = "train-1-7-1"
    rollout = recorded(run, step=1)[name]
    visit(page, f"/step?run={RUN}&step=1")
    page.get_by_role("link", name=name).click()
    expect(page.locator("#facts dd").first).to_have_text(repr(rollout["reward"]))
    page.screenshot(path=os.environ.get("VIEWER_PNG") or tmp_path / "viewer.png")

    shades = {}
    for turn, call in zip(page.locator(".turn").all(), rollout["calls"], strict=True):
        (choice,) = call["choices"]
        assert turn.locator(".chip").first.text_content() == call["outcome"]
        assert turn.locator(".reply.loss pre").text_content().startswith(choice["text"])
        spans = turn.locator(".reply pre span").evaluate_all(
            "all => all.map(it => [it.title, getComputedStyle(it).backgroundColor])"
        )
        ids = [int(id) for title, _ in spans for id in title.split("\n")[0][3:].split(", ")]
        assert ids == choice["token_ids"]
        shades |= {float(title.split("\n")[1].split()[1]): colour for title, colour in spans}
        assert min(shades) <= min(choice["logprobs"]) + 0.01
    assert shades[min(shades)] != shades[max(shades)]

    cut = page.locator("#turn-2")
    expect(cut.locator(".cut")).to_have_text("Cut: message 3 shortened")
    expect(cut.locator("mark")).to_have_text("[... omitted ...]")
    expect(cut.locator(".added")).not_to_contain_text("You track parcels")
    cut.get_by_text("Message 3, as it was asked").click()
    assert cut.locator(".asked pre").inner_text().count("reached") == 30
    cut.get_by_role("link", name="Whole prompt").click()
    tokens = len(rollout["calls"][1]["prompt_token_ids"])
    expect(page.locator(".added")).to_contain_text(f"Added {tokens} tokens<|im_start|>system")

    page.locator("#group").get_by_role("link", name="train-1-7-2").click()
    page.locator("#conversations").get_by_role("link", name="judge").click()
    expect(page.locator(".turn")).to_have_count(1)
    expect(page.locator(".reply.no-loss")).to_contain_text("No loss: judge")
    without_loss = page.locator(".reply pre span").first
    colour = without_loss.evaluate("it => getComputedStyle(it).backgroundColor")
    assert colour not in shades.values()


def test_ids_scores_metadata_and_prompts_stay_text(page):
    visit(page, f"/step?run={RUN}&step={STEPS}")
    expect(page.locator(".group", has_text=MARKUP)).to_have_count(1)
    assert page.locator("main img, #injected").count() == 0
    page.get_by_label("Rollout id").fill(MARKUP)
    page.keyboard.press("Enter")
    for part in ("h1", "#facts", "#turn-1 .added"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    expect(page.locator("#metadata")).to_contain_text(f"{MARKUP}\\u202e")
    expect(page.locator("#turn-1 .added")).to_contain_text("\\u202e\\x1b[2J")
    assert page.locator("main img, #injected").count() == 0
    expect(page.locator("#turn-1 .reply.loss")).to_have_count(2)
    expect(page.locator("#conversations p")).to_have_text(["main", "side 1"])


def test_after_back_the_filter_is_that_of_the_list(page):
    visit(page, f"/step?run={RUN}&step={STEPS}")
    everyone = names(page)
    page.get_by_label("Reward from").fill("-5")
    page.get_by_label("Reason").select_option("prompt_too_long")
    expect(page).to_have_url(re.compile("reason=prompt_too_long"))
    page.go_back()
    expect(page.get_by_label("Reason")).to_have_value("", timeout=10_000)
    expect(page.get_by_label("Reward from")).to_have_value("", timeout=10_000)
    assert names(page) == everyone


def test_each_reason_has_its_own_colour_on_every_page(page):
    def colours(url):
        visit(page, url)
        return page.locator("#ledger .legend > span").evaluate_all(
            """all => Object.fromEntries(all.map(it => [
                it.textContent.split(" ")[0],
                getComputedStyle(it.querySelector("i")).backgroundColor]))"""
        )

    of_run = colours(f"/run?name={RUN}")
    assert len(set(of_run.values())) == len(of_run) == 3
    assert colours("/rollout?id=long-task") == {
        name: of_run[name] for name in ("trained", "task_cut")
    }
    assert colours(f"/step?run={RUN}&step={STEPS}") == of_run


def test_the_start_of_an_id_leads_to_a_refused_calls_prompt(page, tmp_path):
    visit(page, "/")
    page.get_by_label("Rollout id").fill("re")
    page.keyboard.press("Enter")
    expect(page.locator("#ids a")).to_have_text(["refused", "replayed"])
    page.screenshot(path=tmp_path / "ids.png")
    page.get_by_role("link", name="refused").click()
    expect(page.locator(".asked pre").last).to_have_text("user: Hi.", use_inner_text=True)
    page.screenshot(path=tmp_path / "refused.png")


def test_what_is_in_no_batch_says_why(page):
    for start, links, reason in [
        ("/", ["1 discarded", "replayed"], "discarded"),
        ("/", ["Unfinished", "running"], "unfinished"),
        (f"/step?run={RUN}&step={STEPS}", ["refused"], "placeholder"),
    ]:
        visit(page, start)
        for name in links:
            page.get_by_role("link", name=name, exact=True).click()
        expect(page.locator(".reply")).to_contain_text(f"No loss: {reason}")
    page.get_by_role("link", name="Calls with no rollout").click()
    page.locator("#calls a").click()
    expect(page.locator(".added")).to_contain_text("I name no rollout.")


def test_no_view_is_wider_than_a_narrow_window(page):
    page.set_viewport_size({"width": 420, "height": 800})
    for url in ("/", f"/step?run={RUN}&step={STEPS}", "/rollout?id=train-1-7-1", "/unfinished"):
        visit(page, url)
        assert page.evaluate("document.documentElement.scrollWidth") == 420, url


def test_another_site_can_neither_read_nor_frame_it(run, browser):
    class Blank(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    address = f"{run.url}/rollout?id=refused"
    read = "url => fetch(url).then(reply => reply.text(), () => 'refused by the browser')"
    frame = """url => new Promise(onload =>
        document.body.append(
            Object.assign(document.createElement("iframe"), {src: url, onload})))"""
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Blank) as site,
        browser.new_page() as page,
    ):
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        site.shutdown()
        assert page.evaluate(read, address) == "refused by the browser"
        page.evaluate(frame, address)
        assert "prompt_too_long" not in page.frames[1].content()
        # Chromium resolves every such name to loopback, as a rebinding site's would be.
        assert page.goto(address.replace("127.0.0.1", "other.localhost")).status == 400
        assert "prompt_too_long" in page.goto(address).text()


def test_an_open_page_follows_the_gateways(run, page):
    """This and the next are last, since they add steps."""
    gateway = run.gateways[0]
    base = played.begin(gateway, "live", step=STEPS + 2)
    visit(page, "/rollout?id=live")
    expect(page.locator(".turns")).to_contain_text("no call")
    played.chat(f"{base}/v1", [played.user("Hi.")], max_tokens=2)
    expect(page.locator(".reply")).to_contain_text("No loss: unfinished")
    played.finish(gateway, "live", reward=0.5)
    expect(page.locator(".reply")).to_contain_text("Carries loss")

    visit(page, "/")
    played.finish(run.gateways[1], "later", reward=1, run=RUN, step=STEPS + 3)
    expect(page.locator("#steps tbody tr").first).to_contain_text(f"Step {STEPS + 3}")


def test_a_live_page_stays_with_its_run_and_says_when_it_is_paused_or_in_play(run, page, tmp_path):
    gateway, step = run.gateways[0], STEPS + 4
    played.begin(gateway, "slow", step=step)
    played.finish(gateway, "quick", reward=1, run=RUN, step=step)
    visit(page, "/")
    newest = page.locator("#steps tbody tr").first
    expect(newest).to_contain_text(f"Step {step} in play")
    banner = page.locator(".in-play", has_text=f"1 rollout of step {step}")
    expect(banner).to_be_visible()

    expect(page.locator("#paused")).to_be_hidden()
    page.locator("h1").select_text()
    expect(page.locator("#paused")).to_be_visible()
    page.screenshot(path=tmp_path / "live.png")
    played.finish(gateway, "slow", reward=0)
    played.finish(gateway, "rival", reward=1, run="another", step=2)
    page.evaluate("getSelection().removeAllRanges()")
    expect(page.locator("#paused")).to_be_hidden()
    expect(banner).to_have_count(0)
    expect(page.locator("h1")).to_have_text(f"Run {RUN}")

    newest.get_by_role("link").first.click()
    page.get_by_role("link", name="Steps", exact=True).click()
    expect(page.locator("h1")).to_have_text(f"Run {RUN}")
