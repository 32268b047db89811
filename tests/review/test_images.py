"""Images in `view`, `show`, `export` and `batch`. tests/peers/browser has them in Chromium."""

import base64
import html
import io
import json
import re

import numpy as np
import PIL.Image
import pytest
from msgspec import json as fast_json

from rollfit.core.record import Call, Choice, Image, Rollout
from rollfit.store import lifecycle
from rollfit.store.tables import NewCall
from tests.review.stored import ids, writing
from tests.review.test_view import viewing, whole
from tests.store.damaging import overwrite
from tests.store.test_store import opened
from tests.support.screens import (
    PAD,
    PADS,
    encoded,
    growing,
    name_of,
    noise,
    screenshot,
    write_rollout,
)
from tests.support.servers import MODEL

A, B, C = map(screenshot, range(3))
NAMES = {name_of(file): name for name, file in zip("ABC", (A, B, C), strict=True)}
WIDTHS = ["--max-prompt-tokens", 1000, "--max-response-tokens", 1000]


@pytest.fixture
def store(tmp_path):
    return tmp_path / "s.db"


def write(store, name, *prompts, placed=True, step=1):
    """Each prompt is a list of texts and files. Every reply is " Done."."""
    with writing(store) as tables:
        for turn, parts in enumerate(prompts):
            prompt, images = [], []
            for part in parts:
                if isinstance(part, str):
                    prompt += ids(part)
                else:
                    span = (len(prompt), PADS) if placed else ()
                    images.append(Image(name_of(part), *span))
                    prompt += [PAD] * PADS
            call = Call(
                id=f"{name}/{turn}",
                rollout_id=name,
                model=MODEL,
                notes=["saw_media"],
                media=[int(image.file[:12], 16) for image in images],
                images=images,
                choices=[Choice(token_ids=ids(" Done."), text=" Done.")],
            )
            files = {name_of(part): part for part in parts if isinstance(part, bytes)}
            tables.insert(NewCall(call, fast_json.encode(prompt), files=files))
        lifecycle.finish(tables, Rollout(rollout_id=name, step=step, group_id="g", reward=1))


def passages(page):
    """The kind and the text of each part of each prompt, with <A> for the image A."""
    found = []
    for kind, text in re.findall(r'class="passage (added|removed)".*?<pre>(.*?)</pre>', page, re.S):
        text = re.sub(
            r'<img src="/image\?sha256=(\w+)[^>]*>', lambda it: f"&lt;{NAMES[it[1]]}>", text
        )
        found.append((kind, html.unescape(re.sub(r"<[^>]*>", "", text))))
    return found


def test_each_image_is_in_its_place_and_a_replaced_one_is_not_called_kept(store, command):
    first = ["Look at", A, " and click."]
    write(
        store, "r", first, [*first, " Done.", " Now", B], ["Look at", C, " and click. Done. Now", B]
    )
    with viewing(store) as client:
        assert passages(whole(client, "/rollout?id=r")) == [
            ("added", "Look at<A> and click."),
            ("added", " Now<B>"),
            ("removed", "<A> and click. Done."),
            ("added", "<C> and click. Done. Now<B>"),
        ]
        alone = whole(client, "/rollout?id=r&turn=3")
    assert passages(alone) == [("added", "Look at<C> and click. Done. Now<B>")]
    assert name_of(B) in alone.partition("The record")[2]
    _, shown = command("show", "r", "--store", store)
    assert f"+ Look at[image {name_of(A)[:12]}, 4 tokens] and click." in shown
    assert f"- [image {name_of(A)[:12]}, 4 tokens] and click." in shown


def test_an_image_whose_place_is_not_known_is_shown_once_with_its_turn(store, command):
    write(store, "r", ["Look", A], ["Look", A, " Done.", B], placed=False)
    with viewing(store) as client:
        shown = [text for _, text in passages(whole(client, "/rollout?id=r"))]
    assert [text for text in shown if re.fullmatch("(<.>)+", text)] == ["<A>", "<B>"]
    assert command("show", "r", "--store", store)[1].count(f"[image {name_of(B)[:12]}]") == 1


