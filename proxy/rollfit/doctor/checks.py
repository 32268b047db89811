"""The checks in order. One that fails stops the rest only if they depend on it."""

from collections.abc import Callable, Iterator

from rollfit.doctor import sampling, setup
from rollfit.doctor.finding import FailedCheckError, Finding
from rollfit.doctor.probes import Probes
from rollfit.doctor.sampler import Sampler
from rollfit.doctor.session import Session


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
    except FailedCheckError as error:
        yield name, error.finding
        return
    found = f"{window} tokens for {model.name!r}"
    if model.server_version:
        found += f" on vLLM {model.server_version}"
    yield name, Finding("ok", f"{found}.")
    for finding in setup.profile(status, window, trainer):
        yield "profile", finding
    probes = Probes(session, model.name, window)
    sampler = Sampler(session, model.name)
    checks: dict[str, Callable[[], Finding]] = {
        "counts": lambda: probes.counts(tools),
        "ids, plain": lambda: probes.ids(stream=False),
        "ids, streamed": lambda: probes.ids(stream=True),
        "overflow": probes.overflow,
        "logprobs": lambda: sampling.logprobs(sampler, status),
        "defaults": lambda: sampling.defaults(sampler, status),
    }
    for name, check in checks.items():
        try:
            yield name, check()
        except FailedCheckError as error:
            yield name, error.finding
