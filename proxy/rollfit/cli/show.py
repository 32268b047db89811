"""`rollfit show`: one rollout as the model saw it, a step's rollouts, or those that said a text."""

import sys
from collections.abc import Iterable
from pathlib import Path
from textwrap import shorten

import click

from rollfit.cli import flags
from rollfit.cli.files import allow_any_character, run_flag, step_flag, store_flag
from rollfit.core.errors import ConfigError
from rollfit.review.display import words
from rollfit.review.grep import hit_lines, search_lines
from rollfit.review.reading.detokenizing import Detokenizers
from rollfit.review.reading.search import Search, SearchTerms
from rollfit.review.reading.steps import read_some
from rollfit.review.reading.stores import RolloutLocation, RolloutRef, Stores
from rollfit.review.reading.summary import RolloutSummary
from rollfit.review.reading.transcript import Transcript
from rollfit.review.show import heading_lines, step_lines, turn_lines
from rollfit.store.browser import StepKey
from rollfit.telemetry.log import printable

_MOST_IDS = 5  # that an error lists


@click.command(cls=flags.Command)
@click.argument("rollout", required=False)
@store_flag
@click.option("--grep", metavar="TEXT", help="find this in replies, reasoning and tool calls")
@flags.tokenizer_flags
@step_flag
@run_flag
@click.option("--attempt", metavar="ID", help="only this attempt (default: each)")
@click.option("--discarded", is_flag=True, help="those that a discard took")
@click.option("--turn", type=click.IntRange(1), metavar="N", help="one turn, with its whole prompt")
@click.option("--full", is_flag=True, help="leave out the middle of no long text")
@click.option(
    "--mode",
    type=click.Choice(["train", "val", "judge"]),
    help="which rollouts to list (default: train), or to search (default: train and val)",
)
@click.option(
    "--limit",
    type=click.IntRange(0),
    default=40,
    metavar="N",
    help="how many to list, or 0 for all (default: 40)",
)
def show(
    rollout: str | None,
    stores: list[Path],
    grep: str | None,
    tokenizer: str | None,
    trust_remote_code: bool,
    step: int | None,
    run: str | None,
    attempt: str | None,
    discarded: bool,
    turn: int | None,
    full: bool,
    mode: str | None,
    limit: int,
) -> None:
    if rollout is None and (turn or attempt is not None):
        raise click.UsageError("--turn and --attempt need a rollout's id.")
    if grep == "":
        raise click.UsageError("--grep needs a text.")
    if grep and turn:
        raise click.UsageError("--grep searches every turn. Leave out --turn.")
    if mode == "judge" and not grep:
        raise click.UsageError("--mode judge needs --grep. A judge's calls are in their rollout.")
    allow_any_character()
    with Stores(stores) as opened:
        try:
            if rollout is None and grep is None:
                key, most = _chosen_step(opened, run, step), limit or None
                _print(step_lines(opened, key, mode or "train", discarded=discarded, limit=most))
                return
            detokenizers = Detokenizers(tokenizer, trust_remote_code)
            attempts = []
            if rollout is not None:
                attempts = _chosen_attempts(opened, rollout, run, step, attempt, discarded)
            if grep:
                search = Search(opened, detokenizers, SearchTerms(grep, run, step, mode, discarded))
                _grep(opened, search, attempts, limit or None)
                return
            for index, ref in enumerate(attempts):
                if index:
                    click.echo()
                _show_attempt(opened, ref, detokenizers, turn, full)
        finally:
            for loss in opened.losses():
                _say(loss)


def _grep(stores: Stores, search: Search, attempts: list[RolloutRef], limit: int | None) -> None:
    """Search these attempts, or with none, all that the flags allow."""
    for ref in attempts:
        _print(hit_lines(ref, list(search.hits(ref))))
    if not attempts:
        for line in search_lines(stores, search, limit):
            click.echo(line)
        if not search.searched and (steps := stores.steps()):
            _say(f"no rollout is there. The store has {_extent(steps)}.")
    for problem in search.problems:
        _say(problem)


def _chosen_step(stores: Stores, run: str | None, step: int | None) -> StepKey:
    """Of the steps that the flags allow, the one in which a rollout finished last."""
    sizes = stores.steps()
    if not sizes:
        raise ConfigError(
            "no rollout has finished in this store. Name an unfinished one by its id. "
            "`rollfit view` lists those, and the calls that have no rollout."
        )
    allowed = [key for key in sizes if _is_allowed(key, run, step)]
    if not allowed:
        raise ConfigError(f"no rollout finished there. The store has {_extent(sizes)}.")
    chosen = max(allowed, key=lambda key: (sizes[key].kept > 0, sizes[key].last_finished_at))
    if len(allowed) > 1:
        _say(f"this is the latest. --run and --step choose among {_extent(allowed)}.")
    return chosen


