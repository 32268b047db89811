"""Merge the turns of one rollout into rows. Ids are copied whole or left out, never sliced."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rollfit.training.options import BatchOptions
from rollfit.training.samples.turns import Turn


@dataclass(eq=False)
class Row:
    """A first prompt, then every later token of the turns that extend it."""

    prompt: list[int]
    response: list[int]
    mask: list[int]  # 1 on the response's tokens that carry loss
    logprobs: list[float]
    minimal: bool = False

    @property
    def trainable(self) -> bool:
        return any(self.mask)

    def __len__(self) -> int:
        return len(self.prompt) + len(self.response)


def minimal_row(token: int) -> Row:
    """The least that holds a reward. An empty row crashes the model, or loses the reward."""
    return Row([token], [token], [0], [0.0], minimal=True)


def merge_turns(turns: Sequence[Turn], options: BatchOptions) -> tuple[list[Row], Counter[str]]:
    """Rows in the order of their latest turn, and counts of the breaks and the turns left out."""
    rows: list[Row] = []
    counts: Counter[str] = Counter()
    placed_calls: set[str] = set()
    for turn in turns:
        # Any row may go on, not only the last: sub-agents interleave, and a call can have choices.
        extended = [row for row in rows if _extends(turn, row)]
        longest = max(extended, key=len, default=None)
        if longest is not None and _has_room(longest, turn, options):
            row = longest
            rows.remove(row)
        elif _fits_alone(turn, options):
            row = Row(turn.prompt, [], [], [])
            if turn.call_id in placed_calls:
                counts["extra_choices"] += 1
            elif extended:
                counts["width_breaks"] += 1
            elif rows:
                counts["prefix_breaks"] += 1
        else:
            counts["turns_too_wide"] += 1
            continue
        _append(turn, row)
        rows.append(row)
        placed_calls.add(turn.call_id)
    return rows, counts


def _extends(turn: Turn, row: Row) -> bool:
    split = len(row.prompt)
    # The response first: rows that share a long prompt differ there.
    if turn.prompt[split : len(row)] != row.response:
        return False
    return turn.prompt[:split] == row.prompt


def _has_room(row: Row, turn: Turn, options: BatchOptions) -> bool:
    response_length = len(turn.prompt) + len(turn.reply) - len(row.prompt)
    return response_length <= options.max_response_tokens


def _fits_alone(turn: Turn, options: BatchOptions) -> bool:
    return (
        len(turn.prompt) <= options.max_prompt_tokens
        and len(turn.reply) <= options.max_response_tokens
    )


def _append(turn: Turn, row: Row) -> None:
    observation = turn.prompt[len(row) :]
    row.response += observation
    row.mask += [0] * len(observation)
    row.logprobs += [0.0] * len(observation)

    carries_loss = turn.masked_by is None
    row.response += turn.reply
    row.mask += [int(carries_loss)] * len(turn.reply)
    row.logprobs += turn.logprobs
