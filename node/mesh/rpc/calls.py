"""Makes RPC calls to peers.

A call waits for a link, subscribes to the RPC service's reply channel as Net requires, and sends
the request. If the response may have been lost, the call sends the request again under a new call
id. Each sending is an *attempt*, and a response to any attempt ends the call.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from weakref import WeakKeyDictionary

import trio
from attrs import Factory, define

from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.connection import Connection
from tallynode.node.mesh.link.incompatible import NEWER_NET
from tallynode.node.mesh.link.link import DOWNGRADED, Link
from tallynode.node.support.aio import backoff
from tallynode.wire.rpc import fragments, frames
from tallynode.wire.rpc.frames import Headers, RequestFrame, Response, ResponseFrame
from tallynode.wire.session import Delivery
from tallynode.wire.transport import membership
from tallynode.wire.transport.packet import MEMBERSHIP, Dropped

FIRST_REPEAT_SECS = 1.0
MAX_REPEAT_SECS = 8.0
MAX_DEADLINE_SECS = 86400.0  # The furthest deadline that one attempt states on the wire.
# A peer that has been silent for longer than this may have restarted. Subscribing again finds that
# out before the request is sent, so the call can still move to the next session.
FRESH_SECS = 1.0
# Net bans a peer for 30 s after 16 refused subscriptions in a minute. These waits keep us below it.
REFUSAL_MEMORY_SECS = 10.0
FIRST_UNAUTHORIZED_WAIT_SECS = 0.1


class CallFailed(Exception):
    """A call got no response. `sent` is False only if no request can have reached the peer."""

    def __init__(self, message: str, *, sent: bool) -> None:
        super().__init__(message)
        self.sent = sent


class NoSuchService(CallFailed):
    """The peer does not serve the RPC service that was called."""

    def __init__(self, message: str, *, sent: bool = False) -> None:
        super().__init__(message, sent=sent)


@define(eq=False)
class _Subscription:
    """The progress of subscribing to one reply channel. All calls to that RPC service share it."""

    nonce: int | None = None  # The nonce of the request that has not been answered yet.
    requests_sent: int = 0
    retry_at: float = -math.inf
    refusal: int | None = None  # The peer's reason code. Calls fail with it until `retry_at`.


@define(eq=False)
class _Subscriptions:
    """The subscription requests of one connection."""

    by_service: defaultdict[str, _Subscription] = Factory(lambda: defaultdict(_Subscription))
    unauthorized_in_a_row: int = 0


@define(eq=False)
class _Call:
    """One outgoing call, with all its attempts."""

    link: Link
    service: str
    body: bytes | Callable[[], bytes]
    headers: Headers
    timeout: float
    deadline: float
    call_ids: list[int] = Factory(list)  # Each attempt has its own call id.
    # If this event is set and there is no response, the session was lost or replaced.
    finished: trio.Event = Factory(trio.Event)
    response: Response | None = None
    was_signed: bool = True  # Every attempt had an organisation's proof.
    partial_responses: dict[int, fragments.Reassembly] = Factory(dict)
    fragment_bytes: int = 0
    last_fragment_at: float = -math.inf

    def failure(self, message: str) -> CallFailed:
        return CallFailed(message, sent=bool(self.call_ids))


class RpcClient:
    """Makes this node's calls, and matches responses and subscription acks to those calls."""

    def __init__(self, context: MeshContext) -> None:
        self._context = context
        self._calls: dict[tuple[Connection, int], _Call] = {}  # By connection and call id.
        self._subscriptions: WeakKeyDictionary[Connection, _Subscriptions] = WeakKeyDictionary()

    async def call(
        self,
        link: Link,
        service: str,
        body: bytes | Callable[[], bytes],
        headers: Headers,
        timeout: float,
    ) -> Response:
        now = trio.current_time()
        call = _Call(link, service, body, headers, timeout, now + timeout)
        connection = self._ready_connection(call, now) or await self._wait_until_ready(call)
        try:
            await self._send_until_answered(call, connection)
        finally:
            self._clean_up(call, connection)
        response = call.response
        if response is None and call.finished.is_set():
            what = "replaced" if link.current else "lost"
            raise call.failure(f"the link to {link} was {what} before the peer answered")
        if response is None:
            connection.reannounce(trio.current_time())
            raise call.failure(f"no answer from {link} within {timeout:g} s{link.where}")
        if response.status == frames.ADMISSION_DENIED and not call.was_signed:
            # The provider's private announcement has not reached us. The refused call did not run.
            connection.demands_membership = True
            if self._signer(call, connection):
                time_left = call.deadline - trio.current_time()
                return await self.call(link, service, body, headers, time_left)
        if response.status == frames.NOT_FOUND:
            connection.subscribed.discard(service)
            if len(call.call_ids) == 1:
                raise NoSuchService(f"{link} does not serve {service}")
            # Another attempt may have run before the service was withdrawn.
            raise call.failure(f"{link} no longer serves {service}")
        return response

    def receive_response(self, connection: Connection, frame: ResponseFrame, now: float) -> None:
        call = self._calls.get((connection, frame.call_id))
        if call is None:
            raise Dropped("ignored_late_response")
        if call.response is not None:
            return
        response = frame.response
        if response.headers and fragments.is_fragment(response):
            if not connection.session.reassembly.take(len(response.body)):
                raise Dropped("dropped_reassembly_limit")
            call.fragment_bytes += len(response.body)
            reassembly = call.partial_responses.setdefault(frame.call_id, fragments.Reassembly())
            whole = reassembly.add(response)
            call.last_fragment_at = now
            if whole is None:
                return
            response = whole
        call.response = response
        call.finished.set()

    def receive_subscription_ack(
        self, link: Link, connection: Connection, ack: membership.SubscriptionAck, now: float
    ) -> None:
        subscriptions = self._subscriptions.setdefault(connection, _Subscriptions())
        by_service = subscriptions.by_service
        service = next((name for name, each in by_service.items() if each.nonce == ack.nonce), None)
        if service is None or not connection.carries(service):
            return
        subscription = by_service[service]
        subscription.nonce = None  # Net remembers its answer by nonce, so a retry needs a new one.
        subscription.requests_sent = 0
        connection.subscribed.discard(service)
        if ack.accepted:
            connection.subscribed.add(service)
            subscriptions.unauthorized_in_a_row = 0
            subscription.retry_at = now
        elif ack.reason == membership.UNAUTHORIZED:
            doublings = min(subscriptions.unauthorized_in_a_row, 7)
            subscriptions.unauthorized_in_a_row += 1
            subscription.retry_at = now + FIRST_UNAUTHORIZED_WAIT_SECS * 2**doublings
        else:
            subscription.refusal = ack.reason
            refused = sum(each.refusal is not None for each in by_service.values())
            subscription.retry_at = now + REFUSAL_MEMORY_SECS * refused
        if ack.reason == membership.UNAUTHORIZED:
            connection.announce(now)
        link.notify_waiters()

    def _ready_connection(self, call: _Call, now: float) -> Connection | None:
        """Return the link's current connection if the request can be sent on it right away."""
        connection = call.link.current
        if connection is None:
            return None
        if now - connection.session.heard_at > FRESH_SECS:
            connection.subscribed.discard(call.service)
        return connection if call.service in connection.subscribed else None

    async def _wait_until_ready(self, call: _Call) -> Connection:
        link = call.link
        with link.needed():
            while (now := trio.current_time()) < call.deadline:
                if connection := self._ready_connection(call, now):
                    return connection
                retry_at = self._subscribe(call, link.current, now) if link.current else math.inf
                changed = link.changed
                with trio.move_on_at(min(retry_at, call.deadline)):
                    await changed.wait()
        problem = "no answer from" if link.is_up(now) else "no link to"
        cause = f": {DOWNGRADED}" if link.is_downgraded(now) else ""
        cause = f": {NEWER_NET}" if link.runs_newer_net(now) else cause
        raise call.failure(f"{problem} {link} within {call.timeout:g} s{link.where}{cause}")

    def _subscribe(self, call: _Call, connection: Connection, now: float) -> float:
        """Send a subscription request, unless another call just has. Return when to retry."""
        link, service, session = call.link, call.service, connection.session
        subscriptions = self._subscriptions.setdefault(connection, _Subscriptions())
        subscription = subscriptions.by_service[service]
        if now >= subscription.retry_at:
            subscription.refusal = None
            if subscription.nonce is None:
                subscription.nonce = self._random_id()
            channel = frames.reply_channel(service, self._context.identity.origin)
            request = membership.Subscribe(subscription.nonce, channel)
            session.send_control(MEMBERSHIP, request.encode())
            session.expect_answer(now)
            link.wake(connection.suspect_at)
            subscription.requests_sent += 1
            wait = session.round_trip.timeout_after(subscription.requests_sent)
            subscription.retry_at = now + wait
        elif subscription.refusal == membership.UNKNOWN_CHANNEL:
            raise NoSuchService(f"{link} does not serve {service}")
        elif subscription.refusal is not None:
            raise call.failure(f"{link} refuses calls to {service} (reason {subscription.refusal})")
        return subscription.retry_at

    async def _send_until_answered(self, call: _Call, connection: Connection) -> None:
        pauses = backoff(FIRST_REPEAT_SECS, MAX_REPEAT_SECS)
        request: Delivery | None = None
        while not call.finished.is_set() and (now := trio.current_time()) < call.deadline:
            pause = next(pauses)
            # A new attempt is useless while the last request or a large response is in transit.
            if request is None or (request.settled and now - call.last_fragment_at >= pause / 2):
                request = self._attempt(call, connection, now)
            if request is not None and connection.session.peer_resends_responses:
                pause = math.inf
            with trio.move_on_at(min(now + pause, call.deadline)):
                await call.finished.wait()

    def _attempt(self, call: _Call, connection: Connection, now: float) -> Delivery | None:
        """Send the request under a new call id. Return None if the send queue is full."""
        context, service, call_id = self._context, call.service, self._random_id()
        time_left_ns = math.ceil(min(call.deadline - now, MAX_DEADLINE_SECS) * 1e9)
        body = call.body() if callable(call.body) else call.body
        if (sign := self._signer(call, connection)) is None:
            call.was_signed = False
        try:
            request = connection.session.send_request(
                call_id, service, call.headers, body, time_left_ns, context.now_ns(), now, sign
            )
        except frames.TooLarge as error:
            raise call.failure(f"the request to {service} is too large: {error}") from None
        if request is None:
            context.counters["dropped_send_limit"] += 1
            return None
        if call.call_ids:
            context.counters["calls_repeated"] += 1
        call.call_ids.append(call_id)
        connection.calls[call_id] = call.finished
        self._calls[connection, call_id] = call
        return request

    def _signer(
        self, call: _Call, connection: Connection
    ) -> Callable[[RequestFrame], RequestFrame] | None:
        entity = call.link.entity or connection.credentials.verifier
        demanded_by = entity if connection.demands_membership else None
        return self._context.organisation.signer(connection.node_id, call.service, demanded_by)

    def _clean_up(self, call: _Call, connection: Connection) -> None:
        """Free what the call holds. If the call got no response, tell the peer to stop working."""
        if call.fragment_bytes:
            connection.session.reassembly.give_back(call.fragment_bytes)
        for call_id in call.call_ids:
            del connection.calls[call_id], self._calls[connection, call_id]
        if call.response is None and call.call_ids and not connection.closed:
            connection.session.send_cancels(call.service, call.call_ids, trio.current_time())

    def _random_id(self) -> int:
        return int.from_bytes(self._context.random(8), "little")
