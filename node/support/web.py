"""Serves an ASGI application on a TCP port, for the console, the gateway and the paywall.

Hypercorn speaks HTTP on each connection. This module accepts the connections itself, because in
Hypercorn's own accept loop one malformed request can end the process. `TCPServer` is not part of
Hypercorn's public interface, which is why pyproject.toml limits Hypercorn's version.
"""

import logging
import sys
from collections.abc import AsyncIterator
from typing import NoReturn, cast
from urllib.parse import quote

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ASGIFramework, LifespanState
from starlette.types import ASGIApp, Receive, Scope, Send

from tallynode.node.support.errors import first_error
from tallynode.node.support.tcp import ShareOf, serve_at_most

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 128
# This is generous because a browser also sends the cookies of every other server on this host.
MAX_HEAD_BYTES = 64 << 10
# Many clients show no reply until they have sent everything, so this much is read and dropped.
MAX_DROPPED_BYTES = 64 << 20
IDLE_SECS = 10  # A request's headers must also arrive within this time.
REQUEST_SECS = 30

_DEADLINE = "deadline"  # The key of the connection's cancel scope in a request's ASGI state.


def renew_deadline(scope: Scope, seconds: float = REQUEST_SECS) -> None:
    scope["state"][_DEADLINE].relative_deadline = seconds


async def send_download(
    scope: Scope, send: Send, name: str, size: int, pieces: AsyncIterator[bytes]
) -> None:
    """Send a file that a browser must save, and never show or run.

    An error in the first piece is raised, and nothing has been sent then. A later error ends the
    reply early, which the client can tell from the reply's length.
    """
    piece: bytes | None = await anext(pieces, b"")
    headers = {
        "content-type": "application/octet-stream",
        "content-length": str(size),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}",
        "content-security-policy": "sandbox",
    }
    pairs = [(header.encode(), value.encode()) for header, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": pairs})
    while piece is not None:
        renew_deadline(scope)
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        try:
            piece = await anext(pieces, None)
        except Exception as error:  # noqa: BLE001 - The status has been sent already.
            log.warning("a download ended early: %r", str(error))
            return
    await send({"type": "http.response.body"})


async def read_body(receive: Receive, limit: int) -> bytes | None:
    """Return the body, or None if the client has left. A long body is cut to `limit` + 1 bytes."""
    body, size = bytearray(), 0
    while (message := await receive())["type"] == "http.request":
        size += len(message["body"])
        body += message["body"][: limit + 1 - len(body)]
        if not message["more_body"] or size > MAX_DROPPED_BYTES:
            return bytes(body)
    return None


def _settings() -> Config:
    config = Config()
    config.accesslog = None  # A path may hold a sign-in token, which must not be logged.
    config.errorlog = log
    config.include_server_header = False
    config.h11_max_incomplete_size = MAX_HEAD_BYTES
    config.keep_alive_timeout = IDLE_SECS
    config.keep_alive_max_requests = sys.maxsize
    config.h2_max_concurrent_streams = 1  # One stream is enough to say that HTTP/2 is not served.
    return config


class _Connection(TCPServer):
    async def _read_data(self) -> None:
        await super()._read_data()
        # Otherwise a client that has left would count against the limit until its deadline.
        self.state[_DEADLINE].cancel()


async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    """Hypercorn shields its writes, so a client that stops reading could outlast any deadline."""
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()


async def serve_http(
    listeners: list[trio.SocketListener],
    app: ASGIApp,
    name: str,
    max_connections: int = MAX_CONNECTIONS,
    share_of: ShareOf | None = None,
) -> NoReturn:
    """A connection ends after REQUEST_SECS, unless `app` calls `renew_deadline` for it."""
    wrapped, config = ASGIWrapper(cast(ASGIFramework, app)), _settings()

    async def serve(stream: trio.SocketStream) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.cancel_scope.relative_deadline = REQUEST_SECS
                nursery.start_soon(_close_when_cancelled, stream)
                state = LifespanState({_DEADLINE: nursery.cancel_scope})
                # Hypercorn accepts a plain stream too, although its annotation says SSLStream.
                plain = cast("trio.SSLStream[trio.SocketStream]", stream)
                await _Connection(wrapped, config, WorkerContext(None), state, plain).run()
                nursery.cancel_scope.cancel()
        except* Exception as group:  # noqa: BLE001
            # A fault on one connection must not end the process. Only the type of the error is
            # logged, because its text may quote the request, and the request may hold a token.
            log.warning("a %s connection ended with %s", name, type(first_error(group)).__name__)

    await serve_at_most(max_connections, serve, listeners, share_of)
