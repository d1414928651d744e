"""A peer that we reach without a relay, and so exchange announcements and routes with."""

from tallynode.node.mesh.link.connection import Connection
from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.transport.packet import Dropped

# What it may tell us. Net sends all that it holds at once.
MESSAGES_PER_SEC = 1000
MESSAGES_AT_ONCE = 4096
CHECKS_PER_SEC = 250
CHECKS_AT_ONCE = 1024
REMEMBERED_SEQUENCES = 512  # Only what it has said of late can still be overtaken.


class Neighbour:
    def __init__(self, connection: Connection) -> None:
        self.node_id = connection.node_id
        self.connection = connection
        # The nodes that it is still to be told of. What it is told is decided when its turn comes,
        # so that any number of changes to one node take one place.
        self.owed: dict[int, None] = {}
        self.owed_later: dict[int, None] = {}
        self.messages = RateLimiter(MESSAGES_PER_SEC, MESSAGES_AT_ONCE)
        self.checks = RateLimiter(CHECKS_PER_SEC, CHECKS_AT_ONCE)
        self.sequences: dict[int, int] = {}

    def spend_message(self, now: float) -> None:
        if not self.messages.allows(now):
            raise Dropped("dropped_gossip_limit")

    def is_in_order(self, node_id: int, sequence: int) -> bool:
        """Whether this is its latest word on the way to that node."""
        if sequence <= self.sequences.get(node_id, -1):
            return False
        self.sequences.pop(node_id, None)
        self.sequences[node_id] = sequence
        if len(self.sequences) > REMEMBERED_SEQUENCES:
            del self.sequences[next(iter(self.sequences))]
        return True
