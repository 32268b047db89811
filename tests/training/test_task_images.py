"""A data set's images, as they reach `play`."""

import io
import json

import PIL.Image
import pytest

from rollfit.core.errors import ConfigError
from rollfit.evaluation.tasks import read_tasks
from rollfit.training.plugin.task_images import with_images_in_prompt
from tests.support.tiny_vision import part, picture

ONE, TWO = picture(1), picture(2, format="JPEG")
PLACE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def task(content, **columns):
    system = {"role": "system", "content": "Be brief."}
    return {"prompt": [system, {"role": "user", "content": content}], **columns}


def sent(given):
    return with_images_in_prompt(given)["prompt"][1]["content"]


def test_each_mark_gets_its_file_unchanged():
    given = task("<image> or <image>", images=[{"bytes": ONE, "path": None}, TWO])
    assert sent(given) == [part(ONE), text(" or "), part(TWO)]


@pytest.mark.parametrize("content", ["Why?", [text("Why?")], [PLACE, text("Why?")]])
def test_a_column_of_pils_images_comes_before_the_text(content):
    assert sent(task(content, image=PIL.Image.open(io.BytesIO(ONE)))) == [part(ONE), text("Why?")]


def test_a_part_may_hold_its_own_image_as_a_path(tmp_path):
    (tmp_path / "one.png").write_bytes(ONE)
    given = task([PLACE | {"image": str(tmp_path / "one.png")}], image="python:3.12")
    assert sent(given) == [part(ONE)]


def test_parquets_nulls_are_left_out():
    given = task([part(ONE) | {"text": None}, text("Why?") | {"image_url": None}], images=[ONE])
    assert sent(given) == [part(ONE), text("Why?")]


@pytest.mark.parametrize(
    "given",
    [
        task("An SVG's <image> is lost.", image="python:3.12"),
        task("An SVG's <image> is lost.", images=[]),
        task("Fix it.", images=["python:3.12", "postgres:18"]),
        task("Fix it.", image={"name": "python"}),
        {"prompt": "Why?", "image": ONE},
    ],
)
def test_text_and_the_names_of_containers_stay_as_they_are(given):
    assert with_images_in_prompt(given) == given


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (task("<image><image>", images=[ONE]), "places for 2 images, and its columns have 1"),
        (task([PLACE], images=[ONE, TWO]), "places for 1 images, and its columns have 2"),
        (task("<image>", images=[b"no image"]), "cannot be read"),
        (task("<image>", images=["https://example.invalid/cat.png"]), "Links are not fetched"),
    ],
)
def test_a_task_whose_images_do_not_fit_is_refused(given, message):
    with pytest.raises(ConfigError, match=message):
        with_images_in_prompt(given)


def test_eval_names_the_line_of_a_task_whose_image_is_missing(tmp_path):
    (tmp_path / "one.png").write_bytes(ONE)
    lines = [json.dumps(task("<image>", images=[f"{tmp_path}/{n}.png"])) for n in ("one", "two")]
    (tmp_path / "tasks.jsonl").write_text("\n".join(lines))
    with pytest.raises(ConfigError) as refusal, read_tasks(tmp_path / "tasks.jsonl"):
        pass
    (problem,) = str(refusal.value).splitlines()[1:]
    assert "ine 2: An image of a task cannot be read" in problem
