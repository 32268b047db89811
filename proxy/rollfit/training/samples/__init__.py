"""From finished rollouts to samples: unpadded rows, each with its reward, advantage and reason.

What is trained is decided here, with no I/O and no trainer's layout. As each rollout arrives:

    packing        whole prompts become what they add to earlier ones
    episodes       its turns, with each id held once in a `tree`
    links          which call builds on which

Once all have arrived:

    policy         which model is being trained
    conversations  main, side and abandoned
    roles          a grader or a simulated user that the policy's own weights play
    faults         the drop that shaped a rollout, and whether it was the server's
    standing       those four, for each rollout
    verdicts       the table that says of each turn whether it carries loss, and if not, why
    rows           a rollout's turns, merged where one extends another; `breaks` says why not
    members        what each rollout brings to its group
    groups         the advantages, with one vote for each rollout
    sample         `samples()`, which puts those together
    checks         when a batch raises
    ledger         where every sampled token went; `metrics` counts the rest

Three invariants hold for the result. Each token with loss was sampled by the policy, after exactly
the ids that precede it in its row. Each sampled token carries loss once, or is counted under one
reason. And each rollout in a group has a sample, so that no failure that a policy can cause takes
a reward out of its group.
"""

from rollfit.training.samples.members import Member
from rollfit.training.samples.rows import Row, minimal_row
from rollfit.training.samples.sample import Sample, Samples, samples

__all__ = ["Member", "Row", "Sample", "Samples", "minimal_row", "samples"]
