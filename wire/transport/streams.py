"""The two ends of a reliable stream, and the feedback between them."""

import math
import struct
from collections import deque
from collections.abc import Callable

from attrs import define

from tallynode.wire.transport.budget import Budget
from tallynode.wire.transport.packet import BOUNDARY, OVERHEAD_BYTES, RELIABLE

# Fixed by Net.
FEEDBACK_STREAM = 2**64 - 1
GRANT_EVENT = struct.Struct("<QQQ")  # Stream, total bytes consumed, next sequence expected.
NACK_EVENT = struct.Struct("<QQQ")  # Stream, next sequence expected, bitmap of later gaps.
RESET_EVENT = struct.Struct("<Q")
WINDOW_BYTES = 65536
WINDOW_PACKETS = 128

# Ours.
GAP_SPAN = 1024  # A gap this far behind the newest sequence will never be filled.
FIRST_RESEND_SECS = 0.2
MIN_RESEND_SECS = 0.1
MAX_RESEND_SECS = 2.0
STEADY_RESENDS = 5  # Back-off begins only after these, so that mere loss is not taken for death.
LOSS_MEMORY_PACKETS = 128


class Inbound:
    """Delivers on arrival and drops repeats. It cannot wait for order: Net never resends RPC."""

    def __init__(self, now: float) -> None:
        self.expected = 0
        self.heard_at = now
        self._beyond = 0  # Bit i stands for `expected + i`.

    def accept(self, sequence: int, boundary: bool) -> bool:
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


class RoundTrip:
    """What is known of the path, and so how long to wait for an acknowledgement."""

    def __init__(self) -> None:
        self.smoothed: float | None = None
        self.patience = FIRST_RESEND_SECS
        self.loss = 0.0  # The share of our recent packets that was lost.

    def arrived(self) -> None:
        self.loss -= self.loss / LOSS_MEMORY_PACKETS

    def lost(self) -> None:
        self.loss += (1 - self.loss) / LOSS_MEMORY_PACKETS

    def measured(self, seconds: float) -> None:
        known = self.smoothed
        self.smoothed = seconds if known is None else known + (seconds - known) / 8
        self.patience = min(MAX_RESEND_SECS, max(MIN_RESEND_SECS, 1.5 * self.smoothed))

    def ambiguous(self) -> None:
        """A resent packet was acknowledged. We may be too hasty ever to get a clean measure."""
        self.patience = min(MAX_RESEND_SECS, self.patience * 1.1)

    def wait(self, resends: int) -> float:
        doublings = min(8, max(0, resends - STEADY_RESENDS))
        return min(MAX_RESEND_SECS, self.patience * (1 << doublings))


@define(eq=False)
class Segment:
    payload: bytes
    sequence: int = 0
    sent_at: float = 0.0
    resent: bool = False
    settled: bool = False  # Acknowledged, or given up.


Transmit = Callable[["Outbound", int, Segment, float], None]  # Stream, flags, segment, now.


class Outbound:
    """Resends until acknowledged, since Net holds back everything behind a gap.

    The window is counted in unacknowledged data. Net's credit totals are no guide, because
    they restart whenever it forgets a stream.
    """

    def __init__(
        self, stream_id: int, channel: int, transmit: Transmit, trip: RoundTrip, budget: Budget
    ) -> None:
        self.stream_id = stream_id
        self.channel = channel
        self.resend_at = math.inf
        self.progress_at = 0.0
        self._transmit = transmit
        self._trip = trip
        self._budget = budget
        self._waiting: deque[Segment] = deque()
        self._unacked: deque[Segment] = deque()
        self._window = WINDOW_BYTES
        self._sequence = 0
        self._resends = 0

    def push(self, payloads: list[bytes], now: float) -> Segment | None:
        """Queue all of them and return the last, or queue none for lack of room."""
        if not self._budget.take(sum(map(len, payloads)) + OVERHEAD_BYTES * len(payloads)):
            return None
        if not self._unacked:
            self.progress_at = now
            self.resend_at = now + self._trip.patience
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
            self._trip.arrived()
            freed += len(segment.payload) + OVERHEAD_BYTES
        if resent:
            self._trip.ambiguous()
        else:
            self._trip.measured(now - segment.sent_at)
        self._window += freed
        self._budget.give_back(freed)
        self._resends = 0
        self.progress_at = now
        self._fill(now)
        self.resend_at = unacked[0].sent_at + self._trip.patience if unacked else math.inf

    def missing(self, expected: int, bitmap: int, now: float) -> None:
        """Net repeats a NACK every 25 ms, so what was just resent is left alone."""
        self.acknowledge(expected, now)
        wanted = bitmap << 1 | 1
        for segment in self._unacked:
            offset = segment.sequence - expected
            rested = not segment.resent or now - segment.sent_at >= self._trip.patience
            if offset >= 0 and wanted >> offset & 1 and rested:
                segment.resent = True
                self._trip.lost()
                self._send(segment, now)

    def resend(self, now: float) -> None:
        self._trip.lost()  # The oldest. Those behind it may have arrived.
        for segment in self._unacked:
            if segment.sent_at + self._trip.patience <= now:
                segment.resent = True
                self._send(segment, now)
        self._resends += 1
        self.resend_at = now + self._trip.wait(self._resends)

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
