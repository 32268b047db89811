"""Read request bodies in bounded memory."""

from collections.abc import Mapping

from starlette.types import Receive

from rollfit.core.errors import HttpError

_BODIES_AT_ONCE = 16  # of the largest size: 1 GiB by default


class Intake:
    """The limits on all requests in flight together, and how much of them is in use."""

    def __init__(self, max_body_bytes: int, max_in_flight: int) -> None:
        self.max_body_bytes = max_body_bytes
        self.max_in_flight = max_in_flight
        self.requests = 0
        self.bytes = 0


class Admission:
    """One request's share of those limits, which it gives back when its `with` block ends."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._bytes = 0

    def __enter__(self) -> "Admission":
        self._intake.requests += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._intake.requests -= 1
        self._intake.bytes -= self._bytes

    async def read(self, receive: Receive, headers: Mapping[str, str]) -> bytes:
        """Raises HttpError as soon as a limit is passed, or the client leaves."""
        intake = self._intake
        if intake.requests > intake.max_in_flight:
            message = f"Over {intake.max_in_flight} calls are in flight. Raise --max-in-flight"
            raise HttpError(429, f"{message}, or add a sidecar.", retry_after="1")
        if headers.get("content-encoding", "identity") != "identity":
            raise HttpError(415, "The body is compressed. Send it as plain JSON.")
        declared = headers.get("content-length", "")
        self._check_size(int(declared) if declared.isdecimal() else 0)
        chunks = []
        while True:
            message_in = await receive()
            if message_in["type"] == "http.disconnect":
                raise HttpError(499, "The client left while it was sending its request.")
            chunks.append(chunk := message_in.get("body", b""))
            self._bytes += len(chunk)
            intake.bytes += len(chunk)
            self._check_size(self._bytes)
            if not message_in.get("more_body"):
                return b"".join(chunks)

    def _check_size(self, size: int) -> None:
        most = self._intake.max_body_bytes
        if size > most:
            remedy = "Raise --max-body-bytes, or leave old images out of the history."
            raise HttpError(413, f"The body is over {most} bytes. {remedy}")
        if self._intake.bytes > max(most * _BODIES_AT_ONCE, 1 << 30):
            message = "The bodies of the calls in flight fill their memory. Raise --max-body-bytes"
            raise HttpError(429, f"{message}, or add a sidecar.", retry_after="1")
