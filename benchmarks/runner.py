"""A run: which gateway gets which work, each time as a new process, taking turns."""

import asyncio
import contextlib
import itertools
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmarks import apis, process, whole_path
from benchmarks.gateways import GATEWAYS, Gateway, Rollfit, UnfairRunError
from benchmarks.load import Load
from benchmarks.memory import LongRun
from benchmarks.model import Model
from benchmarks.rollouts import rollouts
from benchmarks.whole_path import Comparison, WholePath
from benchmarks.works import Agents, Disk, Figures, Prepared, Steps, Turns, Work
from tests.support.servers import Server

# work -> contender -> one sample for each repeat
Samples = dict[str, dict[str, list[Figures]]]

Works = dict[str, Work | WholePath | LongRun]

WORKS: Works = {
    "whole 20k": WholePath(20_000, turns=14),
    "whole 64k": WholePath(64_000, turns=14),
    "whole stream": WholePath(20_000, turns=14, stream=True),
    "whole, no middleware": WholePath(20_000, turns=14, middleware=False),
    "8k": Turns(8_000, groups=24),
    "64k": Turns(64_000, groups=10),
    "80k": Turns(80_000, groups=10),
    # The slowest gateway keeps up with four streams at this pace, so chunks arrive one by one.
    "stream": Turns(8_000, groups=1, turns=1, chunk_gap=0.008),
    "1000 agents": Agents(1000, seconds=8, deadline=20),
    "256 agents": Agents(256, seconds=5, deadline=7),
    "disk": Disk(8, turns=40),
    "long run": LongRun(500_000),
}
# A contender is a gateway, or one of these variants of rollfit.
VARIANTS: dict[str, dict[str, Any]] = {
    "window 4k": {"window": 4096},
    "window 32k": {"window": 32_768},
    "opened": {"opens": True, "api": apis.PINNED_CHAT},
    "responses": {"api": apis.RESPONSES},
    "messages": {"api": apis.MESSAGES},
}
RECORDS = {"1,000 records": 1000, "10,000 records": 10_000}
# LiteLLM holds no records and takes longer to start than all the others together. So one process
# serves all repeats of a work, and if that is left overloaded it is not measured again.
_KEPT = "litellm"


def log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def log_sample(title: str, figures: Figures) -> None:
    log(f"{title:26} " + "  ".join(f"{key} {value:.6g}" for key, value in figures.items()))


def _interleaved(steps: dict[str, Steps]) -> Iterator[tuple[str, Figures]]:
    """Whoever has had the least time goes next.

    A shared machine's speed can halve from one second to the next, so a ratio means little unless
    both of its sides were measured over the same stretch.
    """
    spent: dict[str, float] = {}
    waiting = list(steps)  # each begins with its warm-up, which does not count
    while waiting or spent:
        contender = waiting.pop(0) if waiting else min(spent, key=spent.__getitem__)
        started = time.monotonic()
        try:
            next(steps[contender])
        except StopIteration as done:
            spent.pop(contender, None)
            yield contender, done.value
        else:
            taken = time.monotonic() - started
            spent[contender] = spent[contender] + taken if contender in spent else 0.0


