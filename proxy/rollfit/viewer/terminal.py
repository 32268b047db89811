"""A rollout, or a step's rollouts, as lines for a terminal.

Every line of a model's or a tool's text begins with a mark, so it cannot pose as one of rollfit's.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

from click import style

from rollfit.review import words
from rollfit.review.decoding import Decoder
from rollfit.review.lines import Line
from rollfit.review.passages import Passage, Span, abridged, passages
from rollfit.review.transcript import Entry, Reply, Transcript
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


def heading(transcript: Transcript) -> Iterator[str]:
    rollout, line, found = transcript.rollout, transcript.line, transcript.found
    title = f"Rollout {rollout.rollout_id}"
    if found.state == "no_rollout":
        title = f"Call {found.key.rollout_id}, which names no rollout"
    yield style(printable(title), bold=True)
    facts: dict[str, object] = {
        "attempt": rollout.attempt_id,
        "run": rollout.run,
        "step": rollout.step,
        "group": rollout.group_id,
        "state": f"{found.state}, {transcript.mode}",
        "model": ", ".join(transcript.models) or rollout.model,
        "reward": words.exact(rollout.reward) if found.head else None,
        "turn rewards": ", ".join(map(words.exact, rollout.turn_rewards)) or None,
        "as trained": words.exact(line.reward) if line and line.reward != rollout.reward else None,
        "scores": _scores(rollout.scores.items()) or None,
        "metadata": json.dumps(rollout.metadata, ensure_ascii=False) if rollout.metadata else None,
        "calls": _calls(transcript),
    }
    if line and line.mode == "train":
        facts |= _as_trained(line)
    for name, value in facts.items():
        if value is not None:
            yield f"  {name:<13}{printable(str(value))}"
    if line and line.mode == "train":
        yield style(words.WHOSE_FIGURES, dim=True)
    if rollout.late_calls:
        yield words.late(rollout.late_calls)


def _calls(transcript: Transcript) -> str:
    counts = [f"{len(entries):,} {name}" for name, entries in transcript.conversations.items()]
    return ", ".join(counts) or "none"


def _as_trained(line: Line) -> dict[str, object]:
    untrained = [f"{tokens:,} {reason}" for reason, tokens in line.untrained]
    shares = ", ".join([f"{line.trained:,} trained", *untrained])
    return {
        "advantage": words.signed(line.advantage) if line.is_in_group else "none: left out",
        "reason": line.reason,
        "tokens": f"{line.sampled:,} sampled: {shares}",
    }


def _scores(scores: Iterable[tuple[str, float]]) -> str:
    return ", ".join(f"{name} {words.exact(value)}" for name, value in scores)


def turn(
    transcript: Transcript, entry: Entry, decoder: Decoder | None, *, whole: bool, full: bool
) -> Iterator[str]:
    """`whole` gives the prompt from its start, and `full` abridges no text."""
    call = entry.call
    most = None if full or whole else _MOST_CHARACTERS
    yield ""
    yield _turn_title(entry)
    yield style(printable(f"  {', '.join(words.call_facts(call))}"), dim=True)
    if call.notes:
        yield f"  notes: {', '.join(call.notes)}"
    if call.message:
        yield style(f"  message: {printable(call.message)}", fg="red")
    if call.cut:
        label = "task cut" if call.task_cut else "cut"
        since = "" if entry.is_newly_cut else ", as before"
        yield style(f"  {label}: {words.cut(call.cut, call.api)}{since}", fg="yellow")
    for position, text in transcript.cut_messages(entry):
        yield style(f"  message {position}, as it was asked:", dim=True)
        yield from _marked("asked", abridged(text, most))
    for exchange in transcript.exchanges(entry, whole=whole):
        for passage in passages(exchange, decoder, is_cut=bool(call.cut), most=most):
            yield from _passage(passage)
        for reply in exchange.replies:
            yield from _reply(reply, decoder, is_one_of_several=len(call.choices) > 1)
    if not call.choices and entry.no_loss:
        yield "  no reply, and so no loss"


def _turn_title(entry: Entry) -> str:
    outcome = style(words.outcome(entry.call), fg=_OUTCOME_COLOURS.get(entry.call.outcome))
    parts = [style(f"Turn {entry.number}", bold=True), outcome, entry.conversation]
    if entry.repeats:
        parts.append(f"repeats turn {entry.repeats}")
    elif entry.follows not in (None, entry.number - 1):
        parts.append(f"follows turn {entry.follows}")
    if entry.turn_reward is not None:
        parts.append(f"turn reward {words.exact(entry.turn_reward)}")
    return "  ".join(parts)


def _passage(passage: Passage) -> Iterator[str]:
    caption = f"  {passage.kind} {words.counted(passage.tokens, 'token')}"
    if passage.kind == "removed":
        caption += f" at token {passage.at:,}"
    yield style(caption, dim=True)
    yield from _marked(passage.kind, passage.spans)


def _reply(reply: Reply, decoder: Decoder | None, *, is_one_of_several: bool) -> Iterator[str]:
    name = f"reply {reply.choice.index}" if is_one_of_several else "reply"
    verdict = style(f"loss, in row {reply.row}", fg="green")
    if reply.no_loss:
        verdict = style(f"no loss: {words.no_loss(reply.no_loss)}", fg="magenta")
    ending = printable(words.ending(reply.choice))
    yield f"  {name}: {words.reply_size(reply.ids)}, {ending}; {verdict}"
    text = decoder.text(reply.ids) if decoder and reply.ids else reply.text
    yield from _marked("reply", abridged(text, None))


def _marked(kind: str, spans: Sequence[Span]) -> Iterator[str]:
    run = ""  # the text since the last that was skipped
    for span in spans:
        if span.kind == "skipped":
            yield from _lines(kind, run)
            yield style(f"  ({span.text}; --full shows them)", dim=True)
            run = ""
        elif span.kind == "marker":
            run += style(span.text, fg="yellow", reverse=True)
        else:
            run += words.visible(span.text)
    yield from _lines(kind, run)


def _lines(kind: str, text: str) -> Iterator[str]:
    if text:
        yield from (_MARKS[kind] + line for line in text.removesuffix("\n").split("\n"))


def listing(key: StepKey, kind: str, lines: Sequence[Line], total: int) -> Iterator[str]:
    title = f"{words.counted(total, f'{kind} rollout')} in {words.step_name(key)}"
    yield printable(f"{title}, lowest reward first.")
    if not lines:
        return
    rows = [_row(line) for line in lines]
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    if kind.startswith("discarded"):  # no batch has ruled on them
        names = [name for name in names if name not in ("Trained", "Reason")]
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in names}
    yield style(_aligned({name: name for name in names}, widths), bold=True)
    yield from (_aligned(row, widths) for row in rows)
    if total > len(lines):
        yield f"{total - len(lines):,} more are not shown: --limit 0 lists all."


def _row(line: Line) -> dict[str, str]:
    marks = sorted((line.outcomes - {"passed"}) | line.notes | (line.reasons - {line.reason}))
    row = {
        "Reward": words.exact(line.reward),
        "Advantage": "" if line.advantage is None else words.signed(line.advantage),
        "Rollout": line.rollout_id,
        "Attempt": line.attempt_id or "",
        "Group": line.group_id or "",
        "Calls": f"{line.calls:,}",
        "Trained": f"{line.trained:,}/{line.sampled:,}" if line.mode == "train" else "",
        "Reason": line.reason or "",
        "Scores": _scores(line.scores),
        "Its calls": " ".join(marks),
    }
    return {name: printable(text) for name, text in row.items()}


def _aligned(row: Mapping[str, str], widths: Mapping[str, int]) -> str:
    return "  ".join(row[name].ljust(width) for name, width in widths.items()).rstrip()
