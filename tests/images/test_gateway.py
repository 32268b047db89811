"""On a real vLLM with a tiny Qwen3-VL, images are counted exactly, cut first, and recorded."""

import asyncio
import hashlib
import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import pytest

from rollfit.upstream.transport import Transport
from tests.images.screen_agent import PATHS, ask, history, play
from tests.images.trained import EXACT, finished, largest_gap
from tests.support.servers import wait_for
from tests.support.tiny_vision import (
    IMAGE_PAD,
    MAX_IMAGES,
    part,
    picture,
    rotated_jpeg,
    user,
)
from tests.training.records import untrained

LARGE = (256, 256)  # 64 tokens


class Watcher(Transport):
    """Notes each body that has messages, by its path."""

    def __init__(self):
        super().__init__(reuses_connections=False)
        self.counted, self.sent = [], []

    async def handle_async_request(self, request):
        body = json.loads(await request.aread() or b"{}")
        if "image_url" in str(body):
            (self.counted if request.url.path == "/tokenize" else self.sent).append(body)
        return await self.answer(request, body)

    async def answer(self, request, body):
        return await super().handle_async_request(request)


@pytest.fixture
def start(serve, vision):
    def start(watcher=None, **flags):
        watcher = watcher or Watcher()
        gateway = serve(vision.url, transport=watcher, max_drop_rate=1, **flags)
        gateway.watcher = watcher
        return gateway

    return start


def names(files):
    return [hashlib.sha256(file).hexdigest() for file in files]


def seen(call):
    return [image["file"] for image in call["images"]]


def breaks(calls):
    """How many prompts do not begin with the one before."""
    prompts = [call["prompt_token_ids"] for call in calls]
    return sum(new[: len(old)] != old for old, new in pairwise(prompts))


# Counting


@pytest.mark.parametrize("api", PATHS)
def test_each_size_is_probed_once_and_every_count_is_the_servers(start, api):
    gateway = start()
    files = [picture(1), picture(2, 300, 70), picture(3), rotated_jpeg(4), picture(5, 9, 9, "RGBA")]
    calls = play(gateway, files, api)
    assert [len(probe["messages"]) for probe in gateway.watcher.counted] == [1] * 4
    for turn, call in enumerate(calls, 1):
        ids = call["prompt_token_ids"]
        assert (call["counted_by"], call["prompt_tokens_original"]) == ("local", len(ids))
        assert (call["outcome"], call["notes"]) == ("passed", ["saw_media"])
        assert seen(call) == names(files[:turn])
        spans = [range(each["start"], each["start"] + each["tokens"]) for each in call["images"]]
        pads = [at for at, token in enumerate(ids) if token == IMAGE_PAD]
        assert [at for span in spans for at in span] == pads


def test_calls_that_meet_a_size_together_share_its_probe(start):
    gateway = start()

    def call(seed):
        return ask(gateway, [user("Look.", picture(seed))], rollout=f"r{seed}").status_code

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(call, range(6))) == [200] * 6
    assert len(gateway.watcher.counted) == 1


def test_after_a_mismatch_the_server_counts(start):
    class WrongOnce(Watcher):
        async def answer(self, request, body):
            if self.counted == [body] and not self.sent:
                return httpx.Response(200, json={"count": 500})
            return await super().answer(request, body)

    first, second = play(start(WrongOnce()), [picture(1), picture(2)])
    assert (first["counted_by"], "count_mismatch" in first["notes"]) == ("local", True)
    assert (second["counted_by"], second["notes"]) == ("server", ["saw_media"])


# Cutting


@pytest.mark.parametrize("flags", [{}, {"tokenizer": "/none"}], ids=["local", "server"])
def test_past_the_window_old_images_go_and_every_action_stays(start, flags):
    gateway, messages = start(max_model_len=450, max_images=MAX_IMAGES, **flags), []
    files = [picture(seed, *LARGE) for seed in range(6)]
    for turn, file in enumerate(files):
        messages.append(user(f"Screen {turn}", file))
        ask(gateway, messages).raise_for_status()
        messages.append({"role": "assistant", "content": f"Click {turn}"})
    calls = gateway.calls(len(files))
    assert {call["counted_by"] for call in calls} == {"server" if flags else "local"}
    assert [call["outcome"] for call in calls] == ["passed"] * 5 + ["truncated"]
    cut = calls[-1]
    assert (cut["notes"], cut["task_cut"], cut["cut"]["removed"]) == (["saw_media"], False, [])
    assert [seen(cut)[0], seen(cut)[-1]] == names([files[0], files[-1]])
    oldest = gateway.watcher.sent[-1]["messages"][2]["content"]
    assert [each["text"] for each in oldest] == ["[omitted]", "Screen 1"]


def test_rows_of_cut_turns_have_the_images_that_the_model_saw(start, vision):
    gateway = start(max_model_len=400)
    calls = play(gateway, [picture(seed, *LARGE) for seed in range(9)])
    assert calls[-1]["cut"]["removed"]
    found = finished(gateway, "r")
    assert sum(sample.row.mask.sum() for sample in found) == 2 * len(calls)
    assert max(largest_gap(vision, sample.row) for sample in found) < EXACT


@pytest.mark.parametrize(
    ("flags", "most", "refits"),
    [({}, MAX_IMAGES, 1), ({"tokenizer": "/none"}, MAX_IMAGES, 1), ({"max_images": 5}, 5, 0)],
)
def test_a_prompt_stays_under_the_limit_on_images_stated_or_not(start, flags, most, refits):
    calls = play(start(**flags), [picture(seed) for seed in range(11)])
    kept = [len(call["media"]) for call in calls]
    low = most - 2
    assert kept == [*range(1, most + 1), *[low, low + 1, most] * 2][:11]
    assert breaks(calls) == 2
    assert sum("refitted" in call["notes"] for call in calls) == refits


