"""One rollout as it is held until its batch is complete: its calls, and each of its ids once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from rollfit.core.errors import ConflictError
from rollfit.core.packed import PackedCall, PackedRollout
from rollfit.core.record import Call, Link, Rollout
from rollfit.episode.tree import ROOT, TokenTree
from rollfit.training.samples.links import Prompt, link_calls
from rollfit.training.samples.order import Span, spans_of
from rollfit.training.samples.packing import ID, pack
from rollfit.training.samples.turns import Turn, make_turn


@dataclass(frozen=True, eq=False)
class Episode:
    rollout: Rollout  # without its calls
    calls: list[Call]  # without ids and logprobs
    turns: list[Turn]  # of every call but the placeholders
    tree: TokenTree
    links: dict[int, Link]  # of the calls for training, by their position
    superseded: frozenset[int]

    @cached_property
    def spans(self) -> list[Span]:
        """When each call ran."""
        return spans_of(self.calls)

    def live(self) -> list[int]:
        """The positions of the calls for training that were not superseded."""
        return [position for position in self.links if position not in self.superseded]


def mode_of(rollout: Rollout | PackedRollout) -> str:
    """As the trainer stated it. Otherwise its calls tell, and a judge's have no say."""
    modes: set[str]
    if isinstance(rollout, PackedRollout):
        modes = {packed.call.mode for packed in rollout.calls}
    else:
        modes = {call.mode for call in rollout.calls}
    if stated := head_of(rollout).mode:
        return stated
    modes.discard("judge")
    if not modes or "train" in modes:
        return "train"
    return min(modes)


def once_each(
    rollouts: Iterable[Rollout | PackedRollout], step: int | None
) -> Iterator[Rollout | PackedRollout]:
    """Those of `step`, or all, that were not discarded.

    A rollout that was read twice counts once. Two that only share their name are an error.
    """
    finished: dict[object, float] = {}
    for rollout in rollouts:
        head = head_of(rollout)
        if head.discarded_at is not None or step not in (None, head.step):
            continue
        name = (head.run, head.rollout_id, head.attempt_id, head.group_id, head.step)
        if name not in finished:
            finished[name] = head.finished_at
            yield rollout
        elif finished[name] != head.finished_at and mode_of(rollout) == "train":
            raise ConflictError(
                f"Rollout {head.rollout_id!r} was finished in two stores, so its group would "
                "count it twice. Give each episode its own id, and each run new stores."
            )


def read_episode(rollout: Rollout | PackedRollout) -> Episode:
    if isinstance(rollout, Rollout):
        rollout = pack(rollout)
    tree = TokenTree()
    prompts: dict[int, Prompt] = {}
    turns: list[Turn] = []
    for position, packed in enumerate(rollout.calls):
        node = None
        if packed.prompt is not None:
            start = ROOT
            if packed.prompt.base is not None:
                start = tree.prefix(prompts[packed.prompt.base].node, packed.prompt.kept)
            prompts[position] = Prompt(*tree.extend(start, packed.prompt.added, position))
            node = prompts[position].node
        if not packed.call.placeholder:
            turns += _turns(position, packed, node, tree)
    tree.seal()

    calls = [packed.call for packed in rollout.calls]
    links = link_calls(calls, prompts, turns, tree)
    retried = {call.retry_of for call in calls}
    # An SDK's mark can be on a call whose first reply did arrive.
    built_on = {link.parent for link in links.values() if link.has_reply}
    superseded = {at for at in links if calls[at].id in retried and at not in built_on}
    return Episode(rollout.rollout, calls, turns, tree, links, frozenset(superseded))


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


def head_of(rollout: Rollout | PackedRollout) -> Rollout:
    if isinstance(rollout, PackedRollout):
        return rollout.rollout
    return rollout
