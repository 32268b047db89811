"""The columns and the charts in which the report and the viewer show the figures of steps."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter

from rollfit.review.display import words
from rollfit.review.display.chart import Chart, ChartColumn, ChartSeries
from rollfit.review.display.table import TableCell, reward_cell, share_cell
from rollfit.review.reading.steps import Figures, StepFigures
from rollfit.store.browser import StepKey

_Column = Callable[[Figures], TableCell | int]
_COLUMNS: dict[str, _Column] = {
    "Rollouts": lambda figures: figures.rollouts,
    "Mean reward": lambda figures: reward_cell(figures.reward),
    "Drop rate": lambda figures: share_cell(figures.drop_rate)._replace(style="dropped"),
    "Truncated": lambda figures: share_cell(figures.truncation)._replace(style="truncated"),
}
_TRAINING_COLUMNS: dict[str, _Column] = {
    "Equal groups": lambda figures: TableCell(
        f"{figures.equal_groups:,}", is_number=True, aside=f"of {figures.groups:,}"
    ),
    "Sampled tokens": lambda figures: figures.ledger.sampled,
    "Trained": lambda figures: share_cell(figures.trained_share)._replace(style="trained"),
}


def step_cells(figures: Figures | None, mode: str) -> dict[str, TableCell | str | int]:
    """A step's part of a table's row. With no figures, its cells are blank."""
    columns = _COLUMNS | _TRAINING_COLUMNS if mode == "train" else _COLUMNS
    return {title: cell_of(figures) if figures else "" for title, cell_of in columns.items()}


def step_charts(
    keys: Sequence[StepKey],
    figures: Mapping[StepKey, StepFigures],
    *,
    quick_rewards: Mapping[StepKey, float | None] | None = None,
    link: Callable[[StepKey], str | None] = lambda key: None,
) -> dict[str, Chart]:
    """The charts of a run's steps. A step that is not in `figures` is a gap.

    `quick_rewards` has the mean rewards of such steps, from `Stores.mean_reward`.
    """
    columns = [step_column(key, link(key)) for key in keys]
    train = [figures[key].train if key in figures else None for key in keys]
    val = [figures[key].val if key in figures else None for key in keys]

    def lines(figure: str) -> list[ChartSeries]:
        return [
            ChartSeries("training", "train", _values(train, figure)),
            ChartSeries("validation", "val", _values(val, figure), spans_gaps=True),
        ]

    def shares(title: str, figure: str) -> Chart:
        return Chart(title, columns, lines(figure), label=words.share, least_top=0.04)

    rewards = lines("reward")
    if quick_rewards:
        unread = [None if key in figures else quick_rewards.get(key) for key in keys]
        rewards.append(ChartSeries("as finished, in steps not yet read", "unread", unread))
    ledger = _ledger_bars(train)
    return {
        "reward": Chart("Mean reward", columns, rewards),
        "drops": shares("Drop rate", "drop_rate"),
        "cuts": shares("Rollouts with a truncated call", "truncation"),
        "ledger": Chart("Token ledger of training", columns, ledger, label=_tokens, least_top=4),
    }


def reason_tone(reason: str) -> str:
    """The classes of style.css that give a reason the same colour on every page."""
    return f"reason reason-{reason}"


def step_column(key: StepKey, link: str | None = None) -> ChartColumn:
    tick = "none" if key.step is None else str(key.step)
    return ChartColumn(tick, words.step_name(key), link)


def _values(steps: Sequence[Figures | None], figure: str) -> list[float | None]:
    value_of = attrgetter(figure)
    return [value_of(figures) if figures else None for figures in steps]


def _ledger_bars(steps: Sequence[Figures | None]) -> list[ChartSeries]:
    series = [ChartSeries("trained", "trained", _values(steps, "ledger.trained"), "bars")]
    reasons = {reason for figures in steps if figures for reason in figures.ledger.untrained}
    for reason in sorted(reasons):
        tokens = [figures.ledger.untrained[reason] if figures else None for figures in steps]
        series.append(ChartSeries(reason, reason_tone(reason), tokens, "bars"))
    return series


def _tokens(count: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{count / size:.4g}{letter}"
    return f"{count:g}"
