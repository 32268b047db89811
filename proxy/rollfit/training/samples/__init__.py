"""From finished rollouts to samples: unpadded rows, each with its reward, advantage and reason.

What is trained is decided here, with no I/O and no trainer's layout. In order:

    members    which rollouts count, with which reward, and why one was dropped
    turns      each sampled reply with its prompt, and whether it carries loss
    rows       a rollout's turns, merged where one extends another
    groups     the advantages, with one vote for each rollout
    sample     `samples()`, which puts those together
    metrics    the counts of it all

Two invariants hold for the result. Each token with loss was sampled by the model, after exactly the
ids that precede it in its row. And each rollout with a reward has a sample, so that no failure
takes a reward out of its group.
"""

from rollfit.training.samples.members import Member
from rollfit.training.samples.metrics import batch_metrics
from rollfit.training.samples.rows import Row, minimal_row
from rollfit.training.samples.sample import Sample, Samples, samples

__all__ = ["Member", "Row", "Sample", "Samples", "batch_metrics", "minimal_row", "samples"]
