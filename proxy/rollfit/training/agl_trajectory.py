"""Choose the turns that Agent Lightning 0.3 merges into sound rows at trajectory level."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Turn:
    position: int  # among the rollout's triplets
    prompt: list[int]
    reply: list[int]
    truncated: bool


def choose_rows(
    turns: Sequence[Turn], max_prompt_tokens: int, *, split_at_cuts: bool
) -> list[list[Turn]]:
    """The rows that the trainer will build if it is given exactly their turns."""
    # Each entry holds rows that would have been a single one, had nothing been cut.
    pieces: list[list[list[Turn]]] = []
    for row in _merge(turns):
        if pieces and not split_at_cuts and _is_new_cut(pieces[-1][-1][-1], row[0]):
            pieces[-1].append(row)
        else:
            pieces.append([row])

    kept: list[Turn] = []
    for rows in pieces:
        # The trainer moves the excess of a later row's prompt into its response, under the loss.
        fitting = [row for row in rows if len(row[0].prompt) <= max_prompt_tokens]
        # It also counts the reward once per row, so only the piece with the most to learn stays.
        for turn in max(reversed(fitting), key=_sampled_tokens, default=[]):
            if not kept or not _is_misread(kept[-1], turn):
                kept.append(turn)
    return _merge(kept)


def _merge(turns: Sequence[Turn]) -> list[list[Turn]]:
    rows: list[list[Turn]] = []
    for turn in turns:
        if rows and _goes_beyond(turn.prompt, rows[-1][-1].prompt + rows[-1][-1].reply):
            rows[-1].append(turn)
        else:
            rows.append([turn])
    return rows


def _is_new_cut(before: Turn, turn: Turn) -> bool:
    # If the earlier prompt survives, the break is in its reply, and would be there without a cut.
    return turn.truncated and not _goes_beyond(turn.prompt, before.prompt)


def _is_misread(before: Turn, turn: Turn) -> bool:
    """The trainer merges a turn that repeats the last one, and trains on its prompt."""
    context = before.prompt + before.reply
    return (
        len(turn.prompt) <= len(context) and (turn.prompt + turn.reply)[: len(context)] == context
    )


def _goes_beyond(ids: list[int], start: list[int]) -> bool:
    return len(ids) > len(start) and ids[: len(start)] == start


def _sampled_tokens(row: list[Turn]) -> int:
    return sum(len(turn.reply) for turn in row)
