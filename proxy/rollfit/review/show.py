"""`rollfit show`: a rollout, or a step's list of rollouts, as lines for a terminal.

Every line of a model's or a tool's text begins with a mark, so it cannot pose as one of rollfit's.
"""

import json
from collections.abc import Iterable, Iterator, Sequence

from click import style

from rollfit.review.display import words
from rollfit.review.display.prompt_text import PromptSection, TextRun, prompt_sections, runs_of
from rollfit.review.display.table import Table, TableRow
from rollfit.review.reading.as_trained import JudgedReply
from rollfit.review.reading.detokenizing import Detokenizer
from rollfit.review.reading.steps import StepRollouts, read_some
from rollfit.review.reading.stores import RolloutLocation, Stores
from rollfit.review.reading.summary import RolloutSummary
from rollfit.review.reading.transcript import Transcript, TranscriptTurn
from rollfit.store.browser import StepKey
from rollfit.telemetry.log import printable

_MOST_CHARACTERS = 1600
_OUTCOME_COLOURS = {"passed": "green", "clamped": "blue", "truncated": "yellow", "dropped": "red"}
_MARKS = {
    "added": style("  + ", fg="cyan"),
    "removed": style("  - ", fg="red"),
    "kept": style("  = ", dim=True),
    "reply": style("  > ", fg="green", bold=True),
    "asked": style("  ? ", fg="yellow"),
}


# A step's list


def step_lines(
    stores: Stores, key: StepKey, mode: str, *, discarded: bool, limit: int | None
) -> Iterator[str]:
    modes = _modes_lowest_first(stores, key, discarded=discarded)
    matching = [location for location in modes if modes[location] == mode]
    shown = matching[:limit]
    if discarded:  # the rest of the step has no bearing on these
        step = StepRollouts(stores, key).read_now(shown)
    else:
        step = read_some(stores, key, shown)
    summaries = [summary for summary in map(step.summary, shown) if summary]

    noun = f"discarded {mode} rollout" if discarded else f"{mode} rollout"
    title = f"{words.counted(len(matching), noun)} in {words.step_name(key)}"
    yield printable(f"{title}, lowest reward first.")
    if not discarded and (count := stores.in_play(key)):
        yield style(words.in_play(key, count), fg="yellow")
    if summaries:
        titles, *rows = Table([_row(summary, discarded) for summary in summaries]).grid()
        yield style(titles, bold=True)
        yield from rows
    if hidden := len(matching) - len(summaries):
        yield f"{hidden:,} more are not shown: --limit 0 lists all."
    if others := len(modes) - len(matching):
        yield f"--mode {'val' if mode == 'train' else 'train'} lists {others:,} more."
    if not discarded and (count := len(_modes_lowest_first(stores, key, discarded=True))):
        yield f"--discarded lists {count:,} more."


def _modes_lowest_first(
    stores: Stores, key: StepKey, *, discarded: bool
) -> dict[RolloutLocation, str]:
    """The mode of each rollout of a step. One that is in a store and in its copy counts once."""
    distinct = {}
    for ref in stores.lowest_first(key, discarded=discarded):
        if finished := ref.finished:
            identity = (finished.rollout_id, finished.attempt_id, finished.finished_at)
            distinct[identity] = (RolloutLocation(ref.store, finished.cursor), finished.mode)
    return dict(distinct.values())


def _row(summary: RolloutSummary, is_discarded: bool) -> TableRow:
    is_in_batch = summary.mode == "train" and not is_discarded
    outcomes = summary.outcomes - {"passed"}
    other_reasons = summary.reasons - {summary.reason}
    return {
        "Reward": words.exact(summary.reward),
        "Advantage": "" if summary.advantage is None else words.signed(summary.advantage),
        "Rollout": summary.rollout_id,
        "Attempt": summary.attempt_id or "",
        "Group": summary.group_id or "",
        "Calls": f"{summary.calls:,}",
        "Trained": f"{summary.trained:,}/{summary.sampled:,}" if is_in_batch else "",
        "Reason": summary.reason if is_in_batch and summary.reason else "",
        "Scores": _scores(summary.scores),
        "Its calls": " ".join(sorted(outcomes | summary.notes | other_reasons)),
    }


def _scores(scores: Iterable[tuple[str, float]]) -> str:
    return ", ".join(f"{name} {words.exact(value)}" for name, value in scores)


# A rollout


def heading_lines(transcript: Transcript) -> Iterator[str]:
    rollout, summary = transcript.rollout, transcript.summary
    title = f"Rollout {rollout.rollout_id}"
    if transcript.ref.state == "no_rollout":
        title = f"Call {transcript.ref.key.rollout_id}, which names no rollout"
    yield style(printable(title), bold=True)

    facts = _recorded_facts(transcript)
    if summary and summary.mode == "train":
        facts |= _training_facts(summary)
    for name, value in facts.items():
        if value is not None:
            yield f"  {name:<13}{printable(str(value))}"
    if summary and summary.mode == "train":
        yield style(words.WHOSE_FIGURES, dim=True)
    if rollout.late_calls:
        yield words.late_calls(rollout.late_calls)


