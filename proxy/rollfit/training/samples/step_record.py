"""How a step was trained, as its gateways keep it for `show`, `view` and `report`."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping

from rollfit.core.step import Training, name_of
from rollfit.core.wire import Json
from rollfit.training.options import BatchOptions, trainers_sampling
from rollfit.training.samples.rows import Row
from rollfit.training.samples.sample import Samples
from rollfit.training.samples.scoring import ScoredRollout


def training_of(
    samples: Samples, rows: Iterable[Row] | None, advantages: Mapping[str, float] | None
) -> Training:
    """`rows` and `advantages` are as in `Client.record_step`."""
    unselected = {}
    if callable(samples.options.conversations):
        refusing = (scored for scored in samples.rollouts if scored.unselected)
        unselected = {_name(scored): list(scored.unselected) for scored in refusing}
    if advantages is not None:
        advantages = {name: float(value) for name, value in advantages.items()}
    return Training(
        options=_as_json(samples),
        taken=set(map(_name, samples.tries)),
        unselected=unselected,
        left_out=_left_out(samples, rows),
        advantages=advantages,
    )


def _name(scored: ScoredRollout) -> str:
    return name_of(scored.rollout.rollout_id, scored.rollout.attempt_id)


def _as_json(samples: Samples) -> Json:
    """The options as JSON. A predicate cannot be stored, so `unselected` has what it refused."""
    options = samples.options
    fields = {
        field.name: getattr(options, field.name) for field in dataclasses.fields(BatchOptions)
    }
    fields["sampling"] = trainers_sampling(options)
    if callable(options.conversations):
        fields["conversations"] = "all"
    if options.weight_version is None:
        versions = (scored.weight_version for scored in samples.rollouts)
        fields["weight_version"] = max(
            (each for each in versions if each is not None), default=None
        )
    return {name: _plain(value) for name, value in fields.items()}


def _plain(value: object) -> object:
    """numpy's numbers become Python's."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _left_out(
    samples: Samples, rows: Iterable[Row] | None
) -> dict[str, tuple[str, list[int] | None]]:
    """By rollout, why rows did not reach the trainer, and their indexes or None for all."""
    found: dict[str, tuple[str, list[int] | None]] = {}
    for scored in samples.rollouts:
        if scored.left_out_as is not None:
            found[_name(scored)] = (scored.left_out_as, None)
    if rows is None:
        return found
    given = set(rows)
    for scored in samples.rollouts:
        lost = [at for at, row in enumerate(scored.rows) if row.trainable and row not in given]
        if lost:
            found[_name(scored)] = ("row_left_out", lost)
    return found
