"""Just enough HTTP/1.1 for load and upstream to share one core; a library would cost it twice."""

from asyncio import StreamReader

BUFFER = 1 << 22  # holds the largest body, so that reading never pauses


async def read_message(reader: StreamReader) -> tuple[list[bytes], bytes]:
    """The words of the first line, and the body, of a request or a reply."""
    first, _, headers = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")
    headers = b"\r\n" + headers.lower()
    if length := headers.partition(b"\r\ncontent-length:")[2]:
        return first.split(), await reader.readexactly(int(length.partition(b"\r\n")[0]))
    parts = []
    if b"\r\ntransfer-encoding: chunked" in headers:
        while size := int(await reader.readline(), 16):
            parts.append((await reader.readexactly(size + 2))[:-2])
        await reader.readline()
    return first.split(), b"".join(parts)


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)
