"""Which call of a finished rollout builds on which: as the gateway recorded, or found now."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from rollfit.core.record import Call, Link, RolloutMode
from rollfit.episode.matching import LONG_PROMPT, SEAM, Overlap, TolerantRule
from rollfit.episode.tree import ROOT, TokenTree
from rollfit.training.samples.turns import Turn

# A clock or a count of steps changes the size of a system prompt by less than this share.
_EDIT = 0.1


class PromptNodes(NamedTuple):
    """Where a call's prompt is in the trajectory's tree."""

    node: int
    known: int  # the node of its longest start that an earlier call had


def link_calls(
    calls: Sequence[Call],
    prompts: Mapping[int, PromptNodes],
    turns: Sequence[Turn],
    tree: TokenTree,
    mode: RolloutMode,
) -> dict[int, Link]:
    """The links of the agent's calls, by their position. `mode` is the rollout's.

    Calls for training count in a validation rollout too, since a trainer may only say at the finish
    that it was one.
    """
    agents_modes = {"train", mode}
    own = {position: call for position, call in enumerate(calls) if call.mode in agents_modes}
    links = {at: call.link for at, call in own.items() if call.link and call.link.position == at}
    lacks_links = len(links) < len(own)  # the records are older, or some calls have been taken out
    if lacks_links or any(_needs_all_ids(own[at], links[at], prompts, tree) for at in links):
        links = _found_now(own, prompts, turns, tree)
    return _with_asides_apart(links, calls, sampled_tokens(turns))


def sampled_tokens(turns: Sequence[Turn]) -> Counter[int]:
    """The length of each call's longest reply, by the call's position."""
    tokens: Counter[int] = Counter()
    for turn in turns:
        tokens[turn.position] = max(tokens[turn.position], turn.tokens)
    return tokens


def _needs_all_ids(
    call: Call, link: Link, prompts: Mapping[int, PromptNodes], tree: TokenTree
) -> bool:
    """Whether only ids can link this call, so that the gateway may have missed its parent.

    The gateway compares a prompt with a few recent ones, and after a restart with only the last.
    The tree has them all.
    """
    prompt = prompts.get(link.position)
    if prompt is None or call.placeholder:
        return False
    if call.lineage is None:  # a completion
        return True
    closest = tree.writer(prompt.known)
    if link.has_reply or link.repeats is not None or closest in (link.parent, link.position):
        return False
    return closest in prompts and _has_grown(tree, prompts[closest].node, prompt.node)


def _found_now(
    calls: Mapping[int, Call],
    prompts: Mapping[int, PromptNodes],
    turns: Sequence[Turn],
    tree: TokenTree,
) -> dict[int, Link]:
    """Link the calls by the gateway's rule, with the tree to say what their prompts share."""
    nodes = {at: prompts[at].node for at in calls if at in prompts and not calls[at].placeholder}
    ends: dict[int, list[int]] = {}
    for turn in turns:
        if turn.end is not None and turn.position in calls and not turn.call.is_drop:
            ends.setdefault(turn.position, []).append(turn.end)
    longest_end_in = tree.longest_prefix_among({end for each in ends.values() for end in each})
    retried = {call.retry_of for call in calls.values()}

    rule = TolerantRule()
    links = {}
    by_prompt: dict[int, int] = {}  # the calls so far, by their prompt's node
    by_end: dict[int, int] = {}  # and by their reply's
    for position, call in calls.items():
        node = nodes.get(position, ROOT)
        overlap = None
        if node != ROOT:
            known = prompts[position].known
            closest = tree.writer(known)
            overlap = Overlap(
                tokens=tree.length(node),
                closest=closest if closest in nodes else None,
                shared=tree.length(known),
                same=by_prompt.get(node),
                continued=by_end.get(longest_end_in(node)),
                has_grown=partial(_has_grown, tree, nodes.get(closest, ROOT), node),
            )
            by_prompt.setdefault(node, position)
        links[position] = rule.link(position, call, rule.parent_by_reply(call.lineage), overlap)
        rule.add(call, links[position], tree.length(node))
        for end in ends.get(position, ()):
            if end not in by_end or call.id not in retried:  # the agent got its retry's reply
                by_end[end] = position
    return links


def _has_grown(tree: TokenTree, earlier: int, node: int) -> bool:
    """Whether the prompt at `node` is the earlier one with ids put in at a single place."""
    growth = tree.length(node) - tree.length(earlier)
    if growth <= 0:
        return False
    start = tree.shared(earlier, node)
    if tree.length(earlier) >= LONG_PROMPT:
        start += SEAM
    return tree.read(earlier, start) == tree.read(node, start + growth)


def _with_asides_apart(
    links: dict[int, Link], calls: Sequence[Call], tokens: Counter[int]
) -> dict[int, Link]:
    """Give its own thread to a title or a summary that was asked of the whole history.

    Such a call has a system prompt of its own, and nothing builds on it. So has the last turn of an
    agent that keeps changing its system prompt, which is why that must have been steady before.
    After a single turn, where nothing can have been steady, it must look like an afterthought.
    """
    parents = {link.parent for link in links.values()}
    systems: dict[int | None, set[int]] = {}
    turns: Counter[int | None] = Counter()
    apart = dict(links)
    for position, link in links.items():
        lineage = calls[position].lineage
        if lineage is None:
            continue
        seen = systems.setdefault(link.thread, set())
        if link.parent is not None and position not in parents and len(seen) == 1:
            parent = calls[link.parent]
            before = parent.lineage or lineage
            was_steady = turns[link.thread] > 1
            lost_its_tools = bool(before.tools) and not lineage.tools
            is_shorter = tokens[position] < tokens[link.parent]
            is_afterthought = is_shorter and not _may_go_on(parent, calls[position])
            if lineage.system not in seen and (was_steady or lost_its_tools or is_afterthought):
                apart[position] = replace(link, thread=position)
                continue
        seen.add(lineage.system)
        turns[link.thread] += link.repeats is None
    return apart


def _may_go_on(parent: Call, call: Call) -> bool:
    """Whether the call answers a tool call, or has what looks like an edit of the system prompt."""
    if any(choice.tool_calls for choice in parent.choices):
        return True
    was, now = (each.prompt_chars.get("system", 0) for each in (parent, call))
    return was > 0 and math.isclose(was, now, rel_tol=_EDIT)
