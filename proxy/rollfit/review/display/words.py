"""Numbers, names and reasons as text, the same in the terminal and on a page."""

import json
import time
from collections.abc import Sequence

from rollfit.core.record import Call, Choice, Cut, Image
from rollfit.review.reading.as_trained import VERDICTS
from rollfit.store.browser import StepKey
from rollfit.telemetry.log import printable

WHOSE_FIGURES = (
    "Rewards, loss, advantages and the ledger are the trainer's. Until it has taken a step of a "
    "run, they are those of default options and rows of any width."
)
# Why a reply carries no loss: the trainer's verdicts, and then the states that are in no batch.
NO_LOSS = {
    **{verdict.reason: verdict.meaning for verdict in VERDICTS},
    "not_taken": "the trainer took its step without this rollout",
    "placeholder": "rollfit made this reply up for a refused call",
    "validation": "validation is not trained on",
    "unfinished": "the rollout has not been finished",
    "discarded": "the rollout was discarded",
    "damaged": "part of the rollout was lost when the store was damaged",
    "no_rollout": "the call names no rollout",
}
UNPLACED = "images whose place in the prompt is not known"
_MOST_POSITIONS = 12


def visible(text: str) -> str:
    """Keep lines and tabs, and write other control characters and direction marks as escapes."""
    if text.isprintable():
        return text
    return "\n".join(map(_visible_line, text.split("\n")))


def _visible_line(line: str) -> str:
    if line.isprintable():
        return line
    return "\t".join(map(printable, line.split("\t")))


def exact(number: float | None) -> str:
    """With every digit, since a reward of 0.9999999 is not one of 1."""
    return "none" if number is None else repr(number)


def rounded(number: float | None) -> str:
    return "-" if number is None else f"{number:.4g}"


def close(number: float | None) -> str:
    """Short enough for a column, and marked if that is not the exact number."""
    if number is None:
        return "none"
    short = f"{number:.6g}"
    return short if float(short) == number else f"≈ {short}"


def signed(number: float | None) -> str:
    return "-" if number is None else f"{number:+.3f}"


def share(fraction: float | None) -> str:
    """As a percentage. Nothing is rounded to 0% or to 100%."""
    if fraction is None:
        return "-"
    if 0 < fraction < 1:
        fraction = min(max(fraction, 0.001), 0.999)
    return f"{round(100 * fraction, 1):g}%"


def local_time(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def late_calls(calls: int) -> str:
    return (
        f"Calls that ended after the finish: {calls:,}. They are in no batch, and `rollfit export` "
        "has them."
    )


def in_play(key: StepKey, rollouts: int) -> str:
    count = counted(rollouts, "rollout")
    return printable(f"Still in play: {count} of {step_name(key)}. Its figures may change.")


def finished_twice(rollouts: int) -> str:
    return (
        f"Rollouts that two stores finished: {rollouts:,}. They count twice here, and a batch "
        "would refuse them. Give each episode its own id, and each run new stores."
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def step_name(key: StepKey) -> str:
    name = "no step" if key.step is None else f"step {key.step}"
    return name if key.run is None else f"{name} of run {key.run}"


def step_title(key: StepKey) -> str:
    return "No step" if key.step is None else f"Step {key.step}"


def no_figures(key: StepKey, cause: str) -> str:
    return printable(f"There are no figures for {step_name(key)}: {cause}")


def no_loss(reason: str) -> str:
    return f"{reason} ({NO_LOSS[reason]})" if reason in NO_LOSS else reason


def outcome(call: Call) -> str:
    return f"{call.outcome}: {call.drop_reason}" if call.drop_reason else call.outcome


def call_facts(call: Call) -> list[str]:
    """The fields of a call's record that are worth reading, under the record's own names."""
    facts = []
    asked, forwarded = call.prompt_tokens_original, call.prompt_tokens
    if forwarded is not None and asked not in (None, forwarded):
        facts.append(f"prompt {forwarded:,} tokens of {asked:,} asked")
    elif forwarded or asked:
        facts.append(f"prompt {forwarded or asked:,} tokens")
    if call.max_tokens and call.max_tokens_requested not in (None, call.max_tokens):
        facts.append(f"max_tokens {call.max_tokens:,} of {call.max_tokens_requested:,} asked")
    elif call.max_tokens:
        facts.append(f"max_tokens {call.max_tokens:,}")
    if call.status != 200:
        facts.append(f"status {call.status}")
    if call.weight_version_at_end is not None:
        facts.append(f"weight_version {call.weight_version} to {call.weight_version_at_end}")
    elif call.weight_version is not None:
        facts.append(f"weight_version {call.weight_version}")
    if call.wasted_tokens:
        facts.append(f"wasted_tokens {call.wasted_tokens:,}")
    if call.rendered_because:
        facts.append(f"rendered_because {call.rendered_because}")
    elif call.prompt_source:
        facts.append(call.prompt_source)
    facts.append(f"{call.timing.total:.2f} s")
    return facts


def image(seen: Image) -> str:
    """By the start of its file's SHA-256."""
    size = f", {counted(seen.tokens, 'token')}" if seen.tokens else ""
    return f"[image {seen.file[:12]}{size}]"


def reply_size(ids: Sequence[int]) -> str:
    """A reply without ids may still have text, so it is not said to have 0 tokens."""
    return counted(len(ids), "token") if ids else "no ids"


def server_text(choice: Choice) -> str:
    """A reply as the server gave it, for when its ids cannot be decoded."""
    tool_calls = [json.dumps(call, ensure_ascii=False) for call in choice.tool_calls or ()]
    return "\n".join(filter(None, [choice.reasoning, choice.text, *tool_calls]))


def ending(choice: Choice) -> str:
    reason = choice.finish_reason or "unfinished"
    if choice.tokens_past_stop:
        reason += f", with no loss on {counted(choice.tokens_past_stop, 'token')} past the stop"
    return f"{reason}, cut_by {choice.cut_by}" if choice.cut_by else reason


def cut(done: Cut, api: str) -> str:
    """Such as "messages 2 to 11 removed; message 13 shortened". Positions count from 0."""
    noun = "prompt" if api == "completions" else "message"
    removed = [_range_text(start, stop) for start, stop in done.removed]
    parts = [
        _listed("removed", noun, removed),
        _listed("replaced by the marker", noun, list(map(str, done.replaced))),
        _listed("shortened", noun, list(map(str, done.shortened))),
        _listed("omitted images of", noun, list(map(str, done.lost_images))),
    ]
    return "; ".join(filter(None, parts))


def _range_text(start: int, stop: int) -> str:
    return str(start) if stop == start + 1 else f"{start} to {stop - 1}"


def _listed(verb: str, noun: str, positions: Sequence[str]) -> str:
    if not positions:
        return ""
    if len(positions) > 1 or not positions[0].isdigit():
        noun += "s"
    names = ", ".join(positions[-_MOST_POSITIONS:])
    if len(positions) > _MOST_POSITIONS:
        names += f" and {len(positions) - _MOST_POSITIONS} earlier ones"
    return f"{noun} {names} {verb}"
