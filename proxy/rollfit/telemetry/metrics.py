"""Prometheus metrics. No label holds a client's text: model names come from the server's list."""

import time
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple, get_args

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from rollfit.core.record import (
    Call,
    CountedBy,
    CutBy,
    DropReason,
    Note,
    Outcome,
    Prefix,
    RenderReason,
    RolloutMode,
    Timing,
)
from rollfit.core.sampling import SamplingKind, kind_of

CONTENT_TYPE = CONTENT_TYPE_LATEST

_TOKENS = [2**power for power in range(21)]
_SHARES = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.99, 1]
_SECONDS = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 300, 600, 1200, 3600]

_LAST_SCRAPE_SECONDS = 300  # for which the series of a model that has gone wait to be read

_LABELLED: dict[str, tuple[str, dict[str, tuple[str, ...]]]] = {
    "requests": ("Calls that ended.", {"outcome": get_args(Outcome)}),
    "drops": ("Dropped calls.", {"reason": get_args(DropReason)}),
    "replies_cut": ("Samples that ran into a token limit.", {"limit": get_args(CutBy)}),
    "notes": ("Calls whose record has this note.", {"note": get_args(Note)}),
    "prompts_rendered": (
        "Prompts that token-in did not extend.",
        {"reason": get_args(RenderReason)},
    ),
    "training_calls": (
        "Training calls that were served, by how their tokens were drawn.",
        {"sampling": get_args(SamplingKind), "pinned": ("true", "false")},
    ),
    "later_turns": (
        "Training turns after a conversation's first, by whether they extend its ids.",
        {"prefix": get_args(Prefix)},
    ),
}
_COUNTERS = {
    "placeholders": "Calls answered with a placeholder.",
    "task_cuts": "Calls whose task was cut.",
    "first_turn_drops": "Rollouts that were refused before they had a real turn.",
    "count_mismatches": "Calls whose count differed from the server's.",
    "cut_tokens": "Tokens cut out of prompts.",
    "wasted_tokens": "Tokens of replies that were given up, to send their calls again whole.",
    "prompts_extended": "Prompts that extended the sampled ids.",
}
_HISTOGRAMS: dict[str, tuple[str, list[float]]] = {
    "prompt_tokens": ("Tokens per prompt, as forwarded.", [*_TOKENS]),
    "reply_tokens": ("Tokens per sample.", [*_TOKENS]),
    "window_used_ratio": ("Share of the window that a forwarded prompt takes.", _SHARES),
    "request_duration_seconds": ("From a call's arrival to its record.", _SECONDS),
    "time_to_first_token_seconds": ("From a streamed call's arrival to its first token.", _SECONDS),
    "overhead_seconds": (
        "A call's time less that spent upstream or paused.",
        [0.0005, 0.001, 0.0025, 0.005, *_SECONDS],
    ),
}


