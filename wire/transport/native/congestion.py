"""How much may be in flight, and in datagrams of which size."""

import math

from tallynode.wire.transport.native.layout import LARGE_PAYLOAD_BYTES, SMALL_PAYLOAD_BYTES

MIN_WINDOW_BYTES = 8 << 10
FIRST_WINDOW_BYTES = 64 << 10
MAX_WINDOW_BYTES = 2 << 20
CUT = 0.7
LOSS_RUN = 5  # So many packets lost in a row were dropped by a full queue, not by chance.
HEAVY_LOSS = 1 / 3
HEAVY_LOSS_SAMPLE = 24
MAX_QUEUE_SECS = 0.1

FIRST_PROBE_PAUSE_SECS = 0.5
MAX_PROBE_PAUSE_SECS = 60.0
LARGE_LOSS = 0.3
LARGE_PROOF = 64  # After so many large packets have arrived, earlier failures are forgiven.


class Window:
    """Additive increase and multiplicative decrease, judged once a round trip.

    Scattered loss alone is no sign of congestion: on a path that loses a fifth of all packets,
    halving for each would leave a trickle. Loss counts when a queue has built up, when it comes
    in runs, or when it is heavy.
    """

    def __init__(self) -> None:
        self.size = FIRST_WINDOW_BYTES
        self.filled = False  # In this round. A window that is not used says nothing of the path.
        self._starting = True
        self._base = math.inf  # The round trip with no queue.
        self._cut_at = 0  # Packets before this one were sent under a larger window.
        self._round_ends = 0
        self._least = math.inf
        self._arrived = self._lost = 0
        self._last_lost = self._run = 0
        self._overflowed = False

    def arrived(self, number: int, size: int) -> None:
        self._arrived += number >= self._cut_at
        if self._starting and self.filled:
            self.size = min(MAX_WINDOW_BYTES, self.size + size)

    def lost(self, number: int) -> None:
        if number >= self._cut_at:
            self._lost += 1
            self._run = self._run + 1 if number == self._last_lost + 1 else 1
            self._last_lost = number
            self._overflowed |= self._run >= LOSS_RUN

    def measured(self, number: int, seconds: float, next_number: int, step: int) -> None:
        """Packet `number` took this long there and back."""
        if seconds < self._least:
            self._least = seconds
        if number < self._round_ends and not self._overflowed:
            return
        self._base = min(self._base, self._least)
        if self._overflowed or (self.filled and number >= self._cut_at and self._congested()):
            if self.size == MIN_WINDOW_BYTES:
                self._base = self._least  # The queue is not ours, or the path has changed.
            self.size = max(MIN_WINDOW_BYTES, int(self.size * CUT))
            self._starting = False
            self._cut_at = next_number
            self._arrived = self._lost = self._run = 0
        elif self.filled:
            self.size = min(MAX_WINDOW_BYTES, self.size + step)
        if self._arrived + self._lost >= HEAVY_LOSS_SAMPLE:
            self._arrived = self._lost = 0
        self._round_ends, self._least = next_number, math.inf
        self.filled = self._overflowed = False

    def collapse(self) -> None:
        """Nothing has come back for several round trips."""
        self.size, self._starting = MIN_WINDOW_BYTES, True

    def _congested(self) -> bool:
        queue = self._least - self._base
        if self._lost and queue > self._base / 4:
            return True
        # Not down to a trickle: a sender that came later takes our queue for the path's own delay.
        if queue > MAX_QUEUE_SECS and self.size * CUT > FIRST_WINDOW_BYTES:
            return True
        sample = self._arrived + self._lost
        return sample >= HEAVY_LOSS_SAMPLE and self._lost > sample * HEAVY_LOSS


class PathSize:
    """Small until a large probe has arrived, and small again when large packets go missing."""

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
            if self._arrived >= LARGE_PROOF:
                self._pause = FIRST_PROBE_PAUSE_SECS
            self.payload_bytes = SMALL_PAYLOAD_BYTES
            self.probe_at = now if self._arrived >= LARGE_PROOF else now + self._pause
