"""A rollout as one response, which is what a trainer's own reward code expects.

That is all of the main conversation after its first prompt: the replies, and what the agent put
between them. Of a turn that extends no earlier one, as after a cut, only the reply counts.
"""

from typing import NamedTuple

import numpy as np

from rollfit.core.record import Rollout
from rollfit.training.options import BatchOptions
from rollfit.training.samples.facts import RolloutFacts, facts_of_batch
from rollfit.training.samples.packing import pack
from rollfit.training.samples.trajectory import read_trajectory
from rollfit.training.samples.turns import ID


class Response(NamedTuple):
    prompt: list[int]  # the first
    ids: list[int]  # the last ones, if there are more than a row's response holds
    turns: int


def response_of(rollout: Rollout, options: BatchOptions) -> Response:
    """The rollout need not be finished."""
    trajectory = read_trajectory(pack(rollout), rollout.mode or "train")
    return _response(*facts_of_batch([trajectory], options))


def _response(facts: RolloutFacts) -> Response:
    tree = facts.trajectory.tree
    main = {at for at, each in facts.conversation_at.items() if each.kind == "main"}
    turns = [
        (turn.prompt, turn.end)
        for turn in facts.trajectory.turns
        if turn.position in main and turn.prompt is not None and turn.end is not None
    ]
    if not turns:
        return Response([], [], 0)
    last_reply_in = tree.longest_prefix_among({end for _, end in turns})
    pieces = [tree.read(end, tree.length(last_reply_in(prompt) or prompt)) for prompt, end in turns]
    response = np.frombuffer(b"".join(pieces), ID)[-facts.options.max_response_tokens :]
    first_prompt = np.frombuffer(tree.read(turns[0][0]), ID)
    return Response(first_prompt.tolist(), response.tolist(), len(turns))


def overlong_penalty(facts: RolloutFacts, limit: int) -> float:
    """DAPO's overlong buffer as verl has it, which goes on growing past `limit`."""
    options = facts.options
    length = len(_response(facts).ids)
    ramp = options.penalty_tokens or limit / 5
    return options.penalty_factor * max(length - (limit - ramp), 0) / ramp