class Series(NamedTuple):
    """One model's series. A labelled counter is found by its name and its labels' values."""

    counters: dict[str | tuple[str, ...], Counter]
    histograms: dict[str, Histogram]


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"rollfit_{name}", text, labels, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"rollfit_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str, buckets: list[float]) -> Histogram:
            labels = ["model_name"]
            return Histogram(f"rollfit_{name}", text, labels, registry=registry, buckets=buckets)

        self.in_flight = gauge("requests_in_flight", "Calls that have not ended, held ones too.")
        self.breaker_open = gauge("breaker_open", "1 while too many rollouts are being lost.")
        self.paused = gauge("paused", "1 while new calls are held.")
        self.paused_seconds = gauge("paused_seconds", "The age of the present pause, or 0.")
        self.long_pause = gauge("long_pause_seconds", "The age at which a pause is warned about.")
        self.upstreams = gauge("upstreams", "Replicas, by whether they answer.", "state")
        self.upstreams_restarted = gauge(
            "upstreams_restarted", "Replicas that restarted since the trainer last resumed."
        )
        self.upstreams_failing = gauge("upstreams_failing", "Those that answer, but fail calls.")
        self.store_bytes = gauge("store_bytes", "Bytes of the store that are in use.")
        self.store_errors = counter("store_errors", "Failed writes, refused calls and repairs.")
        self.store_removed = counter("store_removed_calls", "Calls that retention took.", "state")
        for state in ("finished", "unfinished", "discarded", "no_rollout"):
            self.store_removed.labels(state)

        self._counted = gauge(
            "models", "Served models, by who counts their prompts.", "model_name", "counted_by"
        )
        self._finished = counter("finished_rollouts", "By their reward's sign.", "mode", "reward")
        # A counter cannot fall, so positive and negative rewards each have their own sum.
        self._rewards = counter("rewards", "The sum of their absolute values.", "mode", "reward")
        for mode in get_args(RolloutMode):
            for sign in ("positive", "negative"):
                self._rewards.labels(mode, sign)
            for sign in ("positive", "negative", "zero", "none"):
                self._finished.labels(mode, sign)

        self._counters: dict[str, Counter] = {}
        for name, text in _COUNTERS.items():
            self._counters[name] = counter(name, text, "model_name")
        for name, (text, labels) in _LABELLED.items():
            self._counters[name] = counter(name, text, "model_name", *labels)
        self._histograms: dict[str, Histogram] = {}
        for name, (text, buckets) in _HISTOGRAMS.items():
            self._histograms[name] = histogram(name, text, buckets)
        self._models: dict[str, Series] = {}
        self._gone_since: dict[str, float] = {}

    def render(self) -> bytes:
        text = generate_latest(self._registry)
        for model in list(self._gone_since):
            self._remove(model)
        return text

    def count_models(self, models: Iterable[tuple[str, CountedBy | None]]) -> None:
        """Takes each served model's label and who counts its prompts. Models may share a label."""
        self._counted.clear()
        for model, counted_by in models:
            for who in (*get_args(CountedBy), None):
                self._counted.labels(model, who or "nobody").inc(who == counted_by)

    def keep_only(self, models: set[str]) -> None:
        """The series of any other model go once a scrape has had their last values."""
        now = time.monotonic()
        gone = self._models.keys() - models
        self._gone_since = {model: self._gone_since.get(model, now) for model in gone}
        for model in gone:
            if now - self._gone_since[model] >= _LAST_SCRAPE_SECONDS:
                self._remove(model)

    def series(self, model: str) -> Series:
        """A model's series. All start at zero, since `increase()` misses a series' first event."""
        if model not in self._models:
            self._models[model] = self._new_series(model)
        return self._models[model]

    def _new_series(self, model: str) -> Series:
        series = Series(counters={}, histograms={})
        for name in _COUNTERS:
            series.counters[name] = self._counters[name].labels(model)
        for name, (_, labels) in _LABELLED.items():
            for values in product(*labels.values()):
                series.counters[name, *values] = self._counters[name].labels(model, *values)
        for name, family in self._histograms.items():
            series.histograms[name] = family.labels(model)
        return series

    def _remove(self, model: str) -> None:
        del self._gone_since[model]
        for key in self._models.pop(model).counters:
            name, *values = (key,) if isinstance(key, str) else key
            self._counters[name].remove(model, *values)
        for family in self._histograms.values():
            family.remove(model)

    def observe(self, call: Call, model: str, prompts: list[int], prefix: Prefix | None) -> None:
        """`prompts` has the forwarded length of each prompt of the call."""
        series = self.series(model)
        _observe_outcome(series, call)
        _observe_prompts(series, call, prompts)
        if not call.is_drop:
            _observe_replies(series, call)
        _observe_timing(series, call.timing)
        if call.mode == "train" and not call.is_drop:
            _observe_sampling(series, call)
            if prefix and len(prompts) == 1:
                series.counters["later_turns", prefix].inc()

    def observe_finish(self, mode: RolloutMode, reward: float | None) -> None:
        sign = _sign_of(reward)
        self._finished.labels(mode, sign).inc()
        if reward:
            self._rewards.labels(mode, sign).inc(abs(reward))


def _sign_of(reward: float | None) -> str:
    if reward is None:
        return "none"
    if reward == 0:
        return "zero"
    return "positive" if reward > 0 else "negative"


def _observe_sampling(series: Series, call: Call) -> None:
    pinned = "true" if call.sampling_pinned else "false"
    series.counters["training_calls", kind_of(call.sampling or {}), pinned].inc()


def _observe_outcome(series: Series, call: Call) -> None:
    counters = series.counters
    counters["requests", call.outcome].inc()
    if call.drop_reason:
        counters["drops", call.drop_reason].inc()
    for note in call.notes:
        counters["notes", note].inc()
    if call.placeholder:
        counters["placeholders"].inc()
    if call.wasted_tokens:
        counters["wasted_tokens"].inc(call.wasted_tokens)
    if call.task_cut:
        counters["task_cuts"].inc()
    if "first_call_dropped" in call.notes:
        counters["first_turn_drops"].inc()
    if "count_mismatch" in call.notes:
        counters["count_mismatches"].inc()


def _observe_prompts(series: Series, call: Call, prompts: list[int]) -> None:
    if call.cut and call.prompt_tokens_original and call.prompt_tokens:
        removed = call.prompt_tokens_original - call.prompt_tokens
        series.counters["cut_tokens"].inc(max(0, removed))
    if call.rendered_because:
        series.counters["prompts_rendered", call.rendered_because].inc()
    elif call.prompt_source:
        series.counters["prompts_extended"].inc()
    for tokens in prompts:
        series.histograms["prompt_tokens"].observe(tokens)
        if call.window:
            series.histograms["window_used_ratio"].observe(tokens / call.window)


def _observe_replies(series: Series, call: Call) -> None:
    for choice in call.choices:
        if choice.token_ids:
            tokens = len(choice.token_ids)
        else:
            tokens = call.reply_tokens // len(call.choices)
        series.histograms["reply_tokens"].observe(tokens)
        if choice.cut_by:
            series.counters["replies_cut", choice.cut_by].inc()


def _observe_timing(series: Series, timing: Timing) -> None:
    series.histograms["request_duration_seconds"].observe(timing.total)
    series.histograms["overhead_seconds"].observe(timing.overhead)
    if timing.first_token is not None:
        series.histograms["time_to_first_token_seconds"].observe(timing.first_token)
