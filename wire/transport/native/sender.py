"""Cuts messages into packets, and resends the data that acknowledgements show to be lost."""

import math
from collections import deque
from collections.abc import Callable

from attrs import define

from tallynode.wire.transport.budget import Budget
from tallynode.wire.transport.congestion import CongestionWindow, RoundTrip
from tallynode.wire.transport.native import layout
from tallynode.wire.transport.native.layout import (
    ACK_NOW,
    CHUNK,
    HEAD,
    LARGE_PAYLOAD_BYTES,
    MESSAGE_SPAN,
    PACKET_SPAN,
    SMALL_PAYLOAD_BYTES,
    UNIT_BYTES,
    PacketAck,
)
from tallynode.wire.transport.native.receiver import Receiver
from tallynode.wire.transport.packet import OVERHEAD_BYTES

BULK_BYTES = 16 << 10  # Longer messages have their own queue, and do not delay short messages.
MESSAGE_COST_BYTES = 256  # The memory that a queued message takes besides its data.
ACK_EVERY_BYTES = 64 << 10
# Once a later packet is acknowledged, a packet counts as lost after this many round trips.
REORDER_TRIPS = 1.5
MIN_REORDER_SECS = 0.002
TIMEOUT_PACKETS = 2  # This many packets are sent at each timeout, even if the window is full.
COLLAPSE_TIMEOUTS = 3  # This many timeouts in a row shrink the window to its minimum.
BURST_MESSAGES = 2
BURST_GAP_SECS = 0.001

FIRST_PROBE_PAUSE_SECS = 0.5
MAX_PROBE_PAUSE_SECS = 60.0
LARGE_LOSS = 0.3  # Above this loss rate of large packets, we go back to small packets.
LARGE_ARRIVALS = 64  # After this many large packets have arrived, the probe backoff starts afresh.

# A lane is the send queue for one subprotocol's short or bulk messages. Each packet carries data
# from only one lane.
_LaneKey = tuple[int, bool]


@define(eq=False)
class OutgoingMessage:
    """A message that is being sent, and which of its units are still unacknowledged."""

    data: bytes
    lane: _LaneKey
    unacked: int  # Bit i stands for unit i.
    id: int = -1  # The id is assigned when the message is first sent.

    @property
    def settled(self) -> bool:
        return not self.unacked


_Piece = tuple[OutgoingMessage, int, int]  # A message, a first unit, and the unit after the last.


@define(eq=False)
class _Packet:
    size: int
    sent_at: float
    pieces: list[_Piece]  # This is empty if the packet only probes the path's size.
    timed_out: bool = False  # The packet's pieces have already been queued again.


class PathSize:
    """Path MTU discovery.

    Packets are small until a large probe has arrived, and small again if large packets get lost.
    """

    def __init__(self) -> None:
        self.payload_bytes = SMALL_PAYLOAD_BYTES
        self.probe_at = -math.inf
        self._pause = FIRST_PROBE_PAUSE_SECS
        self._loss = 0.0
        self._arrived = 0

    def probing(self, now: float) -> None:
        self.probe_at = now + self._pause
        self._pause = min(MAX_PROBE_PAUSE_SECS, 2 * self._pause)

    def probe_arrived(self) -> None:
        self.payload_bytes, self.probe_at = LARGE_PAYLOAD_BYTES, math.inf
        self._loss, self._arrived = 0.0, 0

    def large_arrived(self) -> None:
        self._loss -= self._loss / 16
        self._arrived += 1

    def large_lost(self, now: float, *, timed_out: bool) -> None:
        self._loss += (1 - self._loss) / 16
        if self.payload_bytes != SMALL_PAYLOAD_BYTES and (timed_out or self._loss > LARGE_LOSS):
            if self._arrived >= LARGE_ARRIVALS:
                self._pause = FIRST_PROBE_PAUSE_SECS
            self.payload_bytes = SMALL_PAYLOAD_BYTES
            self.probe_at = now if self._arrived >= LARGE_ARRIVALS else now + self._pause


Transmit = Callable[[int, int, bytes], None]  # Subprotocol, packet number, payload.


