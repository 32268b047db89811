"""Checks that need only the gateway's status."""

from collections.abc import Iterator
from typing import NamedTuple

from rollfit.core.middleware import FLAG
from rollfit.core.profiles import PROFILES, ProfileName
from rollfit.doctor.session import FailedCheckError, Finding, ModelStatus, Status
from rollfit.engines.base import Wording


class Trainer(NamedTuple):
    """What the trainer is set to, as far as the user has said."""

    profile: ProfileName | None = None
    prompt_cap: int | None = None
    response_cap: int | None = None


def gateway(status: Status) -> Finding:
    if status.paused:
        raise FailedCheckError("It is paused, so calls would wait.", "POST /rollfit/resume.")
    if status.breaker_open:
        return Finding(
            "FAIL",
            "The breaker is open.",
            "Find the cause with `rollfit report`, then POST /rollfit/breaker/reset.",
        )
    return Finding("ok", f"rollfit {status.version} answers.")


def upstream(status: Status) -> Finding:
    down = [upstream.url for upstream in status.upstreams if not upstream.up]
    total = len(status.upstreams)
    failing = [upstream.url for upstream in status.upstreams if upstream.failing]
    if failing and not down:
        return Finding(
            "FAIL",
            f"{len(failing)} of {total} answer, but fail their calls: {', '.join(failing)}.",
            "Read the server's log, and restart it if its engine has hung.",
        )
    if total and not down:
        return Finding("ok", f"{total} of {total} up.")
    error = FailedCheckError(
        f"{len(down)} of {total} down: {', '.join(down) or 'none is set'}.",
        "Start the server or wait for it to load, or correct `rollfit serve --upstream`.",
    )
    if len(down) == total:
        raise error
    return error.finding


def middleware(status: Status) -> Finding:
    """Only a trainer that aborts calls needs it, so it is a fault only if replicas differ."""
    lacking = [each.url for each in status.upstreams if each.up and not each.middleware]
    if not lacking:
        return Finding("ok", "Loaded, so a reply that a weight update aborts goes on.")
    cost = "a reply that a weight update aborts starts again"
    remedy = f"Start vLLM with {FLAG}."
    if any(each.middleware for each in status.upstreams):
        return Finding("warn", f"Not loaded on {', '.join(lacking)}, where {cost}.", remedy)
    return Finding("ok", f"Not loaded, so {cost}. If your trainer aborts: {remedy}")


def choose_model(status: Status, name: str | None) -> tuple[ModelStatus, int]:
    """The model to probe, and its window."""
    models = status.models
    if name is not None:
        models = [model for model in models if model.name == name]
    if status.models and not models:
        served = ", ".join(repr(model.name) for model in status.models)
        raise FailedCheckError(f"{name!r} is not served.", f"Give --model one of {served}.")
    if not models or not models[0].window:
        raise FailedCheckError(
            "The upstream has not told rollfit its window.",
            "If the server has a key, give `rollfit serve` --upstream-key. If the upstream is "
            "not vLLM or SGLang itself, give it --max-model-len and --tokenizer.",
        )
    return models[0], models[0].window


def tokenizer(model: ModelStatus) -> Finding:
    """For a model whose tokenizer was still loading after the wait."""
    remedy = "Run doctor again once it has loaded. If a download hangs, give --tokenizer a folder."
    if model.counted_by is None:
        raise FailedCheckError("Still loading, and calls wait for it.", remedy)
    return Finding("warn", "Still loading, so counts and token-in are not checked.", remedy)


def profile(status: Status, window: int, trainer: Trainer, wording: Wording) -> list[Finding]:
    name = status.trainer
    if name == "auto":
        name = trainer.profile or "generic"
    in_force = PROFILES[name]
    findings = list(_caps(status, trainer))
    if trainer.profile and trainer.profile != name:
        findings.append(
            Finding(
                "FAIL",
                f"Placeholders are shaped for {name}, but the trainer is {trainer.profile}.",
                f"Run `rollfit serve --trainer {trainer.profile}`.",
            )
        )
    if not in_force.survives_errors and status.on_overflow != "placeholder":
        remedy = "Run `rollfit serve --on-overflow placeholder`."
        findings.append(Finding("FAIL", f"A 400 crashes {in_force.title}.", remedy))
    total = (status.max_prompt_tokens or 0) + (status.max_response_tokens or 0)
    if total > window:
        findings.append(
            Finding(
                "warn",
                f"The caps add up to {total}, so the window of {window} cuts first.",
                f"Start {wording.title} with {wording.window_flag} {total}, "
                "or lower the trainer's limits.",
            )
        )
    if findings:
        return findings
    caps = f"prompt cap {status.max_prompt_tokens}, response cap {status.max_response_tokens}"
    return [Finding("ok", f"{status.trainer}, {caps}.")]


def _caps(status: Status, trainer: Trainer) -> Iterator[Finding]:
    for kind, ours, theirs in [
        ("prompt", status.max_prompt_tokens, trainer.prompt_cap),
        ("response", status.max_response_tokens, trainer.response_cap),
    ]:
        limit = theirs or "N` with the trainer's limit as `N"
        remedy = f"Run `rollfit serve --max-{kind}-tokens {limit}`."
        if theirs and (ours is None or ours > theirs):
            harm = f"The trainer would cut or discard a {kind} over {theirs} tokens"
            yield Finding("FAIL", f"{harm}, and the gateway's cap is {ours or 'unset'}.", remedy)
        elif ours is None:
            message = f"No {kind} cap: a {kind} that fits the window may not fit the trainer."
            yield Finding("warn", message, remedy)
