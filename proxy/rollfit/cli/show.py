"""`rollfit show`: one rollout as the model saw it, or a step's rollouts, lowest reward first."""

import sys
from collections.abc import Iterable, Iterator
from io import TextIOWrapper
from pathlib import Path
from textwrap import shorten

import click

from rollfit.cli import flags
from rollfit.cli.decoding import tokenizer_flags
from rollfit.cli.files import step_flag, store_flag
from rollfit.core.errors import ConfigError
from rollfit.review import words
from rollfit.review.decoding import Decoders
from rollfit.review.lines import Line
from rollfit.review.steps import Step, read_some
from rollfit.review.stores import Found, Place, Stores
from rollfit.review.transcript import Transcript
from rollfit.store.browser import StepKey
from rollfit.telemetry.log import printable
from rollfit.viewer import terminal


@click.command(cls=flags.Command)
@click.argument("rollout", required=False)
@store_flag
@tokenizer_flags
@step_flag
@click.option("--run", metavar="NAME", help="only this run's, or with '' those that have none")
@click.option("--attempt", metavar="ID", help="only this attempt (default: each)")
@click.option("--discarded", is_flag=True, help="those that a discard took")
@click.option("--turn", type=click.IntRange(1), metavar="N", help="one turn, with its whole prompt")
@click.option("--full", is_flag=True, help="leave out the middle of no long text")
@click.option(
    "--mode",
    type=click.Choice(["train", "val"]),
    default="train",
    help="which rollouts to list (default: train)",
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
    tokenizer: str | None,
    trust_remote_code: bool,
    step: int | None,
    run: str | None,
    attempt: str | None,
    discarded: bool,
    turn: int | None,
    full: bool,
    mode: str,
    limit: int,
) -> None:
    if rollout is None and (turn or attempt is not None):
        raise click.UsageError("--turn and --attempt need a rollout's id.")
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with Stores(stores) as opened:
        try:
            if rollout is None:
                key = _chosen_step(opened, run, step)
                _print(_listing(opened, key, mode, discarded, limit))
                return
            decoders = Decoders(tokenizer, trust_remote_code)
            episodes = _chosen_episodes(opened, rollout, run, step, attempt, discarded)
            for index, found in enumerate(episodes):
                if index:
                    click.echo()
                _show_episode(opened, found, decoders, turn, full)
        finally:
            for loss in opened.losses():
                _say(loss)


def _chosen_step(stores: Stores, run: str | None, step: int | None) -> StepKey:
    """Of those that the flags allow, the one in which a rollout finished last."""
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


def _listing(stores: Stores, key: StepKey, mode: str, discarded: bool, limit: int) -> Iterator[str]:
    modes = _modes(stores, key, discarded)
    places = [place for place in modes if modes[place] == mode]
    shown = places[: limit or None]
    step = Step(stores, key).read_now(shown) if discarded else read_some(stores, key, shown)
    lines = map(step.line, shown)
    kind = f"discarded {mode}" if discarded else mode
    yield from terminal.listing(key, kind, list(filter(None, lines)), len(places))
    if others := len(modes) - len(places):
        yield f"--mode {'val' if mode == 'train' else 'train'} lists {others:,} more."
    if not discarded and (count := len(_modes(stores, key, discarded=True))):
        yield f"--discarded lists {count:,} more."


def _modes(stores: Stores, key: StepKey, discarded: bool) -> dict[Place, str]:
    """Lowest reward first. A store and its copy have the same rollouts, which count once."""
    everything = stores.lowest_first(key, discarded=discarded)
    heads = [(each.store, each.head) for each in everything if each.head]
    by_identity = {
        (head.rollout_id, head.attempt_id, head.finished_at): (store, head) for store, head in heads
    }
    return {Place(store, head.cursor): head.mode for store, head in by_identity.values()}


def _chosen_episodes(
    stores: Stores,
    rollout_id: str,
    run: str | None,
    step: int | None,
    attempt: str | None,
    discarded: bool,
) -> list[Found]:
    """Discarded ones only if they are asked for, or there is no other."""
    named = stores.find(printable(rollout_id) if _is_no_unicode(rollout_id) else rollout_id)
    if not named:
        raise ConfigError(
            f"there is no rollout {rollout_id!r} in this store. Give --store each gateway's file; "
            "`rollfit show` with no id lists a step's rollouts."
        )
    allowed = [
        each
        for each in named
        if attempt in (None, each.key.attempt_id)
        and (not each.head or _is_allowed(StepKey(each.head.run, each.head.step), run, step))
    ]
    taken = [each for each in allowed if each.state == "discarded"]
    kept = [each for each in allowed if each.state != "discarded"]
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


def _is_no_unicode(argument: str) -> bool:
    """Bytes that are not UTF-8 reach Python as lone surrogates, which SQLite refuses."""
    return any("\ud800" <= character <= "\udfff" for character in argument)


def _show_episode(
    stores: Stores, found: Found, decoders: Decoders, turn: int | None, full: bool
) -> None:
    packed = stores.read(found)
    if packed is None:
        _say("the rollout has just been removed from the store, by --max-store-bytes.")
        return
    transcript = Transcript(stores.browsers[found.store], found, packed, _line(stores, found))
    entries = transcript.entries
    if turn is not None:
        if turn > len(entries):
            raise ConfigError(
                f"the rollout has {words.counted(len(entries), 'turn')}. Lower --turn."
            )
        entries = [entries[turn - 1]]
    _print(terminal.heading(transcript))
    by_number, problems = transcript.decoders(decoders)
    _print(click.style(printable(problem), fg="yellow") for problem in problems)
    for entry in entries:
        decoder = by_number.get(entry.number)
        _print(terminal.turn(transcript, entry, decoder, whole=turn is not None, full=full))


def _line(stores: Stores, found: Found) -> Line | None:
    if found.state != "finished" or found.head is None:
        return None
    key = StepKey(found.head.run, found.head.step)
    place = Place(found.store, found.head.cursor)
    return read_some(stores, key, stores.group_of(found)).line(place)


def _print(lines: Iterable[str]) -> None:
    click.echo("".join(f"{line}\n" for line in lines), nl=False)


def _say(message: str) -> None:
    print(f"rollfit show: {printable(message)}", file=sys.stderr)
