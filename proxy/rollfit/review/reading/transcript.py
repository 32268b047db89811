"""One rollout, turn by turn: what each prompt changed, each reply, and whether it carries loss."""

import json
from collections.abc import Mapping
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from rollfit.core.images import images_of
from rollfit.core.media import shared_items
from rollfit.core.packed import PackedRollout
from rollfit.core.record import Call, Cut, Image
from rollfit.core.request_text import file_named_by
from rollfit.review.reading.as_trained import ID, JudgedCalls, JudgedReply, TrainerRules, mode_of
from rollfit.review.reading.changes import PromptChange, changes
from rollfit.review.reading.detokenizing import Detokenizer, Detokenizers, no_tokenizer
from rollfit.review.reading.requests import request_of
from rollfit.review.reading.stores import RolloutRef
from rollfit.review.reading.summary import RolloutSummary
from rollfit.store.browser import Browser, StepKey

_COMPARED_CHARACTERS = 20


class TranscriptTurn(NamedTuple):
    """A call and its place in the rollout. `Transcript.prompts` gives its ids."""

    number: int  # from 1
    call: Call
    conversation: str
    no_loss: str | None  # the reason, if none of its replies carries any
    follows: int | None  # the number of the turn that it builds on
    repeats: int | None  # the number of the first turn with the same history
    is_newly_cut: bool  # it has a cut that the turn which it follows did not have
    lost_messages: bool  # that cut removed further messages, and its agent seems to have kept all
    turn_reward: float | None


class PromptAndReplies(NamedTuple):
    """A turn has one of these, unless it is a completion with several prompts."""

    kept: int  # the ids at the prompt's start that the earlier turn had too
    changes: list[PromptChange]  # after those
    replies: list[JudgedReply]
    images: Mapping[int, Image]  # by the mark that stands for each in `changes`


class Transcript:
    def __init__(
        self,
        browser: Browser,
        ref: RolloutRef,
        packed: PackedRollout,
        summary: RolloutSummary | None,
    ) -> None:
        """A finished rollout has a `summary`, from a reading of its step or its group."""
        self.ref = ref
        self.summary = summary
        self.rollout = packed.rollout
        self.mode = mode_of(packed)
        self._browser = browser
        self._packed = packed

        rules = TrainerRules(browser.training(StepKey(self.rollout.run, self.rollout.step)))
        other_model_calls = summary.other_model_calls if summary else frozenset()
        self._judged = JudgedCalls(packed, rules, other_model_calls, self._why_in_no_batch())
        self.turns = [self._turn(position) for position in range(len(packed.calls))]

    @cached_property
    def conversations(self) -> dict[str, list[TranscriptTurn]]:
        by_name: dict[str, list[TranscriptTurn]] = {}
        for turn in self.turns:
            by_name.setdefault(turn.conversation, []).append(turn)
        return by_name

    @cached_property
    def models(self) -> list[str]:
        return list(dict.fromkeys(turn.call.model for turn in self.turns if turn.call.model))

    def prompts(
        self, turn: TranscriptTurn, detokenizer: Detokenizer | None = None, *, whole: bool = False
    ) -> list[PromptAndReplies]:
        """Each prompt is compared with the turn that it builds on, unless it is wanted `whole`.

        Only a `detokenizer` knows where messages begin. With none, they are compared id by id.
        """
        starts = detokenizer.message_starts if detokenizer else ()
        has_reply = self._judged.has_reply(turn.number - 1)
        found = []
        for prompt, replies in self._judged.prompts(turn.number - 1, starts, whole=whole):
            kept = prompt.shared_start
            changed = changes(prompt.earlier_rest, prompt.rest, starts, has_reply=has_reply)
            if changed and changed[0].kind == "kept":
                kept += len(changed.pop(0).ids) // ID.itemsize
            found.append(PromptAndReplies(kept, changed, replies, prompt.images))
        return found

    def unplaced_images(self, turn: TranscriptTurn, *, whole: bool = False) -> list[Image]:
        """The new images of its prompt whose ids are not known, or with `whole`, all of those."""
        images = turn.call.images
        if turn.follows and not whole:
            images = images[shared_items(self.turns[turn.follows - 1].call.images, images) :]
        return [image for image in images if image.start is None]

    def unseen_messages(
        self, turn: TranscriptTurn, *, whole: bool = False
    ) -> list[tuple[int, list[str | Image]]]:
        """The position and the parts of each message that the turn's ids do not show as asked.

        Those are the ones that it was the first to cut. Of a call with no ids, such as a refused
        one, they are the new ones, or with `whole`, all. Only --store-text keeps that text.
        """
        call = turn.call
        earlier = self.turns[turn.follows - 1].call if turn.follows else None
        has_prompt = self._judged.has_prompt(turn.number - 1)
        if has_prompt and not turn.is_newly_cut:
            return []
        messages = self._messages(call)
        if has_prompt:
            cut = _cut_positions(call.cut) - _cut_positions(earlier.cut if earlier else None)
            positions = sorted(at for at in cut if at < len(messages))
        else:
            known = [] if whole or earlier is None else self._messages(earlier)
            positions = [at for at, each in enumerate(messages) if [each] != known[at : at + 1]]
        return [(at, _message_parts(messages[at])) for at in positions]

    def _messages(self, call: Call) -> list[object]:
        """Of a completion, its prompts."""
        request = request_of(self._browser, call) or {}
        asked = request.get("messages") or request.get("input") or request.get("prompt") or []
        is_list = isinstance(asked, list) and not any(isinstance(each, int) for each in asked)
        return asked if is_list else [asked]

    def tokenizer_names(self, detokenizers: Detokenizers) -> dict[int, str | None]:
        """The tokenizer of each turn that has ids, by the turn's number."""
        by_model: dict[object, str | None] = {}
        names = {}
        for turn in self.turns:
            if self._judged.has_ids(turn.number - 1):
                model = (turn.call.model, turn.call.base_model)
                if model not in by_model:
                    by_model[model] = detokenizers.name_for(self._browser, turn.call)
                names[turn.number] = by_model[model]
        return names

    def load_detokenizers(
        self, detokenizers: Detokenizers
    ) -> tuple[dict[int, Detokenizer], list[str]]:
        """Each turn's by its number, and a sentence for each that is missing or seems wrong."""
        by_number = {}
        problems = []
        checked = set()
        for number, name in self.tokenizer_names(detokenizers).items():
            loaded = detokenizers.load(name) if name else "the calls name no model"
            if isinstance(loaded, str):
                problems.append(no_tokenizer(loaded))
                continue
            by_number[number] = loaded
            if name not in checked and not self._agrees_with_server(loaded, number - 1):
                problems.append(
                    f"The tokenizer {name} does not give the text that the server gave in turn "
                    f"{number}. If it is not the model's, give --tokenizer that one."
                )
            checked.add(name)
        return by_number, list(dict.fromkeys(problems))

    def _agrees_with_server(self, detokenizer: Detokenizer, position: int) -> bool:
        """Whether a reply's ids decode to a text that has the last word of the server's text."""
        packed = self._packed.calls[position]
        words = (packed.call.choices[0].text or "").split()
        ids = packed.choices[0].token_ids
        if not words or not ids:
            return True
        decoded = detokenizer.text(np.frombuffer(ids, ID).tolist())
        return words[-1][:_COMPARED_CHARACTERS] in decoded

    def _why_in_no_batch(self) -> str | None:
        if self.ref.state != "finished":
            return self.ref.state
        losses = self._browser.losses
        if self.ref.finished and self.ref.finished.cursor in losses.turns | losses.finishes:
            return "damaged"
        if self.mode == "val":
            return "validation"
        if self.summary and not self.summary.is_taken:
            return "not_taken"
        return None

    def _turn(self, position: int) -> TranscriptTurn:
        call = self._judged.call(position)
        parent = self._judged.parent(position)
        repeated = self._judged.repeated(position)
        earlier = None if parent is None else self._packed.calls[parent].call
        return TranscriptTurn(
            number=position + 1,
            call=call,
            conversation=self._judged.conversations.get(position, call.mode),
            no_loss=self._judged.no_loss(position),
            follows=None if parent is None else parent + 1,
            repeats=None if repeated is None else repeated + 1,
            is_newly_cut=call.cut is not None and call.cut != (earlier and earlier.cut),
            lost_messages=earlier is not None and _lost_messages(call, earlier),
            turn_reward=self._judged.turn_rewards.get(position),
        )


