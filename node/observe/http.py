"""Serves /metrics on a TCP port, because Prometheus cannot scrape a unix socket.

Each connection carries one request.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

import h11
import trio

from tallynode.config.model import HostPort
from tallynode.node.support.tcp import listen, serve_at_most
from tallynode.wire.admin.status import PROMETHEUS_TEXT

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 32
MAX_REQUEST_BYTES = 8192
CONNECTION_SECS = 10
FRESH_SECS = 0.1  # Anyone who reaches the port may ask, so a page is reused for this long.


async def _read_request(stream: trio.SocketStream, http: h11.Connection) -> h11.Request | None:
    """Return None if the client has left. Raises RemoteProtocolError."""
    bytes_left = MAX_REQUEST_BYTES
    while (event := http.next_event()) is h11.NEED_DATA:
        if not bytes_left:
            raise h11.RemoteProtocolError("too long", HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
        data = await stream.receive_some(bytes_left)
        bytes_left -= len(data)
        http.receive_data(data)
    return event if isinstance(event, h11.Request) else None


def _status(request: h11.Request) -> HTTPStatus:
    if request.target.partition(b"?")[0] != b"/metrics":
        return HTTPStatus.NOT_FOUND
    return HTTPStatus.OK if request.method in (b"GET", b"HEAD") else HTTPStatus.METHOD_NOT_ALLOWED


async def _answer(stream: trio.SocketStream, page: Callable[[], bytes]) -> None:
    http, head_only = h11.Connection(h11.SERVER), False
    try:
        if (request := await _read_request(stream, http)) is None:
            return
        status, head_only = _status(request), request.method == b"HEAD"
    except h11.RemoteProtocolError as error:
        status = HTTPStatus(error.error_status_hint)
    body = page() if status is HTTPStatus.OK else b"This port serves only GET /metrics.\n"
    headers = [
        ("content-type", PROMETHEUS_TEXT if status is HTTPStatus.OK else "text/plain"),
        ("content-length", str(len(body))),
        ("allow", "GET, HEAD"),
        ("connection", "close"),
    ]
    reply = http.send(h11.Response(status_code=status, headers=headers, reason=status.phrase))
    await stream.send_all(reply if head_only else reply + http.send(h11.Data(body)))
    await stream.send_eof()
    # Closing on unread bytes would reset the connection, and the client might lose the reply.
    for _ in range(8):
        if not await stream.receive_some():
            return


async def serve_metrics(
    address: HostPort,
    scrape: Callable[[], bytes],
    *,
    task_status: trio.TaskStatus[HostPort] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve until cancelled. `nursery.start` returns the address that was bound."""
    made_at, latest = -FRESH_SECS, b""

    def page() -> bytes:
        nonlocal made_at, latest
        if not latest or trio.current_time() >= made_at + FRESH_SECS:
            latest, made_at = scrape(), trio.current_time()
        return latest

    async def serve(stream: trio.SocketStream) -> None:
        try:
            with trio.move_on_after(CONNECTION_SECS), suppress(trio.BrokenResourceError):
                await _answer(stream, page)
        except Exception:  # A bug on one connection must not end the daemon.
            log.exception("a metrics connection failed")

    listeners, bound = await listen(address, "metrics.listen")
    task_status.started(bound)
    await serve_at_most(MAX_CONNECTIONS, serve, listeners)
