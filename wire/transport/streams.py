"""Net's reliable streams: the receiving end, the sending end, and their feedback messages."""

import math
import struct
from collections import deque
from collections.abc import Callable

from attrs import define

from tallynode.wire.transport.budget import Budget
from tallynode.wire.transport.congestion import RoundTrip
from tallynode.wire.transport.packet import BOUNDARY, OVERHEAD_BYTES, RELIABLE

# Fixed by Net.
FEEDBACK_STREAM = 2**64 - 1
GRANT_EVENT = struct.Struct("<QQQ")  # Stream, total bytes consumed, next sequence expected.
NACK_EVENT = struct.Struct("<QQQ")  # Stream, next sequence expected, bitmap of later gaps.
RESET_EVENT = struct.Struct("<Q")
WINDOW_BYTES = 65536
WINDOW_PACKETS = 128

# Chosen by us.
GAP_SPAN = 1024  # A gap this far behind the newest sequence will never be filled.


class InboundStream:
    """The receiving end of a stream, which detects repeated packets.

    Packets are delivered as they arrive. Waiting for a gap to fill could take for ever, because Net
    never resends an RPC packet.
    """

    def __init__(self, now: float) -> None:
        self.expected = 0
        self.heard_at = now
        self._beyond = 0  # Bit i stands for `expected + i`.

    def accept(self, sequence: int, boundary: bool) -> bool:
        """Return whether the packet is new. `boundary` says that no earlier packet will come."""
        offset = sequence - self.expected
        if offset < 0:
            return False
        skipped = offset if boundary else max(0, offset - GAP_SPAN)
        seen = self._beyond >> skipped
        bit = 1 << offset - skipped
        fresh = not seen & bit
        seen |= bit
        run = (~seen & seen + 1).bit_length() - 1
        self.expected += skipped + run
        self._beyond = seen >> run
        return fresh


@define(eq=False)
class Segment:
    """The payload of one packet on an outbound stream."""

    payload: bytes
    sequence: int = 0
    sent_at: float = 0.0
    resent: bool = False
    settled: bool = False  # The segment has been acknowledged or given up.


Transmit = Callable[["OutboundStream", int, Segment, float], None]  # Stream, flags, segment, now.


class OutboundStream:
    """The sending end of a stream.

    Every segment is resent until it is acknowledged, since Net holds back everything after a gap.
    The window counts unacknowledged data. Net's credit totals cannot be used for that, because
    they start again from 0 whenever Net forgets a stream.
    """

    def __init__(
        self,
        stream_id: int,
        channel: int,
        transmit: Transmit,
        round_trip: RoundTrip,
        budget: Budget,
    ) -> None:
        self.stream_id = stream_id
        self.channel = channel
        self.resend_at = math.inf
        self.progress_at = 0.0
        self._transmit = transmit
        self._round_trip = round_trip
        self._budget = budget
        self._waiting: deque[Segment] = deque()
        self._unacked: deque[Segment] = deque()
        self._window = WINDOW_BYTES
        self._sequence = 0
        self._resends = 0

    def push(self, payloads: list[bytes], now: float) -> Segment | None:
        """Queue all payloads and return the last segment, or queue none and return None."""
        if not self._budget.take(sum(map(len, payloads)) + OVERHEAD_BYTES * len(payloads)):
            return None
        if not self._unacked:
            self.progress_at = now
            self.resend_at = now + self._round_trip.resend_timeout
        self._waiting.extend(map(Segment, payloads))
        last = self._waiting[-1]
        self._fill(now)
        return last

    def acknowledge(self, expected: int, now: float) -> None:
        unacked = self._unacked
        if not unacked or not unacked[0].sequence < expected <= self._sequence:
            return
        freed = 0
        resent = False
        while unacked and unacked[0].sequence < expected:
            segment = unacked.popleft()
            segment.settled = True
            resent |= segment.resent
            self._round_trip.arrived()
            freed += len(segment.payload) + OVERHEAD_BYTES
        if resent:
            self._round_trip.ambiguous()
        else:
            self._round_trip.measured(now - segment.sent_at)
        self._window += freed
        self._budget.give_back(freed)
        self._resends = 0
        self.progress_at = now
        self._fill(now)
        self.resend_at = (
            unacked[0].sent_at + self._round_trip.resend_timeout if unacked else math.inf
        )

    def missing(self, expected: int, bitmap: int, now: float) -> None:
        """Handle a NACK. Net repeats one every 25 ms, so a segment just resent is skipped."""
        self.acknowledge(expected, now)
        wanted = bitmap << 1 | 1
        for segment in self._unacked:
            offset = segment.sequence - expected
            may_resend = (
                not segment.resent or now - segment.sent_at >= self._round_trip.resend_timeout
            )
            if offset >= 0 and wanted >> offset & 1 and may_resend:
                segment.resent = True
                self._round_trip.lost()
                self._send(segment, now)

    def resend(self, now: float) -> None:
        self._round_trip.lost()  # Only the oldest segment is surely lost; the others may not be.
        for segment in self._unacked:
            if segment.sent_at + self._round_trip.resend_timeout <= now:
                segment.resent = True
                self._send(segment, now)
        self._resends += 1
        self.resend_at = now + self._round_trip.timeout_after(self._resends)

    def abandon(self) -> None:
        for queue in (self._unacked, self._waiting):
            while queue:
                segment = queue.pop()
                segment.settled = True
                self._budget.give_back(len(segment.payload) + OVERHEAD_BYTES)

    def _fill(self, now: float) -> None:
        while self._waiting and len(self._unacked) < WINDOW_PACKETS:
            cost = len(self._waiting[0].payload) + OVERHEAD_BYTES
            if cost > self._window:
                return
            segment = self._waiting.popleft()
            segment.sequence = self._sequence
            self._sequence += 1
            self._window -= cost
            self._unacked.append(segment)
            self._send(segment, now)

    def _send(self, segment: Segment, now: float) -> None:
        segment.sent_at = now
        oldest = segment is self._unacked[0]
        self._transmit(self, RELIABLE | BOUNDARY if oldest else RELIABLE, segment, now)
