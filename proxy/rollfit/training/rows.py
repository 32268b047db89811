"""Merge the turns of one rollout into rows. Ids are copied whole or left out, never sliced."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rollfit.training.options import BatchOptions


@dataclass(frozen=True)
class Turn:
    """One sampled reply and the prompt that the model saw for it."""

    call_id: str
    prompt: list[int]
    reply: list[int]
    logprobs: list[float]
    masked_by: str | None  # why it carries no loss


@dataclass(eq=False)
class Row:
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


def merge_turns(turns: Sequence[Turn], options: BatchOptions, counts: Counter[str]) -> list[Row]:
    """Rows in the order of their latest turn. Breaks and turns left out are added to `counts`."""
    rows: list[Row] = []
    placed: set[str] = set()
    for turn in turns:
        # Any row may go on, not only the last: sub-agents interleave, and a call can have choices.
        row = max((row for row in rows if _extends(turn, row)), key=len, default=None)
        length = len(turn.prompt) + len(turn.reply)
        if row is not None and length - len(row.prompt) <= options.max_response_tokens:
            rows.remove(row)
        elif (
            len(turn.prompt) > options.max_prompt_tokens
            or len(turn.reply) > options.max_response_tokens
        ):
            counts["turns_too_wide"] += 1
            continue
        else:
            if turn.call_id in placed:
                counts["extra_choices"] += 1
            elif rows:
                counts["prefix_breaks" if row is None else "width_breaks"] += 1
            row = Row(turn.prompt, [], [], [])
        _append(turn, row)
        rows.append(row)
        placed.add(turn.call_id)
    return rows


def _extends(turn: Turn, row: Row) -> bool:
    split = len(row.prompt)
    return turn.prompt[split : len(row)] == row.response and turn.prompt[:split] == row.prompt


def _append(turn: Turn, row: Row) -> None:
    observation = turn.prompt[len(row) :]
    row.response += observation + turn.reply
    row.mask += [0] * len(observation) + [int(turn.masked_by is None)] * len(turn.reply)
    row.logprobs += [0.0] * len(observation) + turn.logprobs
