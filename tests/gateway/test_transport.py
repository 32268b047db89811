"""The way to upstream, against a server that writes any bytes that a test gives it."""

import asyncio
import contextlib
import errno
import socket
import ssl
import subprocess

import httpx
import pytest

from rollfit.upstream import transport
from rollfit.upstream.answers import ConnectionLostError, UnreachableError, UpstreamError
from rollfit.upstream.client import Upstream
from tests.support.servers import free_port

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n"
CLOSE = None


@contextlib.asynccontextmanager
async def upstream_of(serve, url="http://127.0.0.1", tls=None):
    with contextlib.closing(await asyncio.start_server(serve, "127.0.0.1", ssl=tls)) as server:
        upstream = Upstream([f"{url}:{server.sockets[0].getsockname()[1]}"], None)
        try:
            yield upstream, *upstream.replicas.all
        finally:
            await upstream.close()


@contextlib.asynccontextmanager
async def scripted(*answer, **options):
    """Gives a function that sends one request, and the heads that came on each connection."""
    seen = []

    async def serve(reader, writer):
        seen.append(heads := [])
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
            while True:
                heads.append(await reader.readuntil(b"{}"))
                for piece in answer:
                    if piece is CLOSE:
                        return
                    writer.write(piece)
                    await asyncio.sleep(0.01)

    async def post(headers=None):
        async with upstream.open(replica, "/v1/a%20b", b"{}", headers or {}, fresh=False) as reply:
            found = await reply.read()
        await asyncio.sleep(0.1)  # for whatever the server does next
        return found

    async with upstream_of(serve, **options) as (upstream, replica):
        yield post, seen


def twice(*answer, **options):
    """The bodies of two requests, and the number of connections that they took."""

    async def run():
        async with scripted(*answer, **options) as (post, seen):
            return [(await post()).data, (await post()).data], len(seen)

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("answer", "connections_taken"),
    [
        ([OK], 1),
        ([OK[:5], OK[5:30], OK[30:-1], OK[-1:]], 1),
        ([CHUNKED, b"0\r\n\r\n"], 1),
        ([b"HTTP/1.1 100 Continue\r\n\r\n", OK], 1),
        ([OK, CLOSE], 2),
        ([OK.replace(b"OK\r\n", b"OK\r\nConnection: close\r\n")], 2),
        ([b"HTTP/1.0 200 OK\r\n\r\no", b"k", CLOSE], 2),
        ([b"HTTP/1.1 200 OK\r\ntransfer-encoding: identity\r\n\r\nok", CLOSE], 2),
        ([OK, b"HTTP/1.1 408 Timeout\r\ncontent-length: 2\r\n\r\nno", CLOSE], 2),
        ([OK + OK.replace(b"\nok", b"\nno")], 2),
    ],
)
def test_each_request_gets_its_own_answer_and_only_a_sound_connection_is_used_again(
    answer, connections_taken
):
    assert twice(*answer) == ([b"ok", b"ok"], connections_taken)


def test_a_body_far_larger_than_the_buffer_comes_whole():
    body = bytes(range(256)) * 40_000
    head = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(body)
    assert twice(head + body) == ([body, body], 1)


def test_an_idle_connection_is_given_up_before_the_server_would(monkeypatch):
    monkeypatch.setattr(transport, "_IDLE_SECONDS", 0.05)
    assert twice(OK)[1] == 2


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        ([CLOSE], ConnectionLostError, "closed the connection"),
        ([b"SSH-2.0\r\n"], ConnectionLostError, "closed the connection"),
        ([OK[:-1], CLOSE], UpstreamError, "broke off"),
        ([CHUNKED, CLOSE], UpstreamError, "broke off"),
        ([CHUNKED, b"no size\r\n"], UpstreamError, "broke off"),
        ([OK.replace(b"OK\r\n", b"OK\r\ncontent-encoding: gzip\r\n")], UpstreamError, "broke off"),
    ],
)
def test_half_an_answer_is_never_taken_for_a_whole_one(answer, kind, words):
    with pytest.raises(kind, match=words):
        twice(*answer)


def test_a_request_is_whole_and_no_header_can_add_a_line():
    async def run():
        async with scripted(OK) as (post, seen):
            await post({"authorization": "Bearer k"})
            with pytest.raises(UpstreamError, match="line break") as caught:
                await post({"authorization": "Bearer secret\r\nx: y"})
            return seen, str(caught.value)

    ((head,),), message = asyncio.run(run())
    first, *lines = head.split(b"\r\n")
    assert first == b"POST /v1/a%20b HTTP/1.1"
    assert {b"authorization: Bearer k", b"content-type: application/json"} < set(lines)
    assert head.endswith(b"\r\n\r\n{}")
    assert "secret" not in message


