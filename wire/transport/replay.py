"""A sliding window that accepts each packet counter once."""

# Fixed by Net.
WINDOW = 1024
_FORBIDDEN = 2**64 - 1

_MASK = (1 << WINDOW) - 1


class ReplayWindow:
    """Remembers recent packet counters. Call `accept` only after checking the packet's tag."""

    def __init__(self) -> None:
        self.highest = -1
        self._seen = 0  # Bit i stands for `highest - i`.

    def reject_older(self) -> None:
        """Treat every counter up to the highest as already seen."""
        self._seen = _MASK

    def accept(self, counter: int) -> bool:
        ahead = counter - self.highest
        if ahead > 0:
            if counter == _FORBIDDEN:
                return False
            self._seen = (self._seen << ahead | 1) & _MASK if ahead < WINDOW else 1
            self.highest = counter
            return True
        if -ahead >= WINDOW or self._seen >> -ahead & 1:
            return False
        self._seen |= 1 << -ahead
        return True
