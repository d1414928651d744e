"""Serves peers' RPC calls: applies the limits, runs each handler, and enforces its deadline."""

import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable

import trio
from attrs import define, evolve, frozen

from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.connection import Connection
from tallynode.wire.organisation import call_proof
from tallynode.wire.organisation.credentials import Membership
from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.rpc import frames
from tallynode.wire.rpc.frames import Headers, RequestFrame, Response
from tallynode.wire.transport.budget import Budget
from tallynode.wire.transport.packet import MAX_EVENT_BYTES, Dropped
from tallynode.wire.trust import Trust

log = logging.getLogger(__name__)

# Fixed by Net.
CLOCK_SKEW_SECS = 10.0

# Chosen by us.
MAX_HANDLER_SECS = 300.0
MAX_HANDLERS_PER_PEER = 2048
MAX_HANDLERS = 8192
MAX_REQUEST_BYTES_PER_PEER = 32 << 20
MAX_REQUEST_BYTES = 128 << 20
# Each peer can always use this much, even when other peers have used up the totals.
RESERVED_HANDLERS = 4
RESERVED_REQUEST_BYTES = 32 << 10
CALLS_PER_SEC = 30_000
CALL_BURST = 10_000
REMEMBERED_CANCELS = 1024
MAX_IDLE_WORKERS = 16
DEADLINE_CHECK_SECS = 0.5
FORGET_QUOTAS_SECS = 10.0

_BUSY = Response(frames.BACKPRESSURE, b"too many calls at once")
_TOO_FAST = Response(frames.BACKPRESSURE, b"too many calls a second")
_OLD_KEY = Response(frames.BACKPRESSURE, b"the caller must first take the new mesh key")
_TOO_LARGE = Response(frames.BAD_REQUEST, b"the request is too large for this service")
_CANCELLED = Response(frames.CANCELLED, b"the caller cancelled")
_LATE = Response(frames.TIMEOUT, b"the deadline has passed; are both clocks right?")
_FAILED = Response(frames.INTERNAL, b"the handler failed")
_NO_ROOM = Response(frames.INTERNAL, b"too many responses are waiting to be sent")


@frozen
class Request:
    """One call from a peer, as a handler sees it."""

    peer: int  # The link's node id.
    entity: bytes | None  # The peer's public key, if the peer has announced or proved one.
    body: bytes
    headers: Headers
    trust: Trust = Trust.CLAIMED  # The trust level of the session that carried the call.
    host: str | None = None  # The caller's IP address, or None if the call came through a relay.
    session_id: int = 0
    dialed: bool = False  # We began the session, so the caller holds the peer's Noise key.
    # The caller's certificate, if the call has a valid proof from this node's organisation. Such a
    # call has at least the trust level PROVED, even if its session has a lower level.
    membership: Membership | None = None

    def with_call(self, body: bytes, headers: Headers) -> "Request":
        """Return another call from the same caller. This takes a third of the time of `evolve`."""
        session = self.trust, self.host, self.session_id, self.dialed
        return Request(self.peer, self.entity, body, headers, *session, self.membership)


Handler = Callable[[Request], Awaitable[Response]]
_CallKey = tuple[int, int]  # A session id and a call id.


@define
class _PeerQuota:
    """How many more calls, and how many more request bytes, one peer may have in progress."""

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
    """A call that is queued or running."""

    connection: Connection
    frame: RequestFrame
    request: Request
    quota: _PeerQuota
    size: int
    deadline: float
    stopped: Response | None = None  # The response to send if the call was cancelled or is late.
    scope: trio.CancelScope | None = None  # The cancel scope of the worker that runs the call.

    def stop(self, response: Response) -> None:
        self.stopped = response
        if self.scope is not None:
            self.scope.cancel()


