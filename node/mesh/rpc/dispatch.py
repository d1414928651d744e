"""Serving calls: which are let in, and the tasks that run them under their deadlines."""

import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable

import trio
from attrs import define, frozen

from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.connection import Connection
from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.rpc import fragments, frames
from tallynode.wire.rpc.frames import Headers, RequestFrame, Response, reply_hash
from tallynode.wire.transport.budget import Budget
from tallynode.wire.transport.native.layout import MAX_MESSAGE_BYTES
from tallynode.wire.transport.packet import MAX_EVENT_BYTES, Dropped
from tallynode.wire.trust import Trust

log = logging.getLogger(__name__)

# Fixed by Net.
CLOCK_SKEW_SECS = 10.0

# Ours.
MAX_HANDLER_SECS = 300.0
MAX_HANDLERS_PER_PEER = 2048
MAX_HANDLERS = 8192
MAX_REQUEST_BYTES_PER_PEER = 32 << 20
MAX_REQUEST_BYTES = 128 << 20
# A peer may have this much being served whatever others have.
RESERVED_HANDLERS = 4
RESERVED_REQUEST_BYTES = 32 << 10
CALLS_PER_SEC = 30_000
CALL_BURST = 10_000
REMEMBERED_CANCELS = 1024
MAX_IDLE_WORKERS = 16
SWEEP_SECS = 0.5  # One look at all deadlines is cheaper than a timer for each.
FORGET_CALLERS_SECS = 10.0

_BUSY = Response(frames.BACKPRESSURE, b"too many calls at once")
_TOO_FAST = Response(frames.BACKPRESSURE, b"too many calls a second")
_TOO_LARGE = Response(frames.BAD_REQUEST, b"the request is too large for this service")
_CANCELLED = Response(frames.CANCELLED, b"the caller cancelled")
_LATE = Response(frames.TIMEOUT, b"the deadline has passed; are both clocks right?")
_FAILED = Response(frames.INTERNAL, b"the handler failed")
_NO_ROOM = Response(frames.INTERNAL, b"too many responses are waiting to be sent")


@frozen
class Request:
    peer: int  # The link's node id.
    entity: bytes | None  # From the peer's verified announcement, if it has sent one.
    body: bytes
    headers: Headers
    trust: Trust = Trust.CLAIMED  # Of the session that carried it.
    host: str | None = None  # The IP address that it came from; None through a relay.


Handler = Callable[[Request], Awaitable[Response]]
_CallKey = tuple[int, int]  # Session id and call id.


@define
class _Caller:
    """One peer's share."""

    handlers: Budget
    request_bytes: Budget

    def take(self, size: int) -> bool:
        if not self.handlers.take(1):
            return False
        if self.request_bytes.take(size):
            return True
        self.handlers.give_back(1)
        return False

    def give_back(self, size: int) -> None:
        self.handlers.give_back(1)
        self.request_bytes.give_back(size)


@define
class _Call:
    connection: Connection
    frame: RequestFrame
    request: Request
    caller: _Caller
    size: int
    deadline: float
    stopped: Response | None = None
    scope: trio.CancelScope | None = None  # Its worker's, once it runs.

    def stop(self, response: Response) -> None:
        self.stopped = response
        if self.scope is not None:
            self.scope.cancel()


