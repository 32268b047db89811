"""One eval from start to end. Its rollouts are step 0 of a run of their own, grouped by task."""

import dataclasses
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from rollfit.core.errors import ConfigError
from rollfit.core.wire import Json
from rollfit.evaluation.figures import Figures
from rollfit.evaluation.playing import NoRewardError, Playing
from rollfit.evaluation.runs import held_run
from rollfit.evaluation.setup import (
    code_digest,
    served_by_gateways,
    served_by_upstream,
    setup_digest,
)
from rollfit.evaluation.tasks import read_tasks
from rollfit.settings import Settings
from rollfit.training import keys
from rollfit.training.launching import node_folder
from rollfit.training.options import LOWEST
from rollfit.training.plugin import Job, PluginOptions, check_servers, connect
from rollfit.training.plugin.gateways import LocalGateway
from rollfit.training.samples import Samples

_ANY_WIDTH = 2**31 - 1


class Request(NamedTuple):
    play: str
    tasks: Path
    options: dict[str, Any]  # a plug-in's, where `serve` may also have `upstream` and `store`
    n: int
    solved: float
    model: str | None
    sampling: Json


class Evaluated(NamedTuple):
    figures: Figures
    run: str
    model: str
    task_ids: dict[str, str]  # by group
    store: Path | None  # None if the gateways were running already


def evaluate(request: Request) -> Evaluated:
    with ExitStack() as stack:
        tasks = stack.enter_context(read_tasks(request.tasks))
        code = code_digest(request.play)
        options, settings = _checked(request)
        store = None
        if settings is None:
            served = served_by_gateways(options, request.model)
        else:
            served = served_by_upstream(settings, request.model)
            if "store" in request.options["serve"]:
                store = settings.store.expanduser().absolute()
        setup = setup_digest(served, code, options, request.sampling)
        identity = [setup, Path.cwd(), request.tasks, options.gateways, store]
        run = stack.enter_context(held_run(_folder(options, store), identity, options.run))

        upstreams = tuple(settings.upstream) if settings else ()
        job = Job(
            run=run.name,
            model=served.model,
            upstreams=upstreams,
            prompt_width=_ANY_WIDTH,
            response_width=_ANY_WIDTH,
        )
        with connect(options, job, store=store) as client:
            playing = Playing(client, options, job, setup, request.sampling)
            scoring = options.batch_options(job)
            figures = playing.read(Figures(tasks.ids, request.n, request.solved), scoring)
            if figures.played < figures.wanted:
                check_servers(client, options, job)

            gives_lowest = "failure_reward" not in request.options
            shown = dataclasses.replace(scoring, failure_reward=LOWEST) if gives_lowest else scoring
            # A record of no step and no rollout gives the viewer these options for all of the run.
            client.record_step(None, Samples([], shown))
            try:
                playing.play_missing(tasks, figures)
            except NoRewardError:
                run.end()  # or the same command would count these failures, and play nothing
                raise
            if gives_lowest and figures.lowest < 0 and figures.agent_errors:
                scoring = dataclasses.replace(scoring, failure_reward=figures.lowest)
                figures = playing.read(Figures(tasks.ids, request.n, request.solved), scoring)
            if isinstance(client, LocalGateway):
                (store,) = client.stores.values()
        run.end()
    return Evaluated(figures, run.name, served.model, tasks.ids, store)


def _checked(request: Request) -> tuple[PluginOptions, Settings | None]:
    """The options, and the settings of the gateway that is to be started, if one is."""
    options = PluginOptions.load({"play": request.play, "failure_reward": 0} | request.options)
    if options.batch.get("equal_rewards") == "leave_out":
        raise ConfigError("An eval counts every task, so --batch cannot set equal_rewards.")
    if options.gateways is not None:
        return options, None
    # Loading the play has taken the keys out of the environment.
    exported = {name.removeprefix("ROLLFIT_").lower(): key for name, key in keys.exported().items()}
    settings = Settings.load(**(exported | options.serve))
    serve = {name: options.serve[name] for name in options.serve.keys() - {"upstream", "store"}}
    return replace(options, serve=serve), settings


def _folder(options: PluginOptions, store: Path | None) -> Path:
    """Where stores are kept. The name of an unfinished run must last for as long as its store."""
    if store is not None and options.store_dir is not None:
        raise ConfigError("Give --store or --store-dir, and not both.")
    if store is not None:
        return store.parent
    if options.store_dir is not None:
        return Path(options.store_dir).expanduser()
    return node_folder()
