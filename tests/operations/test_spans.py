"""Spans cross a real socket to an OTLP/HTTP receiver built on OpenTelemetry's own protobufs."""

import http.server
import socket
import threading

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from rollfit.core.errors import ConfigError
from rollfit.core.record import Call
from rollfit.telemetry import spans as module
from rollfit.telemetry.spans import Spans
from tests.support.servers import MODEL, fetch, rollfit

TRACE, PARENT = "ab" * 16, "cd" * 8
HELLO = {"model": MODEL, "messages": [{"role": "user", "content": "canary"}], "max_tokens": 8}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        right = (self.path, self.headers["content-type"]) == (
            "/v1/traces",
            "application/x-protobuf",
        )
        data = self.rfile.read(int(self.headers["content-length"]))
        if right:
            self.server.exports.append(ExportTraceServiceRequest.FromString(data))
        self.send_response(200 if right else 404)
        self.end_headers()


class Receiver(http.server.HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.exports = f"http://127.0.0.1:{self.server_port}", []

    @property
    def spans(self):
        resources = [each for export in self.exports for each in export.resource_spans]
        return [span for each in resources for scope in each.scope_spans for span in scope.spans]


@pytest.fixture
def receiver():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def attributes(holder):
    def plain(value):
        kind = value.WhichOneof("value")
        return [*map(plain, value.array_value.values)] if "array" in kind else getattr(value, kind)

    return {item.key: plain(item.value) for item in holder.attributes}


@pytest.mark.slow
def test_one_span_per_call_joins_the_agents_trace_and_holds_no_text(stand_in, receiver, tmp_path):
    refusal = {"status": 400, "body": {"error": {"message": "Cannot render canary"}}}
    flags = ["--otlp-endpoint", receiver.url, "--store-text"]
    with rollfit(stand_in.url, tmp_path / "store.db", *flags) as gateway:
        url = f"{gateway.url}/rollouts/r1/v1/chat/completions"
        context = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=1"}
        reply = fetch(url, HELLO | {"fake": {"text": "canary"}}, headers=context)
        sent = fetch(stand_in.url + "/fake/state")["requests"][-1]["headers"]
        fetch(url, HELLO | {"fake": refusal})
        fetch(url, HELLO | {"stream": True})
        calls = fetch(gateway.url + "/rollfit/calls")["calls"]
    # They were still queued when rollfit was told to stop.
    assert [attributes(span)["rollfit.id"] for span in receiver.spans] == [c["id"] for c in calls]
    served, dropped, streamed = receiver.spans

    assert (served.trace_id.hex(), served.parent_span_id.hex()) == (TRACE, PARENT)
    sent = {name.lower(): value for name, value in sent.items()}
    assert sent["traceparent"] == f"00-{TRACE}-{served.span_id.hex()}-01"
    assert sent["tracestate"] == served.trace_state == "vendor=1"
    assert served.name == f"chat {MODEL}"
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": "r1",
        "gen_ai.request.max_tokens": 8,
        "gen_ai.response.id": reply["id"],
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": reply["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": reply["usage"]["completion_tokens"],
        "rollfit.outcome": "passed",
        "rollfit.is_drop": False,
    }
    assert {name: attributes(served)[name] for name in expected} == expected
    assert served.status.code == Status.STATUS_CODE_UNSET

    assert dropped.status.code == Status.STATUS_CODE_ERROR
    assert attributes(dropped)["rollfit.is_drop"] is True
    assert attributes(dropped)["rollfit.drop_reason"] == "bad_request"
    assert dropped.trace_id.hex() != TRACE
    assert attributes(streamed)["gen_ai.response.time_to_first_chunk"] > 0
    assert "canary" in calls[1]["message"]
    assert "canary" not in str(receiver.exports)


@pytest.mark.slow
def test_calls_and_shutdown_go_on_while_an_export_hangs(stand_in, tmp_path):
    # The exporter would wait an hour, and the queue overflows: whatever waited for it would hang.
    env = {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600", "OTEL_BSP_SCHEDULE_DELAY": "1"}
    env |= {"OTEL_BSP_MAX_QUEUE_SIZE": "4", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2"}
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        deaf.settimeout(60)
        flags = ["--otlp-endpoint", f"http://127.0.0.1:{deaf.getsockname()[1]}"]
        with rollfit(stand_in.url, tmp_path / "store.db", *flags, env=env) as gateway:
            fetch(gateway.url + "/v1/chat/completions", HELLO)
            export, _ = deaf.accept()
            with export:
                assert export.recv(15) == b"POST /v1/traces"
                for _ in range(40):
                    fetch(gateway.url + "/v1/chat/completions", HELLO)
                calls = fetch(gateway.url + "/rollfit/calls")["calls"]
                gateway.process.terminate()
                gateway.process.wait(25)  # the SDK on its own would take 30 s
    assert [call["outcome"] for call in calls] == ["passed"] * 41
    assert 1 <= gateway.log.count("Queue full") <= 3


@pytest.mark.parametrize("path", ["", "/", "/v1/traces"])
def test_the_endpoint_may_name_the_traces_path(receiver, path, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "run-7")
    spans = Spans(receiver.url + path)
    spans.start(None, None).end(Call(id="1", api="completions"))
    spans.close()
    assert [span.name for span in receiver.spans] == ["text_completion"]
    assert attributes(receiver.exports[0].resource_spans[0].resource)["service.name"] == "run-7"


def test_odd_input_loses_no_span_and_reaches_no_log(receiver, caplog):
    spans = Spans(receiver.url)
    spans.start("canary", None).end(Call(id="1", max_tokens_requested=10**30))
    spans.start(f"00-{TRACE}-{PARENT}-01", "CANARY").end(Call(id="2"))
    spans.close()
    assert [span.parent_span_id.hex() for span in receiver.spans] == ["", PARENT]
    assert not caplog.records


def test_a_trace_that_the_agent_does_not_sample_is_passed_on_and_not_sent(receiver):
    spans = Spans(receiver.url)
    span = spans.start(f"00-{TRACE}-{PARENT}-00", None)
    span.end(Call(id="1"))
    spans.close()
    assert span.headers["traceparent"].split("-")[1::2] == [TRACE, "00"]
    assert not receiver.spans


@pytest.mark.parametrize("endpoint", ["127.0.0.1:4318", "grpc://127.0.0.1", "http://", "http://[1"])
def test_a_wrong_endpoint_stops_start_up(endpoint):
    with pytest.raises(ConfigError, match="OTLP/HTTP receiver"):
        Spans(endpoint)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(module, "_INSTALLED", False)
    with pytest.raises(ConfigError, match="`otel` extra"):
        Spans("http://127.0.0.1:4318")
