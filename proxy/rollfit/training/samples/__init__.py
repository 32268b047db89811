"""From finished rollouts to samples: unpadded rows, each with its reward, advantage and reason.

What is trained is decided here, with no I/O and no trainer's layout. `samples()` in `sample` is the
way in. As each rollout arrives:

    packing        brings it into the packed form, which is all that the other modules read
    trajectory     reads it into a `Trajectory`: its `turns`, with each id held once in a tree
    links          says which of its calls builds on which

Once all have arrived:

    facts          a `RolloutFacts` for each, gathered from the next three
    policy         which calls went to the model that is being trained
    conversations  which of those are in the main conversation, a side one, or were abandoned
    faults         what ended the rollout, and whether that was the server's fault
    verdicts       the table that says of each turn whether it carries loss, and if not, why
    rows           merges the turns where one extends another; `breaks` says why one does not
    images         the pixels of a row's images, whose files it fetches only when asked
    experts        joins a row's routed experts, and finds the turns that lack some
    responses      the main conversation as one response, for a length penalty or a grader
    scoring        a `ScoredRollout` for each: its reward and its rows
    groups         the advantages, with one vote for each rollout

About the whole step:

    checks         when a batch raises
    ledger         where every sampled token went; `metrics` counts the rest
    step_record    what the gateways keep of the step, for `show`, `view` and `report`

Three invariants hold for the result. Each token with loss was sampled by the policy, after exactly
the ids that precede it in its row. Each sampled token carries loss once, or is counted under one
reason. And each rollout in a group has a sample, so that no failure that a policy can cause takes a
reward out of its group.
"""

from rollfit.training.samples.rows import Row, minimal_row
from rollfit.training.samples.sample import Sample, Samples, samples
from rollfit.training.samples.scoring import ScoredRollout

__all__ = ["Row", "Sample", "Samples", "ScoredRollout", "minimal_row", "samples"]
