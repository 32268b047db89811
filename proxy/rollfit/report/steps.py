"""The report's part about finished rollouts: rewards, steps and the ledger."""

from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal

from rollfit.core.record import Mode
from rollfit.report.tables import Cell, Table, spaced
from rollfit.review import words
from rollfit.review.chart import Chart, charts
from rollfit.review.figures import Figures, StepFigures
from rollfit.store.browser import StepKey

Steps = Mapping[StepKey, StepFigures]

_STEPS_LISTED = 20  # of a run
_NONE_FINISHED = "No rollout has finished."


def step_tables(steps: Steps, mode: Mode) -> dict[str, Table]:
    """A judge's calls have no reward, and only training has a ledger."""
    if mode == "judge":
        return {}
    by_run: dict[str | None, list[tuple[int | None, Figures]]] = {}
    for key, both in steps.items():
        if figures := both.of(mode):
            by_run.setdefault(key.run, []).append((key.step, figures))
    tables = {"rewards": _rewards(by_run), "steps": _steps(by_run, mode)}
    if not any(by_run):
        tables = {name: _without_runs(table) for name, table in tables.items()}
    if mode == "train":
        tables["ledger"] = _ledger(list(steps.values()))
    return tables


def step_charts(steps: Steps, mode: Mode) -> dict[str, Chart]:
    """By title, each run's reward and ledger. One step makes no chart."""
    found = {}
    for run in dict.fromkeys(key.run for key in steps):
        keys = [key for key in steps if key.run == run]
        if mode == "train" and len(keys) > 1:
            drawn = charts(keys, steps, {})
            for chart in (drawn["reward"], drawn["ledger"]):
                found[chart.title if run is None else f"{chart.title}, in run {run}"] = chart
    return found


_ByRun = Mapping[str | None, Sequence[tuple[int | None, Figures]]]


def _amount(number: float | None) -> Decimal | None:
    return None if number is None else Decimal(number)


def _rewards(by_run: _ByRun) -> Table:
    rows: list[list[Cell]] = []
    for run, steps in by_run.items():
        every = [figures for _, figures in steps]
        rewarded = sum(each.rewarded for each in every)
        means = [each.reward for each in every if each.reward is not None]
        row: list[Cell] = [run, len(every), sum(each.rollouts for each in every), rewarded]
        amounts: list[float | None] = [None] * 5
        if rewarded:
            amounts = [
                sum((each.reward or 0) * each.rewarded for each in every) / rewarded,
                min(each.lowest for each in every if each.lowest is not None),
                max(each.highest for each in every if each.highest is not None),
                means[0],
                means[-1],
            ]
        rows.append([*row, *map(_amount, amounts)])
    columns = ["Run", "Steps", "Rollouts", "In the mean", "Mean", "Lowest", "Highest"]
    return Table("Rewards", [*columns, "First step's mean", "Last step's"], rows, _NONE_FINISHED)


def _steps(by_run: _ByRun, mode: Mode) -> Table:
    columns = ["Run", "Step", "Rollouts", "Mean reward", "Drop rate", "Truncated"]
    if mode == "train":
        columns += ["Sampled tokens", "Trained"]
    rows: list[list[Cell]] = []
    for run, steps in by_run.items():
        for step, each in spaced(steps, _STEPS_LISTED):
            row: list[Cell] = [run, step, each.rollouts, _amount(each.reward)]
            row += [each.drop_rate, each.truncation, each.ledger.sampled, each.trained_share]
            rows.append(row[: len(columns)])
    notes = []
    if any(len(steps) > _STEPS_LISTED for steps in by_run.values()):
        notes.append(f"{_STEPS_LISTED} evenly spaced steps of a run. `rollfit view` has them all.")
    return Table("Steps", columns, rows, _NONE_FINISHED, notes)


def _without_runs(table: Table) -> Table:
    rows = [row[1:] for row in table.rows]
    return Table(table.title, table.columns[1:], rows, table.empty, table.notes)


def _ledger(steps: Sequence[StepFigures]) -> Table:
    ledgers = [each.train.ledger for each in steps if each.train]
    sampled = sum(ledger.sampled for ledger in ledgers)
    untrained = sum((ledger.untrained for ledger in ledgers), Counter[str]())
    rows: list[list[Cell]] = []
    if sampled:
        parts = [("trained", sum(ledger.trained for ledger in ledgers)), *untrained.most_common()]
        rows = [[name, tokens, tokens / sampled] for name, tokens in parts]
    notes = [words.WHOSE_FIGURES]
    if twice := sum(each.finished_twice for each in steps):
        notes.append(words.finished_twice(twice))
    title = "The ledger: where the sampled tokens went"
    return Table(title, ["Verdict", "Tokens", "Share"], rows, "No finished rollout has any.", notes)
