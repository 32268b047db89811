"""Choose the turns that Agent Lightning 0.3 merges into sound rows at trajectory level."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class TracedTurn:
    """What the trainer's tracer saw of a turn, and whether the gateway cut its prompt."""

    position: int  # among the rollout's triplets
    prompt: list[int]
    reply: list[int]
    truncated: bool

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.reply


TracedRow = list[TracedTurn]


def choose_rows(
    turns: Sequence[TracedTurn], max_prompt_tokens: int, *, split_at_cuts: bool
) -> list[TracedRow]:
    """The rows that the trainer will build if it is given exactly their turns."""
    kept: list[TracedTurn] = []
    for stretch in _stretches(_merge(turns), split_at_cuts):
        # The trainer moves the excess of a later row's prompt into its response, under the loss.
        fitting = [row for row in stretch if len(row[0].prompt) <= max_prompt_tokens]
        # It also counts the reward once per row, so only the row with the most to learn stays.
        best = max(reversed(fitting), key=sampled_tokens, default=[])
        for turn in best:
            if not kept or not _is_misread(kept[-1], turn):
                kept.append(turn)
    return _merge(kept)


def _merge(turns: Sequence[TracedTurn]) -> list[TracedRow]:
    rows: list[TracedRow] = []
    for index, turn in enumerate(turns):
        if rows and _goes_beyond(turn.prompt, turns[index - 1].ids):
            rows[-1].append(turn)
        else:
            rows.append([turn])
    return rows


def _stretches(rows: Sequence[TracedRow], split_at_cuts: bool) -> list[list[TracedRow]]:
    """A stretch holds rows that would have been a single one, had nothing been cut."""
    if split_at_cuts:
        return [[row] for row in rows]
    stretches: list[list[TracedRow]] = []
    for index, row in enumerate(rows):
        if stretches and _is_new_cut(rows[index - 1][-1], row[0]):
            stretches[-1].append(row)
        else:
            stretches.append([row])
    return stretches


def _is_new_cut(before: TracedTurn, turn: TracedTurn) -> bool:
    # If the earlier prompt survives, the break is in its reply, and would be there without a cut.
    return turn.truncated and not _goes_beyond(turn.prompt, before.prompt)


def _is_misread(before: TracedTurn, turn: TracedTurn) -> bool:
    """The trainer merges a turn that repeats the last one, and trains on its prompt."""
    context = before.ids
    return len(turn.prompt) <= len(context) and turn.ids[: len(context)] == context


def _goes_beyond(ids: list[int], start: list[int]) -> bool:
    return len(ids) > len(start) and ids[: len(start)] == start


def sampled_tokens(row: TracedRow) -> int:
    return sum(len(turn.reply) for turn in row)
