"""An eval's figures as text for the terminal."""

import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from rollfit.evaluation.figures import HELD, Figures
from rollfit.evaluation.job import Evaluated
from rollfit.review.display import words
from rollfit.review.display.table import Table, TableRow, share_cell
from rollfit.telemetry.log import printable
from rollfit.training.samples.verdicts import remedy_for

_NAMED_TASKS = 5
_LONGEST_NAME = 40
_WIDTH = 96

_Line = tuple[str, str]  # a label and its value


def as_text(evaluated: Evaluated) -> str:
    figures = evaluated.figures
    metrics = {name.removeprefix("rollfit/"): value for name, value in figures.metrics().items()}
    rollouts = words.counted(figures.played, "rollout")
    tasks = words.counted(len(evaluated.task_ids), "task")
    sections = [
        [printable(f"{rollouts} of {tasks} by {evaluated.model}, in run {evaluated.run}")],
        _aligned([*_rewards(metrics), *_solving(evaluated, metrics)]),
        _aligned(list(_troubles(evaluated, metrics))),
        _ledger(figures),
        _aligned(list(_sizes(figures, metrics))),
        _viewer(evaluated),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _rewards(metrics: Mapping[str, float]) -> Iterator[_Line]:
    reward = words.rounded(metrics.get("reward/mean"))
    if "reward/stderr" in metrics:
        reward += f" ± {metrics['reward/stderr']:.2g} (standard error)"
    yield "Reward", reward
    for name, value in metrics.items():
        if name.startswith("scores/"):
            yield f"Score {name.removeprefix('scores/')}", words.rounded(value)


def _solving(evaluated: Evaluated, metrics: Mapping[str, float]) -> Iterator[_Line]:
    figures = evaluated.figures
    for name, value in metrics.items():
        if name == "pass@1":
            yield name, f"{words.share(value)} (solved is a reward of {figures.solved:g} or more)"
        elif name.startswith("pass@"):
            yield name, words.share(value)
    yield "Always solved", _some_tasks(figures.always_solved, evaluated.task_ids)
    yield "Never solved", _some_tasks(figures.never_solved, evaluated.task_ids)


def _some_tasks(groups: Sequence[str], task_ids: Mapping[str, str]) -> str:
    text = f"{len(groups):,} of {words.counted(len(task_ids), 'task')}"
    names = [task_ids[group][:_LONGEST_NAME] for group in groups[:_NAMED_TASKS]]
    if len(groups) > _NAMED_TASKS:
        names.append("...")
    return f"{text}: {', '.join(names)}" if names else text


def _troubles(evaluated: Evaluated, metrics: Mapping[str, float]) -> Iterator[_Line]:
    for error, count in evaluated.figures.agent_errors.most_common():
        yield "Agent raised", f"{error}, in {words.counted(count, 'rollout')}"
    for name, dropped in metrics.items():
        if name.startswith("dropped/") and dropped:
            reason = name.removeprefix("dropped/")
            yield "Dropped", f"{dropped:,} as {reason}: {remedy_for(reason)}"
    if missing := int(metrics["missing"]):
        again = f"To play them, add --run {shlex.quote(evaluated.run)}"
        yield "Missing", f"{words.counted(missing, 'rollout')}, after a fault in every try. {again}"


def _ledger(figures: Figures) -> list[str]:
    ledger = figures.ledger
    untrained = ledger.untrained.most_common()
    parts = [("sampled", ledger.sampled), ("would carry loss", ledger.trained)]
    parts += [(f"no loss: {reason}", tokens) for reason, tokens in untrained]
    rows: list[TableRow] = [
        {"Ledger": name, "Tokens": tokens, "Share": share_cell(tokens / max(ledger.sampled, 1))}
        for name, tokens in parts
    ]
    lines = Table(rows).grid()
    for reason, _ in untrained:
        if reason != "judge":  # nobody expects loss on a judge's tokens
            note = f"{reason}: {words.NO_LOSS[reason]}. To mend it, {remedy_for(reason)}."
            lines += textwrap.wrap(note, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    return lines


def _sizes(figures: Figures, metrics: Mapping[str, float]) -> Iterator[_Line]:
    yield "Rows per rollout", words.rounded(metrics["rows"] / max(figures.played, 1))
    most = words.share(HELD)
    if prompt := metrics.get("caps/prompt_tokens"):
        yield f"{most} of prompts fit", f"--max-prompt-tokens {prompt}"
    if reply := metrics.get("caps/reply_tokens"):
        more = ""
        if figures.cut_share > 1 - HELD:
            more = f" or more, since {words.share(figures.cut_share)} ran into a limit"
        yield f"{most} of replies fit", f"--max-response-tokens {reply}{more}"
    if response := metrics.get("caps/row_response_tokens"):
        yield f"{most} of rows fit", f"a response of {response:,} tokens, with their later turns"


def _viewer(evaluated: Evaluated) -> list[str]:
    if evaluated.store is None:
        return ["To read the rollouts, on each gateway's machine:", "rollfit view --store STORE"]
    return ["To read the rollouts:", f"rollfit view --store {shlex.quote(str(evaluated.store))}"]


def _aligned(lines: Sequence[_Line]) -> list[str]:
    width = max((len(label) for label, _ in lines), default=0)
    return [printable(f"{label:<{width}}  {value}") for label, value in lines]
