"""An image that is broken or too large is refused at once, and the server never sees it."""

import base64
import struct
import zlib

import pytest
from PIL import ImageFile

from rollfit.core.images import MOST_PIXELS
from tests.images.screen_agent import ask
from tests.support.screens import encoded, noise
from tests.support.servers import MODEL
from tests.support.tiny_vision import part, picture, rotated_jpeg
from tests.support.words import user

PNG, JPEG = picture(1), rotated_jpeg(1)
OTHERS = [encoded(noise(1), kind) for kind in ("GIF", "BMP", "WEBP")]


def claiming(width, height):
    """A small PNG whose header states this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def url_of(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


@pytest.fixture(autouse=True)
def _no_decoding(monkeypatch):
    decoded = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", decoded.append)
    yield
    assert not decoded


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_each_kind_of_bad_image_has_its_own_error(serve, fake):
    agent = serve(max_drop_rate=1)
    for url, problem in [
        ("data:image/png;base64,@@@@", "is not in base64"),
        ("data:image/png,abc", "is not in base64"),
        (url_of(b"<svg></svg>"), "in none of PNG, JPEG"),
        (url_of(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"), "in none of PNG, JPEG"),
        (url_of(PNG[:-900]), "cut short"),
        (url_of(PNG[:500] + b"x" * 9 + PNG[509:]), "damaged"),
        (url_of(JPEG[:-900]), "cut short"),
        *[(url_of(file[:-100]), "cut short") for file in OTHERS],
        (url_of(claiming(9000, 9000)), f"over {MOST_PIXELS:,} pixels"),
        (url_of(claiming(12_000, 12_000)), f"over {MOST_PIXELS:,} pixels"),
        (url_of(claiming(2**30, 2**30)), f"over {MOST_PIXELS:,} pixels"),
    ]:
        bad = {"type": "image_url", "image_url": {"url": url}}
        response = agent.chat([user([part(JPEG), bad])])
        error = response.json()["error"]
        assert (response.status_code, error["code"]) == (400, "invalid_image")
        assert problem in error["message"] and "image 2 of the request's 2" in error["message"]
    assert {call["drop_reason"] for call in agent.calls(10)} == {"bad_request"}
    assert not fake.bodies


def test_whole_files_of_the_other_formats_are_served(serve):
    files = [*OTHERS, *(file + bytes(3) for file in OTHERS)]
    images = [{"type": "image_url", "image_url": {"url": url_of(file)}} for file in files]
    agent = serve()
    agent.chat([user(images)]).raise_for_status()
    assert len(agent.call()["images"]) == len(files)


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_the_other_apis_refuse_one_too(serve, api):
    url = url_of(claiming(9000, 9000))
    image = {"type": "input_image", "image_url": url}
    if api == "messages":
        image = {"type": "image", "source": {"type": "url", "url": url}}
    response = ask(serve(), [user([image])], api, model=MODEL)
    assert response.status_code == 400
    assert "Scale it down" in response.json()["error"]["message"]