def test_a_task_with_too_many_images_is_cut_or_refused(start):
    task = [user("Compare.", *map(picture, range(3)))]
    gateway = start(max_images=2)
    ask(gateway, task).raise_for_status()
    assert (gateway.call()["task_cut"], len(gateway.call()["images"])) == (True, 2)
    gateway = start(max_images=2, truncate="history")
    ask(gateway, task)
    assert "has 3 images, at most 2 can be served" in gateway.call()["message"]
    assert not gateway.watcher.sent


# Turns with no loss


@pytest.fixture
def link():
    """An image on a host of its own, which notes who fetches it."""
    fetchers = []

    class Host(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fetchers.append(self.headers["user-agent"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(picture(1))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host) as host:
        threading.Thread(target=host.serve_forever).start()
        url = f"http://127.0.0.1:{host.server_port}/a.png"
        yield {"type": "image_url", "image_url": {"url": url}}, fetchers
        host.shutdown()


def reasons_beside_a_sound_rollout(gateway):
    play(gateway, [picture(1), picture(2)], rollout="sound")
    return untrained(finished(gateway, "r", "sound", read="batch"))


def test_only_the_server_fetches_a_link_and_its_turn_has_no_loss(start, link):
    gateway, (linked, fetchers) = start(), link
    ask(gateway, [{"role": "user", "content": [linked]}]).raise_for_status()
    call = gateway.call()
    assert (call["counted_by"], call["images"]) == ("local", [])
    assert call["notes"] == ["linked_image", "saw_media"]
    assert reasons_beside_a_sound_rollout(gateway) == {"linked_image": 2}
    assert {name.partition("/")[0] for name in fetchers} == {"vLLM"}


@pytest.mark.parametrize("with_image", [False, True])
def test_a_stray_pad_leaves_its_turn_out(start, with_image):
    gateway = start()
    ask(gateway, [user("It says <|image_pad|>.", *[picture(1)] * with_image)]).raise_for_status()
    assert reasons_beside_a_sound_rollout(gateway) == {"stray_pad": 2}


def test_a_sampled_pad_leaves_its_turn_out(start):
    gateway = start()
    ask(gateway, [user("Look.", picture(1))], logit_bias={IMAGE_PAD: 100}).raise_for_status()
    assert reasons_beside_a_sound_rollout(gateway) == {"stray_pad": 2}


def test_a_call_that_resizes_in_its_own_way_is_counted_so_and_has_no_loss(start):
    gateway = start()
    smaller = {"size": {"shortest_edge": 1024, "longest_edge": 4096}}
    ask(gateway, [user("Look.", picture(1))], mm_processor_kwargs=smaller).raise_for_status()
    assert reasons_beside_a_sound_rollout(gateway) == {"altered_image": 2}
    own, usual, _ = gateway.calls()
    assert own["images"][0]["tokens"] < usual["images"][0]["tokens"]
    assert not any("count_mismatch" in call["notes"] for call in gateway.calls())


def test_new_pixels_under_a_known_uuid_are_the_ones_that_the_model_sees(start, vision):
    gateway = start()
    for seed in (1, 2):
        ask(gateway, [{"role": "user", "content": [part(picture(seed)) | {"uuid": "screen"}]}])
    assert [call["notes"] for call in gateway.calls()] == [["saw_media", "uuid_left_out"]] * 2
    assert max(largest_gap(vision, sample.row) for sample in finished(gateway, "r")) < EXACT


# Ids cannot stand for an image


def test_token_in_extends_a_rollout_until_its_first_image(start, vision):
    gateway, messages = start(token_in=True), []
    for turn in [user("Hi."), user("Go on."), user("Look.", picture(1)), user("And now?")]:
        reply = ask(gateway, [*messages, turn]).json()["choices"][0]["message"]
        messages += [turn, {"role": "assistant", "content": reply["content"]}]
    reasons = [call["rendered_because"] for call in gateway.calls()]
    assert reasons == ["first_turn", None, "unsupported_request", "unsupported_request"]
    assert max(largest_gap(vision, sample.row) for sample in finished(gateway, "r")) < EXACT


def test_an_aborted_reply_to_an_image_is_sent_again_whole(start, vision):
    class AbortsOnce(Watcher):
        may_abort = asyncio.Event()

        async def answer(self, request, body):
            response = await super().answer(request, body)
            if self.sent != [body]:
                return response
            data = (await response.aread()).replace(b'"length"', b'"abort"')
            await self.may_abort.wait()
            return httpx.Response(200, content=data)

    gateway = start(AbortsOnce())
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(ask, gateway, history([picture(1)]))
        wait_for(lambda: gateway.watcher.sent)
        gateway.post("/rollfit/pause", json={"timeout": 0}).raise_for_status()
        gateway.loop.call_soon_threadsafe(AbortsOnce.may_abort.set)
        gateway.post("/rollfit/pause", json={}).raise_for_status()  # until the call has ended
        gateway.post("/rollfit/resume", json={}).raise_for_status()
        asking.result().raise_for_status()
    assert gateway.call()["notes"] == ["rerun", "saw_media"]
    (sample,) = finished(gateway, "r")
    assert largest_gap(vision, sample.row) < EXACT
