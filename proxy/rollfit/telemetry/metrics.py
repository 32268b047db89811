"""Prometheus metrics. No label holds a client's text: model names come from the server's list."""

from typing import get_args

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

from rollfit.core.record import Call, CutBy, DropReason, Note, Outcome

CONTENT_TYPE = CONTENT_TYPE_LATEST

_TOKENS = [2**power for power in range(21)]
_SHARES = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.99, 1]
_SECONDS = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 300, 600, 1200, 3600]

_LABELLED = {
    "requests": ("Calls that ended.", "outcome", get_args(Outcome)),
    "drops": ("Dropped calls.", "reason", get_args(DropReason)),
    "replies_cut": ("Samples that ran into a token limit.", "limit", get_args(CutBy)),
    "notes": ("Calls whose record has this note.", "note", get_args(Note)),
}
_COUNTERS = {
    "placeholders": "Calls answered with a placeholder.",
    "task_cuts": "Calls whose task was cut.",
    "first_turn_drops": "Rollouts that were refused before they had a real turn.",
    "count_mismatches": "Calls whose count differed from the server's.",
    "cut_tokens": "Tokens cut out of prompts.",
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


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"rollfit_{name}", text, labels, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"rollfit_{name}", text, labels, registry=registry)

        self.in_flight = gauge("requests_in_flight", "Calls that have not ended, held ones too.")
        self.breaker_open = gauge("breaker_open", "1 while too many rollouts are being lost.")
        self.paused = gauge("paused", "1 while new calls are held.")
        self.upstreams = gauge("upstreams", "Replicas, by whether they answer.", "state")
        self.store_bytes = gauge("store_bytes", "Bytes of the store that are in use.")
        self.store_errors = counter("store_errors", "Writes to the store that failed.")
        self.store_removed = counter("store_removed_calls", "Calls that retention took.", "state")
        self._counters = {n: counter(n, text, "model_name") for n, text in _COUNTERS.items()}
        for name, (text, label, _) in _LABELLED.items():
            self._counters[name] = counter(name, text, "model_name", label)
        self._histograms = {
            name: Histogram(f"rollfit_{name}", text, ["model_name"], registry=registry, buckets=b)
            for name, (text, b) in _HISTOGRAMS.items()
        }
        self._models: dict[str, tuple[dict[object, Counter], dict[str, Histogram]]] = {}

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def series(self, model: str) -> tuple[dict[object, Counter], dict[str, Histogram]]:
        """A model's series. All start at zero, since `increase()` misses a series' first event."""
        if model not in self._models:
            counters: dict[object, Counter] = {
                n: self._counters[n].labels(model) for n in _COUNTERS
            }
            for name, (_, _, values) in _LABELLED.items():
                counters |= {(name, v): self._counters[name].labels(model, v) for v in values}
            histograms = {name: family.labels(model) for name, family in self._histograms.items()}
            self._models[model] = counters, histograms
        return self._models[model]

    def observe(self, call: Call, model: str, prompts: list[int]) -> None:
        """`prompts` has the forwarded length of each prompt of the call."""
        count, histogram = self.series(model)
        count["requests", call.outcome].inc()
        if call.drop_reason:
            count["drops", call.drop_reason].inc()
        for note in call.notes:
            count["notes", note].inc()
        flags = {
            "placeholders": call.placeholder,
            "task_cuts": call.task_cut,
            "first_turn_drops": "first_call_dropped" in call.notes,
            "count_mismatches": "count_mismatch" in call.notes,
        }
        for name, happened in flags.items():
            if happened:
                count[name].inc()
        if call.cut and call.prompt_tokens_original and call.prompt_tokens:
            count["cut_tokens"].inc(max(0, call.prompt_tokens_original - call.prompt_tokens))
        for tokens in prompts:
            histogram["prompt_tokens"].observe(tokens)
            if call.window:
                histogram["window_used_ratio"].observe(tokens / call.window)
        for choice in () if call.is_drop else call.choices:
            by_usage = call.reply_tokens // len(call.choices)
            histogram["reply_tokens"].observe(len(choice.token_ids or ()) or by_usage)
            if choice.cut_by:
                count["replies_cut", choice.cut_by].inc()
        histogram["request_duration_seconds"].observe(call.timing.total)
        histogram["overhead_seconds"].observe(call.timing.overhead)
        if call.timing.first_token is not None:
            histogram["time_to_first_token_seconds"].observe(call.timing.first_token)
