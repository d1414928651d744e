"""One keyed session: its streams, acknowledgements and heartbeats."""

import math
import struct
from collections.abc import Callable, Sequence

from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.transport import packet
from tallynode.wire.transport.budget import Budget
from tallynode.wire.transport.cipher import Cipher
from tallynode.wire.transport.native import layout
from tallynode.wire.transport.native.receiver import Receiver
from tallynode.wire.transport.native.sender import Message, Sender
from tallynode.wire.transport.noise import Keys
from tallynode.wire.transport.packet import Dropped, Header
from tallynode.wire.transport.streams import (
    FEEDBACK_STREAM,
    GRANT_EVENT,
    NACK_EVENT,
    RESET_EVENT,
    Inbound,
    Outbound,
    RoundTrip,
    Segment,
)

# Fixed by Net.
HEARTBEAT_SECS = 5.0
_APPLICATION_STREAM = 1 << 48
_U64 = 2**64 - 1
# Net caps a grant at what it has sent. An exact total would never return lost packets' credit.
_ALL_CREDIT = _U64

# Ours. Net silently forgets a stream after 300 s and starts it again at 0. So a sender leaves an
# idle or stuck stream for a new one well before a receiver of either kind forgets it.
OUTBOUND_IDLE_SECS = 60.0
INBOUND_IDLE_SECS = 120.0
MAX_OUTBOUND_STREAMS = 256
MAX_INBOUND_STREAMS = 1024
MAX_QUEUED_BYTES = 16 << 20
MAX_REASSEMBLY_BYTES = 16 << 20
RESERVE_BYTES = 32 << 10  # Of each of these, a session has this much whatever others hold.
MAX_LONG_CONTROLS = 256
PACKETS_PER_SEC = 100_000
PACKET_BURST = 20_000
# One grant answers many packets: it waits this long, unless this much has arrived.
GRANT_DELAY_SECS = 0.01
GRANT_AFTER_BYTES = 8192