def test_no_cookie_and_no_proxy_from_the_environment_is_used(monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")

    async def run():
        answer = OK.replace(b"OK\r\n", b"OK\r\nset-cookie: session=1\r\n")
        async with scripted(answer, url="http://localhost") as (post, seen):
            await post()
            await post()
            return seen

    ((first, second),) = asyncio.run(run())
    assert first == second


@pytest.mark.parametrize("body", [None, b"{}"])
def test_a_request_whose_connection_breaks_is_not_sent_again(body):
    requests = []

    async def hang_up(reader, writer):
        requests.append(await reader.readuntil(b"\r\n\r\n"))
        writer.close()

    async def run():
        async with (
            upstream_of(hang_up) as (upstream, replica),
            upstream.open(replica, "/", body, {}, fresh=False),
        ):
            pass

    with pytest.raises(ConnectionLostError):
        asyncio.run(run())
    assert len(requests) == 1


def test_a_lingering_stream_gathers_its_pieces_on_a_socket_that_is_kept_alive(monkeypatch):
    make, sockets = transport._keepalive_socket, []

    def make_and_keep(address):
        sockets.append(make(address))
        return sockets[-1]

    monkeypatch.setattr(transport, "_keepalive_socket", make_and_keep)

    async def run():
        writers = []

        async def begin(reader, writer):
            writers.append(writer)
            writer.write(CHUNKED)

        async with (
            upstream_of(begin) as (upstream, replica),
            upstream.open(replica, "/", b"{}", {}, fresh=False) as response,
        ):
            (sock,) = sockets
            assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            pieces = response.pieces()
            assert await anext(pieces) == b"ok"
            writers[0].write(b"1\r\na\r\n1\r\nb\r\n")
            await response.linger(0.05)
            assert sock.recv(1, socket.MSG_PEEK) == b"1"  # nothing has read it yet
            assert await anext(pieces) == b"ab"
            writers[0].close()

    asyncio.run(run())


def test_a_burst_shares_a_look_up_that_fails_and_an_address_needs_none(monkeypatch):
    names = []

    async def look_up(loop, host, *arguments, **options):
        names.append(host)
        await asyncio.sleep(0.05)
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure")

    async def burst():
        async with scripted(OK, url="http://localhost") as (post, _):
            return await asyncio.gather(*(post() for _ in range(8)), return_exceptions=True)

    monkeypatch.setattr(asyncio.BaseEventLoop, "getaddrinfo", look_up)
    assert twice(OK) == ([b"ok", b"ok"], 1)
    assert set(map(type, asyncio.run(burst()))) == {UnreachableError}
    assert names == ["localhost"]


def test_a_server_that_closes_during_the_handshake_never_saw_the_request():
    async def hang_up(reader, writer):
        await reader.read(1 << 16)
        writer.close()

    async def run():
        async with upstream_of(hang_up, url="https://127.0.0.1") as (upstream, replica):
            await upstream.ask(replica, "/v1/models", None, {})

    with pytest.raises(UnreachableError):
        asyncio.run(run())


def test_https_needs_a_trusted_certificate_for_the_name(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost"
    command += " -addext subjectAltName=DNS:localhost"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)
    with pytest.raises(UnreachableError, match="SSLCertVerificationError"):
        twice(OK, url="https://localhost", tls=tls)

    trusting = ssl.create_default_context(cafile=certificate)
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", trusting)
    assert twice(OK, url="https://localhost", tls=tls) == ([b"ok", b"ok"], 1)
    with pytest.raises(UnreachableError, match="SSLCertVerificationError"):
        twice(OK, url="https://127.0.0.1", tls=tls)


def test_a_restart_is_seen_by_a_call_that_was_waiting_to_connect_at_the_last_refusal():
    async def main():
        its_turn = asyncio.Event()

        async def server(request):
            if request.url.path == "/refused":
                raise httpx.ConnectError("") from OSError(errno.ECONNREFUSED, "Refused")
            if request.url.path == "/waits":
                await its_turn.wait()
            return httpx.Response(200, stream=httpx.ByteStream(b""))

        upstream = Upstream(["http://replica"], httpx.MockTransport(server))
        (replica,) = upstream.replicas.all
        replica.is_watched = True
        for path in "/answered", "/refused":
            await upstream.get(replica, path, {})
        waiting = asyncio.create_task(upstream.get(replica, "/waits", {}))
        await asyncio.sleep(0.01)
        await upstream.get(replica, "/refused", {})
        its_turn.set()
        await waiting
        return replica.has_restarted

    assert asyncio.run(main())
