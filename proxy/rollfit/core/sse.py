"""Server-sent events, on bytes: text splitters also split on U+2028, which JSON may hold."""

DONE = b"[DONE]"


def event(data: bytes, name: str | None = None) -> bytes:
    body = b"data: " + data.replace(b"\n", b"\ndata: ") + b"\n\n"
    return body if name is None else b"event: " + name.encode() + b"\n" + body


class Parser:
    """Gives each event's data. However the bytes are split, the events are the same."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        if self._after_cr and chunk.startswith(b"\n"):
            chunk = chunk[1:]
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = chunk.split(b"\n")
        if lines and self._partial:
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial.clear()
        if rest:
            self._partial.append(rest)
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[6:] if line.startswith(b"data: ") else line[5:])
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data.clear()
        return events