class Dispatcher:
    """Starting a task costs more than most handlers do, so a worker serves call after call.

    No call waits for another: while any is queued, a worker is on its way to the queue.
    """

    def __init__(self, context: MeshContext) -> None:
        self.handlers: dict[str, Handler] = {}
        self._context = context
        self._calls: dict[_CallKey, _Call] = {}
        self._cancelled: dict[_CallKey, None] = {}  # A cancel can overtake its request.
        self._callers: dict[int, _Caller] = {}
        self._forget_at = -math.inf
        self._call_rate = RateLimiter(CALLS_PER_SEC, CALL_BURST)
        self._all_handlers = Budget(MAX_HANDLERS)
        self._all_request_bytes = Budget(MAX_REQUEST_BYTES)
        self._queue: deque[_Call] = deque()
        self._idle = trio.lowlevel.ParkingLot()
        self._summoned = 0
        self._sweeping = False

    def request(
        self,
        connection: Connection,
        frame: RequestFrame,
        entity: bytes | None,
        nursery: trio.Nursery,
        now: float,
    ) -> None:
        key = (connection.session.id, frame.call_id)
        if key in self._calls:
            raise Dropped("dropped_repeated_call")
        seconds = MAX_HANDLER_SECS
        if frame.deadline_ns:
            relative = connection.session.native and frame.flags & frames.TIME_LEFT
            left = (frame.deadline_ns - (0 if relative else self._context.now_ns())) / 1e9
            seconds = min(seconds, left + CLOCK_SKEW_SECS)
        peer = connection.node_id
        caller = self._callers.get(peer) or self._new_caller(peer, now)
        size = len(frame.body)
        for _, value in frame.headers:
            size += len(value)
        if not self._call_rate.allows(now, peer):
            refusal, counter = _TOO_FAST, "refused_call_rate"
        elif frame.service not in self.handlers:
            refusal, counter = Response(frames.NOT_FOUND, b"no such service"), "refused_not_found"
        elif size > MAX_EVENT_BYTES and size > frames.request_limit(frame.service):
            refusal, counter = _TOO_LARGE, "refused_too_large"
        elif key in self._cancelled:
            refusal, counter = _CANCELLED, "refused_cancelled"
        elif seconds <= 0:
            refusal, counter = _LATE, "refused_late"
        elif connection.session.backlogged or not caller.take(size):
            refusal, counter = _BUSY, "refused_busy"
        else:
            trust, host = connection.trust, connection.host
            request = Request(peer, entity, frame.body, frame.headers, trust, host)
            call = self._calls[key] = _Call(connection, frame, request, caller, size, now + seconds)
            self._queue.append(call)
            if not self._summoned:
                self._summon(nursery)
            if not self._sweeping:
                self._sweeping = True
                nursery.start_soon(self._sweep)
            return
        self._context.counters[counter] += 1
        self._respond(connection, frame, refusal)

    def cancel(self, connection: Connection, call_id: int) -> None:
        key = (connection.session.id, call_id)
        if call := self._calls.get(key):
            call.stop(_CANCELLED)
            return
        self._cancelled[key] = None
        if len(self._cancelled) > REMEMBERED_CANCELS:
            del self._cancelled[next(iter(self._cancelled))]

    def _new_caller(self, peer: int, now: float) -> _Caller:
        if now >= self._forget_at:
            self._forget_at = now + FORGET_CALLERS_SECS
            self._callers = {call.request.peer: call.caller for call in self._calls.values()}
        return self._callers.setdefault(
            peer,
            _Caller(
                Budget(MAX_HANDLERS_PER_PEER, self._all_handlers, RESERVED_HANDLERS),
                Budget(MAX_REQUEST_BYTES_PER_PEER, self._all_request_bytes, RESERVED_REQUEST_BYTES),
            ),
        )

    async def _sweep(self) -> None:
        while True:
            await trio.sleep(SWEEP_SECS)
            if not self._calls:
                break
            now = trio.current_time()
            for call in self._calls.values():
                if now >= call.deadline:
                    call.stop(_LATE)
        self._sweeping = False

    def _summon(self, nursery: trio.Nursery) -> None:
        self._summoned += 1
        if not self._idle.unpark():
            nursery.start_soon(self._work, nursery)

    async def _work(self, nursery: trio.Nursery) -> None:
        """Ends when one of its calls is stopped, since a cancel scope cannot be used again."""
        with trio.CancelScope() as scope:
            while True:
                self._summoned -= 1
                while self._queue:
                    call = self._queue.popleft()
                    # In case this one waits. Two, so that the workers for a burst come quickly.
                    while self._summoned < 2 and self._summoned < len(self._queue):
                        self._summon(nursery)
                    call.scope = scope
                    await self._serve(call)
                    if call.stopped:
                        return
                    del call  # An idle worker must not hold its body.
                if len(self._idle) >= MAX_IDLE_WORKERS:
                    return
                await self._idle.park()

    async def _serve(self, call: _Call) -> None:
        connection, frame = call.connection, call.frame
        try:
            response = call.stopped or await self.handlers[frame.service](call.request)
            self._respond(connection, frame, response)
        except Exception:  # The boundary: one call's failure must end nothing else.
            log.exception("the handler of %s failed for peer %d", frame.service, call.request.peer)
            self._context.counters["handler_errors"] += 1
            self._respond(connection, frame, _FAILED)
        except BaseException:
            if call.stopped:
                self._respond(connection, frame, call.stopped)
            raise
        finally:
            del self._calls[connection.session.id, frame.call_id]
            call.caller.give_back(call.size)

    def _respond(self, connection: Connection, frame: RequestFrame, response: Response) -> None:
        """Only ever on the session that asked."""
        if connection.closed:
            self._context.counters["dropped_orphan_response"] += 1
            return
        session = connection.session
        channel = reply_hash(frame.service, frame.origin)
        prefix = frames.response_prefix(self._context.identity.origin, frame.call_id, channel)
        if session.native:
            whole = prefix + frames.encode_response(response)
            if len(whole) > MAX_MESSAGE_BYTES:
                raise frames.TooLarge(f"it takes {len(whole)} bytes of {MAX_MESSAGE_BYTES} allowed")
            pieces = [whole]
        else:
            allowed = bool(frame.flags & frames.TAKES_FRAGMENTS)
            pieces = [prefix + piece for piece in fragments.split(response, allowed=allowed)]
        if session.send(channel, pieces, trio.current_time()) is None:
            self._context.counters["dropped_send_limit"] += 1
            if response is not _NO_ROOM:
                self._respond(connection, frame, _NO_ROOM)
