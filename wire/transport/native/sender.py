"""Cuts messages into packets, and sends again what acknowledgements show to be lost."""

import math
from collections import deque
from collections.abc import Callable

from attrs import define

from tallynode.wire.transport.budget import Budget
from tallynode.wire.transport.native import layout
from tallynode.wire.transport.native.congestion import PathSize, Window
from tallynode.wire.transport.native.layout import (
    ACK_NOW,
    CHUNK,
    HEAD,
    LARGE_PAYLOAD_BYTES,
    MESSAGE_SPAN,
    PACKET_SPAN,
    SMALL_PAYLOAD_BYTES,
    UNIT_BYTES,
    Ack,
)
from tallynode.wire.transport.native.receiver import Receiver
from tallynode.wire.transport.packet import OVERHEAD_BYTES
from tallynode.wire.transport.streams import RoundTrip

BULK_BYTES = 16 << 10  # Longer messages queue apart, so that they hold up no short one.
MESSAGE_COST_BYTES = 256  # What a queued message takes besides its data.
ACK_EVERY_BYTES = 64 << 10
REORDER_TRIPS = 1.5  # A packet that a later one has overtaken is lost after this long.
MIN_REORDER_SECS = 0.002
TIMEOUT_PACKETS = 2  # Sent at each timeout, whatever the window.
COLLAPSE_TIMEOUTS = 3
BURST_MESSAGES = 2
BURST_GAP_SECS = 0.001

_LaneKey = tuple[int, bool]  # Subprotocol, and whether it is bulk. A packet serves one lane.


@define(eq=False)
class Message:
    data: bytes
    lane: _LaneKey
    unacked: int  # Bit i stands for unit i.
    id: int = -1  # Given when it is first sent.

    @property
    def settled(self) -> bool:
        return not self.unacked


_Piece = tuple[Message, int, int]  # A message, a first unit, and the unit after the last.


@define(eq=False)
class _Packet:
    size: int
    sent_at: float
    pieces: list[_Piece]  # Empty in a probe of the path's size.
    timed_out: bool = False  # Its pieces are queued again already.


Transmit = Callable[[int, int, bytes], None]  # Subprotocol, packet number, payload.


class Sender:
    def __init__(
        self, transmit: Transmit, receiver: Receiver, trip: RoundTrip, budget: Budget
    ) -> None:
        self.window = Window()
        self.path = PathSize()
        self.due = math.inf
        self._transmit = transmit
        self._receiver = receiver
        self._trip = trip
        self._budget = budget
        self._lanes: dict[_LaneKey, deque[_Piece]] = {}  # None is empty. They take turns.
        self._open: dict[int, Message] = {}
        self._next_id = self._oldest_id = 0
        self._flight: dict[int, _Packet] = {}
        self._next_number = self._oldest_number = 0
        self._flight_bytes = self._queued_bytes = self._unprompted_bytes = 0
        self._acked_end = 0
        self._latest_trip = 0.0
        self._timeouts = 0
        self._timeout_at = math.inf
        self._burst, self._burst_ends = 0, -math.inf

    @property
    def waiting(self) -> bool:
        """Whether any message is unacknowledged."""
        return self._queued_bytes > 0

    def push(self, subprotocol: int, data: bytes) -> Message | None:
        """Queue a message for `send_soon` or the next `tick`. None means that there was no room."""
        if not 0 < len(data) <= layout.MAX_MESSAGE_BYTES:
            raise ValueError(f"a message cannot have {len(data)} bytes")
        cost = len(data) + MESSAGE_COST_BYTES
        if not self._budget.take(cost):
            return None
        self._queued_bytes += cost
        count = layout.units(len(data))
        message = Message(data, (subprotocol, len(data) > BULK_BYTES), (1 << count) - 1)
        self._lanes.setdefault(message.lane, deque()).append((message, 0, count))
        return message

    def send_soon(self, now: float) -> None:
        """Send at once, but let the rest of a burst wait for a `tick`, to share packets."""
        self._burst = self._burst + 1 if now < self._burst_ends else 1
        self._burst_ends = now + BURST_GAP_SECS
        if self._burst > BURST_MESSAGES:
            self.due = now
        else:
            self._fill(now)

    def acknowledge(self, ack: Ack, now: float) -> None:
        end, delay, missing = ack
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
            self._trip.measured(self._latest_trip)
        self._timeout_at = now + self._trip.patience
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

    def _fill(self, now: float) -> None:
        """Send what the window allows."""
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
        """Send one packet, from the first lane that can go."""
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
            pieces, parts = self._cut(lane, room)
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

    def _cut(self, lane: deque[_Piece], room: int) -> tuple[list[_Piece], list[bytes]]:
        pieces: list[_Piece] = []
        parts: list[bytes] = []
        while lane:
            message, first, end = lane[0]
            if not message.unacked >> first & (1 << end - first) - 1:
                lane.popleft()  # Its acknowledgement was only late.
                continue
            room -= CHUNK.size
            total, start, stop = len(message.data), first * UNIT_BYTES, end
            if min(total, end * UNIT_BYTES) - start > room:
                stop = first + room // UNIT_BYTES
            if stop <= first or (message.id < 0 and not self._begin(message)):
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

    def _begin(self, message: Message) -> bool:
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
        self, subprotocol: int, flags: int, ack: Ack, pieces: list[_Piece], body: bytes, now: float
    ) -> None:
        size = OVERHEAD_BYTES + HEAD.size + len(body)
        if pieces:
            self._start_timer(now)
            self._flight_bytes += size
            self._unprompted_bytes += size
            if self._unprompted_bytes >= min(ACK_EVERY_BYTES, self.window.size >> 2):
                flags, self._unprompted_bytes = flags | ACK_NOW, 0
        number = self._next_number
        self._next_number += 1
        self._flight[number] = _Packet(size, now, pieces)
        head = layout.encode_head(flags, number - self._oldest_number, ack)
        self._transmit(subprotocol, number, head + body)

    def _start_timer(self, now: float) -> None:
        if self._timeout_at == math.inf:
            self._timeout_at = now + self._trip.patience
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
        """Give up the packets that were overtaken long enough ago, and set the timer."""
        lost_at = math.inf
        while self._oldest_number < self._acked_end:
            if packet := self._flight.get(self._oldest_number):
                trip = max(self._trip.smoothed or self._trip.patience, self._latest_trip)
                at = packet.sent_at + max(MIN_REORDER_SECS, REORDER_TRIPS * trip)
                if now < at:
                    lost_at = at
                    break
            self._drop_oldest(now)
        if not self._flight_bytes:
            self._timeout_at = math.inf
        self.due = min(lost_at, self._timeout_at)

    def _drop_oldest(self, now: float) -> None:
        """Move past the oldest packet. It is lost unless it has been acknowledged."""
        number = self._oldest_number
        self._oldest_number += 1
        packet = self._flight.pop(number, None)
        if packet is None:
            self._trip.arrived()  # Counted here, in order with the losses, which show later.
            return
        if not packet.pieces:
            return
        self._flight_bytes -= packet.size
        self._trip.lost()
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

        The packets stay in flight, since the path may only be slower than we thought.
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
        self._timeout_at = now + self._trip.wait(self._timeouts) if self.waiting else math.inf
        self._find_losses(now)
