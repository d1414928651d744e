"""Estimates of the network path: its round-trip time, and how much data may be in flight."""

import math

FIRST_RESEND_SECS = 0.2
MIN_RESEND_SECS = 0.1
MAX_RESEND_SECS = 2.0
# Backoff begins only after this many resends, so that a lossy path is not taken for a dead one.
STEADY_RESENDS = 5
LOSS_MEMORY_PACKETS = 128

MIN_WINDOW_BYTES = 8 << 10
FIRST_WINDOW_BYTES = 64 << 10
MAX_WINDOW_BYTES = 2 << 20
DECREASE_FACTOR = 0.7
LOSS_RUN = 5  # If this many packets in a row are lost, a full queue dropped them.
HEAVY_LOSS = 1 / 3
HEAVY_LOSS_SAMPLE = 24
MAX_QUEUE_SECS = 0.1


class RoundTrip:
    """A path's round-trip time and loss rate, and so how long to wait for an acknowledgement."""

    def __init__(self) -> None:
        self.smoothed: float | None = None
        self.resend_timeout = FIRST_RESEND_SECS
        self.loss = 0.0  # The share of our recent packets that was lost.

    def arrived(self) -> None:
        self.loss -= self.loss / LOSS_MEMORY_PACKETS

    def lost(self) -> None:
        self.loss += (1 - self.loss) / LOSS_MEMORY_PACKETS

    def measured(self, seconds: float) -> None:
        known = self.smoothed
        self.smoothed = seconds if known is None else known + (seconds - known) / 8
        self.resend_timeout = min(MAX_RESEND_SECS, max(MIN_RESEND_SECS, 1.5 * self.smoothed))

    def ambiguous(self) -> None:
        """Record that a resent packet was acknowledged, which gives no usable measurement.

        The timeout grows a little, since too short a timeout would resend every packet.
        """
        self.resend_timeout = min(MAX_RESEND_SECS, self.resend_timeout * 1.1)

    def timeout_after(self, resends: int) -> float:
        """Return how long to wait for an answer after this many resends."""
        doublings = min(8, max(0, resends - STEADY_RESENDS))
        return min(MAX_RESEND_SECS, self.resend_timeout * (1 << doublings))


class CongestionWindow:
    """How many bytes the native transport may have in flight.

    The window has additive increase and multiplicative decrease, decided once each round trip.

    Scattered loss alone is no sign of congestion: on a path that loses a fifth of all packets,
    shrinking the window for each loss would leave almost no throughput. Loss counts as congestion
    when a queue has built up, when packets are lost in runs, or when the loss rate is high.
    """

    def __init__(self) -> None:
        self.size = FIRST_WINDOW_BYTES
        # Whether the window was full in this round. If it was not, the round tells us nothing.
        self.filled = False
        self._slow_start = True
        self._base = math.inf  # The round-trip time when no queue has built up.
        self._cut_at = 0  # Packets before this one were sent under a larger window.
        self._round_ends = 0
        self._round_minimum = math.inf
        self._arrived = self._lost = 0
        self._last_lost = self._run = 0
        self._overflowed = False

    def arrived(self, number: int, size: int) -> None:
        self._arrived += number >= self._cut_at
        if self._slow_start and self.filled:
            self.size = min(MAX_WINDOW_BYTES, self.size + size)

    def lost(self, number: int) -> None:
        if number >= self._cut_at:
            self._lost += 1
            self._run = self._run + 1 if number == self._last_lost + 1 else 1
            self._last_lost = number
            self._overflowed |= self._run >= LOSS_RUN

    def measured(self, number: int, seconds: float, next_number: int, step: int) -> None:
        """Record the round-trip time of packet `number`, and resize the window if a round ended."""
        if seconds < self._round_minimum:
            self._round_minimum = seconds
        if number < self._round_ends and not self._overflowed:
            return
        self._base = min(self._base, self._round_minimum)
        if self._overflowed or (self.filled and number >= self._cut_at and self._congested()):
            if self.size == MIN_WINDOW_BYTES:
                # Our traffic is not what causes the delay, or the path has changed.
                self._base = self._round_minimum
            self.size = max(MIN_WINDOW_BYTES, int(self.size * DECREASE_FACTOR))
            self._slow_start = False
            self._cut_at = next_number
            self._arrived = self._lost = self._run = 0
        elif self.filled:
            self.size = min(MAX_WINDOW_BYTES, self.size + step)
        if self._arrived + self._lost >= HEAVY_LOSS_SAMPLE:
            self._arrived = self._lost = 0
        self._round_ends, self._round_minimum = next_number, math.inf
        self.filled = self._overflowed = False

    def collapse(self) -> None:
        """Start again from the smallest window, after several round trips without an answer."""
        self.size, self._slow_start = MIN_WINDOW_BYTES, True

    def _congested(self) -> bool:
        queue = self._round_minimum - self._base
        if self._lost and queue > self._base / 4:
            return True
        # Delay alone never shrinks the window below its first size. A sender that started later
        # mistakes our queue for the path's own delay, and would otherwise starve us.
        if queue > MAX_QUEUE_SECS and self.size * DECREASE_FACTOR > FIRST_WINDOW_BYTES:
            return True
        sample = self._arrived + self._lost
        return sample >= HEAVY_LOSS_SAMPLE and self._lost > sample * HEAVY_LOSS
