"""Remembers the peers that have dialed us with a handshake that we cannot complete."""

import logging
import math

log = logging.getLogger(__name__)

MEMORY_SECS = 3600.0  # Net dials only a few times, so `ping` and `doctor` must remember for long.
MAX_PEERS = 1024

NEWER_NET = (
    "the peer runs Net 0.47 or later, whose handshake tallynode does not speak; the peer needs "
    "Net 0.45 or earlier, or tallynode"
)


class IncompatiblePeers:
    """When each peer last sent the opening of Net 0.47 or later."""

    def __init__(self) -> None:
        self._seen_at: dict[int, float] = {}

    def add(self, node_id: int, name: str, now: float) -> None:
        if now > self._seen_at.pop(node_id, -math.inf) + MEMORY_SECS:
            log.warning("cannot link to %s: %s", name, NEWER_NET)
        self._seen_at[node_id] = now
        if len(self._seen_at) > MAX_PEERS:
            del self._seen_at[next(iter(self._seen_at))]

    def seen_at(self, node_id: int, now: float) -> float:
        """Return the time of the peer's last such opening, or minus infinity if none is recent."""
        seen_at = self._seen_at.get(node_id, -math.inf)
        return seen_at if now < seen_at + MEMORY_SECS else -math.inf
