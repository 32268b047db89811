"""One finished rollout as the trainer's side holds it: its calls, turns and links."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from rollfit.core.media import Media, media_of, unpack_media
from rollfit.core.packed import PackedCall, PackedRollout
from rollfit.core.record import Call, Link, Rollout, RolloutMode
from rollfit.episode.tree import ROOT, TokenTree
from rollfit.training.samples.experts import ChoiceName, TurnRoutes, whole_routes
from rollfit.training.samples.links import PromptNodes, link_calls
from rollfit.training.samples.turns import ID, Turn, make_turn

_JITTER = 0.01  # seconds; a call's start and its length are read from the clock at two moments


class Interval(NamedTuple):
    """When a call began and ended, in seconds."""

    start: float
    end: float


@dataclass(frozen=True, eq=False)
class Trajectory:
    """A rollout with each of its ids held once, so that a whole step fits in memory.

    Throughout this package, a call is named by its position in `calls`.
    """

    rollout: Rollout  # without its calls
    calls: list[Call]  # without ids and logprobs
    turns: list[Turn]  # of every call but the placeholders
    tree: TokenTree  # the ids of all prompts and replies
    links: dict[int, Link]  # of the agent's calls, by their position
    superseded: frozenset[int]  # the positions of calls that the agent's SDK sent again

    @cached_property
    def intervals(self) -> list[Interval]:
        """When each call ran."""
        return intervals_of(self.calls)

    @cached_property
    def routes(self) -> dict[ChoiceName, TurnRoutes]:
        """Of the turns that have all their routed experts."""
        return whole_routes(self.turns, self.tree, set(self.rollout.lost_files))

    @cached_property
    def asked_for_routes(self) -> bool:
        training = [turn for turn in self.turns if turn.call.mode == "train"]
        return any(turn.choice.routes or "routes_missing" in turn.call.notes for turn in training)

    @cached_property
    def lacking_images(self) -> frozenset[int]:
        """The positions of the calls whose prompts have an image that the store has lost."""
        lost = set(self.rollout.lost_files)
        return frozenset(
            position
            for position, call in enumerate(self.calls)
            if lost and any(image.file in lost for image in call.images)
        )

    @property
    def wasted_tokens(self) -> int:
        """Those of replies that a gateway gave up, to send their calls again. No turn has them."""
        return sum(call.wasted_tokens for call in self.calls)

    @property
    def sampled_tokens(self) -> int:
        """All that the servers sampled for the rollout."""
        return self.wasted_tokens + sum(turn.tokens + turn.hidden_tokens for turn in self.turns)

    def is_agents(self, position: int) -> bool:
        """False for a judge's call, and for a validation call in a training rollout."""
        return position in self.links

    def live(self) -> list[int]:
        """The positions of the agent's calls that were not superseded."""
        return [position for position in self.links if position not in self.superseded]


def read_trajectory(rollout: PackedRollout, mode: RolloutMode = "train") -> Trajectory:
    """Put a rollout's ids into a tree, and link the calls that its agent made.

    With `mode="val"` the calls for validation count as the agent's. A judge's never do.
    """
    tree = TokenTree()
    prompts: dict[int, PromptNodes] = {}
    turns: list[Turn] = []
    calls = with_media(rollout.calls)
    for position, packed in enumerate(rollout.calls):
        node = None
        if packed.prompt is not None:
            start = ROOT
            if packed.prompt.base is not None:
                start = tree.prefix(prompts[packed.prompt.base].node, packed.prompt.kept)
            prompts[position] = PromptNodes(*tree.extend(start, packed.prompt.added, position))
            node = prompts[position].node
        if not packed.call.placeholder:
            turns += _turns(position, replace(packed, call=calls[position]), node, tree)
    tree.seal()

    links = link_calls(calls, prompts, turns, tree, mode)
    retried = {call.retry_of for call in calls}
    # An SDK may call something a retry although the first reply did arrive. If a later call builds
    # on that reply, the agent had it, so it is not superseded.
    built_on = {link.parent for link in links.values() if link.has_reply}
    superseded = {at for at in links if calls[at].id in retried and at not in built_on}
    return Trajectory(rollout.rollout, calls, turns, tree, links, frozenset(superseded))


def with_media(packed_calls: Sequence[PackedCall]) -> list[Call]:
    """The calls with their lists of media, which share what they have in common."""
    calls: list[Call] = []
    for packed in packed_calls:
        call = packed.call
        if packed.media is not None:
            base = packed.media.base
            media = unpack_media(packed.media, Media() if base is None else media_of(calls[base]))
            call = replace(call, images=media.images, media=media.digests)
        calls.append(call)
    return calls


def _turns(position: int, packed: PackedCall, node: int | None, tree: TokenTree) -> Iterator[Turn]:
    with_ids = sum(len(arrays.token_ids or b"") for arrays in packed.choices) // ID.itemsize
    hidden = max(0, packed.call.reply_tokens - with_ids)
    for choice, arrays in zip(packed.call.choices, packed.choices, strict=True):
        prompt = node
        if arrays.prompt_token_ids:
            prompt, _ = tree.extend(ROOT, arrays.prompt_token_ids, position)
        reply = arrays.token_ids or b""
        end = None
        if prompt is not None and prompt != ROOT and reply:
            end, _ = tree.extend(prompt, reply, position)
        turn = make_turn(position, packed.call, choice, (prompt, end), reply, arrays.logprobs)
        yield replace(turn, hidden_tokens=hidden)
        hidden = 0


def intervals_of(calls: Sequence[Call]) -> list[Interval]:
    """When each call ran, on a clock that never goes back. `calls` are in the record's order.

    Calls are recorded as they end. If one seems to end before an earlier record, the clock was set
    back or the machine restarted. That call is then taken to follow all before it.
    """
    intervals = []
    shift = 0.0
    latest_end = -math.inf
    for call in calls:
        timing = call.timing
        start = shift + (timing.started_at if timing.started is None else timing.started)
        if start + timing.total < latest_end - _JITTER:
            shift += latest_end + _JITTER - start
            start = latest_end + _JITTER
        intervals.append(Interval(start, start + timing.total))
        latest_end = max(latest_end, intervals[-1].end)
    return intervals
