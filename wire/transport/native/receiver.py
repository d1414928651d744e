"""Reassembles messages from chunks, and records which packets to acknowledge."""

import math

from attrs import define

from tallynode.wire.transport.budget import Budget
from tallynode.wire.transport.native.layout import (
    ACK_NOW,
    DELAY_UNIT_SECS,
    MESSAGE_SPAN,
    UNIT_BYTES,
    Chunk,
    PacketAck,
    units,
)
from tallynode.wire.transport.packet import Dropped

ACK_DELAY_SECS = (
    0.025  # Within this time, a response or the next request can usually carry the ack.
)
STALE_SECS = 60.0  # A message that makes no progress for this long is discarded.


@define
class _Partial:
    buffer: bytearray
    missing_units: int  # Bit i stands for unit i.
    progress_at: float


class Receiver:
    """The receiving half of the native transport. An ack must be sent by the time `ack_at`."""

    def __init__(self, budget: Budget) -> None:
        self.ack_at = math.inf
        self._budget = budget
        self._end = 0
        self._missing = 0
        self._newest_at = 0.0
        self._partial: dict[int, _Partial] = {}
        self._expected = 0  # All messages before this one are done.
        self._done = 0  # Bit i stands for `_expected + i`.

    def take(
        self, number: int, flags: int, behind: int, chunks: list[Chunk], now: float
    ) -> list[bytes]:
        """Handle one packet's chunks, and return the messages that they complete.

        If there is no room for a chunk, the packet stays unacknowledged. The sender then slows
        down and sends the chunk again.
        """
        messages = []
        refused = False
        for message_id, total, first, data in chunks:
            offset = message_id - self._expected
            if offset < 0 or self._done >> offset & 1:
                continue
            if offset >= MESSAGE_SPAN:
                refused = True
            elif len(data) == total and message_id not in self._partial:
                self._finish(message_id)
                messages.append(data)
            elif partial := self._partial.get(message_id) or self._begin(message_id, total, now):
                if total != len(partial.buffer):
                    raise Dropped("dropped_bad_chunk")
                start = first * UNIT_BYTES
                partial.buffer[start : start + len(data)] = data
                missing_units = partial.missing_units & ~((1 << units(len(data))) - 1 << first)
                if missing_units != partial.missing_units:
                    partial.missing_units, partial.progress_at = missing_units, now
                if not missing_units:
                    messages.append(bytes(partial.buffer))
                    self._release(message_id)
            else:
                refused = True
        if not refused:
            self._record_packet(number, flags, behind, now)
        elif not messages:
            raise Dropped("dropped_reassembly_limit")
        return messages

    def ack(self, now: float) -> PacketAck:
        """Return the acknowledgement to put in a packet that is about to be sent."""
        self.ack_at = math.inf
        delay = int((now - self._newest_at) / DELAY_UNIT_SECS)
        return PacketAck(self._end, delay if 0 <= delay < 0xFFFF else 0xFFFF, self._missing)

    def forget_stale(self, now: float) -> None:
        """Discard stalled messages. Their later chunks are ignored, and their calls time out."""
        for message_id, partial in list(self._partial.items()):
            if now - partial.progress_at > STALE_SECS:
                self._release(message_id)

    def close(self) -> None:
        self.forget_stale(math.inf)

    def _record_packet(self, number: int, flags: int, behind: int, now: float) -> None:
        gap = number - self._end
        if gap >= 0:
            if gap or self._missing:
                skipped = min(gap, behind)
                missing = (self._missing + 1 << skipped) - 1 << 1
                self._missing = missing & (2 << behind) - 1
            self._end, self._newest_at = number + 1 & 2**64 - 1, now
        elif self._missing >> -gap - 1 & 1:
            self._missing ^= 1 << -gap - 1
        if gap or flags & ACK_NOW:
            self.ack_at = now
        elif self.ack_at == math.inf:
            self.ack_at = now + ACK_DELAY_SECS

    def _begin(self, message_id: int, total: int, now: float) -> _Partial | None:
        """Reserve room for the whole message, so that every started message can be finished."""
        if not self._budget.take(total):
            return None
        partial = _Partial(bytearray(total), (1 << units(total)) - 1, now)
        self._partial[message_id] = partial
        return partial

    def _release(self, message_id: int) -> None:
        self._budget.give_back(len(self._partial.pop(message_id).buffer))
        self._finish(message_id)

    def _finish(self, message_id: int) -> None:
        done = self._done | 1 << message_id - self._expected
        run = (~done & done + 1).bit_length() - 1
        self._expected += run
        self._done = done >> run