def _is_allowed(key: StepKey, run: str | None, step: int | None) -> bool:
    return run in (None, key.run or "") and step in (None, key.step)


def _extent(keys: Iterable[StepKey]) -> str:
    """Such as "steps 0 to 40 of run 'a', step 3 of no run"."""
    by_run: dict[str | None, list[int]] = {}
    for key in keys:
        steps = by_run.setdefault(key.run, [])
        if key.step is not None:
            steps.append(key.step)
    parts = []
    for run, steps in by_run.items():
        part = "rollouts with no step"
        if len(steps) == 1:
            part = f"step {steps[0]}"
        elif steps:
            part = f"steps {min(steps)} to {max(steps)}"
        parts.append(f"{part} of no run" if run is None else f"{part} of run {run!r}")
    return shorten(", ".join(parts), 1000)


def _chosen_attempts(
    stores: Stores,
    rollout_id: str,
    run: str | None,
    step: int | None,
    attempt: str | None,
    discarded: bool,
) -> list[RolloutRef]:
    """The attempts that the flags allow. Discarded ones must be asked for, unless all are."""
    typed = printable(rollout_id) if _has_surrogates(rollout_id) else rollout_id
    ids = stores.ids_for(typed, _MOST_IDS)
    if len(ids) > 1:
        listed = ", ".join(map(repr, ids))
        raise ConfigError(
            f"several ids begin with {rollout_id!r}, such as {listed}. Give more of it."
        )
    named = stores.find(ids[0]) if ids else []
    if not named:
        raise ConfigError(
            f"there is no rollout {rollout_id!r} in this store. Give --store each gateway's file; "
            "`rollfit show` with no id lists a step's rollouts."
        )
    allowed = [
        ref
        for ref in named
        if _is_allowed(stores.step_of(ref), run, step) and attempt in (None, ref.key.attempt_id)
    ]
    taken = [ref for ref in allowed if ref.state == "discarded"]
    kept = [ref for ref in allowed if ref.state != "discarded"]
    if kept and not discarded:
        if taken:
            _say(f"--discarded shows {words.counted(len(taken), 'earlier episode')} with this id.")
        return kept
    if not taken:
        raise ConfigError(
            f"rollout {rollout_id!r} has no such episode. Leave out --attempt, --run, --step and "
            "--discarded to see those that it has."
        )
    return taken


def _has_surrogates(argument: str) -> bool:
    """Bytes that are not UTF-8 reach Python as lone surrogates, which SQLite refuses."""
    return any("\ud800" <= character <= "\udfff" for character in argument)


def _show_attempt(
    stores: Stores, ref: RolloutRef, detokenizers: Detokenizers, only_turn: int | None, full: bool
) -> None:
    packed = stores.read(ref)
    if packed is None:
        _say("the rollout has just been removed from the store, by --max-store-bytes.")
        return
    transcript = Transcript(stores.browsers[ref.store], ref, packed, _summary(stores, ref))
    turns = transcript.turns
    if only_turn is not None:
        if only_turn > len(turns):
            raise ConfigError(f"the rollout has {words.counted(len(turns), 'turn')}. Lower --turn.")
        turns = [turns[only_turn - 1]]
    _print(heading_lines(transcript))
    by_number, problems = transcript.load_detokenizers(detokenizers)
    _print(click.style(printable(problem), fg="yellow") for problem in problems)
    for turn in turns:
        detokenizer = by_number.get(turn.number)
        _print(turn_lines(transcript, turn, detokenizer, whole=only_turn is not None, full=full))


def _summary(stores: Stores, ref: RolloutRef) -> RolloutSummary | None:
    if ref.state != "finished" or ref.finished is None:
        return None
    key = StepKey(ref.finished.run, ref.finished.step)
    group = read_some(stores, key, stores.group_of(ref))
    return group.summary(RolloutLocation(ref.store, ref.finished.cursor))


def _print(lines: Iterable[str]) -> None:
    click.echo("".join(f"{line}\n" for line in lines), nl=False)


def _say(message: str) -> None:
    print(f"rollfit show: {printable(message)}", file=sys.stderr)
