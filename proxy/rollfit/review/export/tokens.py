"""`--format tokens`: a line is a row of a batch, with a mask that is 1 on the policy's replies."""

from collections.abc import Iterator

import numpy as np

from rollfit.core import placeholder
from rollfit.core.wire import Json
from rollfit.review.export.replies import OwnReplies, Tally
from rollfit.review.reading.detokenizing import Detokenizers
from rollfit.training.samples.rows import RowEntry, merge_turns
from rollfit.training.samples.turns import ID, Turn


def token_lines(own: OwnReplies, tally: Tally, detokenizers: Detokenizers) -> Iterator[Json]:
    calls = own.facts.trajectory.calls
    first_placeholder = next((at for at, call in enumerate(calls) if call.placeholder), len(calls))
    entries = []
    for place, turn in enumerate(own.turns):
        if turn.prompt is None or turn.end is None:
            tally.left_out["ids_missing"] += 1
        elif not turn.seen_tokens:
            tally.left_out["past_stop"] += 1
        elif turn.position > first_placeholder and _may_see_placeholder(own, turn, detokenizers):
            tally.left_out["saw_placeholder"] += 1
        else:
            kind = own.facts.conversation_at[turn.position].kind
            entries.append(RowEntry(turn, place, turn.prompt, turn.end, True, kind))
    tally.replies += len(entries)

    for row in merge_turns(entries, own.facts).rows:
        prompt = row.prompt.tolist()
        yield {
            "input_ids": prompt + row.response.tolist(),
            "assistant_masks": [0] * len(prompt) + row.mask.tolist(),
        }


def _may_see_placeholder(own: OwnReplies, turn: Turn, detokenizers: Detokenizers) -> bool:
    """An agent may send a placeholder's text back. With no tokenizer, any prompt may have it."""
    name = detokenizers.name_for(own.browser, turn.call)
    detokenizer = detokenizers.load(name) if name else None
    if detokenizer is None or isinstance(detokenizer, str):
        return True
    ids = np.frombuffer(own.facts.trajectory.tree.read(turn.prompt or 0), ID)
    return placeholder.TEXT in detokenizer.text(ids.tolist())
