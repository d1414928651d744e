"""One HTTP/1.1 connection, for clients that have no HTTP/2. Requests are answered in turn."""

from contextlib import aclosing
from http import HTTPStatus

import h11
import trio

from tallynode.node.admin.http import limits
from tallynode.node.admin.http.access import AccessLevel
from tallynode.node.admin.http.routing import Problem, Response, Router


class _Connection:
    def __init__(self, stream: trio.SocketStream, router: Router, access: AccessLevel) -> None:
        self._stream = stream
        self._router = router
        self._access = access
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=limits.MAX_HEADER_BYTES)

    async def serve(self, data: bytes) -> None:
        """Process `data` and all that follows. Raises TooSlowError if the client stalls."""
        self._http.receive_data(data)
        try:
            while await self._answer_one() and self._http.our_state is h11.DONE:
                self._http.start_next_cycle()
        except h11.RemoteProtocolError as error:
            detail = f"the request is not valid HTTP/1.1: {error}"
            await self._refuse(Problem(error.error_status_hint, "bad_request", detail).response())

    async def _answer_one(self) -> bool:
        """Answer the next request, and return whether the client may send another."""
        with trio.fail_after(limits.IDLE_SECS):
            request = await self._next_event()
        if not isinstance(request, h11.Request):
            return False
        with trio.fail_after(limits.STALL_SECS):
            body = await self._read_body()
        if body is None:
            await self._refuse(limits.TOO_LARGE)
            return False
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._cancel_on_hang_up, nursery.cancel_scope)
            method = request.method.decode()
            response = await self._router.respond(method, request.target, body, self._access)
            await self._send_response(response, head_only=method == "HEAD")
            nursery.cancel_scope.cancel()
        return True

    async def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._stream.receive_some(limits.READ_BYTES))
        return event

    async def _read_body(self) -> bytes | None:
        """Return the request's body, or None if the body is over the limit."""
        if self._http.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while isinstance(event := await self._next_event(), h11.Data):
            body += event.data
            if len(body) > limits.MAX_BODY_BYTES:
                return None
        return bytes(body)

    async def _cancel_on_hang_up(self, scope: trio.CancelScope) -> None:
        """Read ahead while a handler runs, because only a read shows that the client has left."""
        while len(self._http.trailing_data[0]) < limits.MAX_BODY_BYTES:
            if not (data := await self._stream.receive_some(limits.READ_BYTES)):
                break
            self._http.receive_data(data)
        # A client such as `nc` closes only its sending side, and still reads the reply. Sending
        # no bytes fails only once the client has closed both sides.
        while True:
            try:
                await self._stream.socket.send(b"")
            except OSError:
                scope.cancel()
            await trio.sleep(limits.CLOSE_SECS)

    async def _send(self, *events: h11.Event) -> None:
        if data := b"".join(self._http.send(event) or b"" for event in events):
            with trio.fail_after(limits.STALL_SECS):
                await self._stream.send_all(data)

    async def _send_response(self, response: Response, *, head_only: bool) -> None:
        if response.chunks is None:
            body = [] if head_only else [h11.Data(response.body)]
            await self._send(_head(response), *body, h11.EndOfMessage())
            return
        unsent_head = [_head(response)]
        async with aclosing(response.chunks) as chunks:
            # The headers wait for the first chunk, which must be asked for before any other task
            # runs. Otherwise the stream could miss a change.
            async for chunk in chunks:
                await self._send(*unsent_head, h11.Data(chunk))
                unsent_head = []
        await self._send(*unsent_head, h11.EndOfMessage())

    async def _refuse(self, response: Response) -> None:
        await limits.send_and_close(self._stream, last_response(response))


def _head(response: Response, *more: tuple[str, str]) -> h11.Response:
    headers = [("content-type", response.content_type), *response.headers, *more]
    if response.chunks is None:
        headers.append(("content-length", str(len(response.body))))
    reason = HTTPStatus(response.status).phrase
    return h11.Response(status_code=response.status, headers=headers, reason=reason)


def last_response(response: Response) -> bytes:
    """Encode a response after which the connection is closed."""
    head = h11.Connection(h11.SERVER).send(_head(response, ("connection", "close")))
    return head + response.body


async def serve_http1(
    stream: trio.SocketStream, router: Router, access: AccessLevel, data: bytes
) -> None:
    """Answer requests until the client leaves or stalls. `data` is what has been read so far."""
    try:
        await _Connection(stream, router, access).serve(data)
    except* trio.TooSlowError:
        pass
