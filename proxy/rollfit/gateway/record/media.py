"""Whatever a prompt holds that its token ids do not stand for, such as an image.

In the ids, an image is a run of one *pad* id, for which the model takes the image's pixels:

    ids     <|vision_start|> pad pad pad pad <|vision_end|> What is it?
    record  Image(file="9f86d0...", start=1, tokens=4)
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

from rollfit.core.images import ImagePart, bytes_of, file_of, images_in, images_of
from rollfit.core.messages import derived_once
from rollfit.core.record import Image, Note
from rollfit.core.reply import Reply
from rollfit.core.wire import Json, compact_ids, dumps
from rollfit.gateway.stages import Send

_TEXT_PARTS = ("text", "input_text", "output_text", "thinking", "refusal", "tool_reference")
_DIGEST_BYTES = 6  # a JSON reader that has only floats still gets it whole


class Seen(NamedTuple):
    """What a forwarded prompt held beside text."""

    digests: Sequence[int] = ()  # of each image, sound or video. A link's is of its address.
    images: Sequence[Image] = ()  # those of them that are image files
    notes: Sequence[Note] = ()


class _Run(NamedTuple):
    start: int
    tokens: int


def seen_in(send: Send) -> Seen:
    model, body = send.prepared.model, send.prepared.fit.body
    parts = images_in(body.get("messages"))
    # Only the server can count other media, so a prompt that was counted here has none.
    digests = digests_in(body) if parts or send.prepared.counted_by != "local" else []
    if not digests and not model.pads.texts:
        return Seen()
    runs = {pad: _runs_of(pad, send.reply.prompt_ids) for pad in model.pads.texts}

    notes: list[Note] = ["saw_media"] if digests else []
    if not all(part.is_file for part in parts):
        notes.append("linked_image")
    if parts and model.engine.alters_images(body, parts):
        notes.append("altered_image")
    if _sampled_a_pad(send.reply, model.pads.texts):
        notes.append("stray_pad")
    else:
        expected = {model.pads.image: len(parts)}
        surplus = [pad for pad in runs if len(runs[pad]) > expected.get(pad, 0)]
        # A video has runs too, and some models give an image several. So look for the text.
        if any(not digests or model.pads.texts[pad].encode() in dumps(body) for pad in surplus):
            notes.append("stray_pad")

    image_runs = [] if model.pads.image is None else runs[model.pads.image]
    is_placed = len(image_runs) == len(parts)
    images = []
    for number, part in enumerate(parts):
        if part.is_file:
            start, tokens = image_runs[number] if is_placed else (None, 0)
            images.append(Image(file_of(part).sha256, start, tokens, model.image_background))
    return Seen(digests, images, notes)


def _sampled_a_pad(reply: Reply, pads: Mapping[int, str]) -> bool:
    return any(pad in (each.token_ids or ()) for each in reply.generations for pad in pads)


def _runs_of(pad: int, prompt_ids: bytes | None) -> list[_Run]:
    """The ids stay JSON: an id's position is the number of commas before it."""
    item = b"%d," % pad
    if not prompt_ids or item[:-1] not in prompt_ids:
        return []
    text = b",%s," % compact_ids(prompt_ids)[1:-1]
    runs = []
    position = read_to = 0
    for run in re.finditer(b",%s(?:%s)*+" % (item, item), text):
        position += text.count(b",", read_to, run.start())
        read_to = run.start()
        runs.append(_Run(position, (run.end() - run.start()) // len(item)))
    return runs


class Files(Mapping[str, bytes]):
    """A call's files, by SHA-256. An image is decoded only if the store asks for it.

    The store knows best which it lacks, even after a failed write, a repair or its retention.
    """

    def __init__(self, images: Iterable[ImagePart], others: Mapping[str, bytes]) -> None:
        self._parts: dict[str, ImagePart | bytes] = dict(others)
        self._parts.update({file_of(part).sha256: part for part in images if part.is_file})

    def __getitem__(self, sha256: str) -> bytes:
        part = self._parts[sha256]
        return part if isinstance(part, bytes) else bytes_of(part)

    def __contains__(self, sha256: object) -> bool:
        return sha256 in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


def digests_in(body: Json) -> list[int]:
    if body.get("prompt_embeds") is not None:
        return [_digest(body["prompt_embeds"])]
    messages = body.get("messages")
    if not isinstance(messages, list):
        return []
    return [digest for message in messages for digest in _of_message(message)]


@derived_once
def _of_message(message: object) -> list[int]:
    content = message.get("content") if isinstance(message, dict) else None
    if not isinstance(content, list):
        return []
    files = {image.place: image for image in images_of(message) if image.is_file}
    digests = []
    for place, part in enumerate(content):
        if image := files.get(place):
            digests.append(_digest([file_of(image).sha256, image.settings]))
        elif not _is_text(part):
            # Agents move their cache marks from turn to turn, and the model sees none.
            digests.append(_digest(part | {"cache_control": None}))
    return digests


def _is_text(part: object) -> bool:
    if not isinstance(part, dict):
        return True
    if "type" in part:
        return part["type"] in _TEXT_PARTS
    return "text" in part  # a part may go without its type, such as {"image_url": ...}


def _digest(value: object) -> int:
    if isinstance(value, dict):
        value = sorted(value.items())
    return int.from_bytes(blake2b(dumps(value), digest_size=_DIGEST_BYTES).digest())
