"""One HTTP/2 connection: a reader, a writer, and a task for each request.

Only the writer sends on the socket, so cancelling a request cannot leave a frame half sent.
"""

import logging
import math
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import trio
from attrs import Factory, define
from h2 import events
from h2.config import H2Configuration
from h2.connection import ConnectionState, H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError, StreamClosedError
from h2.settings import SettingCodes, Settings

from tallynode.node.admin.http import limits
from tallynode.node.admin.http.access import AccessLevel
from tallynode.node.admin.http.http1 import last_response, serve_http1
from tallynode.node.admin.http.routing import Problem, Response, Router

log = logging.getLogger(__name__)

# Fixed by HTTP/2.
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

# Chosen by us.
MAX_STREAMS = 256
MAX_HANDLERS = 2 * MAX_STREAMS  # The handler of a reset stream may take a while to unwind.
# Replies are not queued in the outbox, so only a client that never reads can fill the outbox.
MAX_OUTBOX_BYTES = 1 << 21
FIRST_BYTES_SECS = 0.1  # A client that is refused has this long to show its version of HTTP.
# The window and the frames are larger than HTTP/2's defaults, so that attachments upload quickly.
WINDOW_BYTES = 1 << 21
FRAME_BYTES = 1 << 18
WRITE_BYTES = 1 << 18

# Every header that we send is our own, so checking them again would only cost time.
_CONFIG = H2Configuration(
    client_side=False, validate_outbound_headers=False, normalize_outbound_headers=False
)


def _settings(max_streams: int) -> Settings:
    values = {
        SettingCodes.MAX_CONCURRENT_STREAMS: max_streams,
        SettingCodes.MAX_HEADER_LIST_SIZE: limits.MAX_HEADER_BYTES,
        SettingCodes.INITIAL_WINDOW_SIZE: WINDOW_BYTES,
        SettingCodes.MAX_FRAME_SIZE: FRAME_BYTES,
    }
    return Settings(client=False, initial_values=values)


def _open_h2() -> H2Connection:
    h2 = H2Connection(_CONFIG)
    h2.local_settings = _settings(MAX_STREAMS)
    h2.initiate_connection()
    h2.increment_flow_control_window(WINDOW_BYTES)
    h2.max_inbound_frame_size = FRAME_BYTES
    # h2 closes the whole connection when a client opens one stream too many. The client has been
    # told the real limit, and h2 is given a higher one, so that we can refuse just that stream.
    h2.local_settings = _settings(8 * MAX_STREAMS)
    return h2


@define(eq=False)
class _Request:
    stream_id: int
    method: str
    target: bytes
    body: bytearray = Factory(bytearray)
    scope: trio.CancelScope = Factory(trio.CancelScope)
    response: Response | None = None
    # The rest of the response's body. It is None until the headers have been framed.
    unsent: memoryview | None = None
    # A streaming reply has this event, which is set when its current chunk has all been framed.
    framed: trio.Event | None = None


