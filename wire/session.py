"""One encrypted session with a peer: reliable delivery, acknowledgements and heartbeats.

A session carries RPC frames in one of two ways, and hides the difference from its users. With a Net
peer it uses Net's streams (`transport.streams`), and a large response is cut into fragments. With
a tallynode it uses the native transport (`transport.native`), which carries messages of 1 MiB and
has congestion control.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Protocol

from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.rpc import fragments, frames
from tallynode.wire.rpc.frames import Headers, RequestFrame, Response
from tallynode.wire.transport import packet
from tallynode.wire.transport.budget import Budget
from tallynode.wire.transport.cipher import Cipher
from tallynode.wire.transport.congestion import RoundTrip
from tallynode.wire.transport.native import layout
from tallynode.wire.transport.native.receiver import Receiver
from tallynode.wire.transport.native.sender import OutgoingMessage, Sender
from tallynode.wire.transport.noise import SessionKeys
from tallynode.wire.transport.packet import Dropped, Header
from tallynode.wire.transport.streams import (
    FEEDBACK_STREAM,
    GRANT_EVENT,
    NACK_EVENT,
    RESET_EVENT,
    InboundStream,
    OutboundStream,
    Segment,
)

# Fixed by Net.
HEARTBEAT_SECS = 5.0
_APPLICATION_STREAM = 1 << 48
_U64 = 2**64 - 1
# A grant is Net's acknowledgement, and also returns flow-control credit. We always grant the
# maximum, which Net caps at what it has sent. An exact total would never return the credit of
# packets that were lost.
_ALL_CREDIT = _U64

# Chosen by us. Net silently forgets a stream after 300 s, and then expects sequence 0 again. So we
# replace an idle or stuck outbound stream well before any receiver, Net or tallynode, forgets it.
OUTBOUND_IDLE_SECS = 60.0
INBOUND_IDLE_SECS = 120.0
MAX_OUTBOUND_STREAMS = 256
MAX_INBOUND_STREAMS = 1024
MAX_QUEUED_BYTES = 16 << 20
MAX_REASSEMBLY_BYTES = 16 << 20
# A session can always queue this much and reassemble this much, whatever other sessions hold.
RESERVE_BYTES = 32 << 10
PACKETS_PER_SEC = 100_000
PACKET_BURST = 20_000
# One grant acknowledges many packets. It is sent after this delay, or after this many bytes.
GRANT_DELAY_SECS = 0.01
GRANT_AFTER_BYTES = 8192


class Delivery(Protocol):
    """A frame that was sent reliably."""

    @property
    def settled(self) -> bool:
        """Whether the frame has been acknowledged or given up."""


class Session:
    """The protocol state of one session, with no I/O and no clock.

    Datagrams leave through `emit`. `wake` asks for a call to `tick` no later than the given time.
    """

    def __init__(
        self,
        keys: SessionKeys,
        origin: int,
        budget: Budget,
        emit: Callable[[bytes], None],
        wake: Callable[[float], None],
        now: float,
    ) -> None:
        self.id = keys.session_id
        self.cipher = Cipher(keys)
        self._native = keys.sealed
        # Net never resends a lost response, so a call to Net must repeat its request instead.
        self.peer_resends_responses = self._native
        self.round_trip = RoundTrip()
        self.reassembly = Budget(MAX_REASSEMBLY_BYTES, budget, RESERVE_BYTES)
        self.heard_at = now
        self.unanswered_since = math.inf  # When we sent the first packet that awaits an answer.
        self.announcement_acked = False
        self._origin = origin
        self._budget = Budget(MAX_QUEUED_BYTES, budget, RESERVE_BYTES)
        self._rate = RateLimiter(PACKETS_PER_SEC, PACKET_BURST)
        self._receiver = Receiver(self.reassembly)
        self._sender = Sender(self._transmit_native, self._receiver, self.round_trip, self._budget)
        self._emit = emit
        self._wake = wake
        self._inbound: dict[int, InboundStream] = {}
        self._by_channel: dict[int, OutboundStream] = {}
        self._by_id: dict[int, OutboundStream] = {}
        # Stream ids are offset by this count. A resumed session needs ids that Net has not seen.
        self._retired_streams = keys.epoch << 16
        self._control_sequences: dict[int, int] = {}
        self._grants: dict[int, int] = {}
        self._ungranted_bytes = 0
        self._grant_at = math.inf
        self._heartbeat_at = now

    @property
    def backlogged(self) -> bool:
        """Whether so much is waiting to be sent that the peer's new requests should be refused."""
        return self._budget.left < MAX_QUEUED_BYTES // 4

    def send_request(
        self,
        call_id: int,
        service: str,
        headers: Headers,
        body: bytes,
        time_left_ns: int,
        now_ns: int,
        now: float,
        sign: Callable[[RequestFrame], RequestFrame] | None = None,
    ) -> Delivery | None:
        """Send a request. Return None if the send queue is full. Raises TooLarge."""
        if self._native:
            deadline_ns, flags = time_left_ns, frames.TIME_LEFT
            limit = frames.request_limit(service)
        else:
            deadline_ns, flags = now_ns + time_left_ns, frames.TAKES_FRAGMENTS
            limit = packet.MAX_EVENT_BYTES
        request = RequestFrame(self._origin, call_id, service, deadline_ns, flags, headers, body)
        if sign is not None:
            request = sign(request)
        return self.send(frames.request_hash(service), [frames.encode_request(request, limit)], now)

    def seconds_left(self, request: RequestFrame, now_ns: int) -> float:
        """Return the time until the deadline of a received request that states one."""
        is_relative = self._native and request.flags & frames.TIME_LEFT
        return (request.deadline_ns - (0 if is_relative else now_ns)) / 1e9

    def send_response(self, request: RequestFrame, response: Response, now: float) -> bool:
        """Answer a request. Return False if the send queue is full. Raises TooLarge."""
        channel = frames.reply_hash(request.service, request.origin)
        prefix = frames.response_prefix(self._origin, request.call_id, channel)
        if self._native:
            frame = prefix + frames.encode_response(response)
            if len(frame) > (limit := layout.MAX_MESSAGE_BYTES):
                raise frames.TooLarge(f"the response takes {len(frame)} bytes of {limit} allowed")
            pieces = [frame]
        else:
            allowed = bool(request.flags & frames.TAKES_FRAGMENTS)
            pieces = [prefix + piece for piece in fragments.split(response, allowed=allowed)]
        return self.send(channel, pieces, now) is not None

    def send_cancels(self, service: str, call_ids: Sequence[int], now: float) -> None:
        cancels = [frames.encode_cancel(self._origin, call_id, service) for call_id in call_ids]
        self.send(frames.request_hash(service), cancels, now)

    def send(self, channel_hash: int, encoded: Sequence[bytes], now: float) -> Delivery | None:
        """Send RPC frames reliably. Return the last frame's delivery, or None if it had no room."""
        if self._native:
            for frame in encoded:
                message = self._send_native(packet.RPC, frame, now)
            return message
        stream = self._by_channel.get(channel_hash) or self._open_stream(channel_hash)
        if stream is None:
            return None
        last = stream.push([packet.encode_event(frame) for frame in encoded], now)
        self._wake(stream.resend_at)
        return last

    def send_gossip(self, subprotocol: int, event: bytes, now: float) -> bool:
        """Send an event reliably to a tallynode, or once to Net. Return False if it had no room."""
        if self._native:
            return self._send_native(subprotocol, event, now) is not None
        self.send_unacknowledged(subprotocol, event)
        return True

    def send_control(self, subprotocol: int, event: bytes) -> None:
        """Send an event once, in one packet. The peer acknowledges the packet with a grant."""
        self._send_once(subprotocol, subprotocol, packet.encode_event(event), 1)

    def send_unacknowledged(self, subprotocol: int, event: bytes) -> None:
        """Send an event once, in one packet that the peer does not acknowledge."""
        payload = packet.encode_event(event)
        self._emit(
            self.cipher.seal(0, subprotocol, 0, FEEDBACK_STREAM, 0, self._origin, payload, 1)
        )

    def expect_answer(self, now: float) -> None:
        """Record that the peer owes us a packet, so that its silence can be detected."""
        if now < self.unanswered_since:
            self.unanswered_since = now

    def receive(self, header: Header, payload: bytes, now: float) -> list[bytes]:
        """Handle a packet that `cipher` has decrypted, and return its events."""
        self.heard_at = now
        self.unanswered_since = math.inf
        if not self._rate.allows(now):
            raise Dropped("dropped_packet_rate")
        if header.stream_id == layout.STREAM:
            return self._receive_native(header, payload, now)
        if header.flags & packet.HEARTBEAT:
            return []
        events = packet.decode_events(payload, header.event_count)
        if packet.GRANT <= header.subprotocol <= packet.RESET:
            self._receive_feedback(header.subprotocol, events, now)
            return []
        if header.stream_id == FEEDBACK_STREAM:
            return events
        fresh, expected = True, header.sequence + 1
        if header.flags & packet.RELIABLE:
            stream = self._inbound_stream(header.stream_id, now)
            fresh = stream.accept(header.sequence, bool(header.flags & packet.BOUNDARY))
            expected = stream.expected
        self._schedule_grant(header.stream_id, expected, len(payload), now)
        if not fresh:
            raise Dropped("ignored_resent")
        return events

    def tick(self, now: float) -> float:
        """Run the timers that are due, and return the time at which to call `tick` again."""
        if now >= self._grant_at:
            self.send_grants()
        if now >= self._heartbeat_at:
            self._heartbeat_at = now + HEARTBEAT_SECS
            self._emit(self.cipher.seal(packet.HEARTBEAT, 0, 0, 0, 0, 0, b"", 0))
            self._forget_idle_streams(now)
            self._receiver.forget_stale(now)
        if now >= self._sender.due:
            self._sender.tick(now)
            if self._sender.waiting:
                self.expect_answer(now)
        if now >= self._receiver.ack_at:
            self._send_ack(now)
        due = min(self._grant_at, self._heartbeat_at, self._sender.due, self._receiver.ack_at)
        for stream in self._by_id.values():
            if now >= stream.resend_at:
                stream.resend(now)
            due = min(due, stream.resend_at)
        return due

    def send_grants(self) -> None:
        events = [
            GRANT_EVENT.pack(stream_id, _ALL_CREDIT, expected)
            for stream_id, expected in self._grants.items()
        ]
        self._send_once(packet.GRANT, FEEDBACK_STREAM, packet.encode_events(events), len(events))
        self._grants.clear()
        self._ungranted_bytes = 0
        self._grant_at = math.inf

    def close(self) -> None:
        for stream in self._by_id.values():
            stream.abandon()
        self._by_id.clear()
        self._by_channel.clear()
        self._sender.close()
        self._receiver.close()

    def _send_native(self, subprotocol: int, event: bytes, now: float) -> OutgoingMessage | None:
        message = self._sender.send(subprotocol, event, now)
        self.expect_answer(now)
        self._wake(self._sender.due)
        return message

    def _receive_native(self, header: Header, payload: bytes, now: float) -> list[bytes]:
        if not self._native:
            raise Dropped("ignored_subprotocol")
        flags, behind, ack, chunks = layout.decode(payload)
        receiver = self._receiver
        messages = []
        try:
            if chunks or flags & layout.PADDED:
                messages = receiver.take(header.sequence, flags, behind, chunks, now)
        finally:  # Even if there is no room for the peer's data, its acknowledgement must count.
            self._sender.acknowledge(ack, now)
            if now >= receiver.ack_at:
                self._send_ack(now)
            self._wake(min(self._sender.due, receiver.ack_at))
        return messages

    def _send_ack(self, now: float) -> None:
        self._transmit_native(0, 0, layout.encode_head(0, 0, self._receiver.ack(now)))

    def _transmit_native(self, subprotocol: int, number: int, payload: bytes) -> None:
        self._emit(self.cipher.seal(0, subprotocol, 0, layout.STREAM, number, 0, payload, 0))

    def _schedule_grant(self, stream_id: int, expected: int, size: int, now: float) -> None:
        self._grants[stream_id] = expected & _U64
        self._ungranted_bytes += size + packet.OVERHEAD_BYTES
        if self._ungranted_bytes >= GRANT_AFTER_BYTES:
            self.send_grants()
        elif self._grant_at == math.inf:
            self._grant_at = now + GRANT_DELAY_SECS
            self._wake(self._grant_at)

    def _open_stream(self, channel_hash: int) -> OutboundStream | None:
        # Net routes a frame by the channel that the frame names, so any stream id will do.
        stream_id = (channel_hash + self._retired_streams) & _U64 | _APPLICATION_STREAM
        if len(self._by_id) >= MAX_OUTBOUND_STREAMS or stream_id in self._by_id:
            return None
        stream = OutboundStream(
            stream_id, channel_hash & 0xFFFF, self._transmit, self.round_trip, self._budget
        )
        self._by_channel[channel_hash] = self._by_id[stream_id] = stream
        return stream

    def _inbound_stream(self, stream_id: int, now: float) -> InboundStream:
        stream = self._inbound.get(stream_id)
        if stream is None and len(self._inbound) >= MAX_INBOUND_STREAMS:
            raise Dropped("dropped_stream_limit")
        if stream is None or now - stream.heard_at > INBOUND_IDLE_SECS:
            stream = self._inbound[stream_id] = InboundStream(now)
        stream.heard_at = now
        return stream

    def _forget_idle_streams(self, now: float) -> None:
        self._inbound = {
            stream_id: stream
            for stream_id, stream in self._inbound.items()
            if now - stream.heard_at <= INBOUND_IDLE_SECS
        }
        for channel_hash, stream in list(self._by_channel.items()):
            if now - stream.progress_at > OUTBOUND_IDLE_SECS:
                stream.abandon()
                del self._by_channel[channel_hash], self._by_id[stream.stream_id]
                self._retired_streams += 1

    def _receive_feedback(self, subprotocol: int, events: list[bytes], now: float) -> None:
        try:
            for event in events:
                if subprotocol == packet.GRANT:
                    stream_id, _, expected = GRANT_EVENT.unpack(event)
                    if stream := self._by_id.get(stream_id):
                        stream.acknowledge(expected, now)
                        self._wake(stream.resend_at)
                    elif stream_id == packet.ANNOUNCEMENT:
                        self.announcement_acked = True
                elif subprotocol == packet.NACK:
                    stream_id, expected, bitmap = NACK_EVENT.unpack(event)
                    if stream := self._by_id.get(stream_id):
                        stream.missing(expected, bitmap, now)
                        self._wake(stream.resend_at)
                else:
                    self._inbound.pop(RESET_EVENT.unpack(event)[0], None)
        except struct.error:
            raise Dropped("dropped_bad_feedback") from None

    def _send_once(self, subprotocol: int, stream_id: int, payload: bytes, count: int) -> None:
        sequence = self._control_sequences.get(stream_id, 0)
        self._control_sequences[stream_id] = sequence + 1
        self._emit(
            self.cipher.seal(0, subprotocol, 0, stream_id, sequence, self._origin, payload, count)
        )

    def _transmit(self, stream: OutboundStream, flags: int, segment: Segment, now: float) -> None:
        self.expect_answer(now)
        self._emit(
            self.cipher.seal(
                flags,
                packet.RPC,
                stream.channel,
                stream.stream_id,
                segment.sequence,
                self._origin,
                segment.payload,
                1,
            )
        )
