"""Listens on a TCP port, and limits the number of its connections."""

from collections.abc import Awaitable, Callable
from typing import NoReturn

import trio

from tallynode.config.model import HostPort
from tallynode.node.support.errors import Refused


async def listen(address: HostPort, setting: str) -> tuple[list[trio.SocketListener], HostPort]:
    """Return the listeners and their bound address. An error names `setting` as the source."""
    try:
        listeners = await trio.open_tcp_listeners(address.port, host=address.host)
    except OSError as error:
        message = f"cannot listen on {address} ({setting}): {error.strerror or error}"
        raise Refused("cannot_listen", message) from None
    return listeners, HostPort(*listeners[0].socket.getsockname()[:2])


async def serve_at_most(
    limit: int,
    serve: Callable[[trio.SocketStream], Awaitable[None]],
    listeners: list[trio.SocketListener],
) -> NoReturn:
    """Serve until cancelled. A connection past the limit is closed at once."""
    connections = 0

    async def count(stream: trio.SocketStream) -> None:
        nonlocal connections
        if connections >= limit:
            return
        connections += 1
        try:
            await serve(stream)
        finally:
            connections -= 1

    await trio.serve_listeners(count, listeners)