class _Connection:
    def __init__(
        self, stream: trio.SocketStream, router: Router, access: AccessLevel, nursery: trio.Nursery
    ) -> None:
        self._access = access
        self._stream = stream
        self._router = router
        self._nursery = nursery
        self._h2 = _open_h2()
        self._requests: dict[int, _Request] = {}
        self._replying: deque[_Request] = deque()
        self._handlers = 0
        self._outbox = bytearray()
        self._wake = trio.Event()

    def closing_bytes(self) -> bytes:
        """Return what is left to send, which ends with a GOAWAY frame."""
        if self._h2.state_machine.state is not ConnectionState.CLOSED:
            self._h2.close_connection()
        return bytes(self._outbox) + self._h2.data_to_send()

    async def read(self, data: bytes) -> None:
        """Process `data` and all that follows it. Return when the connection is over."""
        while data:
            try:
                received = self._h2.receive_data(data)
            except ProtocolError as error:
                log.debug("an admin client broke the protocol: %r", error)
                return
            if any(isinstance(event, events.ConnectionTerminated) for event in received):
                return
            for event in received:
                self._on_event(event)
            self._outbox += self._h2.data_to_send()
            if len(self._outbox) > MAX_OUTBOX_BYTES:
                return
            self._set_deadline()
            if self._outbox or self._replying:
                self._wake.set()
            data = await self._stream.receive_some(limits.READ_BYTES)

    async def write(self) -> None:
        while True:
            self._frame_replies()
            self._outbox += self._h2.data_to_send()
            self._set_deadline()
            if self._outbox:
                # Unlike send_all, a cancelled send has sent nothing, so the outbox stays exact.
                sent = await self._stream.socket.send(self._outbox)
                del self._outbox[:sent]
            else:
                self._wake = trio.Event()
                await self._wake.wait()

    def _set_deadline(self) -> None:
        if self._handlers:
            timeout = math.inf  # A purchase may take hours.
        elif self._requests or self._outbox:
            timeout = limits.STALL_SECS
        else:
            timeout = limits.IDLE_SECS
        self._nursery.cancel_scope.deadline = trio.current_time() + timeout

    def _on_event(self, event: events.Event) -> None:
        match event:
            case events.RequestReceived():
                self._on_request(event)
            case events.DataReceived():
                self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                request = self._requests.get(event.stream_id)
                if request and not request.response:
                    request.body += event.data
                    if len(request.body) > limits.MAX_BODY_BYTES:
                        self._reply(request, limits.TOO_LARGE)
            case events.StreamEnded():
                request = self._requests.get(event.stream_id)
                if request and not request.response:
                    self._handlers += 1
                    self._nursery.start_soon(self._handle, request)
            case events.StreamReset():
                self._drop(event.stream_id)

    def _drop(self, stream_id: int) -> None:
        if request := self._requests.pop(stream_id, None):
            request.scope.cancel()
            with suppress(ValueError):
                self._replying.remove(request)

    def _on_request(self, event: events.RequestReceived) -> None:
        if len(self._requests) >= MAX_STREAMS or self._handlers >= MAX_HANDLERS:
            with suppress(StreamClosedError):  # The client may have reset it already.
                self._h2.reset_stream(event.stream_id, ErrorCodes.REFUSED_STREAM)
            return
        headers = dict(event.headers)
        method = headers[b":method"].decode("latin-1")
        target = headers.get(b":path", b"")  # A CONNECT request has no path.
        self._requests[event.stream_id] = _Request(event.stream_id, method, target)

    async def _handle(self, request: _Request) -> None:
        with request.scope:
            await trio.lowlevel.checkpoint_if_cancelled()
            response = await self._router.respond(
                request.method, request.target, bytes(request.body), self._access
            )
            if not request.scope.cancel_called:
                if response.chunks is None:
                    self._reply(request, response)
                else:
                    await self._send_stream(request, response, response.chunks)
        self._handlers -= 1
        self._set_deadline()

    async def _send_stream(
        self, request: _Request, response: Response, chunks: AsyncGenerator[bytes, None]
    ) -> None:
        """Ask for a chunk only when the previous one is framed, so that chunks do not pile up."""
        headers = [(":status", str(response.status)), ("content-type", response.content_type)]
        self._h2.send_headers(request.stream_id, headers)
        async with aclosing(chunks):
            async for chunk in chunks:
                await trio.lowlevel.checkpoint_if_cancelled()  # The stream may have been reset.
                request.unsent, request.framed = memoryview(chunk), trio.Event()
                self._reply(request, response)
                with trio.move_on_after(limits.STALL_SECS) as stall:
                    await request.framed.wait()
                if stall.cancelled_caught:
                    break
        await trio.lowlevel.checkpoint_if_cancelled()
        if request.unsent:
            self._h2.reset_stream(request.stream_id, ErrorCodes.CANCEL)
        else:
            self._h2.end_stream(request.stream_id)
        self._drop(request.stream_id)
        self._wake.set()

    def _reply(self, request: _Request, response: Response) -> None:
        request.body.clear()
        request.response = response
        self._replying.append(request)
        self._wake.set()

    def _frame_replies(self) -> None:
        """Frame up to about WRITE_BYTES, taking the replies in turn as flow control allows."""
        framed, blocked = len(self._outbox), 0
        while blocked < len(self._replying) and framed < WRITE_BYTES:
            request = self._replying.popleft()
            size = self._frame_next(request)
            framed += size
            if request.unsent:
                self._replying.append(request)
                blocked = 0 if size else blocked + 1
            elif request.framed is not None:
                request.framed.set()
            else:
                del self._requests[request.stream_id]

    def _frame_next(self, request: _Request) -> int:
        h2, stream_id, response = self._h2, request.stream_id, request.response
        if request.unsent is None and response:
            request.unsent = memoryview(b"" if request.method == "HEAD" else response.body)
            headers = [
                (":status", str(response.status)),
                ("content-type", response.content_type),
                ("content-length", str(len(response.body))),
                *response.headers,
            ]
            h2.send_headers(stream_id, headers, end_stream=not request.unsent)
        if not request.unsent:
            return 0
        room = min(h2.local_flow_control_window(stream_id), h2.max_outbound_frame_size, WRITE_BYTES)
        if room <= 0:
            return 0
        chunk, request.unsent = request.unsent[:room], request.unsent[room:]
        last = not request.unsent and request.framed is None
        h2.send_data(stream_id, bytes(chunk), end_stream=last)
        return len(chunk)


async def serve_connection(stream: trio.SocketStream, router: Router, access: AccessLevel) -> None:
    """Answer requests until the client leaves, breaks the protocol or times out.

    Handlers that are still running then are cancelled. A client that does not begin with the
    preface of HTTP/2 is served HTTP/1.1.
    """
    data = b""
    with trio.move_on_after(limits.IDLE_SECS):
        while len(data) < len(PREFACE) and PREFACE.startswith(data):
            if not (more := await stream.receive_some(limits.READ_BYTES)):
                return
            data += more
    if not data.startswith(PREFACE):
        if data:
            await serve_http1(stream, router, access, data)
        return
    async with trio.open_nursery() as nursery:
        connection = _Connection(stream, router, access, nursery)
        nursery.start_soon(connection.write)
        await connection.read(data)
        nursery.cancel_scope.cancel()
    await limits.send_and_close(stream, connection.closing_bytes())


async def reject_connection(stream: trio.SocketStream, reason: str) -> None:
    """Tell a client that none of its requests will be processed."""
    data = b""
    with trio.move_on_after(FIRST_BYTES_SECS):
        data = await stream.receive_some(limits.READ_BYTES)
    if PREFACE.startswith(data[: len(PREFACE)]):
        h2 = _open_h2()
        h2.close_connection(ErrorCodes.ENHANCE_YOUR_CALM, reason.encode())
        reply = h2.data_to_send()
    else:
        reply = last_response(Problem(503, "daemon_busy", reason).response())
    # Do not wait for the client to close, because that would keep the file descriptor in use.
    with trio.move_on_after(limits.CLOSE_SECS):
        await stream.send_all(reply)
