"""The kinds of work. Each measures one freshly started gateway."""

import itertools
import time
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
from msgspec import json

from benchmarks import process, upstream
from benchmarks.gateways import Gateway, Rollfit, UnfairRunError
from benchmarks.load import Load, Result, Target
from benchmarks.model import REPLY_TOKENS, Model
from benchmarks.rollouts import EXCHANGE_TOKENS, GROUP, Rollout, rollouts
from tests.support.servers import Server, fetch, wait_for

Figures = dict[str, float]
# A measurement that stops between its parts, so that other gateways can take their turn.
Steps = Generator[None, None, Figures]

MEMORY_BOUND_MB = 4000  # the load stops when a gateway holds more
_WARM_UP_BYTES = 1 << 20  # the start of the corpus is the warm-up's alone


class Trial:
    """The loads that one gateway process is put under."""

    def __init__(self, gateway: Gateway) -> None:
        self.gateway, self.calls, self.errors = gateway, 0, Counter[str]()

    def run(self, load: Load, some: list[Rollout]) -> Result:
        def too_large() -> bool:
            return process.rss_megabytes(self.gateway.server) > MEMORY_BOUND_MB

        result = load.run(self.gateway.target, some, too_large)
        self.calls += result.calls
        self.errors += result.errors
        return result

    def cpu_seconds(self) -> float:
        return process.settled_cpu_seconds(self.gateway.server)


class Work:
    """The same rollouts go to every gateway in every repeat: a new process has seen none."""

    stream = False

    def rollouts(self, model: Model) -> list[Rollout]:
        raise NotImplementedError

    def measure(self, trial: Trial, some: list[Rollout]) -> Figures:
        raise NotImplementedError

    def steps(self, trial: Trial, some: list[Rollout]) -> Steps:
        yield from ()
        return self.measure(trial, some)


def _take(model: Model, count: int, *, first_prompt: int, turns: int) -> list[Rollout]:
    endless = rollouts(model, "r", first_prompt=first_prompt, turns=turns, offset=_WARM_UP_BYTES)
    return list(itertools.islice(endless, count))


@dataclass(frozen=True)
class Turns(Work):
    """CPU for the turns of rollouts as they grow past `prompt` tokens, a group at a time."""

    prompt: int
    groups: int  # at most
    turns: int = 6
    seconds: float = 2.0  # no group starts later
    chunk_gap: float = 0.0

    @property
    def stream(self) -> bool:
        return self.chunk_gap > 0

    def rollouts(self, model: Model) -> list[Rollout]:
        first = self.prompt - (self.turns + 1) * EXCHANGE_TOKENS // 2
        return _take(model, self.groups * GROUP, first_prompt=first, turns=self.turns + 1)

    def steps(self, trial: Trial, some: list[Rollout]) -> Steps:
        cpu, calls, tokens, spent = 0.0, 0, 0, 0.0
        for start in range(0, len(some), GROUP):
            yield
            spent -= time.monotonic()
            group = some[start : start + GROUP]
            # One call stands in for the earlier turns, through which a gateway saw this history.
            trial.run(Load(GROUP, turns=slice(1)), group)
            before = trial.cpu_seconds()
            with upstream.paced(trial.gateway.upstream, chunk_gap=self.chunk_gap):
                result = trial.run(Load(GROUP, turns=slice(1, None), stream=self.stream), group)
            cpu += trial.cpu_seconds() - before
            calls, tokens = calls + result.calls, tokens + result.prompt_tokens
            spent += time.monotonic()
            if spent > self.seconds:
                break
        if not calls:
            return {}
        figures = {"cpu_ms": cpu / calls * 1e3, "calls": calls, "prompt_tokens": tokens / calls}
        if self.stream:
            figures["chunk_us"] = cpu / calls / REPLY_TOKENS * 1e6
        return figures


