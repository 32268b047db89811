"""The viewer's images in real Chromium, from a store that a gateway wrote in front of real vLLM."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.peers.browser.test_viewer import LAPTOP, _command
from tests.support import servers

# The size of an image that has loaded, and the colours of its button and of its background.
_PIXELS = """async image => {
  image.scrollIntoView();
  await image.decode();
  const canvas = new OffscreenCanvas(320, 180).getContext("2d", { willReadFrequently: true });
  canvas.drawImage(image, 0, 0);
  const at = (x, y) => [...canvas.getImageData(x, y, 1, 1).data];
  return [image.naturalWidth, image.naturalHeight, at(160, 130), at(10, 170)];
}"""
_GREY, _WHITE = [243, 245, 248, 255], [255, 255, 255, 255]
CART = [320, 180, [0x33, 0xAA, 0x77, 255], _GREY]
PAY = [320, 180, [0xDD, 0x77, 0x33, 255], _GREY]
DONE = [320, 180, [0x33, 0x77, 0xDD, 255], _GREY]
SIGN_IN = [320, 180, [0xAA, 0x44, 0xCC, 255], _WHITE]  # its file is transparent there


@pytest.fixture
def page(browser, tmp_path):
    store = shutil.copy(servers.ROOT / "tests/data/store-format-3.db", tmp_path)
    port = servers.free_port()
    command = [*_command("view", [store]), "--port", port, "--tokenizer", servers.MODEL]
    complaints = []
    with (
        servers.Server(command, port, ready="/") as viewer,
        browser.new_context(viewport=LAPTOP, base_url=viewer.url) as context,
    ):
        page = context.new_page()
        page.on("console", lambda message: complaints.append(message.text))
        yield page
    assert not complaints


def shown(page, where):
    return [image.evaluate(_PIXELS) for image in page.locator(f"{where} img").all()]


def test_each_image_is_in_its_place_as_the_model_saw_it(page):
    page.goto("/rollout?id=adds")
    assert [shown(page, f"#turn-{turn} .added") for turn in (1, 2, 3)] == [[CART], [PAY], [DONE]]
    following = page.locator("#turn-2 .picture + span")
    expect(following).to_contain_text("This is the next screen.")
    assert page.locator("#turn-2 img").bounding_box()["y"] < following.bounding_box()["y"]

    page.locator("#turn-3").get_by_text("Whole prompt").click()
    page.wait_for_url("**turn=3")
    assert shown(page, "#turn-3") == [CART, PAY, DONE]
    with page.expect_response("**/image?*") as opened:
        page.locator(".picture").first.click()
    assert opened.value.headers["content-type"] == "image/png"
    assert page.request.get("/favicon.ico").ok  # which Chromium asks for beside an image alone

    page.goto("/compare?step=1&left=adds&right=replaces")
    assert shown(page, "#right-turn-2 .added") == [SIGN_IN]
    expect(page.locator("#right-turn-2 .removed img")).to_have_count(1)
