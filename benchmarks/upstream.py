"""A cheap stand-in for vLLM. A request's `seed` chooses the reply, so all gateways get the same.

python -m benchmarks.upstream MODEL_FOLDER PORT
"""

import asyncio
import contextlib
import gc
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import json

from benchmarks import http1
from benchmarks.model import NAME, WINDOW, Model
from benchmarks.replies import Replies, Request
from tests.support.servers import ROOT, Server, fetch, free_port

_AT_ONCE = {"delay": 0.0, "chunk_gap": 0.0, "after_first_token": 0.0}
_JSON = b"HTTP/1.1 %s\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s"
_STREAM = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n\r\n"
)


def server(model: Model) -> Server:
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.upstream", model.folder, port]
    return Server(command, port, env={"PYTHONPATH": str(ROOT), "RAYON_NUM_THREADS": "1"})


@contextlib.contextmanager
def paced(url: str, **seconds: float) -> Iterator[None]:
    """Set a whole reply's `delay`, a stream's `chunk_gap`, or its pause `after_first_token`."""
    fetch(f"{url}/pace", _AT_ONCE | seconds)
    try:
        yield
    finally:
        fetch(f"{url}/pace", _AT_ONCE)


class _Upstream:
    def __init__(self, model: Model) -> None:
        self._model, self._replies = model, Replies(model)
        self._decoder = json.Decoder(Request)
        self._pace = _AT_ONCE

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        closed = contextlib.suppress(ConnectionError, asyncio.IncompleteReadError)
        with contextlib.closing(writer), closed:
            while True:
                (_, path, _), body = await http1.read_message(reader)
                if path == b"/v1/chat/completions":
                    await self._chat(self._decoder.decode(body), writer)
                else:
                    answer = self._other(path, body)
                    status, data = b"200 OK" if answer else b"404 Not Found", json.encode(answer)
                    writer.write(_JSON % (status, len(data), data))

    async def _chat(self, request: Request, writer: asyncio.StreamWriter) -> None:
        if request.stream:
            writer.write(_STREAM)
            for position, data in enumerate(self._replies.chunks(request)):
                writer.write(http1.chunk(b"data: %s\n\n" % data))
                await writer.drain()
                await asyncio.sleep(self._pace["chunk_gap"])
                if position == 1:
                    await asyncio.sleep(self._pace["after_first_token"])
            writer.write(http1.chunk(b"data: [DONE]\n\n") + http1.chunk(b""))
            return
        clock = asyncio.get_running_loop().time
        due = clock() + self._pace["delay"]
        data = self._replies.whole(request)
        await asyncio.sleep(due - clock())
        writer.write(_JSON % (b"200 OK", len(data), data))

    def _other(self, path: bytes, body: bytes) -> dict[str, Any]:
        match path:
            case b"/health":
                return {"status": "ok"}
            case b"/v1/models":
                card = {"id": NAME, "object": "model", "root": str(self._model.folder)}
                return {"object": "list", "data": [{**card, "max_model_len": WINDOW}]}
            case b"/version":
                return {"version": "0.32.0"}
            case b"/tokenize":
                ids = self._tokenize(json.decode(body))
                return {"count": len(ids), "max_model_len": WINDOW, "tokens": ids}
            case b"/pace":
                self._pace = json.decode(body)
                return self._pace
        return {}

    def _tokenize(self, request: dict[str, Any]) -> list[int]:
        if "prompt" in request:
            return self._model.encode(request["prompt"])
        text = self._model.render(request["messages"], request.get("tools"), prompt=True)
        return self._model.encode(text)


async def _main(folder: str, port: str) -> None:
    upstream = _Upstream(Model(Path(folder)))
    gc.freeze()  # a full collection of transformers' objects would show as a gateway's latency
    options = {"limit": http1.BUFFER, "backlog": 4096}
    listener = await asyncio.start_server(upstream.serve, "127.0.0.1", int(port), **options)
    await listener.serve_forever()


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