class Dispatcher:
    """Runs the handlers of incoming calls in a pool of worker tasks.

    No call waits for another: while any call is queued, a worker is about to take it.

    A pool, with one task that checks all deadlines, is cheaper than a new task and a timer for each
    call. With both ends in one process on loopback and a handler that echoes 100 bytes, a call took
    319 µs of CPU against 346 µs one at a time, and 106 µs against 137 µs with 64 calls at once.
    """

    def __init__(self, context: MeshContext) -> None:
        self.handlers: dict[str, Handler] = {}
        self._context = context
        self._calls: dict[_CallKey, _Call] = {}
        self._cancelled: dict[_CallKey, None] = {}  # A cancel can arrive before its request.
        self._quotas: dict[int, _PeerQuota] = {}
        self._forget_at = -math.inf
        self._call_rate = RateLimiter(CALLS_PER_SEC, CALL_BURST)
        self._all_handlers = Budget(MAX_HANDLERS)
        self._all_request_bytes = Budget(MAX_REQUEST_BYTES)
        self._queue: deque[_Call] = deque()
        self._idle = trio.lowlevel.ParkingLot()
        self._workers_starting = 0  # Workers that were started or woken, and have not run yet.
        self._checking_deadlines = False

    def receive_request(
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
            left = connection.session.seconds_left(frame, self._context.now_ns())
            seconds = min(seconds, left + CLOCK_SKEW_SECS)
        peer = connection.node_id
        quota = self._quotas.get(peer) or self._new_quota(peer, now)
        size = len(frame.body)
        for _, value in frame.headers:
            size += len(value)
        if not self._call_rate.allows(now, peer):
            refusal, counter = _TOO_FAST, "refused_call_rate"
        elif not connection.carries(frame.service):
            refusal, counter = _OLD_KEY, "refused_old_key"
        elif frame.service not in self.handlers:
            refusal, counter = Response(frames.NOT_FOUND, b"no such service"), "refused_not_found"
        elif size > MAX_EVENT_BYTES and size > frames.request_limit(frame.service):
            refusal, counter = _TOO_LARGE, "refused_too_large"
        elif key in self._cancelled:
            refusal, counter = _CANCELLED, "refused_cancelled"
        elif seconds <= 0:
            refusal, counter = _LATE, "refused_late"
        elif connection.session.backlogged or not quota.take(size):
            refusal, counter = _BUSY, "refused_busy"
        else:
            host = None if connection.relayed else connection.address[0]
            session = connection.trust, host, connection.keys.session_id, connection.dialed
            request = Request(peer, entity, frame.body, frame.headers, *session)
            call = self._calls[key] = _Call(connection, frame, request, quota, size, now + seconds)
            self._queue.append(call)
            connection.calls_served += 1
            if not self._workers_starting:
                self._add_worker(nursery)
            if not self._checking_deadlines:
                self._checking_deadlines = True
                nursery.start_soon(self._check_deadlines)
            return
        self._context.counters[counter] += 1
        self._respond(connection, frame, refusal)

    def receive_cancel(self, connection: Connection, call_id: int) -> None:
        key = (connection.session.id, call_id)
        if call := self._calls.get(key):
            call.stop(_CANCELLED)
            return
        self._cancelled[key] = None
        if len(self._cancelled) > REMEMBERED_CANCELS:
            del self._cancelled[next(iter(self._cancelled))]

    def _new_quota(self, peer: int, now: float) -> _PeerQuota:
        if now >= self._forget_at:
            self._forget_at = now + FORGET_QUOTAS_SECS
            self._quotas = {call.request.peer: call.quota for call in self._calls.values()}
        return self._quotas.setdefault(
            peer,
            _PeerQuota(
                Budget(MAX_HANDLERS_PER_PEER, self._all_handlers, RESERVED_HANDLERS),
                Budget(MAX_REQUEST_BYTES_PER_PEER, self._all_request_bytes, RESERVED_REQUEST_BYTES),
            ),
        )

    async def _check_deadlines(self) -> None:
        while True:
            await trio.sleep(DEADLINE_CHECK_SECS)
            if not self._calls:
                break
            now = trio.current_time()
            for call in self._calls.values():
                if now >= call.deadline:
                    call.stop(_LATE)
        self._checking_deadlines = False

    def _add_worker(self, nursery: trio.Nursery) -> None:
        self._workers_starting += 1
        if not self._idle.unpark():
            nursery.start_soon(self._work, nursery)

    async def _work(self, nursery: trio.Nursery) -> None:
        """Serve queued calls. Return when a call is stopped, which uses up the cancel scope."""
        with trio.CancelScope() as scope:
            while True:
                self._workers_starting -= 1
                while self._queue:
                    call = self._queue.popleft()
                    # This call may block, so the rest of the queue needs another worker. Starting
                    # two at a time makes the pool grow quickly in a burst.
                    while self._workers_starting < 2 and self._workers_starting < len(self._queue):
                        self._add_worker(nursery)
                    call.scope = scope
                    await self._serve(call)
                    if call.stopped:
                        return
                    del call  # An idle worker must not keep the request's body in memory.
                if len(self._idle) >= MAX_IDLE_WORKERS:
                    return
                await self._idle.park()

    async def _serve(self, call: _Call) -> None:
        connection, frame = call.connection, call.frame
        try:
            response = call.stopped or await self._handle(call)
            self._respond(connection, frame, response)
        except Exception:  # One handler's failure must not stop other calls or the daemon.
            log.exception("the handler of %s failed for peer %d", frame.service, call.request.peer)
            self._context.counters["handler_errors"] += 1
            self._respond(connection, frame, _FAILED)
        except BaseException:
            if call.stopped:
                self._respond(connection, frame, call.stopped)
            raise
        finally:
            del self._calls[connection.session.id, frame.call_id]
            call.quota.give_back(call.size)
            connection.calls_served -= 1

    async def _handle(self, call: _Call) -> Response:
        request, frame = call.request, call.frame
        if frame.headers:
            try:
                membership = self._context.organisation.admit(
                    request.peer, frame, trio.current_time(), sealed=call.connection.sealed
                )
            except call_proof.TooManyCalls:
                self._context.counters["refused_call_rate"] += 1
                return call_proof.UNAVAILABLE
            if membership is not None:
                trust, entity = max(request.trust, Trust.PROVED), membership.member
                request = evolve(request, trust=trust, entity=entity, membership=membership)
        return await self.handlers[frame.service](request)

    def _respond(self, connection: Connection, frame: RequestFrame, response: Response) -> None:
        """Send the response on the session that carried the request, and on no other."""
        if connection.closed:
            self._context.counters["dropped_orphan_response"] += 1
            return
        if not connection.session.send_response(frame, response, trio.current_time()):
            self._context.counters["dropped_send_limit"] += 1
            if response is not _NO_ROOM:
                self._respond(connection, frame, _NO_ROOM)