class Runner:
    def __init__(
        self, model: Model, upstream: Server, scratch: Path, profiles: Path | None = None
    ) -> None:
        self._model, self._upstream, self._scratch = model, upstream, scratch
        self._profiles = profiles
        self._stores: dict[int, Path] = {}

    def run(self, plan: dict[str, list[str]], repeats: int, works: Works) -> Samples:
        whole = {name: works[name] for name in plan if isinstance(works[name], WholePath)}
        samples = self._on_real_vllm(whole, repeats)
        for name in plan:
            if isinstance(works[name], LongRun):
                samples[name] = {"rollfit": [self._once(name, works[name])]}
            elif name not in whole:
                samples[name] = self._repeat(name, works[name], plan[name], repeats)
        return samples

    def _on_real_vllm(self, works: dict[str, WholePath], repeats: int) -> Samples:
        samples: Samples = {}
        with contextlib.ExitStack() as stack:

            @cache
            def vllm(*, middleware: bool) -> Server:
                return stack.enter_context(whole_path.server(self._model, middleware=middleware))

            for name, work in works.items():
                servers = {"rollfit": vllm(middleware=work.middleware)}
                servers["direct"] = vllm(middleware=False)
                profiled = partial(self._profiled, name)
                comparison = Comparison(work, self._model, servers)
                samples[name] = asyncio.run(comparison.run(repeats, profiled))
                for side, figures in samples[name].items():
                    for each in figures:
                        log_sample(f"{name} {side}", each)
        return samples

    def _profiled(
        self, name: str, side: str, pids: dict[str, int]
    ) -> contextlib.AbstractContextManager[None]:
        titled = {f"{name} {side} {whose}": pid for whose, pid in pids.items()}
        return process.profiled(self._profiles, titled)

    def _once(self, name: str, work: LongRun) -> Figures:
        with contextlib.ExitStack() as stack:
            gateway = self._start(stack, ["opened"])["opened"]
            assert isinstance(gateway, Rollfit)
            return work.measure(gateway, self._model, partial(log_sample, name))

    def _repeat(
        self, name: str, work: Work, contenders: list[str], repeats: int
    ) -> dict[str, list[Figures]]:
        prepared = Prepared(work, self._model, self._upstream)
        samples: dict[str, list[Figures]] = {contender: [] for contender in contenders}
        running: dict[str, Gateway] = {}
        with contextlib.ExitStack() as stack:
            for repeat in range(repeats):
                running |= self._start(stack, [c for c in contenders if c != _KEPT or not repeat])
                shift = repeat * len(contenders) // repeats  # nobody is always first
                order = filter(running.get, contenders[shift:] + contenders[:shift])
                steps = {c: self._sample(prepared, running[c], f"{name} {c}") for c in order}
                for contender, figures in _interleaved(steps):
                    samples[contender].append(figures)
                    if contender != _KEPT or figures.get("abandoned"):
                        # Killed, since an overloaded gateway would first work off its backlog.
                        running.pop(contender).server.stop(signal.SIGKILL)
        return samples

    def _sample(self, prepared: Prepared, gateway: Gateway, title: str) -> Steps:
        folder = self._profiles if isinstance(gateway, Rollfit) else None
        try:
            with process.profiled(folder, {title: gateway.server.process.pid}):
                figures = yield from prepared.sample(gateway)
        except Exception as error:
            error.add_note(f"{title}; its log ends:\n{gateway.server.log[-3000:]}")
            raise
        log_sample(title, figures)
        return figures

    def _start(self, stack: contextlib.ExitStack, contenders: list[str]) -> dict[str, Gateway]:
        """Start-up is slow, so all start together and then wait, idle, for their turn."""
        gateways = {}
        for contender in contenders:
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=self._scratch))
            gateways[contender] = self._gateway(contender, Path(folder))
            stack.callback(gateways[contender].server.stop, signal.SIGKILL)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda gateway: gateway.server.start(), gateways.values()))
        return gateways

    def _gateway(self, contender: str, folder: Path) -> Gateway:
        url = self._upstream.url
        if contender in VARIANTS:
            return Rollfit(url, folder, **VARIANTS[contender])
        if contender in RECORDS:
            shutil.copy(self._store(RECORDS[contender]), folder)
            return Rollfit(url, folder)
        return GATEWAYS[contender](url, folder)

    def _store(self, records: int) -> Path:
        """A store that rollfit has filled with short rollouts of four turns."""
        if records not in self._stores:
            gateway = Rollfit(self._upstream.url, Path(tempfile.mkdtemp(dir=self._scratch)))
            earlier = rollouts(self._model, "earlier", first_prompt=0, turns=4)
            with gateway.server:
                result = Load(32).run(gateway.target, itertools.islice(earlier, records // 4))
            if result.calls != records:
                raise UnfairRunError(f"stored {result.calls} of {records}: {result.errors}")
            self._stores[records] = gateway.store
        return self._stores[records]
