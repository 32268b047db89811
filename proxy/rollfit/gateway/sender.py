"""Send a fitted call upstream once, capture what comes back, and relay a stream as it comes."""

import asyncio
import json
import time

from rollfit.apis.base import StreamWriter
from rollfit.core import capture as replies
from rollfit.core import refusal, sse
from rollfit.core.capture import Capture, Chunk
from rollfit.core.errors import HttpError
from rollfit.core.record import DropReason
from rollfit.core.request import choice_count, flag, with_ids
from rollfit.core.wire import Json, dumps
from rollfit.gateway.draft import Draft, DropError, Responder
from rollfit.upstream.client import ConnectionLostError, Reply, Upstream

_STATUS: dict[DropReason, int] = {"aborted": 503, "timeout": 504}
_SHORTEST_KEY = 6  # below this it is a stand-in such as EMPTY, and may well be a word


class EmptyReplyError(DropError):
    """Upstream sampled nothing, so sampling again is safe."""

    def __init__(self) -> None:
        message = "Upstream's reply had no tokens. See its log."
        super().__init__("bad_output", HttpError(502, message))


def failure(reason: DropReason, message: str) -> DropError:
    return DropError(reason, HttpError(_STATUS.get(reason, 502), message))


class Sender:
    def __init__(self, draft: Draft, out: Responder, upstream: Upstream, timeout: float | None):
        self._draft, self._out, self._upstream, self._timeout = draft, out, upstream, timeout
        self.writer: StreamWriter | None = None
        self.held: list[bytes] = []  # what the agent gets once the record is committed

    @property
    def finished(self) -> bool:
        return self._capture.finished

    async def send(self, body: Json, *, old_server: bool) -> None:
        """Fill `draft.capture` with a finished reply, or raise DropError."""
        draft = self._draft
        self._body = body
        self._capture = draft.capture = Capture(choice_count(body, draft.api.endpoint))
        self.held, draft.sent = [], True
        body = with_ids(body, draft.api.endpoint, old_server=old_server)
        data = json.dumps(body).encode() if draft.non_finite else dumps(body)
        if "request_id" not in body:  # vLLM lets the header override it
            draft.headers.setdefault("x-request-id", draft.id)
        request = self._upstream.request(draft.path, data, draft.headers, draft.rollout_id)
        since = time.perf_counter()
        try:
            async with asyncio.timeout(self._timeout), request as reply:
                draft.upstream = reply.url
                if reply.status == 200 and flag(body, "stream"):
                    await self._read_stream(reply)
                else:
                    await self._read_plain(reply)
        except ConnectionLostError as error:
            raise failure("upstream_error", str(error)) from None
        except TimeoutError:
            message = f"Upstream took over {self._timeout:g} s. Raise --timeout, or unset it."
            raise failure("timeout", message) from None
        finally:
            draft.upstream_seconds += time.perf_counter() - since
            self._capture.settle(echo=flag(body, "echo") and draft.api.endpoint == "completions")
        self._judge()

    async def _read_plain(self, reply: Reply) -> None:
        data = await reply.read()
        if reply.status != 200:
            raise self._refused(reply.status, data, reply.headers.get("retry-after"))
        _, data = self._take(data)
        self.held = [data]

    async def _read_stream(self, reply: Reply) -> None:
        parser, capture = sse.Parser(), self._capture
        self.writer = writer = self._draft.api.stream(self._draft.request)
        ended = False
        async for received in reply.chunks():
            ready = 0
            try:
                for data in parser.feed(received):
                    if ended := ended or data.strip() == sse.DONE:
                        continue
                    chunk, data = self._take(data)
                    if capture.aborted:
                        return
                    is_usage = chunk.usage and not chunk.choices
                    self.held.append(writer.usage(data) if is_usage else writer.chunk(data))
                    # Until there is a token, a failure can still be a status or a placeholder. The
                    # finishing chunk waits for the commit, since some clients stop reading there.
                    if capture.has_output and not capture.finished:
                        ready = len(self.held)
            finally:
                if ready:
                    await self._relay(ready)
        if capture.has_output and not capture.finished:
            raise ConnectionLostError(f"{reply.url} ended a stream before its reply. See its log.")
        if not (ended or capture.finished):
            raise ConnectionLostError(f"{reply.url} ended a stream with no reply. See its log.")

    async def _relay(self, count: int) -> None:
        draft = self._draft
        data, self.held = b"".join(self.held[:count]), self.held[count:]
        if not draft.streaming:
            draft.streaming = True
            draft.first_token = time.perf_counter() - draft.started
            await self._out.start_stream(draft.reply_headers())
        if data:
            await self._out.send(data)

    def _take(self, data: bytes) -> tuple[Chunk, bytes]:
        try:
            chunk, data = replies.decode(data)
        except ValueError as error:
            message = f"Upstream's reply is not a completion ({error}). Check --upstream."
            raise failure("bad_output", message) from None
        if chunk.error:
            raise self._refused(200, data, None)
        self._capture.add(chunk)
        return chunk, data

    def _refused(self, status: int, data: bytes, retry_after: str | None) -> DropError:
        error = refusal.parse(status, without_keys(data, self._draft.headers), retry_after)
        return DropError(refusal.reason(error, self._body), error, refused=error.status == 400)

    def _judge(self) -> None:
        capture = self._capture
        if capture.aborted:
            message = "Upstream aborted the reply, as it does for a weight update. Send it again."
            raise failure("aborted", message)
        scores_prompt = flag(self._body, "echo") and self._body.get("max_tokens") == 0
        if capture.is_empty and not scores_prompt:
            raise EmptyReplyError
        if not capture.finished:
            raise failure("bad_output", "Upstream's reply lacks a choice or its finish_reason.")
        if flaw := capture.flaw():
            raise failure(*flaw)


def without_keys(data: bytes, headers: dict[str, str]) -> bytes:
    """Some servers quote the key that they refuse."""
    for name in ("authorization", "x-api-key"):
        key = headers.get(name, "").rpartition(" ")[2]
        if len(key) >= _SHORTEST_KEY:
            data = data.replace(key.encode("latin-1"), b"[key]")
            data = data.replace(dumps(key)[1:-1], b"[key]")
    return data