def _recorded_facts(transcript: Transcript) -> dict[str, object]:
    rollout, summary = transcript.rollout, transcript.summary
    as_trained = None
    if summary and summary.reward != rollout.reward:
        as_trained = words.exact(summary.reward)
    calls = [f"{len(turns):,} {name}" for name, turns in transcript.conversations.items()]
    return {
        "attempt": rollout.attempt_id,
        "run": rollout.run,
        "step": rollout.step,
        "group": rollout.group_id,
        "state": f"{transcript.ref.state}, {transcript.mode}",
        "model": ", ".join(transcript.models) or rollout.model,
        "reward": words.exact(rollout.reward) if transcript.ref.finished else None,
        "turn rewards": ", ".join(map(words.exact, rollout.turn_rewards)) or None,
        "as trained": as_trained,
        "scores": _scores(rollout.scores.items()) or None,
        "metadata": json.dumps(rollout.metadata, ensure_ascii=False) if rollout.metadata else None,
        "calls": ", ".join(calls) or "none",
    }


def _training_facts(summary: RolloutSummary) -> dict[str, object]:
    untrained = [f"{tokens:,} {reason}" for reason, tokens in summary.untrained]
    ledger = ", ".join([f"{summary.trained:,} trained", *untrained])
    return {
        "advantage": words.signed(summary.advantage) if summary.is_in_group else "none: left out",
        "reason": summary.reason,
        "tokens": f"{summary.sampled:,} sampled: {ledger}",
    }


def turn_lines(
    transcript: Transcript,
    turn: TranscriptTurn,
    detokenizer: Detokenizer | None,
    *,
    whole: bool,
    full: bool,
) -> Iterator[str]:
    """`whole` shows the prompt from its start. With that or `full`, no text loses its middle."""
    call = turn.call
    most = None if full or whole else _MOST_CHARACTERS
    yield ""
    yield _turn_title(turn)
    yield style(printable(f"  {', '.join(words.call_facts(call))}"), dim=True)
    if call.notes:
        yield f"  notes: {', '.join(call.notes)}"
    if call.message:
        yield style(f"  message: {printable(call.message)}", fg="red")
    if call.cut:
        label = "task cut" if call.task_cut else "cut"
        since = "" if turn.is_newly_cut else ", as before"
        yield style(f"  {label}: {words.cut(call.cut, call.api)}{since}", fg="yellow")
    for position, parts in transcript.unseen_messages(turn, whole=whole):
        yield style(f"  message {position}, as it was asked:", dim=True)
        yield from _text_lines("asked", runs_of(parts, most))
    if unplaced := transcript.unplaced_images(turn, whole=whole):
        yield style(f"  {words.UNPLACED}:", dim=True)
        yield from _text_lines("added", runs_of(unplaced, most))
    for prompt in transcript.prompts(turn, detokenizer, whole=whole):
        sections = prompt_sections(prompt, turn, detokenizer, most_characters=most)
        for section in sections:
            yield from _section_lines(section)
        for reply in prompt.replies:
            yield from _reply_lines(reply, detokenizer, is_one_of_several=len(call.choices) > 1)
    if not call.choices and turn.no_loss:
        yield "  no reply, and so no loss"


def _turn_title(turn: TranscriptTurn) -> str:
    outcome = style(words.outcome(turn.call), fg=_OUTCOME_COLOURS.get(turn.call.outcome))
    parts = [style(f"Turn {turn.number}", bold=True), outcome, turn.conversation]
    if turn.repeats:
        parts.append(f"repeats turn {turn.repeats}")
    elif turn.follows not in (None, turn.number - 1):
        parts.append(f"follows turn {turn.follows}")
    if turn.turn_reward is not None:
        parts.append(f"turn reward {words.exact(turn.turn_reward)}")
    return "  ".join(parts)


def _section_lines(section: PromptSection) -> Iterator[str]:
    verb = "cut" if section.is_cut else section.kind
    caption = f"  {verb} {words.counted(section.tokens, 'token')}"
    if section.kind == "removed":
        caption += f" at token {section.at:,}"
    yield style(caption, dim=True)
    yield from _text_lines(section.kind, section.runs)


def _reply_lines(
    reply: JudgedReply, detokenizer: Detokenizer | None, *, is_one_of_several: bool
) -> Iterator[str]:
    name = f"reply {reply.choice.index}" if is_one_of_several else "reply"
    verdict = style(f"loss, in row {reply.row}", fg="green")
    if reply.no_loss:
        verdict = style(f"no loss: {words.no_loss(reply.no_loss)}", fg="magenta")
    ending = printable(words.ending(reply.choice))
    yield f"  {name}: {words.reply_size(reply.ids)}, {ending}; {verdict}"
    if detokenizer and reply.ids:
        text = detokenizer.text(reply.ids)
    else:
        text = words.server_text(reply.choice)
    yield from _marked("reply", words.visible(text))


def _text_lines(kind: str, runs: Sequence[TextRun]) -> Iterator[str]:
    pending = ""  # a marker may stand in the middle of a line, so runs are joined first
    for run in runs:
        if run.kind == "skipped":
            yield from _marked(kind, pending)
            yield style(f"  ({run.text}; --full shows them)", dim=True)
            pending = ""
        elif run.kind == "marker":
            pending += style(run.text, fg="yellow", reverse=True)
        elif run.kind == "image":
            pending += style(run.text, fg="blue", reverse=True)
        else:
            pending += words.visible(run.text)
    yield from _marked(kind, pending)


def _marked(kind: str, text: str) -> list[str]:
    if not text:
        return []
    return [_MARKS[kind] + line for line in text.removesuffix("\n").split("\n")]
