"""One rollout, turn by turn: what each prompt changed, each reply, and whether it carries loss."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from rollfit.core.packed import PackedChoice, PackedRollout
from rollfit.core.record import Call, Choice, Cut
from rollfit.episode.tree import ROOT
from rollfit.review.changes import Change, changes
from rollfit.review.decoding import Decoder, Decoders, missing
from rollfit.review.lines import Line
from rollfit.review.ruling import NO_OTHERS, Rules
from rollfit.review.stores import Found
from rollfit.store.browser import Browser, StepKey
from rollfit.training.samples.episodes import mode_of, read_episode
from rollfit.training.samples.members import make_member
from rollfit.training.samples.packing import ID, LOGPROB
from rollfit.training.samples.turns import Turn
from rollfit.training.samples.verdicts import rule_on

_COMPARED = 20  # characters of a reply's text that its decoded ids must have


class Reply(NamedTuple):
    choice: Choice
    ids: list[int]
    logprobs: list[float] | None
    no_loss: str | None  # the reason
    row: int | None  # of its rollout's, from 1

    @property
    def text(self) -> str:
        """As the server gave it, for when its ids cannot be decoded."""
        choice = self.choice
        calls = [json.dumps(call, ensure_ascii=False) for call in choice.tool_calls or ()]
        return "\n".join(filter(None, [choice.reasoning, choice.text, *calls]))


class Exchange(NamedTuple):
    """A prompt and its replies. Only a completion with several prompts has more than one."""

    kept: int  # ids at its start that an earlier turn had
    changes: list[Change]  # after those
    replies: list[Reply]


class Entry(NamedTuple):
    """A call, as far as it is known without its ids."""

    number: int  # from 1
    call: Call
    conversation: str
    no_loss: str | None  # the reason, if no reply of it carries any
    follows: int | None  # the number of the turn that it builds on
    repeats: int | None  # that of the first with the same history
    is_newly_cut: bool
    turn_reward: float | None


class Transcript:
    def __init__(
        self, browser: Browser, found: Found, packed: PackedRollout, line: Line | None
    ) -> None:
        """`line` is that of a finished rollout, from its step or its group."""
        self.found = found
        self.line = line
        self.rollout = packed.rollout
        self.mode = mode_of(packed)
        self._browser = browser
        self._packed = packed
        self._in_no_batch: str | None = None
        if found.state != "finished":
            self._in_no_batch = found.state
        elif found.head and found.head.cursor in browser.losses.turns | browser.losses.finishes:
            self._in_no_batch = "damaged"
        elif self.mode != "train":
            self._in_no_batch = "validation" if self.mode == "val" else "unknown_mode"
        elif line and not line.is_taken:
            self._in_no_batch = "not_taken"

        self._rules = Rules(browser.training(StepKey(self.rollout.run, self.rollout.step)))
        self._episode = read_episode(_with_links(packed, self.mode))
        self._standing = self._rules.standing(self._episode, line.others if line else NO_OTHERS)
        self._turns: dict[int, list[Turn]] = {}
        for turn in self._episode.turns:
            self._turns.setdefault(turn.position, []).append(turn)
        self._rows: dict[Turn, int] = {}
        self._left_out: dict[Turn, str] = {}  # in a row that did not reach the trainer
        self._turn_rewards: dict[int, float] = {}
        if self._in_no_batch is None:
            self._place_turns()
        self._conversations = self._name_conversations()
        self.entries = [self._entry(position) for position in range(len(packed.calls))]

    @property
    def conversations(self) -> dict[str, list[Entry]]:
        by_name: dict[str, list[Entry]] = {}
        for entry in self.entries:
            by_name.setdefault(entry.conversation, []).append(entry)
        return by_name

    @cached_property
    def models(self) -> list[str]:
        return list(dict.fromkeys(each.call.model for each in self.entries if each.call.model))

    def exchanges(self, entry: Entry, *, whole: bool = False) -> list[Exchange]:
        """With `whole`, a prompt is not set against an earlier one."""
        position = entry.number - 1
        packed = self._packed.calls[position]
        if entry.call.placeholder:
            replies = [Reply(each, [], None, "placeholder", None) for each in entry.call.choices]
            return [Exchange(0, [], replies)]
        by_prompt: dict[int | None, list[Reply]] = {}
        for turn, arrays in zip(self._turns.get(position, ()), packed.choices, strict=True):
            by_prompt.setdefault(turn.prompt, []).append(self._reply(turn, arrays))
        return [
            Exchange(*self._changes(position, prompt, whole), replies)
            for prompt, replies in by_prompt.items()
        ]

    def cut_messages(self, entry: Entry) -> list[tuple[int, str]]:
        """Those that this turn was the first to cut, as asked. Only --store-text keeps them."""
        call = entry.call
        # Otherwise the cut's positions are those of a translated or a folded request.
        is_as_asked = call.api == "chat" and "system_folded" not in call.notes
        if not (entry.is_newly_cut and is_as_asked):
            return []
        request = self._browser.request(call) or {}
        messages = request.get("messages") or []
        earlier = self.entries[entry.follows - 1].call.cut if entry.follows else None
        positions = sorted(_positions(call.cut) - _positions(earlier))
        return [(at, _as_text(messages[at])) for at in positions if at < len(messages)]

    def sources(self, decoders: Decoders) -> dict[int, str | None]:
        """By number, the tokenizer of each call that has ids."""
        by_model: dict[object, str | None] = {}
        sources = {}
        for entry in self.entries:
            if any(turn.tokens or turn.prompt for turn in self._turns.get(entry.number - 1, ())):
                model = (entry.call.model, entry.call.base_model)
                if model not in by_model:
                    by_model[model] = decoders.source(self._browser, entry.call)
                sources[entry.number] = by_model[model]
        return sources

    def decoders(self, decoders: Decoders) -> tuple[dict[int, Decoder], list[str]]:
        """Each call's by its number, and what is wrong with them."""
        found = {}
        problems = []
        checked = set()
        for number, source in self.sources(decoders).items():
            loaded = decoders.load(source) if source else "the calls name no model"
            if isinstance(loaded, str):
                problems.append(missing(loaded))
                continue
            found[number] = loaded
            if source not in checked and not self._agrees(loaded, number - 1):
                problems.append(
                    f"The tokenizer {source} does not give the text that the server gave in turn "
                    f"{number}. If it is not the model's, give --tokenizer that one."
                )
            checked.add(source)
        return found, list(dict.fromkeys(problems))

    def _agrees(self, decoder: Decoder, position: int) -> bool:
        packed = self._packed.calls[position]
        choice, arrays = packed.call.choices[0], packed.choices[0]
        words = (choice.text or "").split()
        if not words or not arrays.token_ids:
            return True
        return words[-1][:_COMPARED] in decoder.text(np.frombuffer(arrays.token_ids, ID).tolist())

    def _place_turns(self) -> None:
        member = make_member(self._standing)
        rewards = dict(member.turn_rewards)
        reason, indexes = self._rules.left_out(self.rollout)
        for number, row in enumerate(member.rows, 1):
            for entry in row.entries:
                if reason and (indexes is None or number - 1 in indexes):
                    self._left_out[entry.turn] = reason
                self._rows[entry.turn] = number
                if entry.place in rewards:
                    self._turn_rewards[entry.turn.position] = rewards[entry.place]

    def _name_conversations(self) -> dict[int, str]:
        names: dict[int, str] = {}
        sides = 0
        for strand in self._standing.strands:
            name: str = strand.kind
            if strand.kind == "side":
                sides += 1
                name = f"side {sides}"
            names |= dict.fromkeys(strand.positions, name)
        names |= dict.fromkeys(self._standing.other_models, "other model")
        return names | dict.fromkeys(self._episode.superseded, "superseded")

    def _entry(self, position: int) -> Entry:
        call = self._packed.calls[position].call
        link = self._episode.links.get(position)
        parent = link.parent if link else None
        repeats = link.repeats if link else None
        earlier_cut = None if parent is None else self._episode.calls[parent].cut
        reasons = [self._no_loss(turn) for turn in self._turns.get(position, ())]
        no_loss: str | None = "placeholder" if call.placeholder else "fragment"
        if reasons:
            no_loss = reasons[0] if all(reasons) else None
        elif not call.is_drop:
            no_loss = "ids_missing"
        return Entry(
            number=position + 1,
            call=call,
            conversation=self._conversations.get(position, call.mode),
            no_loss=no_loss,
            follows=None if parent is None else parent + 1,
            repeats=None if repeats is None else repeats + 1,
            is_newly_cut=call.cut is not None and call.cut != earlier_cut,
            turn_reward=self._turn_rewards.get(position),
        )

    def _no_loss(self, turn: Turn) -> str | None:
        if self._in_no_batch:
            return self._in_no_batch
        verdict = rule_on(turn, self._standing).verdict
        if verdict:
            return verdict.reason
        if turn not in self._rows:
            return "too_wide"
        return self._left_out.get(turn)

    def _reply(self, turn: Turn, arrays: PackedChoice) -> Reply:
        ids = np.frombuffer(arrays.token_ids or b"", ID).tolist()
        logprobs = None
        if turn.logprobs:
            logprobs = np.frombuffer(turn.logprobs, LOGPROB).tolist()
        return Reply(turn.choice, ids, logprobs, self._no_loss(turn), self._rows.get(turn))

    def _changes(self, position: int, prompt: int | None, whole: bool) -> tuple[int, list[Change]]:
        """The common start is not read, or a rollout would take the square of its length."""
        if not prompt:
            return 0, []
        tree = self._episode.tree
        nodes = [ROOT] if whole else [ROOT, *self._earlier(position)]
        kept, earlier = max((tree.shared(node, prompt), node) for node in nodes)
        return kept, changes(tree.read(earlier, kept), tree.read(prompt, kept))

    def _earlier(self, position: int) -> Iterator[int]:
        """The nodes that a prompt may go on from: those of the nearest forebear that has ids."""
        links = self._episode.links
        parent = links[position].parent if position in links else None
        while parent is not None:
            if nodes := [turn.end for turn in self._turns.get(parent, ()) if turn.end]:
                yield from nodes
                return
            parent = links[parent].parent


def _with_links(packed: PackedRollout, mode: str) -> PackedRollout:
    """Only training calls are linked into conversations, so validation's pose as such."""
    if mode != "val":
        return packed
    calls = [
        each if each.call.mode == "judge" else replace(each, call=replace(each.call, mode="train"))
        for each in packed.calls
    ]
    return PackedRollout(packed.rollout, calls)


def _positions(cut: Cut | None) -> set[int]:
    if cut is None:
        return set()
    removed = (position for start, stop in cut.removed for position in range(start, stop))
    return {*removed, *cut.replaced, *cut.shortened}


def _as_text(message: object) -> str:
    if isinstance(message, dict) and isinstance(message.get("content"), str):
        return f"{message.get('role')}: {message['content']}"
    return json.dumps(message, ensure_ascii=False)