class Sender:
    """The sending half of the native transport. Its `tick` must be called at the time `due`."""

    def __init__(
        self, transmit: Transmit, receiver: Receiver, round_trip: RoundTrip, budget: Budget
    ) -> None:
        self.window = CongestionWindow()
        self.path = PathSize()
        self.due = math.inf
        self._transmit = transmit
        self._receiver = receiver
        self._round_trip = round_trip
        self._budget = budget
        self._lanes: dict[_LaneKey, deque[_Piece]] = {}  # The non-empty lanes, which take turns.
        self._open: dict[int, OutgoingMessage] = {}  # Messages that are sent but unacknowledged.
        self._next_id = self._oldest_id = 0
        self._flight: dict[int, _Packet] = {}
        self._next_number = self._oldest_number = 0
        self._flight_bytes = self._queued_bytes = self._bytes_since_ack_request = 0
        self._acked_end = 0
        self._latest_trip = 0.0
        self._timeouts = 0
        self._timeout_at = math.inf
        self._burst, self._burst_ends = 0, -math.inf

    @property
    def waiting(self) -> bool:
        """Whether any message is unacknowledged."""
        return self._queued_bytes > 0

    def send(self, subprotocol: int, data: bytes, now: float) -> OutgoingMessage | None:
        """Queue a message and start sending. Return None if the queue has no room.

        The first messages of a burst go out at once. The rest wait for the next `tick`, so that
        they can share packets.
        """
        message = self._queue(subprotocol, data)
        self._burst = self._burst + 1 if now < self._burst_ends else 1
        self._burst_ends = now + BURST_GAP_SECS
        if self._burst > BURST_MESSAGES:
            self.due = now
        else:
            self._fill(now)
        return message

    def acknowledge(self, ack: PacketAck, now: float) -> None:
        end, delay, missing = ack.end, ack.delay, ack.missing
        if not self._oldest_number < end <= self._next_number:
            return
        flight = self._flight
        newest = flight.get(end - 1)
        before = len(flight)
        for number in range(self._oldest_number, end):
            if number in flight and not (missing and missing >> end - 1 - number & 1):
                self._arrived(number, flight.pop(number))
        if len(flight) == before:
            return
        self._acked_end = max(self._acked_end, end)
        self._timeouts = self._burst = 0
        if newest is not None and delay < 0xFFFF:
            self._latest_trip = max(0.0, now - newest.sent_at - delay * layout.DELAY_UNIT_SECS)
            self._round_trip.measured(self._latest_trip)
        self._timeout_at = now + self._round_trip.resend_timeout
        self._find_losses(now)
        if newest is not None:
            step = 2 * self.path.payload_bytes
            self.window.measured(end - 1, self._latest_trip, self._next_number, step)
        self._fill(now)

    def tick(self, now: float) -> None:
        self._find_losses(now)
        if now >= self._timeout_at:
            self._time_out(now)
        self._fill(now)

    def close(self) -> None:
        self._budget.give_back(self._queued_bytes)
        self._queued_bytes = 0
        self._lanes.clear()
        self._open.clear()
        self._flight.clear()

    def _queue(self, subprotocol: int, data: bytes) -> OutgoingMessage | None:
        if not 0 < len(data) <= layout.MAX_MESSAGE_BYTES:
            raise ValueError(f"a message cannot have {len(data)} bytes")
        cost = len(data) + MESSAGE_COST_BYTES
        if not self._budget.take(cost):
            return None
        self._queued_bytes += cost
        count = layout.units(len(data))
        message = OutgoingMessage(data, (subprotocol, len(data) > BULK_BYTES), (1 << count) - 1)
        self._lanes.setdefault(message.lane, deque()).append((message, 0, count))
        return message

    def _fill(self, now: float) -> None:
        """Send as many packets as the congestion window allows."""
        while self._lanes:
            if (
                self._flight_bytes >= self.window.size
                or self._next_number - self._oldest_number >= PACKET_SPAN
            ):
                self.window.filled = True
                self._start_timer(now)
                return
            if not self._send_next(self.path.payload_bytes, 0, now):
                return

    def _send_next(self, limit: int, flags: int, now: float) -> bool:
        """Send one packet from the first lane that has data. Return whether there was one."""
        ack = self._receiver.ack(now) if self._receiver.ack_at != math.inf else layout.NO_ACK
        room = limit - HEAD.size
        if ack.missing:
            bitmap_bytes = ack.missing.bit_length() + 7 >> 3
            if room - bitmap_bytes < CHUNK.size + UNIT_BYTES:
                self._transmit(0, 0, layout.encode_head(0, 0, ack))
                ack = layout.NO_ACK
            else:
                room -= bitmap_bytes
        for key in tuple(self._lanes):
            lane = self._lanes.pop(key)
            pieces, parts = self._take_pieces(lane, room)
            if lane:
                self._lanes[key] = lane
            if pieces:
                self._send(key[0], flags, ack, pieces, b"".join(parts), now)
                if now >= self.path.probe_at and len(pieces[0][0].data) > UNIT_BYTES:
                    self._probe_size(now)
                return True
        if ack.end:
            self._transmit(0, 0, layout.encode_head(0, 0, ack))
        return False

    def _take_pieces(self, lane: deque[_Piece], room: int) -> tuple[list[_Piece], list[bytes]]:
        pieces: list[_Piece] = []
        parts: list[bytes] = []
        while lane:
            message, first, end = lane[0]
            if not message.unacked >> first & (1 << end - first) - 1:
                lane.popleft()  # The piece was not lost after all; its acknowledgement was late.
                continue
            room -= CHUNK.size
            total, start, stop = len(message.data), first * UNIT_BYTES, end
            if min(total, end * UNIT_BYTES) - start > room:
                stop = first + room // UNIT_BYTES
            if stop <= first or (message.id < 0 and not self._assign_id(message)):
                break
            if stop == end:
                lane.popleft()
            else:
                lane[0] = (message, stop, end)
            data = message.data[start : stop * UNIT_BYTES]
            room -= len(data)
            pieces.append((message, first, stop))
            parts += (CHUNK.pack(message.id, total, first, len(data)), data)
        return pieces, parts

    def _assign_id(self, message: OutgoingMessage) -> bool:
        if self._next_id - self._oldest_id >= MESSAGE_SPAN:
            self._oldest_id = next(iter(self._open), self._next_id)
            if self._next_id - self._oldest_id >= MESSAGE_SPAN:
                return False
        message.id = self._next_id
        self._open[message.id] = message
        self._next_id += 1
        return True

    def _probe_size(self, now: float) -> None:
        if self._next_number - self._oldest_number < PACKET_SPAN:
            self.path.probing(now)
            padding = bytes(LARGE_PAYLOAD_BYTES - HEAD.size)
            self._send(0, layout.PADDED | ACK_NOW, layout.NO_ACK, [], padding, now)

    def _send(
        self,
        subprotocol: int,
        flags: int,
        ack: PacketAck,
        pieces: list[_Piece],
        body: bytes,
        now: float,
    ) -> None:
        size = OVERHEAD_BYTES + HEAD.size + len(body)
        if pieces:
            self._start_timer(now)
            self._flight_bytes += size
            self._bytes_since_ack_request += size
            if self._bytes_since_ack_request >= min(ACK_EVERY_BYTES, self.window.size >> 2):
                flags, self._bytes_since_ack_request = flags | ACK_NOW, 0
        number = self._next_number
        self._next_number += 1
        self._flight[number] = _Packet(size, now, pieces)
        head = layout.encode_head(flags, number - self._oldest_number, ack)
        self._transmit(subprotocol, number, head + body)

    def _start_timer(self, now: float) -> None:
        if self._timeout_at == math.inf:
            self._timeout_at = now + self._round_trip.resend_timeout
            self.due = min(self.due, self._timeout_at)

    def _arrived(self, number: int, packet: _Packet) -> None:
        if not packet.pieces:
            self.path.probe_arrived()
            return
        self._flight_bytes -= packet.size
        self.window.arrived(number, packet.size)
        if packet.size > SMALL_PAYLOAD_BYTES + OVERHEAD_BYTES:
            self.path.large_arrived()
        for message, first, end in packet.pieces:
            if message.unacked:
                message.unacked &= ~((1 << end - first) - 1 << first)
                if not message.unacked:
                    cost = len(message.data) + MESSAGE_COST_BYTES
                    self._queued_bytes -= cost
                    self._budget.give_back(cost)
                    message.data = b""
                    del self._open[message.id]

    def _find_losses(self, now: float) -> None:
        """Declare packets lost that later packets overtook long enough ago, and set the timer."""
        lost_at = math.inf
        while self._oldest_number < self._acked_end:
            if packet := self._flight.get(self._oldest_number):
                trip = max(
                    self._round_trip.smoothed or self._round_trip.resend_timeout, self._latest_trip
                )
                at = packet.sent_at + max(MIN_REORDER_SECS, REORDER_TRIPS * trip)
                if now < at:
                    lost_at = at
                    break
            self._drop_oldest(now)
        if not self._flight_bytes:
            self._timeout_at = math.inf
        self.due = min(lost_at, self._timeout_at)

    def _drop_oldest(self, now: float) -> None:
        """Stop tracking the oldest packet, which counts as lost unless it was acknowledged."""
        number = self._oldest_number
        self._oldest_number += 1
        packet = self._flight.pop(number, None)
        if packet is None:
            # Losses are detected late. Counting arrivals here keeps the two in packet order.
            self._round_trip.arrived()
            return
        if not packet.pieces:
            return
        self._flight_bytes -= packet.size
        self._round_trip.lost()
        self.window.lost(number)
        if packet.size > SMALL_PAYLOAD_BYTES + OVERHEAD_BYTES:
            self.path.large_lost(now, timed_out=packet.timed_out)
        if not packet.timed_out:
            self._queue_again(packet)

    def _queue_again(self, packet: _Packet) -> None:
        for piece in reversed(packet.pieces):
            if piece[0].unacked:
                self._lanes.setdefault(piece[0].lane, deque()).appendleft(piece)

    def _time_out(self, now: float) -> None:
        """Send the oldest data again in small packets. Their acknowledgement shows what is lost.

        The original packets stay in flight, since the path may only be slower than we thought.
        """
        self._timeouts += 1
        if self._timeouts == COLLAPSE_TIMEOUTS:
            self.window.collapse()
        for _ in range(TIMEOUT_PACKETS):
            while self._next_number - self._oldest_number >= PACKET_SPAN:
                self._drop_oldest(now)
            for packet in self._flight.values():
                if not packet.timed_out and any(piece[0].unacked for piece in packet.pieces):
                    packet.timed_out = True
                    self._queue_again(packet)
                    break
            self._send_next(SMALL_PAYLOAD_BYTES, ACK_NOW, now)
        self._timeout_at = (
            now + self._round_trip.timeout_after(self._timeouts) if self.waiting else math.inf
        )
        self._find_losses(now)
