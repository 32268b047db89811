"""Merge the turns of one rollout into rows. Ids are copied whole or left out, never sliced.

A turn joins a row if its prompt begins with all of the row's ids, and each of its attachments
begins with the row's. Otherwise it starts a new row:

    turn 1    prompt A        reply b    row 1 is  A | b
    turn 2    prompt A b C    reply d    row 1 is  A | b C d, with loss on b and d
    turn 3    prompt A C      reply e    row 2 is  A C | e
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from rollfit.core.record import Image
from rollfit.episode.tree import ROOT, TokenTree
from rollfit.training import files
from rollfit.training.options import ConversationKind
from rollfit.training.samples.breaks import cause_of_break
from rollfit.training.samples.experts import ChoiceName, TurnRoutes, joined
from rollfit.training.samples.facts import RolloutFacts
from rollfit.training.samples.images import decode
from rollfit.training.samples.turns import ID, LOGPROB, Turn


class RowEntry(NamedTuple):
    """A turn as a row holds it."""

    turn: Turn
    place: int  # among the replies that the agent got, from 0
    prompt: int  # the tree's node at the end of its prompt
    end: int  # and at the end of its reply
    carries_loss: bool
    conversation: ConversationKind

    @property
    def loss_tokens(self) -> int:
        """How many of the reply's tokens carry loss, counted from its start."""
        return self.turn.seen_tokens if self.carries_loss else 0


@dataclass(frozen=True, eq=False)
class Row:
    """A first prompt, then every later token of the turns that extend it.

    The arrays are made on each access, so that rows with a common start hold it only once.
    """

    _tree: TokenTree
    _prompt: int
    _end: int
    entries: Sequence[RowEntry] = ()
    loss_within: slice | None = None  # of the response, where copies of a row share its loss
    files_at: str | None = None  # its rollout's
    _routes: Mapping[ChoiceName, TurnRoutes] = field(default_factory=dict)  # likewise

    @property
    def prompt(self) -> NDArray[np.int32]:
        return np.frombuffer(self._tree.read(self._prompt), ID).copy()

    @property
    def response(self) -> NDArray[np.int32]:
        ids = self._tree.read(self._end, self._tree.length(self._prompt))
        return np.frombuffer(ids, ID).copy()

    @property
    def mask(self) -> NDArray[np.int8]:
        """1 on the response's tokens that carry loss."""
        mask = np.zeros(self._response_length, np.int8)
        for entry in self.entries:
            start = self.span(entry).start
            mask[start : start + entry.loss_tokens] = 1
        if self.loss_within is None:
            return mask
        share = np.zeros_like(mask)
        share[self.loss_within] = mask[self.loss_within]
        return share

    @property
    def logprobs(self) -> NDArray[np.float32]:
        """The server's logprobs, with 0 on observations and on masked turns with unsound ones."""
        logprobs = np.zeros(self._response_length, np.float32)
        for entry in self.entries:
            turn = entry.turn
            if turn.logprobs and (entry.carries_loss or not turn.has_impossible_logprob):
                logprobs[self.span(entry)] = np.frombuffer(turn.logprobs, LOGPROB)
        return logprobs

    @property
    def turn_index(self) -> NDArray[np.int32]:
        """Each sampled token's turn, by its place in the rollout. -1 elsewhere."""
        places = np.full(self._response_length, -1, np.int32)
        for entry in self.entries:
            places[self.span(entry)] = entry.place
        return places

    @property
    def token_versions(self) -> NDArray[np.int64]:
        """The version of the weights that sampled each token. -1 if none did, or it is unknown."""
        versions = np.full(self._response_length, -1, np.int64)
        for entry in self.entries:
            versions[self.span(entry)] = entry.turn.token_versions
        return versions

    @property
    def images(self) -> list[PIL.Image.Image]:
        """What the model saw, in order and in RGB. Each access fetches and decodes the files."""
        spans = self.image_spans
        found = self.read_files(image.file for image in spans) if spans else ()
        return [decode(data, image) for data, image in zip(found, spans, strict=True)]

    @property
    def image_spans(self) -> Sequence[Image]:
        """Which ids stand for each of `images`, counted from the start of the prompt."""
        return self.entries[-1].turn.call.images if self.entries else ()

    @property
    def routed_experts(self) -> NDArray[Any] | None:
        """(tokens - 1, layers, top-k), since the last token is never run. Each access fetches it.

        None without --routed-experts, and for a minimal row or one of validation.
        """
        return joined([entry.turn for entry in self.entries], self._routes, self.read_files)

    @property
    def has_media(self) -> bool:
        """Whether some of its ids stand for an image, a sound or a video."""
        return bool(self.entries) and "saw_media" in self.entries[-1].turn.call.notes

    def read_files(self, names: Iterable[str]) -> Iterator[bytes]:
        """Files that its calls name, by their SHA-256, from its rollout's gateway or store."""
        return files.fetch(self.files_at, names)

    @property
    def loss_tokens(self) -> int:
        if self.loss_within is not None:
            return int(self.mask.sum())
        return sum(entry.loss_tokens for entry in self.entries)

    @property
    def trainable(self) -> bool:
        return any(entry.loss_tokens for entry in self.entries)

    @property
    def minimal(self) -> bool:
        """Whether it has no turn, and only holds a reward. See `minimal_row`."""
        return not self.entries

    @property
    def conversation(self) -> ConversationKind:
        if self.minimal:
            return "main"
        return self.entries[0].conversation

    @property
    def model(self) -> str:
        """The name that its last turn called."""
        if self.minimal:
            return ""
        return self.entries[-1].turn.call.model or ""

    @property
    def weight_versions(self) -> tuple[int, int]:
        """The oldest and the newest version among its turns, or -1 for both if any is unknown."""
        versions = [each for entry in self.entries for each in entry.turn.weight_versions]
        known = [version for version in versions if version is not None]
        if not known or len(known) < len(versions):
            return -1, -1
        return min(known), max(known)

    def span(self, entry: RowEntry) -> slice:
        """Where a turn's reply is in the response."""
        start = self._tree.length(entry.prompt) - self._tree.length(self._prompt)
        return slice(start, start + entry.turn.tokens)

    @property
    def _response_length(self) -> int:
        return self._tree.length(self._end) - self._tree.length(self._prompt)


