"""The checks in order. One that fails stops the rest only if they depend on it."""

from collections.abc import Callable, Iterator

from rollfit.doctor import sampling, setup
from rollfit.doctor.probes import FittingChecks, token_in
from rollfit.doctor.session import FailedCheckError, Finding, Session


def examine(
    session: Session, model_name: str | None, trainer: setup.Trainer, *, tools: bool
) -> Iterator[tuple[str, Finding]]:
    name = "gateway"
    try:
        status = session.status()
        yield name, setup.gateway(status)
        name = "upstream"
        yield name, setup.upstream(status)
        name = "window"
        model, window = setup.choose_model(status, model_name)
        name = "tokenizer"
        if model.is_loading:
            yield name, Finding("ok", "Still loading. Waiting for it.")
            model = session.wait_for_tokenizer(model.name) or model
        if model.is_loading:
            yield name, setup.tokenizer(model)
    except FailedCheckError as error:
        yield name, error.finding
        return
    found = f"{window} tokens for {model.name!r}"
    if model.server_version:
        found += f" on {model.wording.title} {model.server_version}"
    yield "window", Finding("ok", f"{found}.")
    for shortcoming in model.shortcomings:
        yield "server", Finding("warn", shortcoming.message, shortcoming.remedy)
    if model.engine == "vllm":
        yield "middleware", setup.middleware(status)
    for finding in setup.profile(status, window, trainer, model.wording):
        yield "profile", finding
    probes = FittingChecks(session, model.name, window, model.wording)
    sampler = sampling.SamplerChecks(session, model.name)
    checks: dict[str, Callable[[], Finding]] = {
        "counts": lambda: probes.counts(tools),
        "ids, plain": lambda: probes.ids(stream=False),
        "ids, streamed": lambda: probes.ids(stream=True),
        "overflow": probes.overflow,
        "logprobs": lambda: sampling.logprobs(sampler, status, model.wording),
        "defaults": lambda: sampling.defaults(sampler, status, model.wording),
        "token-in": lambda: token_in(session, status, model),
    }
    if model.is_loading:
        del checks["counts"], checks["token-in"]
    for name, check in checks.items():
        try:
            yield name, check()
        except FailedCheckError as error:
            yield name, error.finding
