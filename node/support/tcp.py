"""Listens on a TCP port, and limits the number of its connections."""

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import NoReturn

import trio

from tallynode.config.model import HostPort
from tallynode.node.support.errors import Refused

# Takes an IP address, and returns the name of its client and that client's limit on connections.
ShareOf = Callable[[str], tuple[str, int]]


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
    share_of: ShareOf | None = None,
) -> NoReturn:
    """Serve until cancelled. A connection past the limit, or its client's, is closed at once."""
    connections: Counter[str] = Counter()

    async def count(stream: trio.SocketStream) -> None:
        try:
            client, share = share_of(stream.socket.getpeername()[0]) if share_of else ("", limit)
        except OSError:  # The client has left already.
            return
        if connections.total() >= limit or connections[client] >= share:
            return
        connections[client] += 1
        try:
            await serve(stream)
        finally:
            connections[client] -= 1
            if not connections[client]:
                del connections[client]

    await trio.serve_listeners(count, listeners)
