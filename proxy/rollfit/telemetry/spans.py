"""One OpenTelemetry span per call, sent over OTLP/HTTP. A span holds no prompt or reply text."""

import logging
import threading
from typing import Any
from urllib.parse import urlsplit

from rollfit import __version__
from rollfit.core.errors import ConfigError
from rollfit.core.record import Call

try:
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    _INSTALLED = False
else:
    _INSTALLED = True

_CLOSE_SECONDS = 3.0
_TRACES_PATH = "/v1/traces"


class Span:
    def __init__(self, span: "trace.Span", headers: dict[str, str]) -> None:
        self._span = span
        self.headers = headers  # for upstream, so that its spans become children of this one

    def end(self, call: Call, engine: str = "vllm") -> None:
        operation = "chat"
        if call.api == "completions":
            operation = "text_completion"
        name = operation
        if call.model:
            name += f" {call.model}"
        self._span.update_name(name)
        named = {"gen_ai.operation.name": operation, "gen_ai.provider.name": engine}
        self._span.set_attributes(named | _attributes(call))
        if call.is_drop:
            # The reason only: `message` can quote the prompt.
            self._span.set_status(trace.StatusCode.ERROR, call.drop_reason)
        self._span.end()


class Spans:
    """Spans go through a bounded queue to their own thread: no call waits for the receiver."""

    def __init__(self, endpoint: str) -> None:
        if not _INSTALLED:
            raise ConfigError(
                "--otlp-endpoint needs OpenTelemetry, which is not installed. "
                "Install rollfit with its `otel` extra: pip install '.[otel]'."
            )
        exporter = OTLPSpanExporter(_traces_url(endpoint))
        # It would log each malformed `tracestate`, which is a client's text.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        ours = Resource.create({"service.name": "rollfit", "service.version": __version__})
        resource = ours.merge(OTELResourceDetector().detect())  # OTEL_SERVICE_NAME wins
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("rollfit", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def start(self, traceparent: str | None, tracestate: str | None) -> Span:
        """A missing or malformed `traceparent` starts a new trace."""
        received = {}
        if traceparent:
            received["traceparent"] = traceparent
        if tracestate:
            received["tracestate"] = tracestate
        parent = self._propagator.extract(received, Context())
        span = self._tracer.start_span("chat", parent, trace.SpanKind.SERVER)
        headers: dict[str, str] = {}
        self._propagator.inject(headers, trace.set_span_in_context(span, parent))
        return Span(span, headers)

    def close(self) -> None:
        """Send what is queued. The SDK would wait 30 s for a dead receiver; this does not."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(_CLOSE_SECONDS)


def _traces_url(endpoint: str) -> str:
    try:
        url = urlsplit(endpoint)
        valid = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(
            "--otlp-endpoint must be the URL of an OTLP/HTTP receiver, like http://127.0.0.1:4318."
        )
    root = url.path.rstrip("/").removesuffix(_TRACES_PATH)
    return url._replace(path=root + _TRACES_PATH).geturl()


def _attributes(call: Call) -> dict[str, Any]:
    finish_reasons = [choice.finish_reason for choice in call.choices if choice.finish_reason]
    weight_version = None
    if call.weight_version is not None:
        weight_version = str(call.weight_version)
    attributes = {
        "gen_ai.conversation.id": call.rollout_id,
        "gen_ai.request.model": call.model,
        "gen_ai.request.max_tokens": call.max_tokens,
        "gen_ai.request.stream": call.stream,
        "gen_ai.response.id": call.response_id,
        "gen_ai.response.finish_reasons": finish_reasons,
        "gen_ai.response.time_to_first_chunk": call.timing.first_token,
        "gen_ai.usage.input_tokens": call.prompt_tokens,
        "gen_ai.usage.output_tokens": call.reply_tokens,
        "http.response.status_code": call.status,
        "error.type": call.drop_reason,
        "rollfit.id": call.id,
        "rollfit.api": call.api,
        "rollfit.attempt_id": call.attempt_id,
        "rollfit.mode": call.mode,
        "rollfit.weight_version": weight_version,
        "rollfit.retry_of": call.retry_of,
        "rollfit.outcome": call.outcome,
        "rollfit.is_drop": call.is_drop,
        "rollfit.drop_reason": call.drop_reason,
        "rollfit.placeholder": call.placeholder,
        "rollfit.task_cut": call.task_cut,
        "rollfit.prompt_source": call.prompt_source,
        "rollfit.rendered_because": call.rendered_because,
        "rollfit.notes": call.notes,
        "rollfit.cut_by": [choice.cut_by for choice in call.choices if choice.cut_by],
        "rollfit.prompt_tokens_original": call.prompt_tokens_original,
        "rollfit.max_tokens_requested": call.max_tokens_requested,
    }
    known = {}
    for key, value in attributes.items():
        if value is None or value == []:
            continue
        # The limits are a client's numbers. One beyond 64 bits would cost the span's whole batch.
        if isinstance(value, int) and value.bit_length() > 63:
            value = str(value)
        known[key] = value
    return known
