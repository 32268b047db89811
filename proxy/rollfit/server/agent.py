"""The agent's end of a request, over ASGI."""

import asyncio
from collections.abc import Mapping
from types import TracebackType
from typing import Self

from starlette.types import Receive, Scope, Send

from rollfit.core.errors import HttpError
from rollfit.server.intake import Admission

STALLED = "rollfit.stalled"  # in the scope of a request whose client rollfit has let go
# In the scope too, if the server has it: it takes what to call when the connection is lost.
ON_LOSS = "rollfit.on_loss"


class AsgiAgent:
    """Within a `with` block, an agent that leaves cancels the block, and its upstream request."""

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        headers: Mapping[str, str],
        admission: Admission,
    ) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._headers = headers
        self._admission = admission
        self._watcher: asyncio.Task[None] | None = None
        self.has_left = False
        self.rejection: HttpError | None = None  # of its path or headers, to raise on reading

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> bool:
        if self._watcher:
            self._watcher.cancel()
        elif on_loss := self._scope.get(ON_LOSS):
            on_loss(None)
        # Only our own cancellation ends here. The server's, at shutdown, goes on.
        return kind is asyncio.CancelledError and self.has_left and not self._task.uncancel()

    @property
    def has_stalled(self) -> bool:
        return STALLED in self._scope

    async def read(self) -> bytes:
        if self.rejection:
            raise self.rejection
        data = await self._admission.read(self._receive, self._headers)
        if on_loss := self._scope.get(ON_LOSS):
            on_loss(self._leave)
        else:
            self._watcher = asyncio.create_task(self._watch())
        return data

    async def reply(self, status: int, headers: dict[str, str], body: bytes) -> None:
        sized = {"content-type": "application/json", "content-length": str(len(body))}
        await self._start(status, headers | sized)
        await self.send(body, last=True)

    async def start_stream(self, headers: dict[str, str]) -> None:
        kind = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
        await self._start(200, headers | kind)

    async def send(self, data: bytes, *, last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._leave()

    def _leave(self) -> None:
        self.has_left = True
        self._task.cancel()
