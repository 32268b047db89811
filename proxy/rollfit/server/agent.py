"""The agent's end of a request, over ASGI."""

import asyncio
from collections.abc import Mapping
from types import TracebackType
from typing import Self

from starlette.types import Receive, Scope, Send

from rollfit.core.errors import HttpError
from rollfit.server.intake import Admission
from rollfit.server.stalls import ON_LOSS, STALLED


class AsgiAgent:
    """If the agent leaves, the `with` block is cancelled, and with it the request to upstream."""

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
        self.has_left = False
        # An error in its path or headers. It is raised by `read`, so that the call gets a record.
        self.rejection: HttpError | None = None

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> bool:
        self._scope[ON_LOSS](None)
        # The cancellation by `_leave` ends here. One by the server, at shutdown, must go on.
        return kind is asyncio.CancelledError and self.has_left and not self._task.uncancel()

    @property
    def has_stalled(self) -> bool:
        return STALLED in self._scope

    async def read(self) -> bytes:
        if self.rejection:
            raise self.rejection
        data = await self._admission.read(self._receive, self._headers)
        self._scope[ON_LOSS](self._leave)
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

    def _leave(self) -> None:
        self.has_left = True
        self._task.cancel()