def test_rollouts_and_tasks_that_differ_only_in_an_image_are_told_apart(store):
    write(store, "left", ["Look", A])
    write(store, "right", ["Look", B])
    write(store, "later", ["Look", C], step=2)
    with viewing(store) as client:
        assert "first <b>prompt</b>" in whole(client, "/compare?step=1&left=left&right=right")
        tasks = set(re.findall(r'href="(/task\?[^"]+)', whole(client, "/tasks")))
        pages = [whole(client, html.unescape(task)) for task in tasks]
    assert len(pages) == 2
    assert sum(f"sha256={name_of(C)}" in page for page in pages) == 1


def test_the_browser_gets_only_the_pixels_that_the_engine_made(store):
    script = b"<script>alert(1)</script>"
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    clear = encoded(PIL.Image.new("RGBA", (3, 2), (10, 20, 30, 0)), "TIFF", exif=exif) + script
    svg = b'<svg xmlns="http://www.w3.org/2000/svg">%s</svg>' % script
    write(store, "r", ["Look", clear, svg, A[:100]])
    with viewing(store) as client:
        for background, colour in [("ff0080", (255, 0, 128)), ("none", (10, 20, 30))]:
            reply = client.get(f"/image?sha256={name_of(clear)}&background={background}")
            assert reply.headers["content-type"] == "image/png"
            assert reply.headers["x-content-type-options"] == "nosniff"
            assert script not in reply.content
            pixels = PIL.Image.open(io.BytesIO(reply.content))
            assert (pixels.size, pixels.getcolors()) == ((2, 3), [(6, colour)])
        for file in (svg, A[:100], B):
            reply = client.get(f"/image?sha256={name_of(file)}")
            assert (reply.status_code, script in reply.content) == (404, False)
        for query in (
            "",
            "sha256=..",
            f"sha256={name_of(A)}%0A",
            f"sha256={'0' * 64}&background=x",
        ):
            assert client.get(f"/image?{query}").status_code == 400
        foreign = {"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"}
        assert client.get(f"/image?sha256={name_of(clear)}", headers=foreign).status_code == 403


@pytest.fixture
def played(store):
    with opened(store) as tables:
        write_rollout(tables, "a", [[], *growing([A, B])])
        write_rollout(tables, "b", [[], [], [], [A]], reward=0)
    return store


def exported(command, store, *flags):
    out = store.with_suffix(".jsonl")
    _, said = command("export", "--store", store, "--out", out, *flags)
    return [json.loads(line) for line in out.read_bytes().splitlines()], said


def test_the_records_have_each_file_once_before_its_first_call(command, played):
    lines, _ = exported(command, played)
    files = {}
    for line in lines:
        if line["type"] == "file":
            assert line["sha256"] not in files
            files[line["sha256"]] = base64.b64decode(line["base64"])
        assert all(image["file"] in files for image in line.get("images", ()))
    assert files == {name_of(A): A, name_of(B): B}

    overwrite(played, played.read_bytes().index(B[1500:1532]), 1, seed=1)
    lines, said = exported(command, played, "--step", 1)
    assert [line["sha256"] for line in lines if line["type"] == "file"] == [name_of(A)]
    assert "Files lost to damage, such as images: 1" in said


def test_no_line_for_fine_tuning_has_an_images_ids(command, played):
    lines, said = exported(command, played, "--format", "tokens")
    assert [PAD in line["input_ids"] for line in lines] == [False, False]
    assert "left out as saw_media: 3" in said


def test_a_batchs_file_has_its_images_and_no_plain_positions(command, played):
    out = played.with_suffix(".npz")
    assert command("batch", "--store", played, "--out", out, *WIDTHS, "--media", "images")[0] == 0
    with np.load(out) as arrays:
        assert arrays["image_index"].tolist() == [[0, 1], [0, -1]]
        assert [PIL.Image.fromarray(arrays[f"image_{at}"]) for at in (0, 1)] == [noise(0), noise(1)]
        assert "position_ids" not in arrays

    _, said = command("batch", "--store", played, "--out", out, *WIDTHS)
    with np.load(out) as arrays:
        assert PAD not in arrays["input_ids"]
        assert ("position_ids" in arrays, "image_index" in arrays) == (True, False)
    assert '"rollfit/tokens/untrained/saw_media": 6' in said
