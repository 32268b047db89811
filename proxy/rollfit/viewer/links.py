"""Every page's URL. Ids and names go in the query, where any text is safe."""

from urllib.parse import urlencode

from rollfit.review.lines import Line
from rollfit.review.stores import Found
from rollfit.store.browser import StepKey


def url(path: str, **query: object) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


def overview(run: str | None, page: int | None = None) -> str:
    return url("/run", name=run, page=page)


def step(key: StepKey, **query: object) -> str:
    return url("/step", run=key.run, step=key.step, **query)


def group(key: StepKey, line: Line) -> str:
    return step(key, mode="val" if line.mode == "val" else None, group=line.group_id)


def of_line(line: Line, **query: object) -> str:
    return _rollout(line.rollout_id, line.attempt_id, line.era, line.place.store, query)


def episode(found: Found, **query: object) -> str:
    if found.call:
        return url("/call", store=found.store, cursor=found.call, **query)
    return _rollout(*found.key, found.store, query)


def _rollout(
    rollout_id: str, attempt: str | None, era: int, store: int, query: dict[str, object]
) -> str:
    """These four name an episode from its first call on, through its finish and a discard."""
    return url("/rollout", id=rollout_id, attempt=attempt, era=era, store=store, **query)
