"""Making calls: wait for a link, subscribe, send, and repeat until one attempt is answered."""

import math
from collections.abc import Callable

import trio

from tallynode.node.mesh.answers import Answer
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.connection import Connection
from tallynode.node.mesh.link.link import DOWNGRADED, Link
from tallynode.wire.rpc import frames
from tallynode.wire.rpc.frames import Headers, Response
from tallynode.wire.transport import membership
from tallynode.wire.transport.native.sender import Message
from tallynode.wire.transport.packet import MAX_EVENT_BYTES, MEMBERSHIP
from tallynode.wire.transport.streams import Segment

FIRST_REPEAT_SECS = 1.0
MAX_REPEAT_SECS = 8.0
MAX_DEADLINE_SECS = 86400.0  # Of one attempt, on the wire.
# A peer that has been quiet for longer may have restarted. Subscribing again finds that out
# while the request is still unsent, so the call can move to the next session.
FRESH_SECS = 1.0


class CallFailed(Exception):
    """`sent` is False only if no request can have reached the peer."""

    def __init__(self, message: str, *, sent: bool) -> None:
        super().__init__(message)
        self.sent = sent


class NoSuchService(CallFailed):
    def __init__(self, message: str, *, sent: bool = False) -> None:
        super().__init__(message, sent=sent)


class Call:
    def __init__(
        self,
        context: MeshContext,
        link: Link,
        service: str,
        body: bytes | Callable[[], bytes],
        headers: Headers,
        timeout: float,
    ) -> None:
        self._context = context
        self._link = link
        self._service = service
        self._body = body
        self._headers = headers
        self._timeout = timeout
        self._deadline = trio.current_time() + timeout
        self._call_ids: list[int] = []

    async def make(self) -> Response:
        connection = self._ready(trio.current_time()) or await self._wait_until_ready()
        answer = Answer(connection.session.reassembly)
        try:
            await self._repeat(connection, answer)
        finally:
            answer.release()
            for call_id in self._call_ids:
                del connection.calls[call_id]
            if answer.response is None and not connection.closed:
                self._cancel(connection)
        response = answer.response
        if response is None and answer.settled.is_set():
            what = "replaced" if self._link.current else "lost"
            raise self._failure(f"the link to {self._link} was {what} before it answered")
        if response is None:
            connection.reintroduce(trio.current_time())
            raise self._failure(f"no answer from {self._link} within {self._timeout:g} s")
        if response.status == frames.NOT_FOUND:
            connection.subscriptions[self._service].accepted = False
            if len(self._call_ids) == 1:
                raise NoSuchService(f"{self._link} does not serve {self._service}")
            # Another attempt may have run before the service was withdrawn.
            raise self._failure(f"{self._link} no longer serves {self._service}")
        return response

    def _failure(self, message: str) -> CallFailed:
        return CallFailed(message, sent=bool(self._call_ids))

    def _ready(self, now: float) -> Connection | None:
        connection = self._link.current
        if connection is None:
            return None
        subscription = connection.subscriptions[self._service]
        if now - connection.session.heard_at > FRESH_SECS:
            subscription.accepted = False
        return connection if subscription.accepted else None

    async def _wait_until_ready(self) -> Connection:
        link = self._link
        with link.awaited():
            while (now := trio.current_time()) < self._deadline:
                if connection := self._ready(now):
                    return connection
                ask_at = self._subscribe(link.current, now) if link.current else math.inf
                changed = link.changed
                with trio.move_on_at(min(ask_at, self._deadline)):
                    await changed.wait()
        problem = "no answer from" if link.is_up(now) else "no link to"
        cause = f": {DOWNGRADED}" if link.is_downgraded(now) else ""
        raise self._failure(f"{problem} {link} within {self._timeout:g} s{cause}")

    def _subscribe(self, connection: Connection, now: float) -> float:
        """Ask, unless another call just has. Returns when to ask again."""
        subscription = connection.subscriptions[self._service]
        if now >= subscription.ask_at:
            subscription.refusal = None
            if subscription.nonce is None:
                subscription.nonce = self._context.random_u64()
            name = frames.reply_channel(self._service, self._context.identity.origin)
            session = connection.session
            session.send_control(
                MEMBERSHIP, membership.Subscribe(subscription.nonce, name).encode()
            )
            session.expect_answer(now)
            self._link.wake(connection.stalls_at)
            subscription.asked += 1
            subscription.ask_at = now + session.trip.wait(subscription.asked)
        elif subscription.refusal == membership.UNKNOWN_CHANNEL:
            raise NoSuchService(f"{self._link} does not serve {self._service}")
        elif subscription.refusal is not None:
            reason = subscription.refusal
            raise self._failure(f"{self._link} refuses calls to {self._service} (reason {reason})")
        return subscription.ask_at

    async def _repeat(self, connection: Connection, answer: Answer) -> None:
        """Unlike a tallynode, Net never resends a lost response. A new attempt must replace it."""
        pause = FIRST_REPEAT_SECS
        request: Segment | Message | None = None
        while not answer.settled.is_set() and (now := trio.current_time()) < self._deadline:
            # There is no point while the last request, or a large response, is still on its way.
            if request is None or (request.settled and now - answer.fragment_at >= pause / 2):
                request = self._attempt(connection, answer, now)
            if isinstance(request, Message):
                pause = math.inf
            with trio.move_on_at(min(now + pause, self._deadline)):
                await answer.settled.wait()
            pause = min(2 * pause, MAX_REPEAT_SECS)

    def _attempt(
        self, connection: Connection, answer: Answer, now: float
    ) -> Segment | Message | None:
        context = self._context
        call_id = context.random_u64()
        left_ns = math.ceil(min(self._deadline - now, MAX_DEADLINE_SECS) * 1e9)
        if connection.session.native:
            deadline_ns, flags = left_ns, frames.TIME_LEFT
            limit = frames.request_limit(self._service)
        else:
            deadline_ns, flags = context.now_ns() + left_ns, frames.TAKES_FRAGMENTS
            limit = MAX_EVENT_BYTES
        request = frames.RequestFrame(
            context.identity.origin,
            call_id,
            self._service,
            deadline_ns,
            flags,
            self._headers,
            self._body() if callable(self._body) else self._body,
        )
        try:
            frame = frames.encode_request(request, limit)
        except frames.TooLarge as error:
            raise self._failure(f"the request to {self._service} is too large: {error}") from None
        segment = connection.session.send(frames.request_hash(self._service), [frame], now)
        if segment is None:
            context.counters["dropped_send_limit"] += 1
            return None
        if self._call_ids:
            context.counters["calls_repeated"] += 1
        self._call_ids.append(call_id)
        connection.calls[call_id] = answer
        return segment

    def _cancel(self, connection: Connection) -> None:
        origin, service = self._context.identity.origin, self._service
        if cancels := [frames.encode_cancel(origin, call, service) for call in self._call_ids]:
            connection.session.send(frames.request_hash(service), cancels, trio.current_time())