def minimal_row(token: int) -> Row:
    """A masked row of two tokens, to hold a reward. An empty row would crash the model."""
    tree = TokenTree()
    piece = np.array([token], ID).tobytes()
    prompt, _ = tree.extend(ROOT, piece, 0)
    end, _ = tree.extend(prompt, piece, 0)
    return Row(tree, prompt, end)


class Merged(NamedTuple):
    rows: list[Row]  # in the order of their latest turn
    too_wide: list[RowEntry]
    counts: Counter[str]  # why turns started further rows


def merge_turns(entries: Sequence[RowEntry], facts: RolloutFacts) -> Merged:
    tree = facts.trajectory.tree
    options = facts.options
    last_reply_in = tree.longest_prefix_among({entry.end for entry in entries})
    rows: list[list[RowEntry]] = []
    # The rows by the node at which each ends. Any of them may go on, and not only the last, since
    # sub-agents interleave and a call can have several choices.
    ending_at: dict[int, list[list[RowEntry]]] = {}
    placed: dict[int, Turn] = {}  # by its call's position
    too_wide = []
    counts: Counter[str] = Counter()

    def fits(prompt: int, end: int) -> bool:
        """Whether a row is within the widths if its prompt and its response end at these nodes."""
        prompt_tokens = tree.length(prompt)
        response_tokens = tree.length(end) - prompt_tokens
        return (
            prompt_tokens <= options.max_prompt_tokens
            and response_tokens <= options.max_response_tokens
        )

    # Abandoned replies go last, so that a row goes on with the reply that the agent kept.
    for entry in sorted(entries, key=lambda each: each.conversation == "abandoned"):
        ending_there = ending_at.get(last_reply_in(entry.prompt), [])
        extended = [row for row in ending_there if entry.turn.extends_attachments_of(row[-1].turn)]
        if extended and fits(extended[-1][0].prompt, entry.end):
            row = extended[-1]
            ending_there[:] = [each for each in ending_there if each is not row]
        elif fits(entry.prompt, entry.end):
            if entry.turn.position in placed:
                counts["extra_choices"] += 1
            elif extended:
                counts["width_breaks"] += 1
            elif rows:
                counts["prefix_breaks"] += 1
                cause = cause_of_break(entry.turn, facts, placed)
                counts[f"prefix_breaks/{cause}"] += 1
            row = []
            rows.append(row)
        else:
            too_wide.append(entry)
            continue
        row.append(entry)
        ending_at.setdefault(entry.end, []).append(row)
        placed[entry.turn.position] = entry.turn
    rows.sort(key=lambda row: row[-1].place)
    files_at, routes = facts.trajectory.rollout.files_at, facts.trajectory.routes
    merged = [
        Row(tree, row[0].prompt, row[-1].end, row, files_at=files_at, _routes=routes)
        for row in rows
    ]
    return Merged(merged, too_wide, counts)