class Session:
    """Datagrams leave through `emit`. `wake` asks for a `tick` no later than the given time.

    On a `native` session the peer is a tallynode, and frames travel as the messages of
    `wire.transport.native`, in place of Net's streams.
    """

    def __init__(
        self,
        keys: Keys,
        origin: int,
        budget: Budget,
        emit: Callable[[bytes], None],
        wake: Callable[[float], None],
        now: float,
    ) -> None:
        self.id = keys.session_id
        self.cipher = Cipher(keys)
        self.native = keys.sealed
        self.trip = RoundTrip()
        self.reassembly = Budget(MAX_REASSEMBLY_BYTES, budget, RESERVE_BYTES)
        self.heard_at = now
        self.unanswered_since = math.inf
        self.announcement_acked = False
        self._origin = origin
        self._budget = Budget(MAX_QUEUED_BYTES, budget, RESERVE_BYTES)
        self._rate = RateLimiter(PACKETS_PER_SEC, PACKET_BURST)
        self._receiver = Receiver(self.reassembly)
        self._sender = Sender(self._transmit_native, self._receiver, self.trip, self._budget)
        self._long_controls: list[Message] = []
        self._emit = emit
        self._wake = wake
        self._inbound: dict[int, Inbound] = {}
        self._by_channel: dict[int, Outbound] = {}
        self._by_id: dict[int, Outbound] = {}
        self._retired_streams = keys.epoch << 16  # Net remembers an earlier epoch's streams.
        self._control_sequences: dict[int, int] = {}
        self._grants: dict[int, int] = {}
        self._ungranted_bytes = 0
        self._grant_at = math.inf
        self._heartbeat_at = now

    @property
    def datagram_bytes(self) -> int:
        """The largest packet that we now send."""
        if not self.native:
            return packet.MAX_PACKET_BYTES
        return self._sender.path.payload_bytes + packet.OVERHEAD_BYTES

    @property
    def backlogged(self) -> bool:
        """Whether the peer takes what we send more slowly than it asks for more."""
        return self._budget.left < MAX_QUEUED_BYTES // 4

    def send(
        self, channel_hash: int, frames: Sequence[bytes], now: float
    ) -> Segment | Message | None:
        """Send RPC frames reliably, and return the last. None means that it found no room."""
        if self.native:
            for frame in frames:
                message = self.send_reliably(packet.RPC, frame, now)
            return message
        stream = self._by_channel.get(channel_hash) or self._open(channel_hash)
        if stream is None:
            return None
        last = stream.push([packet.encode_event(frame) for frame in frames], now)
        self._wake(stream.resend_at)
        return last

    def send_control(self, subprotocol: int, event: bytes) -> None:
        """Send one message, once. Between tallynodes, one that a path might not carry is cut."""
        payload = packet.encode_event(event)
        if not self.native or len(payload) <= layout.SMALL_PAYLOAD_BYTES:
            self._send_once(subprotocol, subprotocol, payload, 1)
            return
        waiting = self._long_controls = [it for it in self._long_controls if not it.settled]
        if len(waiting) >= MAX_LONG_CONTROLS or any(it.data == event for it in waiting):
            return
        if message := self._sender.push(subprotocol, event):
            waiting.append(message)
            self._sender.due = -math.inf
            self._wake(-math.inf)

    def send_reliably(self, subprotocol: int, event: bytes, now: float) -> Message | None:
        """For a native session only. None means that there was no room."""
        message = self._sender.push(subprotocol, event)
        self._sender.send_soon(now)
        self.expect_answer(now)
        self._wake(self._sender.due)
        return message

    def expect_answer(self, now: float) -> None:
        if now < self.unanswered_since:
            self.unanswered_since = now

    def receive(self, header: Header, payload: bytes, now: float) -> list[bytes]:
        """Take a packet that `cipher` has opened, and return its events for the layer above."""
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
            self._feedback(header.subprotocol, events, now)
            return []
        if header.stream_id == FEEDBACK_STREAM:
            return events
        fresh, expected = True, header.sequence + 1
        if header.flags & packet.RELIABLE:
            stream = self._inbound_stream(header.stream_id, now)
            fresh = stream.accept(header.sequence, bool(header.flags & packet.BOUNDARY))
            expected = stream.expected
        self._grant(header.stream_id, expected, len(payload), now)
        if not fresh:
            raise Dropped("ignored_resent")
        return events

    def tick(self, now: float) -> float:
        """Do what is due, and return when to come back."""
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
        events = [GRANT_EVENT.pack(s, _ALL_CREDIT, ack) for s, ack in self._grants.items()]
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

    def _receive_native(self, header: Header, payload: bytes, now: float) -> list[bytes]:
        if not self.native:
            raise Dropped("ignored_subprotocol")
        flags, behind, ack, chunks = layout.decode(payload)
        receiver = self._receiver
        messages = []
        try:
            if chunks or flags & layout.PADDED:
                messages = receiver.take(header.sequence, flags, behind, chunks, now)
        finally:  # Even with no room for the peer's data, ours must go on.
            self._sender.acknowledge(ack, now)
            if now >= receiver.ack_at:
                self._send_ack(now)
            self._wake(min(self._sender.due, receiver.ack_at))
        if messages and header.subprotocol != packet.RPC:
            self._grant(header.subprotocol, 0, 0, now)  # As if it had come in one packet.
        return messages

    def _send_ack(self, now: float) -> None:
        self._transmit_native(0, 0, layout.encode_head(0, 0, self._receiver.ack(now)))

    def _transmit_native(self, subprotocol: int, number: int, payload: bytes) -> None:
        self._emit(self.cipher.seal(0, subprotocol, 0, layout.STREAM, number, 0, payload, 0))

    def _grant(self, stream_id: int, expected: int, size: int, now: float) -> None:
        self._grants[stream_id] = expected & _U64
        self._ungranted_bytes += size + packet.OVERHEAD_BYTES
        if self._ungranted_bytes >= GRANT_AFTER_BYTES:
            self.send_grants()
        elif self._grant_at == math.inf:
            self._grant_at = now + GRANT_DELAY_SECS
            self._wake(self._grant_at)

    def _open(self, channel_hash: int) -> Outbound | None:
        # Net routes by the channel in the frame and accepts it on any stream.
        stream_id = (channel_hash + self._retired_streams) & _U64 | _APPLICATION_STREAM
        if len(self._by_id) >= MAX_OUTBOUND_STREAMS or stream_id in self._by_id:
            return None
        stream = Outbound(stream_id, channel_hash & 0xFFFF, self._transmit, self.trip, self._budget)
        self._by_channel[channel_hash] = self._by_id[stream_id] = stream
        return stream

    def _inbound_stream(self, stream_id: int, now: float) -> Inbound:
        stream = self._inbound.get(stream_id)
        if stream is None and len(self._inbound) >= MAX_INBOUND_STREAMS:
            raise Dropped("dropped_stream_limit")
        if stream is None or now - stream.heard_at > INBOUND_IDLE_SECS:
            stream = self._inbound[stream_id] = Inbound(now)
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

    def _feedback(self, subprotocol: int, events: list[bytes], now: float) -> None:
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

    def _transmit(self, stream: Outbound, flags: int, segment: Segment, now: float) -> None:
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
