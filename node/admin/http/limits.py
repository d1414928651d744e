"""The limits of an admin connection, which are the same for HTTP/1.1 and HTTP/2."""

import trio

from tallynode.node.admin.http.routing import Problem

MAX_BODY_BYTES = 1 << 20
MAX_HEADER_BYTES = 1 << 16
IDLE_SECS = 60  # The timeout while no request is open.
STALL_SECS = 600  # The timeout for a client that stops sending a request or reading a reply.
CLOSE_SECS = 1
READ_BYTES = 1 << 16

TOO_LARGE = Problem(
    413, "body_too_large", f"a request's body may hold at most {MAX_BODY_BYTES} bytes"
).response()


async def send_and_close(stream: trio.SocketStream, data: bytes) -> None:
    """Send a connection's last bytes, and give the client CLOSE_SECS to close its side."""
    with trio.move_on_after(CLOSE_SECS):
        await stream.send_all(data)
        await stream.send_eof()
        # A client that is still writing would otherwise see a broken pipe instead of our reply.
        async for _ in stream:
            pass