@dataclass(frozen=True)
class Agents(Work):
    """Many agents at once on a slow upstream. Each one's first prompt is new to the gateway."""

    agents: int
    seconds: int  # no call starts later
    deadline: float
    delay: float = 1.0

    def rollouts(self, model: Model) -> list[Rollout]:
        turns = round(self.seconds / self.delay)
        return _take(model, self.agents, first_prompt=7000, turns=turns)

    def measure(self, trial: Trial, some: list[Rollout]) -> Figures:
        load = Load(self.agents, ramp=self.delay, seconds=self.seconds, deadline=self.deadline)
        with upstream.paced(trial.gateway.upstream, delay=self.delay):
            result = trial.run(load, some)
        # An abandoned call counts as answered at the deadline, which can only flatter a gateway.
        added = np.array(result.latencies + result.abandoned) - self.delay
        if not added.size:
            return {}
        return {
            "calls_per_s": added.size / result.seconds,
            "p50_ms": float(np.percentile(added, 50)) * 1e3,
            "p99_ms": float(np.percentile(added, 99)) * 1e3,
            "peak_mb": process.peak_rss_megabytes(trial.gateway.server),
            "calls": result.calls,
            "abandoned": len(result.abandoned),
            "prompt_tokens": result.prompt_tokens / max(result.calls, 1),
        }


@dataclass(frozen=True)
class Disk(Work):
    """rollfit's whole store file against the same records as JSON lines, for each rollout."""

    count: int
    turns: int

    def rollouts(self, model: Model) -> list[Rollout]:
        return _take(model, self.count, first_prompt=0, turns=self.turns)

    def measure(self, trial: Trial, some: list[Rollout]) -> Figures:
        calls = trial.run(Load(GROUP), some).calls
        gateway, lines, cursor = trial.gateway, 0, 0
        while (page := fetch(f"{gateway.server.url}/rollfit/calls?after={cursor}"))["calls"]:
            lines += sum(len(json.encode(call)) + 1 for call in page["calls"])
            cursor = page["next"]
        gateway.server.stop()
        stored = sum(file.stat().st_size for file in gateway.folder.iterdir())
        return {
            "store_kb": stored / self.count / 1e3,
            "jsonl_kb": lines / self.count / 1e3,
            "calls": calls,
        }


class Prepared:
    """A work with its rollouts built and sent once to upstream, which caches their parts."""

    def __init__(self, work: Work, model: Model, upstream_server: Server) -> None:
        self._work, self._rollouts = work, work.rollouts(model)
        warm_up = rollouts(model, "warm-up", first_prompt=6000, turns=3)
        self._warm_up = list(itertools.islice(warm_up, 8 * GROUP))
        Load(GROUP).run(Target(upstream_server.port), self._warm_up + self._rollouts)

    def sample(self, gateway: Gateway) -> Steps:
        gateway.announce(self._warm_up + self._rollouts)
        if not isinstance(self._work, Disk):
            self._warm(gateway)
        trial = Trial(gateway)
        figures = yield from self._work.steps(trial, self._rollouts)
        if isinstance(gateway, Rollfit):
            gateway.audit({rollout.id for rollout in self._rollouts}, trial.calls)
        causes = {f"errors: {cause}": count for cause, count in trial.errors.items()}
        return {**figures, "errors": trial.errors.total(), **causes}

    def _warm(self, gateway: Gateway) -> None:
        trial, (first, *others) = Trial(gateway), self._warm_up
        trial.run(Load(1, stream=self._work.stream), [first])
        trial.run(Load(GROUP, stream=self._work.stream, seconds=0.5), others)
        trial.cpu_seconds()
        if trial.errors:
            raise UnfairRunError(f"{gateway.label} failed its warm-up: {dict(trial.errors)}")
        if gateway.recording_peer:
            try:  # some write their records well after they reply
                wait_for(lambda: gateway.recorded(first.id) == len(first.seeds))
            except TimeoutError:
                raise UnfairRunError(f"{gateway.label} did not record its warm-up") from None