def _lost_messages(call: Call, earlier: Call) -> bool:
    if call.lineage and earlier.lineage and call.lineage.messages < earlier.lineage.messages + 2:
        return False  # a reply and its answer were due, so the agent has dropped some of its own
    return bool(_removed_positions(call.cut) - _removed_positions(earlier.cut))


def _removed_positions(cut: Cut | None) -> set[int]:
    return {at for start, stop in (cut.removed if cut else ()) for at in range(start, stop)}


def _cut_positions(cut: Cut | None) -> set[int]:
    if cut is None:
        return set()
    return {*_removed_positions(cut), *cut.replaced, *cut.shortened, *cut.lost_images}


def _message_parts(message: object) -> list[str | Image]:
    """A message's role, its texts and its images, and then each of its other fields on a line."""
    if not isinstance(message, dict) or "role" not in message:
        return [_as_text(message)]
    content = message.get("content") or ""
    files = {image.place: file_named_by(image.url) for image in images_of(message)}
    lines: list[str | Image] = []
    for place, part in enumerate(content if isinstance(content, list) else [content]):
        text = part.get("text", part) if isinstance(part, dict) else part
        lines.append(Image(file) if (file := files.get(place)) else _as_text(text))
    for name, value in message.items():
        if value and name not in ("role", "content"):
            lines.append(f"{name}: {_as_text(value)}")
    return _joined(f"{message['role']}: ", lines)


def _joined(start: str, lines: list[str | Image]) -> list[str | Image]:
    """The lines between two images become one text."""
    parts: list[str | Image] = []
    for is_text, group in groupby(lines, lambda line: isinstance(line, str)):
        run = list(group)
        parts += ["\n".join(map(str, run))] if is_text else run
    if isinstance(parts[0], str):
        return [start + parts[0], *parts[1:]]
    return [start, *parts]


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
